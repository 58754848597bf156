"""`tokengym gateway`: serves OpenAI's and Anthropic's chat APIs in front of a token engine."""

from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec.structs import replace

from tokengym.cli.flags import flags_of, with_flags
from tokengym.cli.policy_options import PolicyFlags, with_policy_flags
from tokengym.environments.core import background
from tokengym.server.common import running
from tokengym.server.gateway import Gateway, GatewaySettings


@with_policy_flags
@with_flags("given", flags_of(GatewaySettings, without=["out", "token"]))
def gateway(
    flags: PolicyFlags,
    given: dict[str, Any],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port. 0 picks a free one.")] = 8090,
    out: Annotated[Path | None, typer.Option(help="A trajectory file to append each finished episode to.")] = None,
    token: Annotated[
        str | None, typer.Option(envvar="TOKENGYM_GATEWAY_TOKEN", help="An API key to demand of agents.")
    ] = None,
) -> None:
    """Serve OpenAI's and Anthropic's chat APIs from a token engine, so that any agent yields exact training data."""
    settings = GatewaySettings(out=out, token=token, **given)
    policy = flags.build()
    port = running.claim_port(host, port)
    running.show_logs()

    async def load() -> None:
        """Find any mistake before uvicorn starts, since uvicorn would report it with a traceback."""
        async with Gateway(policy, replace(settings, workers=1)).running():
            pass

    background.run(load())
    app = Gateway(policy, replace(settings, token=running.choose_token(host, token, settings.no_token)))
    url = running.base_url(host, port)

    def announce() -> None:
        running.log.info("Listening. To record an episode, give its agent the base URL %s/sessions/ID/v1", url)
        running.log.info("with a new ID each time, and POST its reward to %s/sessions/ID/finish", url)

    running.run(app, host, port, announce, workers=1, lifespan="on")
