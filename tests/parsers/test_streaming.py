from hypothesis import given
from hypothesis import strategies as st

from tokengym.environments.core.messages import ToolCall
from tokengym.sdk.parsers import FORMATS, parse_reply
from tokengym.sdk.parsers.streaming import CallStream

NEMOTRON = FORMATS["nemotron_json"]
CALL = ToolCall("f", {"s": "</think></TOOLCALL>"})
BLOCK = NEMOTRON.render_calls([CALL])
PARTS = [
    BLOCK,
    "<think>",
    "</think>",
    "<TOOLCALL>",
    "</TOOLCALL>",
    '[{"name": "g"}, 1]',
    " is a tag ",
    "<TOOL",
    '"',
    "\n",
]


@given(st.lists(st.sampled_from(PARTS), max_size=8).map("".join), st.integers(1, 20))
def test_any_split_gives_the_same_text_and_calls(text, size):
    stream = CallStream(NEMOTRON)
    sent = [*(stream.feed(text[start : start + size]) for start in range(0, len(text), size)), stream.finish()]
    calls = [call for _, calls in sent for call in calls]
    assert ("".join(text for text, _ in sent), calls) == CallStream(NEMOTRON).finish(text)
    assert calls == parse_reply(text, NEMOTRON).calls


def test_nothing_is_held_longer_than_it_must_be():
    stream = CallStream(NEMOTRON)
    assert stream.feed("Try <TOOL") == ("Try ", [])
    assert stream.feed(BLOCK[5:]) == ("", [])
    assert stream.feed("</think>So ") == (f"{BLOCK}</think>So ", [])
    assert stream.feed(BLOCK + " <") == (" ", [CALL])
    assert stream.finish() == ("<", [])


def test_an_eager_stream_holds_only_calls_in_reasoning_that_it_saw_open():
    assert CallStream(NEMOTRON, eager=True).feed(BLOCK) == ("", [CALL])
    assert CallStream(NEMOTRON, eager=True).feed("<think>" + BLOCK) == ("<think>", [])
