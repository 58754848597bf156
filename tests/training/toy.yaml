env: ./toy.py:Letters
untrained: {num_hidden_layers: 1, hidden_size: 16, intermediate_size: 16, num_attention_heads: 2, head_dim: 8}
steps: 4
tasks_per_step: 3
group_size: 4
max_tokens: 3
rollout: {on_length: continue}
learning_rate: 1e-2
kl_coefficient: 0.1
precision: float32
threads: 1
validation: {every: 100, tasks: 8}
checkpoint_every: 2
