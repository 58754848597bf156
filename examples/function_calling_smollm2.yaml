# SmolLM2-135M learns to make exact tool calls, with LoRA, on a CPU. Validation asks about other cities and numbers.
#   tokengym train examples/function_calling_smollm2.yaml --out runs/function_calling
env: function_calling
env_options:
  level: easy
  examples: true  # without example turns this model never makes a call, so no group has a gradient

model: HuggingFaceTB/SmolLM2-135M-Instruct
lora:
  rank: 16
  alpha: 32

steps: 12
tasks_per_step: 6
group_size: 8
max_tokens: 40

learning_rate: 3.0e-4
micro_batch_tokens: 1024
precision: float32

validation:
  every: 100
  tasks: 96
checkpoint_every: 4
