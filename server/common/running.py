"""Runs any of our apps under uvicorn.

It reports a taken port plainly, and makes a token for a server beyond loopback.
"""

import contextlib
import gc
import ipaddress
import logging
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from tokengym.errors import UsageError
from tokengym.serving.guards import UVICORN_OPTIONS
from tokengym.serving.open_files import raise_open_file_limit

log = logging.getLogger("tokengym.server")

SHUTDOWN_SECONDS = 30


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def choose_token(host: str, given: str | None, no_token: bool) -> str | None:
    """Return the token that a server on `host` demands. Beyond loopback, one is made and printed if none is given.

    A token that is given always holds, so that a stray `no_token` cannot open a server that was meant to be locked.
    """
    if given or no_token or is_loopback(host):
        return given or None
    token = secrets.token_hex(16)
    print(
        f"{host!r} is beyond loopback, so clients must send this token: {token}\n"
        "Choose your own with --token, or go without on a private network with --no-token.",
        file=sys.stderr,
        flush=True,
    )
    return token


def show_logs(level: str = "info") -> None:
    """Send tokengym's log to stderr, unless the program has set up logging itself."""
    logger = logging.getLogger("tokengym")
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s [%(process)d] %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(level.upper())


def base_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def claim_port(host: str, port: int) -> int:
    """Return `port` if it can be bound, or a free one for 0. Call it before any slow set-up."""
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            return int(probe.getsockname()[1])
    except (OSError, OverflowError, TypeError) as error:
        raise UsageError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from None


def run(app: Any, host: str, port: int, announce: Callable[[], object], **uvicorn_options: Any) -> None:
    """Serve until SIGINT or SIGTERM, then let the requests in flight finish. `announce` runs once the port is open."""
    import uvicorn

    threading.Thread(target=_once_open, args=[host, port, announce], daemon=True).start()
    raise_open_file_limit()
    gc.freeze()  # what is loaded by now stays, so no collection need walk it
    defaults: dict[str, Any] = UVICORN_OPTIONS | {"log_level": "warning", "timeout_graceful_shutdown": SHUTDOWN_SECONDS}
    with contextlib.suppress(ValueError):  # off the main thread
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises it again once it has shut down
    uvicorn.run(app, host=host, port=port, **defaults | uvicorn_options)


def _once_open(host: str, port: int, announce: Callable[[], object]) -> None:
    while True:
        with contextlib.suppress(OSError), socket.create_connection((host or "localhost", port), timeout=1):
            break
        time.sleep(0.02)
    announce()
