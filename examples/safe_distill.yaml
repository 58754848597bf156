# A student learns the safe game from a trained teacher's logprobs alone, and is never shown a reward.
#   tokengym train examples/safe_tiny.yaml --out runs/safe
#   tokengym train examples/safe_distill.yaml --out runs/student
env: ./safe.py:Safe

model: runs/safe/start  # it has imitated a poor player, and wins about a fifth of its games
teacher:
  model: runs/safe/model

steps: 45
tasks_per_step: 16
group_size: 8
max_steps: 4
max_tokens: 9
max_context: 128

learning_rate: 5.0e-4
decay_share: 0.5
micro_batch_tokens: 1024
precision: float32
threads: 1

validation:
  every: 50
  tasks: 2000
