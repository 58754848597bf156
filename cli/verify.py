"""`tokengym verify`: checks a file's logprobs against a model."""

from pathlib import Path
from typing import Annotated

import typer

from tokengym import sdk
from tokengym.cli.terminal import printable

_CAUSES = (
    "Large gaps mean tokens that are not the ones sampled, or other weights: after training, name the folder that "
    "sampled with --model. Gaps of about 0.01 to 0.3 throughout are what half precision gives, in the engine or "
    "here: raise --tolerance."
)


def verify(
    file: Annotated[Path, typer.Argument(help="A trajectory file.", show_default=False)],
    model: Annotated[str | None, typer.Option(help="The model's name or folder. Default: each record's own.")] = None,
    tolerance: Annotated[float, typer.Option(help="The largest gap between two logprobs that agree.")] = 1e-3,
    device: Annotated[str | None, typer.Option(help="Where to load the model. Default: CUDA, if there is one.")] = None,
    dtype: Annotated[
        str | None, typer.Option(help="The precision. Default: float32 on a CPU, else the checkpoint's.")
    ] = None,
) -> None:
    """Recompute a file's logprobs with a model, and name the first token that disagrees."""
    result = sdk.verify(file, model, tolerance=tolerance, device=device, dtype=dtype)
    print(printable(str(result)))
    if not result.ok:
        print(_CAUSES)
        raise typer.Exit(1)
