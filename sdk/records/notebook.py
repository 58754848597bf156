"""Shows a batch or an episode in a notebook, and turns a batch into a pandas table."""

import html
import importlib.util
import re
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

from tokengym.errors import UsageError
from tokengym.sdk.records.branches import branch_to, with_tree
from tokengym.sdk.records.trajectory import Trajectory, held_segments
from tokengym.sdk.records.transcript import IMAGE_URL, TranscriptEntry, TranscriptPart, entries, faults_of, readable

if TYPE_CHECKING:
    import pandas

_ROWS_SHOWN = 10
_MESSAGES_SHOWN = 24
_FAULTS_SHOWN = 8
_CHARACTERS_SHOWN = 600
_COLUMNS = (
    *("run_id", "env", "task_id", "group", "sample", "seat", "reward", "advantage", "stop_reason", "error"),
    *("turns", "calls", "malformed_calls", "tokens", "sampled_tokens", "last_reply"),
)
# Jupyter would otherwise typeset whatever a model wrote between two dollar signs.
_FRAME = '<div class="tex2jax_ignore mathjax_ignore" style="text-align:left">{}</div>'
_TEXT = '<div style="white-space:pre-wrap;overflow-wrap:anywhere;{}">{}</div>'
_STYLES = {"text": "", "reasoning": "font-style:italic;opacity:.75", "call": "font-family:monospace"}
_CONTROL_CODES = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def episode_repr(episode: Trajectory) -> str:
    """Describe an episode in one line."""
    return f"<Trajectory of {_summary(episode)}>"


def episode_html(episode: Trajectory) -> str:
    """Show an episode's final conversation. Its opening, its long texts and the middle of a long one are folded away.

    The first few replies with a fault stay visible, with their answers. A fold says how many more it hides.
    """
    episode = with_tree(episode)
    branch = branch_to(episode, episode.final)
    shown = list(entries(episode, branch))
    first = next((index for index, entry in enumerate(shown) if entry.is_reply), len(shown))
    messages = [_message(entry, episode) for entry in shown]
    start, half = max(first - 1, 0), _MESSAGES_SHOWN // 2
    earlier, played, middle = messages[:start], [], range(start + half, len(shown) - half)
    faulty = [index for index in middle if _faults(shown[index], episode)]
    hidden = set(middle) - {index + after for index in faulty[:_FAULTS_SHOWN] for after in (0, 1)}
    for is_hidden, indices in groupby(range(start, len(shown)), hidden.__contains__):
        run = {index: messages[index] for index in indices}
        faults = f", ⚠ {count} with a fault" if (count := len(run.keys() & faulty)) else ""
        text = "".join(run.values())
        played.append(_folded(f"{len(run)} more messages{faults}", text) if is_hidden and len(run) > 1 else text)
    others = len(episode.turns) - len(branch)
    blocks = [
        f"<b>{_escape(_summary(episode))}</b>",
        _TEXT.format("", _escape(readable(episode.task)[:_CHARACTERS_SHOWN])),
        _folded("Earlier messages of the opening", "".join(earlier)) if earlier else "",
        *played,
        f"<i>Turns in other branches: {others}.</i>" if others else "",
        _TEXT.format("", "⚠ " + _escape(episode.error)) if episode.error else "",
    ]
    return _FRAME.format("".join(blocks))


def batch_html(episodes: Sequence[Trajectory], title: str) -> str:
    """Show a batch's first episodes as a table."""
    names = "group", "sample", "seat", "task", "reward", "stop_reason", "turns", "last_reply"
    rows = [_row(episode) | {"task": readable(episode.task)} for episode in episodes[:_ROWS_SHOWN]]
    columns = [name for name in names if any(row[name] is not None for row in rows)]
    head = "".join(f"<th>{name}</th>" for name in ["", *columns])
    body = "".join(
        f"<tr><th>{index}</th>{''.join(f'<td>{_cell(row[name])}</td>' for name in columns)}</tr>"
        for index, row in enumerate(rows)
    )
    more = f"and {len(episodes) - len(rows):,} more" if len(episodes) > len(rows) else ""
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    return _FRAME.format(f"<b>{_escape(title.strip('<>'))}</b>{table}{more}")


def data_frame(episodes: Sequence[Trajectory], advantages: Sequence[float | None]) -> "pandas.DataFrame":
    """Make a row for each episode. Each field of its task, metrics and notes gets a column such as `metrics.won`."""
    if importlib.util.find_spec("pandas") is None:
        raise UsageError("This needs pandas. Install it with `pip install pandas`.")
    import pandas

    rows = []
    for episode, advantage in zip(episodes, advantages, strict=True):
        row = _row(episode) | {"advantage": advantage}
        for kind in "task", "metrics", "notes":
            row |= {f"{kind}.{name}": _without_images(value) for name, value in getattr(episode, kind).items()}
        rows.append(row)
    columns = dict.fromkeys([*_COLUMNS, *(name for row in rows for name in row)])
    return pandas.DataFrame(rows, columns=list(columns)).astype({"reward": float, "advantage": float})


def _row(episode: Trajectory) -> dict[str, Any]:
    episode = with_tree(episode)
    replies = {entry.turn: entry.parts for entry in entries(episode) if entry.is_reply}
    masks = [segment.loss_mask for segment in held_segments(episode)]
    last = [_text(part) for part in replies.get(episode.final, ()) if part.kind in ("text", "call")]
    return {name: getattr(episode, name, None) for name in _COLUMNS} | {
        "turns": len(episode.turns),
        "calls": sum(part.kind == "call" for parts in replies.values() for part in parts),
        "malformed_calls": sum(turn.malformed_calls for turn in episode.turns),
        "tokens": sum(map(len, masks)),
        "sampled_tokens": sum(map(sum, masks)),
        "last_reply": " ".join(last),
    }


def _without_images(value: object) -> object:
    return text if "[image]" in (text := readable(value)) else value


def _summary(episode: Trajectory) -> str:
    seat = f", seat {episode.seat}" if episode.seat else ""
    reward = "no reward" if episode.reward is None else f"reward {episode.reward:.4g}"
    turns = len(with_tree(episode).turns)
    return (
        f"{episode.env}, group {episode.group}, sample {episode.sample}{seat}: "
        f"{reward}, {episode.stop_reason} after {turns} turn{'' if turns == 1 else 's'}"
    )


def _cell(value: object) -> str:
    text = "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
    return _escape(text if len(text) <= 60 else text[:59] + "…")


def _message(entry: TranscriptEntry, episode: Trajectory) -> str:
    label, colour = entry.role, "#8888"
    if entry.is_reply and entry.turn is not None:
        label, colour = f"{entry.role}, turn {entry.turn + 1}{_faults(entry, episode)}", "#4a7fe0"
    body = "".join(_part(part, entry.is_reply and part.place == "prompt") for part in entry.parts)
    style = f"border-left:3px solid {colour};margin:.4em 0;padding-left:.6em"
    return f'<div style="{style}"><small>{_escape(label)}</small>{body}</div>'


def _faults(entry: TranscriptEntry, episode: Trajectory) -> str:
    faults = faults_of(episode.turns[entry.turn]) if entry.is_reply and entry.turn is not None else []
    return "".join(f" ⚠ {fault}" for fault in faults)


def _part(part: TranscriptPart, is_prefill: bool) -> str:
    if part.kind == "image":
        is_safe = IMAGE_URL.fullmatch(part.text)
        return f'<img src="{part.text}" alt="image" style="max-height:16em;max-width:100%">' if is_safe else "[image]"
    text, style = _text(part), _STYLES[part.kind]
    start, rest = text[:_CHARACTERS_SHOWN], text[_CHARACTERS_SHOWN:]
    shown = _TEXT.format(style, ("<small>prefill</small> " if is_prefill else "") + _escape(start))
    return shown + (_folded(f"{len(rest):,} more characters", _TEXT.format(style, _escape(rest))) if rest else "")


def _text(part: TranscriptPart) -> str:
    return f"{part.tool} {part.text}" if part.kind == "call" else part.text


def _escape(text: str) -> str:
    """Escape markup, and spell out control codes, which would be invisible or would reorder the text around them."""
    return html.escape(_CONTROL_CODES.sub(lambda found: f"\\u{ord(found[0]):04x}", text))


def _folded(summary: str, content: str) -> str:
    return f"<details><summary>{summary}</summary>{content}</details>"
