"""A kept bridge is used only for the very same opening, calls and messages."""

import itertools

from tests.support.tokenizers import hazard_tokenizer
from tokengym.environments import ToolCall
from tokengym.sdk.templates import ChatFormat, Renderer
from tokengym.sdk.templates.codec import Markup

TEMPLATE = (
    "{% for m in messages %}<SPECIAL_11>{{ m.role }} {{ m.tool_call_id }} {{ m.name }}"
    "{% if m.role == 'tool' %} for {{ messages[0].content }}{% endif %}\n{{ m.content }}"
    "{% for c in m.tool_calls %}<TOOLCALL>[{{ c.function | tojson }}]</TOOLCALL>{% endfor %}<SPECIAL_12>{% endfor %}"
    "{% if add_generation_prompt %}<SPECIAL_11>assistant  \n{% endif %}"
)


def test_what_is_kept_equals_what_is_made_afresh():
    chat_format, found = ChatFormat(hazard_tokenizer(), chat_template=TEMPLATE), set()
    contexts = [chat_format.context([{"role": "user", "content": text}], None) for text in ("one", "two")]
    renderer = Renderer(chat_format)
    results = ["<SPECIAL_12>", Markup("<SPECIAL_12>"), "other", "\ud800"]
    cases = list(itertools.product(contexts, ["look", "see"], ["c00000000", "c00000001"], results))
    for context, name, id_, result in cases * 2:
        calls = [ToolCall(name, {}, id_)]
        messages = [calls[0].result("") | {"content": result}]
        text, ids = renderer.bridge(context, calls, messages, reused=True)
        assert (text, ids) == renderer.bridge(context, calls, messages, reused=False)
        found.add(tuple(ids))
    assert len(found) == len(cases)
