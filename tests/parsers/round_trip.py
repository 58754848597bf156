"""Generates calls, and has a chat template write them as a model would."""

import json

from hypothesis import strategies as st

from tests.parsers.invariants import TOOLS
from tokengym.environments.core.messages import ToolCall
from tokengym.sdk.parsers import FORMATS


def calls_for(name, most):
    tool_format = FORMATS[name]
    # Muse Spark's template breaks up its own message headers where a value spells them.
    reasoning = () if name == "atem" else tool_format.reasoning_tags[0]
    awkward = [tool_format.opener, tool_format.closer, *reasoning, *"\"'\\\n {}[],é😀", "true", "7"]
    text = st.lists(st.sampled_from(awkward) | st.text("abc", max_size=3), max_size=5).map("".join)
    number = st.floats(allow_nan=False, allow_infinity=False)
    value = st.recursive(
        st.none() | st.booleans() | st.integers() | number | text,
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("jk"), inner),
        max_leaves=3,
    )
    by_key = {
        "s": text,
        "n": st.integers(),
        "x": number,
        "b": st.booleans(),
        "z": st.none() | st.integers(),
        "l": st.lists(value, max_size=2),
        "o": st.dictionaries(st.sampled_from("jk"), value),
    }
    call = st.builds(ToolCall, st.sampled_from(["f", "get_weather"]), st.fixed_dictionaries({}, optional=by_key))
    return st.lists(call, min_size=1, max_size=most)


def render_turn(template, calls, *, as_strings=False, after=()):
    """The conversation after its first message. `as_strings` suits older templates."""
    from transformers.utils.chat_template_utils import render_jinja_template

    def render(messages):
        tokens = {"bos_token": "<s>", "eos_token": "</s>"}
        return render_jinja_template([messages], tools=TOOLS, chat_template=template, **tokens)[0][0]

    tool_calls = [
        {
            "id": f"abcdefgh{index}",
            "type": "function",
            "function": {"name": call.name, "arguments": json.dumps(call.arguments) if as_strings else call.arguments},
        }
        for index, call in enumerate(calls)
    ]
    opening = [{"role": "user", "content": "Go."}]
    whole = render(
        [*opening, {"role": "assistant", "content": None if as_strings else "", "tool_calls": tool_calls}, *after]
    )
    return whole.split("Go.", 1)[1]
