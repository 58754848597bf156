"""`tokengym serve`: runs the resource server."""

import os
from functools import partial
from typing import Annotated, Any

import typer
from msgspec.structs import asdict, replace

from tokengym.cli.flags import env_options, flags_of, with_flags
from tokengym.server.common import running
from tokengym.server.resources import application
from tokengym.server.resources.settings import Settings
from tokengym.server.resources.stores import check_workers


@with_flags("given", flags_of(Settings, without=["envs", "env_options"]))
def serve(
    given: dict[str, Any],
    envs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ENV]...", help="Names, module:Class or SCHEME:ID. Default: wordle."),
    ] = None,
    host: Annotated[str, typer.Option(envvar="TOKENGYM_HOST", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(envvar="TOKENGYM_PORT", min=0, max=65535, help="The port. 0 picks a free one.")
    ] = 8080,
    workers: Annotated[
        int,
        typer.Option(envvar="TOKENGYM_WORKERS", min=1, help="How many processes serve. Several need a shared --store."),
    ] = 1,
    env_option: Annotated[
        list[str] | None,
        typer.Option(metavar="[ENV.]KEY=VALUE", help="An option of the first environment, or of ENV. Repeatable."),
    ] = None,
) -> None:
    """Serve environments over HTTP, to tokengym, NeMo Gym, OpenEnv and MCP clients."""
    if envs:
        given["envs"] = envs
    settings = Settings(**asdict(Settings.from_environ()) | given)
    settings.env_options.update(env_options(env_option))
    check_workers(settings.store, workers)
    port = running.claim_port(host, port)
    running.show_logs(settings.log_level)
    settings = replace(settings, token=running.choose_token(host, settings.token, settings.no_token))
    app = application.lean_app(settings)  # also with workers, so that a mistake is reported once, here
    announce = partial(running.log.info, "Listening on %s, with the API at /docs.", running.base_url(host, port))
    sockets = {"ws": "auto", "ws_max_size": settings.max_body}  # for OpenEnv's clients
    if workers == 1:
        running.run(app, host, port, announce, workers=1, **sockets)
    else:
        os.environ.update(settings.to_environ())
        factory = "tokengym.server.resources.application:app_for_worker"
        # uvicorn would kill a worker that a busy machine keeps from answering for five seconds.
        running.run(
            factory, host, port, announce, workers=workers, factory=True, timeout_worker_healthcheck=60, **sockets
        )
