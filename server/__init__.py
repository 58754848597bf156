"""Gives the resource server. Run `uvicorn tokengym.server:app` with `TOKENGYM_*` variables, or call `create_app`.

The names are made on first use, so that importing the gateway or the viewer loads no environment.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastapi import FastAPI

    from tokengym.server.resources.application import create_app
    from tokengym.server.resources.settings import Settings

    app: FastAPI

__all__ = ["Settings", "app", "create_app"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tokengym.server.resources import application, settings

    if name == "app":
        return globals().setdefault("app", application.app_from_environ())
    return settings.Settings if name == "Settings" else application.create_app
