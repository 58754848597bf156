"""Tiny random vision-language models of SmolVLM's and Qwen3-VL's architectures, and pictures to show them."""

import json
from pathlib import Path

import numpy as np
import PIL.Image

from tests.support.tokenizers import small_backend, wrap

ARCHITECTURES = ("idefics3", "qwen3_vl")

_TEMPLATE = """\
{%- for message in messages -%}
<|im_start|>{{ message.role + '\n' }}
{%- if message.content is string %}{{ message.content }}{% else %}{% for part in message.content -%}
{{ IMAGE if part.type == 'image' else part.text }}
{%- endfor %}{% endif %}<|im_end|>{{ '\n' }}
{%- endfor -%}
{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"""
_TEXT = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 8192,
    # Large enough that a wrong context or a wrong picture moves a logprob by far more than any tolerance.
    "initializer_range": 0.2,
}
_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_TOKENS = {
    "idefics3": ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", *_TILES],
    "qwen3_vl": ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"],
}
_IMAGE = {"idefics3": "<image>", "qwen3_vl": "<|vision_start|><|image_pad|><|vision_end|>"}


def picture(seed, size=(48, 32)):
    """A picture of random pixels. `size` is its width and height."""
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def save_tiny_processor(folder, architecture):
    """Write a model's files but for its weights, which is all that a scripted engine needs. Return its config."""
    import transformers

    backend = small_backend(["<pad>", "<|im_start|>", "<|im_end|>", *_TOKENS[architecture]])
    template = _TEMPLATE.replace("IMAGE", repr(_IMAGE[architecture]))
    tokenizer = wrap(backend, template, eos_token="<|im_end|>", pad_token="<pad>")
    tokenizer.save_pretrained(folder)
    id_of = tokenizer.convert_tokens_to_ids
    text = _TEXT | {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": id_of("<|im_end|>")}
    text["pad_token_id"] = id_of("<pad>")
    if architecture == "idefics3":
        vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.Idefics3Config(
            text_config=text | {"model_type": "llama"},
            vision_config=vision | {"image_size": 32, "patch_size": 8, "initializer_range": 0.2},
            scale_factor=2,
            image_token_id=id_of("<image>"),
            pad_token_id=id_of("<pad>"),
        )
        images = transformers.Idefics3ImageProcessorPil(
            size={"longest_edge": 64}, max_image_size={"longest_edge": 32}, do_image_splitting=False
        )
        processor = {"processor_class": "Idefics3Processor", "image_seq_len": 4}
    else:
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
        vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1, "out_hidden_size": 64}
        vision |= {"patch_size": 8, "num_position_embeddings": 64, "deepstack_visual_indexes": [0]}
        config = transformers.Qwen3VLConfig(
            text_config=text | {"rope_parameters": rope},
            vision_config=vision | {"initializer_range": 0.2},
            image_token_id=id_of("<|image_pad|>"),
            video_token_id=id_of("<|video_pad|>"),
            vision_start_token_id=id_of("<|vision_start|>"),
            vision_end_token_id=id_of("<|vision_end|>"),
        )
        images = transformers.Qwen2VLImageProcessorPil(patch_size=8, size={"shortest_edge": 256, "longest_edge": 4096})
        processor = {"processor_class": "Qwen3VLProcessor"}
    images.save_pretrained(folder)
    Path(folder, "processor_config.json").write_text(json.dumps(processor))
    config.save_pretrained(folder)
    return config


def save_tiny_vlm(folder, architecture, seed=0):
    """Write a float32 model with its processor, and give the folder as a string."""
    import torch
    from transformers import AutoModelForImageTextToText

    config = save_tiny_processor(folder, architecture)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return str(folder)
