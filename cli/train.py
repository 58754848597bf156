"""`tokengym train`: trains a model from a YAML file, or only checks that file."""

import os
import signal
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from tokengym.cli.doctor import print_findings
from tokengym.errors import TokengymError, require_extra


def train(
    config: Annotated[Path, typer.Argument(help="A YAML file, such as examples/wordle_tiny.yaml.")],
    out: Annotated[Path, typer.Option(help="The folder for the model, checkpoints, metrics and curve.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Keys of the config to replace, such as seed=7."),
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the last checkpoint in --out.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the config, reward, template, engine and memory, and stop.")
    ] = False,
) -> None:
    """Train a model with GRPO or a related objective, from a teacher, or on conversations."""
    require_extra("train", "torch", "accelerate", "peft", "tensorboard", "matplotlib")
    from tokengym.training.grpo.config_file import load_config
    from tokengym.training.grpo.games import Games

    started = time.monotonic()
    settings = load_config(config, overrides or ())
    if settings.wandb:
        require_extra("wandb", "wandb")
    Games(settings)  # refuses a wrong environment or task file before the seconds that torch takes to load

    import transformers

    from tokengym.training.grpo import loop
    from tokengym.training.grpo.run_folder import RunFolder

    transformers.logging.disable_progress_bar()
    is_main = os.environ.get("RANK", "0") == "0"
    if dry_run:
        from tokengym.training.grpo.dry_run import rehearse

        if is_main:
            print_findings(rehearse(settings, out, resume))
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's stop cleans up as Ctrl-C does
    try:
        problem = loop.train(settings, out, resume=resume)
    except KeyboardInterrupt:
        if is_main:
            print(f"Interrupted. {RunFolder(out).describe_progress()}", file=sys.stderr)
        raise typer.Exit(130) from None
    if is_main:
        print(f"Took {time.monotonic() - started:.0f} s, and {time.process_time():.0f} s of CPU.", file=sys.stderr)
    if problem:
        raise TokengymError(problem)
