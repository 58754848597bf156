"""The shortcuts for a prompt's JSON give what plain encoding and decoding would."""

import json
import random

import pytest

from tokengym.sdk.engines.prompt_json import AS_SENT, PromptEncoder, with_echo_marked


def test_any_series_of_prompts_is_encoded_as_each_is_alone():
    rng, encoder, ids = random.Random(0), PromptEncoder(), []
    for _ in range(3000):
        change = rng.choice(["add", "add", "add", "edit", "cut", "none"])
        if change == "edit" and ids:
            ids[rng.randrange(len(ids))] = rng.randrange(3)  # in place, as the list is only lent
        if change == "cut":
            del ids[rng.randrange(len(ids) + 1) :]
        if change != "none":
            ids += rng.choices([0, 1, 2, 11, 150_000], k=rng.randrange(4))
        assert json.loads(encoder.encode(ids, rng.choice(["a", "a", "b", ""]))) == ids


@pytest.mark.parametrize("echo", ["[1,2]", "[1,22,3]", "[1,2,3,4]", "[1,2,33]", "[1, 2, 3]", "null", "[]"])
def test_only_the_very_bytes_count_as_an_echo(echo):
    text = json.dumps('"prompt_token_ids":[1,2,3]')
    reply = f'{{"text":{text},"token_ids":[1,2,3],"prompt_token_ids":{echo}}}'.encode()
    assert with_echo_marked(reply, b"[1,2,3]") == reply
    true = reply.replace(f":{echo}}}".encode(), b":[1,2,3]}")
    marked = json.loads(with_echo_marked(true, b"[1,2,3]"))
    assert marked == json.loads(true) | {"prompt_token_ids": json.loads(bytes(AS_SENT))}
