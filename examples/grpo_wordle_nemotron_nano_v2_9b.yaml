# Nemotron Nano 9B v2 learns Wordle, sampled by vLLM. The 9B model itself has not been run: see docs/training.md.
#
# Serve it on a GPU of its own. Dev mode adds the routes for weight updates, which no key guards, so stay on loopback.
#   CUDA_VISIBLE_DEVICES=0 VLLM_SERVER_DEV_MODE=1 vllm serve nvidia/NVIDIA-Nemotron-Nano-9B-v2 --trust-remote-code \
#     --host 127.0.0.1 --port 8000 --max-model-len 2048 --mamba-ssm-cache-dtype float32 --generation-config vllm
#
# Train on the others. Each process holds about 160 GB of weights, gradients and optimizer state. On smaller GPUs add
# `lora.rank=32 learning_rate=5e-5`, which leaves about 20 GB.
#   CUDA_VISIBLE_DEVICES=1,2,3 accelerate launch --multi_gpu --num_processes 3 -m tokengym \
#     train examples/grpo_wordle_nemotron_nano_v2_9b.yaml --out runs/nemotron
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
max_context: 2048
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
