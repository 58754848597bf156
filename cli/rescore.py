"""`tokengym rescore`: scores a file's episodes again, and says what changed."""

import statistics
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from tokengym import sdk
from tokengym.cli.flags import Overwrite, env_options, flags_of, with_flags
from tokengym.cli.terminal import printable
from tokengym.sdk.options import RolloutOptions
from tokengym.sdk.records.output import Output

_ERRORS_SHOWN = 3
_OPTIONS = {"score_group", "env_api_key", "env_timeout", "concurrency"}


@with_flags("keywords", flags_of(RolloutOptions, without={*RolloutOptions.__struct_fields__} - _OPTIONS))
def rescore(
    keywords: dict[str, Any],
    file: Annotated[Path, typer.Argument(help="A trajectory file.", show_default=False)],
    out: Annotated[Path, typer.Option(help="The file to write, with the new rewards.", show_default=False)],
    env: Annotated[str | None, typer.Option(help="The environment: a name, module:Class or a URL.")] = None,
    env_option: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Replaces an option that the run had. Repeatable.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Score saved episodes again, with no sampling. Exits 1 if any that had a reward now has none."""
    if Output(out).has_content and not overwrite:  # refused now, since scoring may take long and cost money
        raise sdk.UsageError(f"{out} exists. Give another --out, or replace it with --overwrite.")
    before = sdk.load(file)
    after = sdk.rescore(before, env, env_options=env_options(env_option), **keywords)
    after.save(out, overwrite=True)
    pairs = list(zip(before, after, strict=True))
    both = [(old.reward, new.reward) for old, new in pairs if old.reward is not None and new.reward is not None]
    lost = Counter(new.error or "" for old, new in pairs if old.reward is not None and new.reward is None)
    print(f"{sum(old != new for old, new in both)} of {len(both)} rewards changed.")
    if both:
        print("Their mean was {:.3f}, and is now {:.3f}.".format(*map(statistics.fmean, zip(*both, strict=True))))
    if gained := sum(old.reward is None and new.reward is not None for old, new in pairs):
        print(f"{gained} episodes that were errors now have a reward.")
    if lost:
        print(f"{lost.total()} episodes that had a reward are now errors:")
    for error, count in lost.most_common(_ERRORS_SHOWN):
        print(printable(f"  ({count}x) {error}"))
    print(printable(f"Wrote {out}."))
    raise typer.Exit(1 if lost else 0)
