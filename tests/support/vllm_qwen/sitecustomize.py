"""Lets vLLM serve Qwen3-VL with no torchvision and no compiled CPU operations. Each of its processes imports this.

Pillow resizes the images, videos are left out, and the positions that vLLM works out are gathered in plain torch.
"""

import importlib
import sys

import torch
import transformers.models.qwen2_vl
from transformers.models.qwen3_vl.processing_qwen3_vl import Qwen3VLProcessor
from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor
from vllm import _cpu_ops

_IMAGES = "transformers.models.qwen2_vl.image_processing"
sys.modules[f"{_IMAGES}_qwen2_vl"] = with_pillow = importlib.import_module(f"{_IMAGES}_pil_qwen2_vl")
transformers.models.qwen2_vl.Qwen2VLImageProcessor = with_pillow.Qwen2VLImageProcessorPil
Qwen3VLProcessor.get_attributes = classmethod(lambda _: ["image_processor", "tokenizer"])
Qwen3VLProcessor.video_processor = Qwen3VLVideoProcessor  # vLLM reads only its default settings


def _gather_positions(out, prompt_positions, shifts, rows, starts, prompt_lengths, computed):
    for index, row in enumerate(rows.tolist()):
        start, end, done = int(starts[index]), int(starts[index + 1]), int(computed[row])
        places = torch.arange(done, done + end - start)
        own = prompt_positions[len(out) * row : len(out) * (row + 1)]
        out[:, start:end] = own[:, places] if done < prompt_lengths[row] else places + shifts[row]


_cpu_ops.prepare_mrope_positions_cpu = _gather_positions
