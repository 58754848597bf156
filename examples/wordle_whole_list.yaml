# A model of half a million parameters learns Wordle by imitation, on one CPU thread. It is scored with greedy play on
# words that were never a secret in training. Its teacher does guess them: docs/recipes.md says what that means.
#   tokengym train examples/wordle_whole_list.yaml --out runs/wordle
env: ./wordle_teacher.py:TaughtWordle

untrained:
  model_type: llama
  num_hidden_layers: 4
  hidden_size: 96
  intermediate_size: 256
  num_attention_heads: 4
  max_position_embeddings: 512

optimizer: muon
weight_decay: 0.1
warm_start:
  episodes: 11087  # each of the 11,071 training secrets, and a few again
  steps: 2400
  batch_size: 96
  learning_rate: 4.0e-3
  warmup_steps: 20
  decay_share: 0.6
  check_every: 100
checkpoint_every: 200

steps: 0  # GRPO adds nothing, since the model already wins its training targets
max_steps: 6
max_tokens: 10
max_context: 160

micro_batch_tokens: 2048
precision: float32
threads: 1

validation:
  tasks: 326  # each held-out word once
  temperature: 0
