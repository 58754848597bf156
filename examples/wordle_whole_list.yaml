# A model of half a million parameters learns Wordle from nothing, on one CPU thread. It is scored with greedy play on
# words that were never a secret in training, though its teacher does guess them.
#   tokengym train examples/wordle_whole_list.yaml --out runs/wordle
env: ./wordle_teacher.py:WordleWithOpening
env_options:
  solver: random  # any target that still fits, so that the model meets the whole list

untrained:
  model_type: llama
  num_hidden_layers: 4
  hidden_size: 96
  intermediate_size: 256
  num_attention_heads: 6
  max_position_embeddings: 512

warm_start:
  episodes: 120000
  steps: 18000
  batch_size: 32
  learning_rate: 2.0e-3
  warmup_steps: 100
  decay_share: 0.4
  check_every: 500
checkpoint_every: 1000

steps: 50
tasks_per_step: 32
group_size: 8
max_steps: 6
max_tokens: 10
max_context: 160

learning_rate: 1.0e-4
decay_share: 0.5
micro_batch_tokens: 2048
precision: float32
threads: 1

validation:
  every: 50
  tasks: 310  # each held-out word once
  temperature: 0
