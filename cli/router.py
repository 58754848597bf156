"""`tokengym router`: runs a router in front of some inference servers, until it is stopped."""

import signal
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from tokengym.cli.flags import flags_of, with_flags
from tokengym.environments.tasks.text_files import read_text
from tokengym.errors import UsageError
from tokengym.sdk.engines.routers.config import BACKENDS, RouterConfig
from tokengym.sdk.engines.routers.launch import RouterProcess
from tokengym.sdk.keywords import read_options


@with_flags("given", flags_of(RouterConfig, without=["enabled", "worker_urls", "extra_args"]))
def router(
    given: dict[str, Any],
    worker_urls: Annotated[list[str] | None, typer.Argument(help="The workers' URLs.", show_default=False)] = None,
    worker: Annotated[list[str] | None, typer.Option("--worker", "--worker-urls", hidden=True)] = None,
    config: Annotated[Path | None, typer.Option(help="A YAML or JSON file with a `router` block.")] = None,
    api_key: Annotated[
        str | None, typer.Option(help="The key that the workers require.", envvar="TOKENGYM_ENGINE_API_KEY")
    ] = None,
) -> None:
    """Run vLLM Router or SMG on loopback. Prints its URL once every worker is ready."""
    if worker or worker_urls:
        given["worker_urls"] = [*(worker or ()), *(worker_urls or ())]
    settings = read_options(RouterConfig, (_read_block(config) if config else {}) | given)
    if not settings.enabled:
        raise UsageError(f"The router in {config} is not enabled.")
    for stop in signal.SIGINT, signal.SIGTERM:
        signal.signal(stop, signal.default_int_handler)
    try:
        with RouterProcess(settings, api_key) as process:
            print(process.url, flush=True)
            title, header = BACKENDS[settings.backend].title, BACKENDS[settings.backend].affinity_header
            typer.echo(f"{title} is ready. Workers: {len(settings.workers)}. Affinity header: {header}.", err=True)
            process.wait()
    except KeyboardInterrupt:
        return


def _read_block(path: Path) -> dict[str, Any]:
    try:
        document = yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {error}") from None
    if not (isinstance(document, dict) and isinstance(block := document.get("router"), dict)):
        raise UsageError(f"{path} has no `router` block, such as `router: {{backend: smg, worker_urls: [URL]}}`.")
    return block
