# Nemotron Nano 9B v2 learns Wordle, sampled by vLLM 0.35. The commands are tested on a tiny model like it.
# The 9B model itself has not been run, and the memory is arithmetic: see docs/recipes.md.
#
# tests/stack/test_recipe.py runs each command for three steps on two CPU processes. It changes only the address, the
# sizes (three words among them) and the model: a tiny one of this architecture, with the real chat template. vLLM
# serves it with plain torch in place of its Mamba kernels. In float32, no logprob was more than 3e-6 from the trainer's.
#
# The trainer needs Mamba's kernels, mamba_ssm and causal_conv1d, or it is much slower. --dry-run says if one is missing.
# Install them beside its torch with `pip install --no-build-isolation mamba-ssm causal-conv1d`.
#
# Full training, on five 80 GB GPUs. Dev mode adds the routes for weight updates, which no key guards, so stay on
# loopback. A Mamba cache block is longer than a game, so without --prefix-match-unit no turn reuses the one before.
#   CUDA_VISIBLE_DEVICES=0 VLLM_SERVER_DEV_MODE=1 vllm serve nvidia/NVIDIA-Nemotron-Nano-9B-v2 \
#     --host 127.0.0.1 --port 8000 --max-model-len 2048 --mamba-ssm-cache-dtype float32 --generation-config vllm \
#     --enable-prefix-caching --prefix-match-unit 16 --enable-prompt-tokens-details
#
# Check the run, then start it. The weights and their state take about 180 GB, which FSDP spreads over the four.
#   CUDA_VISIBLE_DEVICES=1,2,3,4 accelerate launch --use_fsdp --num_processes 4 -m tokengym \
#     train examples/grpo_wordle_nemotron_nano_v2_9b.yaml --out runs/nemotron --dry-run
#   CUDA_VISIBLE_DEVICES=1,2,3,4 accelerate launch --use_fsdp --num_processes 4 -m tokengym \
#     train examples/grpo_wordle_nemotron_nano_v2_9b.yaml --out runs/nemotron
#
# LoRA, on three GPUs, or on two with --num_processes 1 and no --multi_gpu. vLLM serves the adapter itself.
#   CUDA_VISIBLE_DEVICES=0 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve nvidia/NVIDIA-Nemotron-Nano-9B-v2 \
#     --host 127.0.0.1 --port 8000 --max-model-len 2048 --mamba-ssm-cache-dtype float32 --generation-config vllm \
#     --enable-prefix-caching --prefix-match-unit 16 --enable-prompt-tokens-details \
#     --enable-lora --max-loras 2 --max-lora-rank 32
#   CUDA_VISIBLE_DEVICES=1,2 accelerate launch --multi_gpu --num_processes 2 -m tokengym \
#     train examples/grpo_wordle_nemotron_nano_v2_9b.yaml lora.rank=32 learning_rate=5e-5 --out runs/lora --dry-run
#   CUDA_VISIBLE_DEVICES=1,2 accelerate launch --multi_gpu --num_processes 2 -m tokengym \
#     train examples/grpo_wordle_nemotron_nano_v2_9b.yaml lora.rank=32 learning_rate=5e-5 --out runs/lora
env: wordle
model: nvidia/NVIDIA-Nemotron-Nano-9B-v2

engine: vllm
url: http://127.0.0.1:8000
policy:
  tool_format: nemotron_json
  thinking: false  # sent as /no_think: this template ignores enable_thinking

steps: 200
tasks_per_step: 64
group_size: 16
max_context: 2048  # the prompt takes 412 tokens, six guesses end at 973, and with a check of each word at 1,410
max_steps: 12
temperature: 1.0
top_p: 1.0
rollout:
  concurrency: 1024

learning_rate: 5.0e-6
weight_decay: 0.01
kl_coefficient: 0.01
clip: 0.2
max_grad_norm: 1.0
micro_batch_tokens: 4096
gradient_checkpointing: true

validation:
  every: 10
  tasks: 256
checkpoint_every: 10
