"""Logs a run to Weights & Biases: its settings and its metrics, and no key, address, command line or code."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from msgspec.structs import asdict

from tokengym.errors import UsageError
from tokengym.training.grpo.config import Config, Wandb
from tokengym.training.grpo.run_folder import RunFolder, lasting_settings

_SECRET = re.compile(r"(^|[._])(key|token|secret|password|headers|url)($|\.)", re.IGNORECASE)


@contextmanager
def logging_to_wandb(options: Wandb, config: Config, folder: RunFolder) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Start a W&B run, and yield the function that logs a line of metrics to it.

    W&B cannot delete the steps after the last checkpoint, so each launch starts a new W&B run in the same group.
    """
    import wandb

    settings = lasting_settings(config) | {"steps": config.steps}
    shown = {key: value for key, value in settings.items() if not (_SECRET.search(key) or "://" in f"{key}{value}")}
    if "://" in (config.env or ""):
        del shown["env"]  # what is left of it, the path, may hold a key
    names: dict[str, Any] = {"name": options.name or folder.path.name, "group": options.group or folder.path.name}
    try:
        # Its metadata would hold the command line, where an override may give a key.
        private = wandb.Settings(x_disable_meta=True, disable_git=True, save_code=False, console="off")
        run = wandb.init(**asdict(options) | names, dir=folder.path, config=shown, settings=private)
    except (wandb.Error, ValueError) as error:
        raise UsageError(f"Cannot log to Weights & Biases: {error} `wandb.mode=offline` needs no account.") from None
    with run:
        for phase in ("warm_start", "train", "validation"):
            run.define_metric(f"{phase}/*", step_metric=f"{phase}/step")
        yield lambda line: run.log(
            {f"{line['phase']}/{name}": value for name, value in line.items() if name != "phase" and value is not None}
        )
