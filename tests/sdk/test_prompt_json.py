"""The shortcut for a prompt's echo gives what plain decoding would."""

import json

import pytest

from tokengym.sdk.engines.http_engine import AS_SENT, with_echo_marked


@pytest.mark.parametrize("echo", ["[1,2]", "[1,22,3]", "[1,2,3,4]", "[1,2,33]", "[1, 2, 3]", "null", "[]"])
def test_only_the_very_bytes_count_as_an_echo(echo):
    text = json.dumps('"prompt_token_ids":[1,2,3]')
    reply = f'{{"text":{text},"token_ids":[1,2,3],"prompt_token_ids":{echo}}}'.encode()
    assert with_echo_marked(reply, b"[1,2,3]") == reply
    true = reply.replace(f":{echo}}}".encode(), b":[1,2,3]}")
    marked = json.loads(with_echo_marked(true, b"[1,2,3]"))
    assert marked == json.loads(true) | {"prompt_token_ids": json.loads(bytes(AS_SENT))}
