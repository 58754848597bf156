"""Puts the resource server together as a FastAPI app. Shutting it down closes every session that would be lost."""

import argparse
import asyncio
import contextlib
import functools
import logging
import os
import sys
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from starlette.types import ASGIApp, Receive, Scope, Send

import tokengym
from tokengym.errors import TokengymError, UsageError
from tokengym.server.common import running
from tokengym.server.resources.hosted import load_environments
from tokengym.server.resources.openapi import describe
from tokengym.server.resources.routing import EnvRouter
from tokengym.server.resources.settings import Settings
from tokengym.server.resources.stores import check_workers, open_store, store_kind
from tokengym.server.resources.stores.base import Store
from tokengym.serving.guards import Refusal

if TYPE_CHECKING:
    from fastapi import FastAPI

log = logging.getLogger("tokengym.server")

_STARTUP_FAILURE = 3  # the exit code on which uvicorn stops, and does not start the worker again


def create_app(settings: Settings | None = None) -> "FastAPI":
    """Make a resource server as a FastAPI app, to which you can add routes and middleware of your own.

    If one of your routes has the name of a tool, the tool wins only in a NeMo Gym session that offers it.
    """
    settings = settings or Settings()
    store = open_store(settings, load_environments(settings))
    app = _documentation(store)
    app.add_middleware(EnvRouter, store=store, router=app.router)
    return app


def lean_app(settings: Settings) -> ASGIApp:
    """Make the same server in a form that loads FastAPI only for the docs, and so starts in half the time."""
    store = open_store(settings, load_environments(settings))
    documentation = functools.cache(lambda: _documentation(store))

    async def the_rest(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            return await documentation()(scope, receive, send)
        await receive()
        try:
            async with _lifespan(store):
                await send({"type": "lifespan.startup.complete"})
                await receive()
        except TokengymError as error:  # or uvicorn would take it that the app has no lifespan, and serve
            log.error("%s", error, exc_info=error.__cause__)
            return await send({"type": "lifespan.startup.failed"})
        return await send({"type": "lifespan.shutdown.complete"})

    return EnvRouter(the_rest, store)


def app_from_environ() -> "FastAPI":
    """Make the app for `uvicorn tokengym.server:app`, with the checks that `tokengym serve` makes on its own flags."""
    program = sys.argv[0].removesuffix("__main__.py").rstrip("/\\") if sys.argv else ""
    launched = os.path.basename(program).startswith(("uvicorn", "gunicorn"))
    try:
        settings = Settings.from_environ()
        if launched:
            running.show_logs(settings.log_level)
            _check_launcher(settings)
        return create_app(settings)
    except UsageError as error:
        if not launched:
            raise
        print(f"error: {error}", file=sys.stderr)
        sys.exit(_STARTUP_FAILURE)


def app_for_worker() -> ASGIApp:
    """Make the app in a worker process of `tokengym serve`, from the variables that the command has set."""
    settings = Settings.from_environ()
    running.show_logs(settings.log_level)
    return lean_app(settings)


def _documentation(store: Store) -> "FastAPI":
    """Make the FastAPI app that serves the API's documentation, and any routes that a user adds."""
    from fastapi import FastAPI

    class ResourceServer(FastAPI):
        def openapi(self) -> dict[str, Any]:
            return self.openapi_schema or describe(store, super().openapi())

    title = "tokengym resource server"
    return ResourceServer(title=title, version=tokengym.__version__, lifespan=lambda app: _lifespan(store))


@contextlib.asynccontextmanager
async def _lifespan(store: Store) -> AsyncIterator[None]:
    log.info("Serving %s from the %s store.", ", ".join(store.hosted), store_kind(store.settings.store))
    async with contextlib.AsyncExitStack() as stack:
        for host in store.hosted.values():
            stack.push_async_callback(host.shut_down)
            await host.ready({})
        stack.push_async_callback(store.shut_down)
        stack.callback(asyncio.create_task(_sweep_for_ever(store)).cancel)
        yield
    log.info("Stopped.")


def _check_launcher(settings: Settings) -> None:
    """Refuse unsafe flags of uvicorn or gunicorn.

    ASGI does not tell an app of them, so they are read from `sys.argv`.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    workers = os.environ.get("UVICORN_WORKERS") or os.environ.get("WEB_CONCURRENCY") or "1"
    parser.add_argument("--workers", "-w", type=int, default=workers)
    parser.add_argument("--host", default=os.environ.get("UVICORN_HOST", "127.0.0.1"))
    flags, _ = parser.parse_known_args()
    check_workers(settings.store, flags.workers)
    if not (settings.token or settings.no_token or running.is_loopback(flags.host)):
        # A token that was made here would differ in each of the launcher's workers.
        raise UsageError(
            f"{flags.host!r} is beyond loopback. Set TOKENGYM_TOKEN, or TOKENGYM_NO_TOKEN=1 on a private network."
        )


async def _sweep_for_ever(store: Store) -> None:
    while True:
        await asyncio.sleep(min(store.settings.session_ttl / 4, 5.0))
        try:
            await store.sweep()
        except Refusal as refusal:
            log.warning("Expired sessions stay for now. %s", refusal.message)
        except Exception:
            log.exception("Sweeping expired sessions failed.")
