"""A replayed trace must give what Jinja gives, whatever the template does to the texts."""

import random

import pytest

from tests.tokens.conversations import TOOLS
from tests.tokens.tapes import format_for, system, user
from tokengym.environments.core.messages import Reply, ToolCall
from tokengym.sdk.templates.codec import Controls, unshield
from tokengym.sdk.templates.template import Template

pytestmark = pytest.mark.filterwarnings("ignore::tokengym.sdk.templates.TemplateWarning")

PIECES = ["a", "b", "B", " ", "\n", '"', "'", "<", "&", "é", "1", "/think", "/no_think", "a,b", "key", "long " * 5]


def random_text(rng):
    return "".join(rng.choices(PIECES, k=rng.choice([1, 1, 2, 4])))


@pytest.mark.parametrize(
    "source",
    [
        "{{ a | trim }}|{{ a.lstrip() | upper }}|{{ b | tojson(ensure_ascii=true) }}|{{ a | indent(2) }}",
        "{% if a.strip() %}x{% elif b | trim | length > 3 %}y{% endif %}{{ a | length }}",
        "{{ 'y' if 'a' in a and a != b else 'n' }}{{ a < b }}{{ a in ['a', b] }}{{ 1 < a | length < 3 }}",
        "{{ a[0] }}{{ a[1:] }}{{ a[::-1] }}{{ a[9] }}{% for letter in b %}{{ letter }}.{% endfor %}",
        "{{ a.split(',')[-1] }}{{ b.split() | join('_') }}{{ '-'.join([a, b]) }}",
        "{{ '-'.join(a) }}{{ a.partition('b') }}{{ [a, b].count('a') }}{{ [a, b] | sort | first }}",
        "{{ (a + b).replace('ab', '<end>') }}{{ ('<end>' ~ a) | trim }}{{ a | replace('a', b) }}",
        "{{ messages }}{{ '' ~ [a] }}{{ messages | tojson }}{{ '%s %r' % (a, b) }}{{ '{!r:>9}'.format(a) }}",
        "{{ {'key': 1}[a] }}{{ {'key': 2}.get(a, b) }}{{ {a: b} | tojson }}{{ a in {'key': 0} }}",
        "{{ [a, b] | unique | list | length }}{{ [a, b] | map('lower') | select('eq', 'b') | join }}",
        "{{ a | safe + b }}{{ a | escape }}{{ a | int }}{{ a is lower }}{{ a.startswith(('a', 'B')) }}{{ a * 2 }}",
        "{{ messages | map(attribute='content') | unique | list | length }}{{ 'a' in messages[1].values() }}",
        "{% set x %} {{ a }} {% endset %}{{ x | trim }}{% filter upper %}{{ b }}{% endfilter %}",
        "{% for m in messages %}{{ loop.changed(m.content) }}{% endfor %}{{ messages[0] == messages[1] }}",
        "{{ [[a], b] | join(',') }}{{ {'x': a, 'y': b} | dictsort(by='value') | first | first }}{{ [a, b] | join(a) }}",
    ],
)
def test_a_replay_equals_a_plain_rendering(source):
    names = "{% set a = messages[0].content %}{% set b = messages[1].content %}"
    template, rng = Template(names + source, Controls(["<end>"]), {}), random.Random(0)
    for texts in [("a", "a"), ("key", "b"), *((random_text(rng), random_text(rng)) for _ in range(120))]:
        messages = list(map(user, texts))
        assert unshield(template.render(template.context(messages, [], b""))) == template.render_plainly(messages, [])
    assert template.untraced == 0


@pytest.mark.parametrize("name", ["hazards", "qwen3", "qwen3_coder", "llama3_1", "gemma4", "moving_tools", "glm5_3"])
def test_real_templates_are_replayed_exactly_and_seldom_traced(name, monkeypatch):
    chat_format, rng, traces = format_for(name), random.Random(0), []
    template, traced = chat_format.template, chat_format.template._traced
    monkeypatch.setattr(template, "_traced", lambda *arguments: traces.append(1) or traced(*arguments))
    for _ in range(60):
        call = ToolCall("look_up", {"word": random_text(rng)}, "example01")
        turn = Reply(random_text(rng), [call], random_text(rng)).to_message()
        messages = [system("Be kind."), user("Go " + random_text(rng)), turn, call.result(random_text(rng))]
        context = chat_format.context(messages, TOOLS)
        assert unshield(template.render(context)) == template.render_plainly(context.messages, context.tools)
    assert len(traces) <= 15


def test_a_template_that_cannot_be_traced_is_rendered_plainly_and_text_stays_text():
    source = "{% for m in messages | sort(attribute='content') %}{{ m.content }}<end>{% endfor %}"
    template = Template(source, Controls(["<end>"]), {})
    markup = template.render(template.context([user("b<end>"), user("a")], [], b""))
    assert template.controls.split(markup) == ["a", "<end>", "b<end>", "<end>", ""]
    assert template.untraced == 1
