import json
from pathlib import Path
from typing import Annotated

import typer


def report(
    file: Annotated[Path, typer.Argument(help="A trajectory file.", show_default=False)],
    other: Annotated[Path | None, typer.Argument(help="A second one, to compare by task and by behaviour.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    win_metric: Annotated[
        str | None,
        typer.Option(help="The metric that is 1 for a win.", show_default="won, success, exact or correct"),
    ] = None,
) -> None:
    """Report a file's reward, wins, faults and costs, with 95% intervals, or compare two files."""
    import msgspec

    from tokengym.cli import report_tables
    from tokengym.sdk.report import summary as reports

    result = (
        reports.report(file, win_metric=win_metric)
        if other is None
        else reports.compare(file, other, win_metric=win_metric)
    )
    if as_json:
        # The standard encoder escapes everything but ASCII, so no text of a record can steer a terminal.
        print(json.dumps(msgspec.json.decode(msgspec.json.encode(result)), indent=2))
    else:
        report_tables.show(result, [str(path) for path in (file, other) if path])
