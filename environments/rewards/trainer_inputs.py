"""Builds the arguments that TRL and verl give their reward functions, in the form that those trainers give them."""

from typing import Any

from tokengym.environments.core.environment import Environment, progress_of
from tokengym.environments.core.images import image_of, is_image_part
from tokengym.environments.core.messages import DecodedReply, Message, Reply, Task, as_text, text_of
from tokengym.errors import EnvError


def trl_arguments(env: Environment, task: Task, opening: list[Message], played: list[Message]) -> dict[str, Any]:
    """Return TRL's arguments, each for a batch of one.

    TRL gives text for a prompt that is text, and else messages. It parses a reply only where there are tools.
    """
    has_tools = bool(getattr(env, "tools", list)())
    if has_tools:
        completion = [_with_pil_images(_with_parsed_arguments(message)) for message in played]
    else:
        completion = [
            {"role": message["role"], "content": decoded.get("text", _rebuilt(message))}
            for message, decoded in _with_decoded(env, played)
        ]
    completion = completion or [{"role": "assistant", "content": ""}]
    is_text = isinstance(task.get("prompt"), str) and len(opening) == 1 and not has_tools
    last_reply = next((message for message in reversed(completion) if message["role"] == "assistant"), {})
    return {
        "prompts": [text_of(opening[0].get("content")) if is_text else list(map(_with_pil_images, opening))],
        "completions": [last_reply.get("content", "") if is_text else completion],
        "completion_ids": [_sampled_ids(env)],
        "environments": [env],
        "trainer_state": None,
        "log_metric": lambda name, value: progress_of(env).scores.update({name: value}),
        "log_extra": lambda name, values: env.add_note(name, values[0]),
    }


def verl_arguments(env: Environment, task: Task, played: list[Message]) -> dict[str, Any]:
    """Return the arguments of verl's `compute_score` that are more than a column of the task."""
    # verl counts the prompt, each reply, and each round of results between two replies.
    replies = sum(message.get("role") == "assistant" for message in played)
    added = {"num_turns": 2 * max(replies, 1), "rollout_reward_scores": {}, "turn_scores": [], "tool_rewards": []}
    own = task.get("extra_info") or {}
    arguments = {"solution_str": _solution(env, played), "extra_info": own | added if isinstance(own, dict) else own}
    if isinstance(reward_model := task.get("reward_model"), dict) and reward_model.get("ground_truth") is not None:
        arguments["ground_truth"] = reward_model["ground_truth"]
    return arguments


def _solution(env: Environment, played: list[Message]) -> str:
    """Return all the text from the first reply to the end of the last one, with the results between them."""
    parts: list[str] = []
    results: list[str] = []
    for message, decoded in _with_decoded(env, played):
        if message.get("role") != "assistant":
            results.append(_rebuilt(message))
            continue
        if parts:
            parts.append(decoded.get("before", "\n".join(["", *results, ""])))
        parts.append(decoded.get("text", _rebuilt(message)))
        results = []
    return "".join(parts)


def _with_decoded(env: Environment, played: list[Message]) -> list[tuple[Message, DecodedReply]]:
    """Pair each message with what was decoded for it, which is nothing for the environment's own messages."""
    places = [index for index, message in enumerate(played) if message.get("role") == "assistant"]
    decoded = env.ending.decoded
    by_place = dict(zip(places, decoded, strict=True)) if len(decoded) == len(places) else {}
    return [(message, by_place.get(index, {})) for index, message in enumerate(played)]


def _rebuilt(message: Message) -> str:
    """Write a message that has no tokens, such as a hosted model's, in the tags that Qwen's models use.

    Reasoning that nothing follows is left open, so that a format reward does not pay for a reply that was cut off.
    """
    content = text_of(message.get("content"))
    if message.get("role") == "tool":
        return f"<tool_response>\n{content}\n</tool_response>"
    calls = [
        f"<tool_call>\n{as_text({'name': call.name, 'arguments': call.arguments})}\n</tool_call>"
        for call in Reply.from_message(message).calls
    ]
    answer = "\n".join(filter(None, [content, *calls]))
    if reasoning := message.get("reasoning_content"):
        return f"<think>\n{reasoning}\n</think>\n{answer}" if answer else f"<think>\n{reasoning}"
    return answer


def _with_parsed_arguments(message: Message) -> Message:
    """Give a reply's calls their arguments as dicts, as TRL does, where our messages hold JSON text."""
    if not message.get("tool_calls"):
        return message
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in Reply.from_message(message).calls
    ]
    return message | {"tool_calls": calls}


def _with_pil_images(message: Message) -> Message:
    """Give a message's images in transformers' shape, as TRL does."""
    if not isinstance(content := message.get("content"), list):
        return message
    parts = [{"type": "image", "image": image_of(part).to_pil()} if is_image_part(part) else part for part in content]
    return message | {"content": parts}


def _sampled_ids(env: Environment) -> "list[int] | _TokenCount":
    read = vars(env).get("_tokengym_sampled_ids")
    return read() if read else _TokenCount(env.ending.sampled_tokens)


class _TokenCount:
    """Stands for a completion's token IDs on a server, which is told only how many there are."""

    def __init__(self, count: int | None) -> None:
        self._count = count

    def __len__(self) -> int:
        if self._count is None:
            raise EnvError("This player gives no token counts, so `completion_ids` has no length.")
        return self._count

    def _refuse(self, *_: object) -> Any:
        raise EnvError(
            "Reward code sees no token IDs here, so `completion_ids` has only a length. "
            "It holds them when an exact policy plays the environment in process."
        )

    __getitem__ = __iter__ = __getattr__ = __eq__ = __add__ = __radd__ = __str__ = _refuse
