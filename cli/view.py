"""`tokengym view`: serves the viewer, and opens it in a browser."""

import os
import sys
import webbrowser
from pathlib import Path
from typing import Annotated
from urllib.parse import urlencode

import typer

from tokengym.cli.terminal import printable
from tokengym.errors import UsageError
from tokengym.server.common import running

_USUAL_PORT = 8090


def view(
    path: Annotated[Path, typer.Argument(help="A trajectory file, or a folder of runs.", show_default=False)],
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="The port to listen on.", show_default=f"{_USUAL_PORT}, or a free one"),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    token: Annotated[
        str | None, typer.Option(envvar="TOKENGYM_VIEW_TOKEN", help="A token to demand of the browser.")
    ] = None,
    no_token: Annotated[bool, typer.Option("--no-token", help="Demand no token, even beyond loopback.")] = False,
    tokenizer: Annotated[
        str | None, typer.Option(help="The tokenizer for showing tokens. Default: each record's own.")
    ] = None,
    browser: Annotated[bool, typer.Option(help="Open the page, when run from a desktop's terminal.")] = True,
) -> None:
    """Follow runs in a local page: conversations, trees, tokens, groups and training curves."""
    from tokengym.server.viewer.app import create_app

    try:
        port = running.claim_port(host, _USUAL_PORT if port is None else port)
    except UsageError:
        if port is not None:
            raise
        port = running.claim_port(host, 0)
    token = running.choose_token(host, token, no_token)
    app = create_app(path, tokenizer=tokenizer, token=token, loopback_only=running.is_loopback(host), wait=True)
    url = running.base_url(host, port) + (f"/?{urlencode({'token': token})}" if token else "")

    def announce() -> None:
        print(f"Showing {printable(str(path))} at {url} (Ctrl-C stops it)", flush=True)
        if browser:
            _open_page(url)

    running.run(app, host, port, announce, timeout_graceful_shutdown=1)


def _open_page(url: str) -> None:
    # With no desktop, `webbrowser` would start a text browser in this terminal.
    has_desktop = sys.platform in ("darwin", "win32") or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & os.environ.keys()
    if has_desktop and sys.stdout.isatty():
        webbrowser.open(url)
