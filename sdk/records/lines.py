"""Reads a record's tree: which messages belong to which turn, and the line of turns that leads to each."""

from msgspec.structs import replace

from tokengym.environments.core.messages import Message, Tool
from tokengym.sdk.records.trajectory import Trajectory, Turn


def with_tree(episode: Trajectory) -> Trajectory:
    """The record, with `final` and each turn's `parent` and `messages`.

    A record from before those fields is one line, whose turns are its last assistant messages: any before them are
    examples in its opening. In a record that no run made, every assistant message is the model's.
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


def line_to(episode: Trajectory, number: int | None) -> list[int]:
    """The turns from the start of a conversation up to this one."""
    line: list[int] = []
    while number is not None and 0 <= number < (line[-1] if line else len(episode.turns)):
        line.append(number)
        number = episode.turns[number].parent
    return line[::-1]


def conversation(episode: Trajectory, line: list[int]) -> tuple[list[Message], list[Tool], dict[int, int]]:
    """A line's messages and tools, and the turn of each reply by the reply's index. Only the final line is answered."""
    messages: list[Message] = []
    replies = {}
    for number in line:
        messages += episode.turns[number].messages
        replies[len(messages) - 1] = number
    tools = episode.turns[line[0]].tools if line else None
    is_final = not line or line[-1] == episode.final
    return episode.messages if is_final else messages, episode.tools if tools is None else tools, replies


def opening_length(episode: Trajectory) -> int:
    """How many of the record's `messages` come before the model's first turn. Replies among them are examples."""
    episode = with_tree(episode)
    line = line_to(episode, episode.final)
    return len(episode.turns[line[0]].messages) - 1 if line else len(episode.messages)
