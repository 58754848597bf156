"""`tokengym serve`: the resource server."""

import os
from functools import partial
from typing import Annotated, Any

import typer

from tokengym.cli.pairs import env_options


def serve(
    envs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ENV]...", help="Names, module:Class or SCHEME:ID. The first (wordle) is at the root."),
    ] = None,
    host: Annotated[str, typer.Option(envvar="TOKENGYM_HOST", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(envvar="TOKENGYM_PORT", min=0, max=65535, help="0 picks a free one.")] = 8080,
    workers: Annotated[int, typer.Option(envvar="TOKENGYM_WORKERS", min=1, help="Several need a shared store.")] = 1,
    store: Annotated[str | None, typer.Option(help="memory (default), sqlite:///FILE or redis://HOST:PORT.")] = None,
    env_option: Annotated[
        list[str] | None,
        typer.Option(metavar="[ENV.]KEY=VALUE", help="An option of the first environment, or of ENV. Repeatable."),
    ] = None,
    token: Annotated[
        str | None, typer.Option(help="A bearer token to demand. TOKENGYM_TOKEN hides it from ps.")
    ] = None,
    no_token: Annotated[bool, typer.Option("--no-token", help="Make no token beyond loopback.")] = False,
    max_sessions: Annotated[int | None, typer.Option(help="Live sessions at most.", show_default="50,000")] = None,
    session_ttl: Annotated[float | None, typer.Option(help="Idle seconds to expiry.", show_default="3600")] = None,
    tool_timeout: Annotated[float | None, typer.Option(help="Seconds for one step.", show_default="120")] = None,
    max_body: Annotated[int | None, typer.Option(help="Bytes in a request.", show_default="16 MiB")] = None,
    gym_max_steps: Annotated[int | None, typer.Option(help="The max_steps of NeMo Gym's gymnasium_agent.")] = None,
    log_level: Annotated[str | None, typer.Option(help="debug logs each request.", show_default="info")] = None,
) -> None:
    """Serve environments over HTTP, to tokengym, NeMo Gym, OpenEnv and MCP clients."""
    from msgspec.structs import asdict, replace

    from tokengym.server.common import running
    from tokengym.server.resources import application
    from tokengym.server.resources.settings import Settings
    from tokengym.server.resources.stores import check_workers

    flags: dict[str, Any] = {
        "envs": envs or None,
        "store": store,
        "token": token,
        "no_token": no_token or None,
        "max_sessions": max_sessions,
        "session_ttl": session_ttl,
        "tool_timeout": tool_timeout,
        "max_body": max_body,
        "gym_max_steps": gym_max_steps,
        "log_level": log_level,
    }
    given = {name: value for name, value in flags.items() if value is not None}
    settings = Settings(**asdict(Settings.from_environ()) | given)
    settings.env_options.update(env_options(env_option))
    check_workers(settings.store, workers)
    port = running.claim_port(host, port)
    running.show_logs(settings.log_level)
    settings = replace(settings, token=running.choose_token(host, settings.token, settings.no_token))
    app = application.lean_app(settings)  # also with workers, so that a mistake is reported once, here
    announce = partial(running.log.info, "Listening on %s, with the API at /docs.", running.base_url(host, port))
    sockets = {"ws": "auto", "ws_max_size": settings.max_body}  # for OpenEnv's clients
    sockets["http"] = "tokengym.server.resources.shortcut:ShortcutProtocol"
    if workers == 1:
        running.run(app, host, port, announce, workers=1, **sockets)
    else:
        os.environ.update(settings.to_environ())
        factory = "tokengym.server.resources.application:app_for_worker"
        # uvicorn would kill a worker that a busy machine keeps from answering for five seconds.
        running.run(
            factory, host, port, announce, workers=workers, factory=True, timeout_worker_healthcheck=60, **sockets
        )
