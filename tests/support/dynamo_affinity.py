"""Plays Wordle through a frontend that is set up as in the manifest, and prints each worker's turns by episode."""

import json
from collections import Counter

import yaml

from tests.support.dynamo import MANIFEST, dynamo_server
from tests.support.scripted_engine import ScriptedEngine, wordle_script
from tests.support.tokenizers import hazard_tokenizer
from tokengym import sdk

if __name__ == "__main__":
    frontend = next(yaml.safe_load_all(MANIFEST.read_text()))["spec"]["components"][0]
    (container,) = frontend["podTemplate"]["spec"]["containers"]
    engines = [ScriptedEngine(hazard_tokenizer(), wordle_script()) for _ in range(2)]
    with dynamo_server(hazard_tokenizer(), *engines, flags=container["args"]) as dynamo:
        policy = sdk.Policy.dynamo(dynamo.url, tokenizer=hazard_tokenizer(), thinking=False)
        sdk.rollout("wordle", policy, tasks=[{"custom_target": "chump"}], group_size=20)
    print(json.dumps([list(Counter(sent.session for sent, _ in engine.log).values()) for engine in engines]))
