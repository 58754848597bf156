# Nemotron Nano 9B v2 learns Wordle under NeMo RL. docs/trainers.md has the steps, and docs/evidence.md what has run.
# Copy it into examples/nemo_gym of NeMo RL.
defaults:
  - ../configs/grpo_math_1B.yaml  # It has keys that NeMo RL requires and that the next file lacks.
  # NeMo RL's own recipe for this model with Gym: Megatron, validation, checkpoints and a float32 Mamba cache.
  - grpo_workplace_assistant_nemotron_nano_v2_9b.yaml

grpo:
  num_prompts_per_step: 64
  num_generations_per_prompt: 16
  max_num_steps: 200
  # Training ends at whichever limit comes first. Only synchronous GRPO goes through the tasks more than once.
  max_num_epochs: ${.max_num_steps}
checkpointing:
  checkpoint_dir: results/tokengym-wordle
  save_period: ${grpo.val_period}
logger:
  log_dir: logs/tokengym-wordle
  wandb_enabled: false
  tensorboard_enabled: true
data:
  _override_: true  # The inherited block names a math dataset and its prompt.
  max_input_seq_length: null
  shuffle: true
  num_workers: 0
  use_multiple_dataloader: false
  default: {dataset_name: NemoGymDataset, env_name: nemo_gym, processor: nemo_gym_data_processor}
  train:
    data_path: ${oc.env:GYM_ROOT}/resources_servers/tokengym_wordle/data/train.jsonl
  validation:
    data_path: ${oc.env:GYM_ROOT}/resources_servers/tokengym_wordle/data/validation.jsonl
env:
  _override_: true  # The inherited block configures other environments.
  should_use_nemo_gym: true
  should_log_nemo_gym_responses: true
  should_mask_flagged_samples: true
  nemo_gym:
    config_paths:
      - responses_api_models/vllm_model/configs/vllm_model_for_training.yaml
      - responses_api_models/tokengym_gateway/configs/tokengym_gateway.yaml
      - resources_servers/tokengym_wordle/configs/tokengym_wordle.yaml
    # The Gym that NeMo RL pins is older than this kind of server, and would fail to start it.
    tokengym_wordle_environment_server: null
    tokengym_gateway:
      responses_api_models:
        tokengym_gateway:
          flags: [--no-thinking]
cluster:
  num_nodes: 1
  gpus_per_node: 8
policy:
  max_total_sequence_length: 4096
  generation:
    backend: dynamo
    max_new_tokens: 1024  # For more, give the gateway --max-tokens too.
    # Dynamo cannot share GPUs with the trainer, so four of the eight sample and four train.
    colocated:
      enabled: false
      resources: {num_nodes: 1, gpus_per_node: 4}
    vllm_cfg:
      http_server_serving_chat_kwargs: null  # The gateway renders prompts and parses tool calls.
      reset_encoder_cache_after_weight_update: null  # Dynamo has no such setting.
      env_vars: null
    vllm_kwargs:
      # Each sequence holds a Mamba state. This is one worker's share of a step's 1,024 episodes.
      max_num_seqs: 256
    # NeMo RL has no defaults for these.
    dynamo_cfg:
      engine: vllm
      startup_timeout_s: 1800
      request_timeout_s: 900
      control_timeout_s: 600
      metrics_include_prefixes: null
      metrics_exclude_prefixes: null
      worker_args:
        endpoint_types: [chat, completions]
        tool_call_parser: null
        reasoning_parser: null
        custom_jinja_template: null
        exclude_tools_when_tool_choice_none: true
        enable_structural_tag: false
        structural_tag_scope: auto
        structural_tag_schema: auto
        extra_cli_args: []
      frontend_args:
        router_mode: kv
        router_reset_states: true
        tokenizer: default
        tokenizer_cache: false
        tokenizer_cache_bytes: 52428800
        extra_cli_args: []
