"""Describes our routes and each environment's tools in OpenAPI, from the types that check their bodies."""

import inspect
from typing import Any
from urllib.parse import quote

import msgspec

from tokengym.environments.core.tools import tool_methods
from tokengym.environments.core.wire import Failure
from tokengym.server.resources.hosted import HostedEnv
from tokengym.server.resources.request import Route
from tokengym.server.resources.routing import DIALECTS
from tokengym.server.resources.stores.base import Store

Schema = dict[str, Any]
_REFERENCE = "#/components/schemas/{name}"


def describe(store: Store, document: Schema) -> Schema:
    """Add our routes to FastAPI's `document`."""
    routes = [route for routes in DIALECTS.values() for route in routes]
    types = list(dict.fromkeys([Failure, *(kind for route in routes for kind in (route.takes, route.gives) if kind)]))
    found, components = msgspec.json.schema_components(types, ref_template=_REFERENCE)
    schemas = dict(zip(types, found, strict=True))
    hosts = list(store.hosted.values())
    paths: Schema = document.setdefault("paths", {})
    tags = []
    for prefix, host in [*((f"/envs/{quote(host.name)}", host) for host in hosts), ("", hosts[0])]:
        label = host.name if prefix else f"{host.name}, at the root"
        tags.append({"name": f"{label}: tools", "description": inspect.cleandoc(host.spec.cls.__doc__ or "")})
        for name, method in tool_methods(host.spec.cls).items():
            paths[f"{prefix}/{quote(name)}"] = {"post": _tool(method.schema["function"], tags[-1]["name"], schemas)}
        for dialect, group in DIALECTS.items():
            for route in group:
                operation = _route(route, f"{label}: {dialect}", schemas, _example(route, host))
                paths.setdefault(f"{prefix}/{route.path}", {})[route.method.lower()] = operation
    metrics = {"description": "Prometheus text.", "content": {"text/plain": {}}}
    paths["/metrics"] = {"get": {"tags": ["metrics"], "summary": "Metrics.", "responses": {"200": metrics}}}
    document["tags"] = tags
    document.setdefault("components", {}).setdefault("schemas", {}).update(components)
    if store.settings.token:
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
    return document


def _tool(function: Schema, tag: str, schemas: dict[Any, Schema]) -> Schema:
    result = {"description": "The result, as the model sees it.", "content": {"application/json": {}, "text/plain": {}}}
    return {
        "tags": [tag],
        "summary": function["description"] or function["name"],
        "description": "Needs the cookie from `seed_session`.",
        "requestBody": _json(function["parameters"]),
        "responses": {"200": result, "default": {"description": "Refused.", **_json(schemas[Failure])}},
    }


def _route(route: Route, tag: str, schemas: dict[Any, Schema], example: Any) -> Schema:
    operation: Schema = {
        "tags": [tag],
        "summary": inspect.getdoc(route.handler),
        "responses": {
            "200": {"description": "Done.", **_json(schemas[route.gives])},
            "default": {"description": "Refused.", **_json(schemas[Failure])},
        },
    }
    if route.takes:
        operation["requestBody"] = {"required": True, **_json(schemas[route.takes], example)}
    return operation


def _example(route: Route, host: HostedEnv) -> Any:
    """Return a body that begins a session, to try out."""
    if route.path not in ("seed_session", "reset", "v1/start"):
        return None
    try:
        task = next(host.spec.make_tasks("train", 0))
    except Exception:  # an environment need not make tasks
        return None
    return {"task": task} if route.path == "v1/start" else task


def _json(schema: Schema, example: Any = None) -> Schema:
    return {"content": {"application/json": {"schema": schema, **({"example": example} if example else {})}}}
