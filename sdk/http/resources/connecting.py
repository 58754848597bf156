"""Finds out what answers at a URL, with requests that change nothing, and says quickly if nothing does."""

import os
from collections.abc import Mapping
from typing import Any

import msgspec

from tokengym.environments.core import wire
from tokengym.errors import EnvUnavailable, UsageError, unknown_name
from tokengym.sdk import http
from tokengym.sdk.http.client import base_url
from tokengym.sdk.http.resources import nemo_gym
from tokengym.sdk.http.resources.link import OUTAGES, Link, complaint
from tokengym.sdk.http.resources.native import RemoteEnv
from tokengym.sdk.http.retrying import Backoff

_DIALECTS = ("tokengym", *nemo_gym.DIALECTS)
_PROBE_SECONDS = 10.0
_SLACK_SECONDS = 30.0
_INFO = msgspec.json.Decoder(wire.Info)


async def connect(
    url: str, options: Mapping[str, Any] | None = None, api_key: str | None = None, dialect: str | None = None
) -> RemoteEnv | nemo_gym.GymEnv:
    """Connect to an environment. The token defaults to `TOKENGYM_TOKEN`, and the dialect to the best one there."""
    if dialect is not None and dialect not in _DIALECTS:
        raise unknown_name("dialect", dialect, _DIALECTS)
    link = Link(base_url(url), (api_key or os.environ.get("TOKENGYM_TOKEN") or "").strip())
    cookies: dict[str, str] = {}
    status, reply = response = await _probe(link, "v1/info", cookies)
    info = _read_info(reply) if status == 200 else None
    if status in (401, 403):
        raise UsageError(f"{link.url} wants a token that it knows. Set TOKENGYM_TOKEN, or pass `env_api_key`.")
    if status == 404 and b'"code":"not_found"' in reply:
        raise UsageError(f"{link.url}: {complaint(reply)}")
    if info and dialect in (None, "tokengym"):
        return await _connect_to_ours(link, info, options or {})
    if dialect == "tokengym" or not (dialect := dialect or await _gym_dialect(link)):
        if response.redirect:
            raise UsageError(f"{http.shown(link.url)} answered {status}. {response.redirect}")
        raise UsageError(
            f"What answers at {http.shown(link.url)} is no resource server that tokengym knows. Give the URL that "
            "`tokengym serve` prints, or for a NeMo Gym server that hides its routes, set `env_dialect`."
        )
    if options:
        raise UsageError("NeMo Gym's dialects carry no `env_options`. Put the settings in the tasks, or on the server.")
    # Gym names its cookie <class>___<server name>.
    names = [name.partition("___")[2] for name in cookies if "___" in name]
    return nemo_gym.GymEnv(link, info.name if info else names[0] if names else "nemo_gym", dialect)


async def _connect_to_ours(link: Link, info: wire.Info, options: Mapping[str, Any]) -> RemoteEnv:
    if info.protocol != wire.PROTOCOL:
        raise UsageError(f"{link.url} speaks protocol {info.protocol}, and this tokengym {wire.PROTOCOL}. Upgrade one.")
    link.timeout = 2 * info.tool_timeout + _SLACK_SECONDS  # a last step and its clean-up each have the limit
    try:
        plain = msgspec.to_builtins(dict(options), enc_hook=os.fspath)
    except TypeError as error:
        raise UsageError(f"Options for a server must be values that JSON can hold: {error}") from None
    env = RemoteEnv(link, info, plain)
    if options:
        await env.check_tasks([])
    return env


async def _gym_dialect(link: Link) -> str | None:
    """Find which of NeMo Gym's dialects the server speaks. A route that only takes POST answers a GET with 405."""
    for route, dialect in (("seed_session", "simple_agent"), ("reset", "gymnasium_agent")):
        if (await _probe(link, route, {}))[0] == 405:
            return dialect
    return None


async def _probe(link: Link, route: str, cookies: dict[str, str]) -> http.Response:
    backoff = Backoff(0.1, 0.4, retries=5)
    while True:
        try:
            status, reply = response = await link.once("GET", route, None, _PROBE_SECONDS, cookies)
        except http.TransportError as error:
            cause, asked = f"{type(error).__name__}: {error}".removesuffix(": "), None
            if isinstance(error, TimeoutError) or (isinstance(error, http.ConnectError) and backoff.failures >= 3):
                break
        else:
            if status not in (429, *OUTAGES):
                return response
            cause, asked = f"{status}: {complaint(reply)}", response.retry_after
        if not await backoff.wait(asked):
            break
    place = http.shown(link.url)
    raise EnvUnavailable(f"No resource server answers at {place} ({cause}). Start one with `tokengym serve`.")


def _read_info(reply: bytes) -> wire.Info | None:
    try:
        return _INFO.decode(reply)
    except (msgspec.DecodeError, UnicodeError):
        return None
