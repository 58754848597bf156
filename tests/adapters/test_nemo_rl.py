import json

import pytest

from tests.support.nemo_rl import REASONING, assert_trains_on_the_log, play_wordle
from tests.support.scripted_engine import GUESSES, call_text, wordle_script
from tests.support.tokenizers import hazard_tokenizer
from tokengym.environments.core.images import Image
from tokengym.environments.core.responses_api import chat_messages
from tokengym.errors import EngineError, UsageError
from tokengym.sdk.api import rollout
from tokengym.sdk.policy import Policy
from tokengym.sdk.types import KeptSets, PromptImage, Span
from tokengym.training.nemo_rl import to_gym_rollout


@pytest.mark.parametrize("examples", [False, True])
def test_a_game_with_reasoning_is_contiguous_and_keeps_its_messages(examples):
    episode, log = play_wordle(hazard_tokenizer(), env_options={"examples": examples})
    exported = json.loads(json.dumps(to_gym_rollout(episode)))
    text = hazard_tokenizer().decode(assert_trains_on_the_log(exported, episode, log))
    output = exported["response"]["output"]
    assert text.count(REASONING) == 6
    assert [item["type"] for item in output] == ["reasoning", "function_call", "function_call_output"] * 6
    assert chat_messages(exported["responses_create_params"]["input"] + output) == episode.messages
    assert (exported["reward"], exported["won"], exported["custom_target"]) == (episode.reward, 1.0, "chump")
    assert exported["mask_sample"] is exported["instance_config"]["mask_sample"] is False


def test_tokens_forced_by_a_thinking_budget_are_context():
    script = [text for guess in GUESSES for text in ("so " * 40, call_text("submit_guess", guess=guess))]
    episode, log = play_wordle(hazard_tokenizer(), script, thinking_budget=8)
    assert len(log) == 12
    assert_trains_on_the_log(to_gym_rollout(episode), episode, log)


def test_a_turn_that_two_weight_versions_sampled_is_one_generation():
    episode, log = play_wordle(hazard_tokenizer())
    (span,) = episode.turns[0].spans
    episode.turns[0].spans = [Span(0, span.start, span.start + 2, "1"), Span(0, span.start + 2, span.end, "2")]
    assert_trains_on_the_log(to_gym_rollout(episode), episode, log)


def test_images_and_kept_sets_are_refused_since_the_form_has_no_place_for_them():
    episode, _ = play_wordle(hazard_tokenizer())
    episode.turns[0].kept = KeptSets.of([[1]])
    with pytest.raises(UsageError, match="which tokens those kept"):
        to_gym_rollout(episode)
    episode.images = [[PromptImage(Image("data:", "0", 1, 1), 1, 2)]]
    with pytest.raises(UsageError, match="has images"):
        to_gym_rollout(episode)


def test_an_error_is_refused_or_masked_in_both_places():
    episode, log = play_wordle(hazard_tokenizer(), [*wordle_script(reasoning=REASONING)[:2], EngineError("boom")])
    with pytest.raises(UsageError, match="baseline"):
        to_gym_rollout(episode)
    exported = to_gym_rollout(episode, mask_errors=True)
    assert exported["mask_sample"] is exported["instance_config"]["mask_sample"] is True
    assert exported["failure_reason"] == "boom"
    assert_trains_on_the_log(exported, episode, log)


def test_what_would_break_the_rule_is_refused():
    with pytest.raises(UsageError, match="6 segments"):
        to_gym_rollout(play_wordle(hazard_tokenizer(), history="template")[0])
    with pytest.raises(UsageError, match="no exact sampled tokens"):
        to_gym_rollout(rollout("wordle", Policy.solver())[0])
