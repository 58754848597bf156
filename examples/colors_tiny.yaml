# A tiny vision-language model learns to name the color of a square, on a CPU. It is scored on pictures that it never saw.
#   tokengym train examples/colors_tiny.yaml --out runs/colors
#   tokengym train examples/colors_tiny.yaml env_options.shuffled=true --out runs/shuffled
env: ./colors.py:Colors

# SmolVLM's architecture, tokenizer and processor, with new weights. A picture of 32 by 32 pixels takes 64 tokens.
tokenizer: HuggingFaceTB/SmolVLM-256M-Instruct
policy:
  processor_options: {do_image_splitting: false, size: {longest_edge: 32}, max_image_size: {longest_edge: 32}}
untrained:
  model_type: idefics3
  image_token_id: 49190
  scale_factor: 1
  vision_config:
    {image_size: 32, patch_size: 4, num_hidden_layers: 1, hidden_size: 32, intermediate_size: 32, num_attention_heads: 2}
  text_config: {model_type: llama, num_hidden_layers: 1, hidden_size: 32, intermediate_size: 64, num_attention_heads: 2}

# The solver is right 62% of the time, so imitation alone leads no higher. The rest is GRPO's.
warm_start:
  steps: 120
  episodes: 1000
  batch_size: 16
  learning_rate: 5.0e-3
  decay_share: 0.3

steps: 50
tasks_per_step: 16
group_size: 4
max_tokens: 3

learning_rate: 2.0e-3
decay_share: 0.5
precision: float32
threads: 1

validation:
  every: 50
  tasks: 400
