"""`tokengym gateway`: OpenAI's and Anthropic's chat APIs before a token engine."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tokengym.cli.policy_options import PolicyFlags, with_policy_flags


@with_policy_flags
def gateway(
    flags: PolicyFlags,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8090,
    out: Annotated[Path | None, typer.Option(help="A trajectory file to append each finished episode to.")] = None,
    token: Annotated[
        str | None, typer.Option(envvar="TOKENGYM_GATEWAY_TOKEN", help="An API key to demand of agents.")
    ] = None,
    no_token: Annotated[bool, typer.Option("--no-token", help="Make no token beyond loopback.")] = False,
    on_edit: Annotated[
        str | None, typer.Option(help="For an edited history: segment or error.", show_default="segment")
    ] = None,
    on_repeat: Annotated[
        str | None, typer.Option(help="For a session's repeated request: resample or replay.", show_default="resample")
    ] = None,
    token_fields: Annotated[bool, typer.Option(help="Put token IDs on a session's chat completions.")] = True,
    session_ttl: Annotated[float | None, typer.Option(help="Idle seconds to expiry.", show_default="3600")] = None,
    max_memory: Annotated[int | None, typer.Option(help="Bytes for all sessions.", show_default="2 GiB")] = None,
    max_body: Annotated[int | None, typer.Option(help="Bytes in a request.", show_default="64 MiB")] = None,
    workers: Annotated[int, typer.Option(min=1, help="Processes that hold the sessions.")] = 1,
) -> None:
    """Serve OpenAI's and Anthropic's chat APIs before a token engine, so that any agent yields exact training data."""
    from msgspec.structs import replace

    from tokengym.sdk import background
    from tokengym.server.common import running
    from tokengym.server.gateway import Gateway, GatewaySettings

    given: dict[str, Any] = {
        "out": out,
        "token": token,
        "no_token": no_token,
        "on_edit": on_edit,
        "on_repeat": on_repeat,
        "token_fields": token_fields,
        "session_ttl": session_ttl,
        "max_memory": max_memory,
        "max_body": max_body,
    }
    settings = GatewaySettings(**{name: value for name, value in given.items() if value is not None})
    policy = flags.build()
    port = running.claim_port(host, port)
    running.show_logs()

    async def load() -> None:
        """Ahead of uvicorn, which would answer a mistake with a traceback."""
        async with Gateway(policy, settings).running():
            pass

    background.run(load())
    app = Gateway(policy, replace(settings, workers=workers, token=running.choose_token(host, token, no_token)))
    url = running.base_url(host, port)

    def announce() -> None:
        running.log.info("Listening. To record an episode, give its agent the base URL %s/sessions/ID/v1", url)
        running.log.info("with a new ID each time, and POST its reward to %s/sessions/ID/finish", url)

    running.run(app, host, port, announce, workers=1, lifespan="on")
