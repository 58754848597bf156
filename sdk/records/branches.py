"""Reads a record's tree of turns. A branch is the list of turns that leads from an opening to one turn."""

from msgspec.structs import replace

from tokengym.environments.core.messages import Message, Tool
from tokengym.sdk.records.trajectory import Trajectory, Turn


def with_tree(episode: Trajectory) -> Trajectory:
    """Return the record with `final`, and each turn's `parent` and `messages`, filled in if it lacks them.

    A record from before those fields existed has a single branch. Its turns are its last assistant messages, and any
    earlier ones are examples in its opening. In a record that no run made, every assistant message is the model's.
    """
    if episode.final is not None:
        return episode
    ends = [index + 1 for index, message in enumerate(episode.messages) if message.get("role") == "assistant"]
    given = episode.turns or ([] if episode.run.engine else [Turn() for _ in ends])
    # An older gateway's record may have turns from before an edit, whose messages are gone.
    lost, ends = max(len(given) - len(ends), 0), ends[max(len(ends) - len(given), 0) :]
    turns = given[:lost]
    for turn, start, end in zip(given[lost:], [0, *ends], ends, strict=False):
        turns.append(replace(turn, parent=len(turns) - 1 if start else None, messages=episode.messages[start:end]))
    return replace(episode, turns=turns, final=len(turns) - 1 if ends else None)


def branch_to(episode: Trajectory, number: int | None) -> list[int]:
    """Return the indices of the turns from the start of a conversation up to turn `number`."""
    branch: list[int] = []
    while number is not None and 0 <= number < (branch[-1] if branch else len(episode.turns)):
        branch.append(number)
        number = episode.turns[number].parent
    return branch[::-1]


def conversation(episode: Trajectory, branch: list[int]) -> tuple[list[Message], list[Tool], dict[int, int]]:
    """Return a branch's messages, its tools, and a map from each reply's index among the messages to its turn.

    Only the final branch ends with the environment's answer to its last reply.
    """
    messages: list[Message] = []
    replies = {}
    for number in branch:
        messages += episode.turns[number].messages
        replies[len(messages) - 1] = number
    tools = episode.turns[branch[0]].tools if branch else None
    is_final = not branch or branch[-1] == episode.final
    return episode.messages if is_final else messages, episode.tools if tools is None else tools, replies


def opening_length(episode: Trajectory) -> int:
    """Count the record's `messages` that come before the model's first turn. Replies among them are examples."""
    episode = with_tree(episode)
    branch = branch_to(episode, episode.final)
    return len(episode.turns[branch[0]].messages) - 1 if branch else len(episode.messages)
