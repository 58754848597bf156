"""Continues a file's run, so that it ends with each episode exactly once. A changed run is refused, untouched."""

from collections import Counter
from collections.abc import Iterable

import msgspec

from tokengym.environments.runtime.credentials import Credentials
from tokengym.errors import UsageError
from tokengym.sdk.episodes.episode import Players
from tokengym.sdk.records.files import encode
from tokengym.sdk.records.output import Output
from tokengym.sdk.records.trajectory import RunSettings


def resume(output: Output, run_id: str, players: Players, task_ids: Iterable[str]) -> set[tuple[int, int]]:
    """Drop the file's errors and whatever is not whole, and give the (group, sample) pairs that are left."""
    # As a file would hold them.
    runs = {seat: msgspec.json.decode(encode(player.settings), type=RunSettings) for seat, player in players.items()}
    places: dict[tuple[int, int], dict[str | None, range]] = {}
    earlier_ids = {}
    for place, line in output.episodes():
        if line.main_run_id != run_id:
            raise UsageError(f"Cannot resume {output.path}: it holds more than one run.")
        if line.run != (run := runs.get(line.seat, runs[None])) and (changes := _changes(line.run, run)):
            raise UsageError(f"Cannot resume {output.path} with changed settings: {changes}.")
        earlier_ids[line.group] = line.task_id
        if line.stop_reason != "error":
            places.setdefault((line.group, line.sample), {}).setdefault(line.seat, place)
    for group, task_id in enumerate(task_ids):
        if earlier_ids.get(group, task_id) != task_id:
            raise UsageError(f"Cannot resume {output.path}: task {group + 1} or its environment has changed.")
    kept = {episode for episode, seats in places.items() if None in seats}  # the main seat is written last
    if runs[None].score_group:  # its rewards mean something only beside each other
        sizes = Counter(group for group, _ in kept)
        kept = {(group, sample) for group, sample in kept if sizes[group] == runs[None].group_size}
    output.keep_only(sorted((place for episode in kept for place in places[episode].values()), key=lambda p: p.start))
    return kept


def _changes(old: RunSettings, new: RunSettings) -> str:
    old = msgspec.structs.replace(old, env_options=Credentials(old.env_options).options)  # older files hold them
    return "; ".join(
        f"{name} was {getattr(old, name)!r} and is now {getattr(new, name)!r}"
        for name in new.__struct_fields__
        # An agent's own sampling values may show the engine's mode in one episode and not in the next.
        if getattr(old, name) != getattr(new, name) and not (name == "logprob_mode" and new.agent)
    )
