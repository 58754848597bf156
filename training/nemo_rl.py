"""Exports an episode as the NeMo Gym rollout that NeMo RL trains on.

Each generation's prompt begins with every token before it, as NeMo RL asserts, and each sampled token appears once.
"""

from typing import Any

from tokengym.environments.core.messages import Message
from tokengym.environments.core.responses_api import response_items, response_params
from tokengym.errors import UsageError
from tokengym.sdk.records.branches import branch_to, conversation, with_tree
from tokengym.sdk.records.trajectory import Segment, Trajectory, Turn

__all__ = ["to_gym_rollout"]

Item = dict[str, Any]


def to_gym_rollout(episode: Trajectory, *, mask_errors: bool = False) -> dict[str, Any]:
    """Return an episode as a NeMo Gym rollout, ready for `json.dumps`.

    Each turn holds its whole prompt, so the size grows quadratically with the turns.

    This form needs a number for a reward, so an episode that ended in an error is refused. With `mask_errors` it gets
    reward 0 and `mask_sample`, for a consumer that keeps masked samples out of its baselines.
    """
    segment = _only_segment(episode, mask_errors)
    episode = with_tree(episode)
    trained = [number for number, turn in enumerate(episode.turns) if turn.spans]
    line = branch_to(episode, episode.final)
    messages, tools, replies = conversation(
        episode, line if set(trained) <= set(line) else branch_to(episode, trained[-1])
    )
    if not trained or not set(trained) <= set(replies.values()) or -1 in replies:
        raise UsageError(f"{_name(episode)} lacks the turns and messages that say where each generation lies.")
    prefix = f"{episode.run_id}-{episode.group}-{episode.sample}"
    params = response_params(messages[: min(replies)], tools)
    output: list[Item] = []
    for index in range(min(replies), len(messages)):
        generations = _generations(segment, episode.turns[replies[index]]) if index in replies else []
        output += _items(messages[index], f"{prefix}-{index}", generations)
    failed = episode.reward is None
    # NeMo RL logs only the numbers at the top level.
    return {
        **episode.task,
        **episode.metrics,
        "responses_create_params": params,
        "response": {
            "id": f"resp_{prefix}",
            "object": "response",
            "created_at": 0,
            "model": episode.run.model or "",
            "output": output,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": params["tools"],
        },
        "reward": episode.reward or 0.0,
        "mask_sample": failed,
        "instance_config": {"mask_sample": failed},  # Gym reads the one above, and NeMo RL this one.
        "failure_reason": episode.error,
    }


def _only_segment(episode: Trajectory, mask_errors: bool) -> Segment:
    if episode.reward is None and not mask_errors:
        raise UsageError(
            f"{_name(episode)} ended in an error ({episode.error}), and a reward of 0 would enter its group's "
            "baseline. Leave it out, or pass mask_errors=True."
        )
    segments = [segment for segment in episode.segments if any(segment.loss_mask)]
    if not (episode.on_policy and segments):
        raise UsageError(f"{_name(episode)} holds no exact sampled tokens, and NeMo RL trains on nothing else.")
    if any(episode.images):
        raise UsageError(f"{_name(episode)} has images, and this form would give NeMo RL only their tokens.")
    if any(turn.kept for turn in episode.turns):
        raise UsageError(
            f"{_name(episode)} was sampled with top_p, top_k or a schema, and this form cannot tell NeMo RL which "
            "tokens those kept. Sample without them."
        )
    if len(segments) > 1:
        raise UsageError(
            f"{_name(episode)} has {len(segments)} segments, and NeMo RL needs each prompt to extend the last. "
            'Play it with history="append", and with no branch or further conversation.'
        )
    return segments[0]


def _name(episode: Trajectory) -> str:
    return f"The episode of group {episode.group}, sample {episode.sample}"


def _generations(segment: Segment, turn: Turn) -> list[Item]:
    """Return the turn's generation, or two of them if a thinking budget put untrained tokens in the middle."""
    stretches: list[list[int]] = []
    for span in turn.spans:
        if stretches and stretches[-1][1] == span.start:
            stretches[-1][1] = span.end
        else:
            stretches.append([span.start, span.end])
    return [
        {
            "prompt_token_ids": segment.token_ids[:start],
            "generation_token_ids": segment.token_ids[start:end],
            "generation_log_probs": segment.logprobs[start:end],
        }
        for start, end in stretches
    ]


def _items(message: Message, label: str, generations: list[Item]) -> list[Item]:
    """Return a message as Responses items, with its generations attached.

    The last generation goes on the last item. One that a thinking budget cut short goes on the reasoning item.
    """
    items = response_items(message, label)
    if len(generations) > 1:
        if items[0]["type"] != "reasoning":
            items.insert(0, {"type": "reasoning", "id": f"rs_{label}", "summary": []})
        items[0] |= generations[0]
    if generations:
        items[-1] |= generations[-1]
    return items
