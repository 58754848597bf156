"""`renderers`' bridge on the turns in a file: `TOKENIZER_FOLDER FILE`. Prints CPU seconds a turn, and what it added."""

import json
import sys
import time
from pathlib import Path

from renderers.qwen3 import Qwen3Renderer
from transformers import AutoTokenizer

renderer = Qwen3Renderer(AutoTokenizer.from_pretrained(sys.argv[1], unk_token=None))
results = []
for case in json.loads(Path(sys.argv[2]).read_text()):
    prompt, spent, added = case["prompt"], 0.0, []
    for sampled, messages in case["turns"]:
        started = time.perf_counter()
        bridged = renderer.bridge_to_next_turn(prompt, sampled, messages, tools=case["tools"])
        spent += time.perf_counter() - started
        added.append(bridged.token_ids[len(prompt) :])
    results.append({"seconds": spent / len(added), "added": added})
print(json.dumps(results))
