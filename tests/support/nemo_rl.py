"""Reads a Gym rollout as NeMo RL does."""

from tests.support.scripted_engine import ScriptedEngine, wordle_script
from tokengym.sdk.api import rollout
from tokengym.sdk.policy import Policy

REASONING = "The answer has five letters, so I will try another word.\n</think>\n\n"


def play_wordle(tokenizer, script=None, env_options=None, **policy_options):
    """A won game of six turns with reasoning on and odd token splits, and the engine's log of it."""
    engine = ScriptedEngine(tokenizer, script or wordle_script(reasoning=REASONING))
    policy = Policy(engine, tokenizer=tokenizer, thinking=True, **policy_options)
    return rollout("wordle", policy, [{"custom_target": "chump"}], seed=0, env_options=env_options)[0], engine.log


def assert_trains_on_the_log(exported, episode, log):
    """Every prompt extends all before it, and what NeMo RL would join is the record, with no token repeated."""
    items = [item for item in exported["response"]["output"] if item.get("generation_token_ids")]
    seen, mask = [], []
    for item in items:
        assert item["prompt_token_ids"][: len(seen)] == seen
        context, sampled = item["prompt_token_ids"][len(seen) :], item["generation_token_ids"]
        seen += context + sampled
        mask += [0] * len(context) + [1] * len(sampled)
    (segment,) = episode.segments
    assert seen == segment.token_ids[: len(seen)] and mask == segment.loss_mask[: len(seen)]
    assert sum(mask) == sum(segment.loss_mask)
    assert [(i["prompt_token_ids"], i["generation_token_ids"], i["generation_log_probs"]) for i in items] == [
        (request.prompt_ids, generation.token_ids, generation.logprobs) for request, generation in log
    ]
    return seen
