# A model of about 190,000 parameters learns Wordle from nothing, on a CPU. It trains and scores on the same 64 words.
#   tokengym train examples/wordle_tiny.yaml --out runs/wordle
env: wordle
env_options:
  guesses: ./wordle_64_words.txt
  validation_share: 0
  solver: random  # imitating one fixed strategy leaves GRPO too little to explore

untrained:
  model_type: llama
  num_hidden_layers: 3
  hidden_size: 64
  intermediate_size: 176
  num_attention_heads: 4
  max_position_embeddings: 512

# Imitation stops as soon as the model can read feedback, which leaves the rest to GRPO.
warm_start:
  steps: 3000
  episodes: 4000
  batch_size: 32
  learning_rate: 2.0e-3
  until: {won: 0.30}
  check_every: 25
  check_tasks: 384

steps: 500
tasks_per_step: 16
group_size: 8
max_steps: 6
max_tokens: 10
max_context: 160

learning_rate: 4.0e-4
decay_share: 0.5
micro_batch_tokens: 1024
precision: float32
threads: 1

validation:
  every: 100
  tasks: 512
