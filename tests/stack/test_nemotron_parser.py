"""`nemotron_json` against Nemotron Nano v2's real template."""

from hypothesis import given, settings

from tests.parsers.round_trip import calls_for, render_turn
from tests.support.tokenizers import nemotron_template
from tokengym.environments.core.messages import Reply
from tokengym.sdk.parsers import FORMATS, parse_reply


@settings(max_examples=300)
@given(calls_for("nemotron_json", most=3))
def test_calls_survive_the_template(calls):
    template = nemotron_template()
    # The template drops the calls of a trailing turn, so results follow.
    results = [{"role": "tool", "content": "1"}, {"role": "tool", "content": "2"}]
    turn, rest = render_turn(template, calls, after=results).split("Assistant\n")[1].split("<SPECIAL_12>")
    assert parse_reply(turn, "nemotron_json") == Reply(calls=calls)
    assert parse_reply(f"Hm.\n</think>\n\n{turn}", "nemotron_json") == Reply(calls=calls, reasoning="Hm.")
    assert FORMATS["nemotron_json"].render_results(["1", "2"]) in rest
