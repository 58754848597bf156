"""Describes an episode for the page to draw: its tree of turns, and one branch's conversation and Wordle board."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from tokengym.environments.core.messages import Message, as_text
from tokengym.errors import UsageError
from tokengym.sdk.records.branches import branch_to, conversation, with_tree
from tokengym.sdk.records.search import Search
from tokengym.sdk.records.trajectory import Trajectory, Turn
from tokengym.sdk.records.transcript import IMAGE_URL, TranscriptPart, entries, faults_of, parts_of, readable

_EXCERPT_LENGTH = 120
_SHOWN = ("env", "run_id", "task_id", "error", "on_policy", "metrics", "notes", "run")
_SHOWN_OF_A_TURN = (
    *("spans", "reward", "engine_seconds", "cached_tokens", "train", "sampling", "max_tokens", "stop"),
    *("untrained_tokens", "untrained_spans"),
)


def describe(episode: Trajectory, through: int | None = None, search: Search | None = None) -> dict[str, Any]:
    """Describe the branch that goes `through` a turn. By default it is the final one, unless only others match."""
    episode = with_tree(episode)
    final_branch = branch_to(episode, episode.final)
    matching = [match.turn for match in search.matches(episode)] if search else []
    if through is None and matching and set(matching).isdisjoint(final_branch):
        through = matching[0]
    branch = final_branch if through is None or through in final_branch else _branch(episode, through)
    shown, images = list(entries(episode, branch)), images_of(episode)
    first_turn = next((index for index, entry in enumerate(shown) if entry.is_reply), len(shown))
    messages, tools, _ = conversation(episode, branch)
    is_whole_game = branch == final_branch or sum(turn.parent is None for turn in episode.turns) > 1

    def part(each: TranscriptPart) -> dict[str, Any]:
        if each.kind == "image":
            return {"kind": "image", "image": images.get(each.text)}
        return each._asdict() | {"matches": bool(search and search.spelling_in(each))}

    return {name: getattr(episode, name) for name in _SHOWN} | {
        "turns": [_node(number, turn) | {"matches": number in matching} for number, turn in enumerate(episode.turns)],
        "untrained": _why_untrained(episode),
        # As text, since a page would round a large number.
        "task_texts": {name: readable(value) for name, value in episode.task.items()},
        "task_images": [images[url] for url in _task_images(episode)],
        "run_texts": {name: readable(value) for name, value in msgspec.to_builtins(episode.run).items()},
        "line": branch,
        "final_line": final_branch,
        "tools": tools,
        "messages": [
            {"role": entry.role, "turn": entry.turn if entry.is_reply else None, "parts": [*map(part, entry.parts)]}
            for entry in shown
        ],
        "first_turn": first_turn,
        "board": _game_board(episode) if is_whole_game else list(_board(messages[first_turn:])),
        "board_is_of_branch": not is_whole_game,
    }


def images_of(episode: Trajectory) -> dict[str, int]:
    """Number the data URLs of an episode's images. The page asks for each by its number, and never sees base64."""
    parts = (part for entry in entries(with_tree(episode)) for part in entry.parts)
    shown = dict.fromkeys(part.text for part in parts if part.kind == "image")
    urls = dict.fromkeys([*_task_images(episode), *(url for url in shown if url.startswith("data:image/"))])
    return {url: number for number, url in enumerate(urls)}


def _task_images(episode: Trajectory) -> list[str]:
    return list(dict.fromkeys(found[0] for found in IMAGE_URL.finditer(as_text(episode.task))))


def _why_untrained(episode: Trajectory) -> str | None:
    """Say why `to_torch` leaves out the whole record, if it does."""
    if episode.reward is None:
        return "the episode ended in an error"
    return "another policy plays this seat" if episode.seat in episode.run.seats else None


def _branch(episode: Trajectory, through: int) -> list[int]:
    """Return the branch that leads to turn `through`, and then follows the first child of each turn."""
    if not (branch := branch_to(episode, through)):
        raise UsageError(f"This episode has no turn {through + 1}.")
    for number in range(through + 1, len(episode.turns)):
        if episode.turns[number].parent == branch[-1]:
            branch.append(number)
    return branch


def _node(number: int, turn: Turn) -> dict[str, Any]:
    parts = [part for reply in turn.messages[-1:] for part in parts_of(reply, "said") if part.kind in ("text", "call")]
    return {name: getattr(turn, name) for name in _SHOWN_OF_A_TURN} | {
        "parent": turn.parent if turn.parent is not None and 0 <= turn.parent < number else None,
        "sampled": sum(span.end - span.start for span in turn.spans),
        "excerpt": " ".join(f"{part.tool} {part.text}".strip() for part in parts)[:_EXCERPT_LENGTH],
        "faults": faults_of(turn),
    }


def _game_board(episode: Trajectory) -> list[dict[str, str | None]]:
    """Return all the guesses that the environment was sent, of which an agent's last context may hold only some."""
    if episode.replay and episode.replay.steps:
        return [row for each in episode.replay.steps for row in _board([each.reply.to_message(), *each.step.messages])]
    # A record with no replay has the guesses in its conversations. A result says its turn, so an equal one is a copy.
    parents = {turn.parent for turn in episode.turns}
    roots = {branch_to(episode, end)[0]: end for end in range(len(episode.turns)) if end not in parents}
    roots |= dict.fromkeys(branch_to(episode, episode.final)[:1], episode.final or 0)
    examples = list(_board(episode.turns[0].messages[:-1])) if episode.turns else []
    branches = [list(_board(conversation(episode, branch_to(episode, end))[0])) for _, end in sorted(roots.items())]
    rows = branches[0][len(examples) :] if branches else []
    for branch in branches[1:]:
        rows += [row for row in branch if row not in rows and row not in examples]
    return rows


def _board(messages: list[Message]) -> Iterator[dict[str, str | None]]:
    """Yield each `submit_guess` with its marks, or with why it was refused."""
    waiting: list[dict[str, Any]] = []
    for message in messages:
        if message.get("role") == "assistant":
            waiting = [_object(call) for call in message.get("tool_calls") or ()]
        elif message.get("role") == "tool" and waiting:
            call = next((call for call in waiting if call.get("id") == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            function = _object(call.get("function", call))
            said = "".join(part.text for part in parts_of(message, "returned") if part.kind == "text")
            guess, result = _object(function.get("arguments")).get("guess"), _object(said)
            if function.get("name") == "submit_guess" and isinstance(guess, str) and "feedback" in result:
                marks = as_text(result["feedback"])
                valid = re.fullmatch("[GY_]+", marks)
                error = None if valid else as_text(result.get("error") or "Refused.")
                yield {"guess": guess.strip(), "marks": marks if valid else None, "error": error, "result": said}


def _object(value: object) -> dict[str, Any]:
    try:
        value = msgspec.json.decode(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
