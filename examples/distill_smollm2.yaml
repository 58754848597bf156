# SmolLM2-360M teaches SmolLM2-135M for a few short steps, with LoRA, on a CPU. Validation asks about other cities and numbers.
#   tokengym train examples/distill_smollm2.yaml --out runs/distill
env: function_calling
env_options:
  level: easy
  examples: true

model: HuggingFaceTB/SmolLM2-135M-Instruct
lora:
  rank: 16
teacher:
  model: HuggingFaceTB/SmolLM2-360M-Instruct

steps: 5
tasks_per_step: 8
group_size: 1  # a teacher scores every token, so no episode needs others to be compared with
max_steps: 1
max_tokens: 24

learning_rate: 3.0e-4
micro_batch_tokens: 1024
precision: float32

validation:
  every: 100
  tasks: 24
