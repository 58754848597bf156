"""Checks a request before any server of ours reads it: its token, the size of its body, and how deeply that nests.

Each check raises a Refusal, in time that is at most linear in what was sent.
"""

import functools
import hmac
import ipaddress
import itertools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import msgspec
from starlette.types import Receive, Scope, Send

from tokengym.environments.core.wire import Code

T = TypeVar("T")

MAX_NESTING = 128
JSON = b"application/json"
UVICORN_OPTIONS: dict[str, Any] = {
    **dict.fromkeys(("access_log", "proxy_headers", "server_header", "date_header"), False),
    "http": "tokengym.serving.protocol:OneWriteProtocol",
    "ws": "none",
    "backlog": 8192,
    "timeout_keep_alive": 120,  # longer than clients keep an idle connection, so that they are the ones to close it
}
STATUS: dict[Code, int] = {
    "bad_request": 400,
    "unauthorized": 401,
    "not_found": 404,
    "no_session": 404,
    "conflict": 409,
    "too_large": 413,
    "usage": 400,
    "episode_failed": 424,
    "full": 429,
    "internal": 500,
    "store_down": 503,
}
_DEPTH_CHANGE = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # +1 and -1 as signed bytes
_NOT_OPENING = bytes(set(range(256)) - set(b"[{"))
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[{]}"'))

decoder_of: Callable[[Any], msgspec.json.Decoder[Any]] = functools.cache(msgspec.json.Decoder)


class Refusal(Exception):
    """A request is refused. `code` decides the HTTP status, and `message` goes to the client."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code, self.status, self.message = code, STATUS[code], message


def header(scope: Scope, name: bytes) -> bytes:
    """Return a header by its lower-case name, or nothing."""
    headers: list[tuple[bytes, bytes]] = scope["headers"]
    for key, value in headers:
        if key == name:
            return value
    return b""


def check_bearer(scope: Scope, token: str | None, or_header: bytes = b"") -> None:
    """Refuse a request that lacks the token, both as a bearer token and in the header `or_header`."""
    if token and not hmac.compare_digest(header(scope, or_header), token.encode()):
        scheme, _, given = header(scope, b"authorization").partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), token.encode()):
            raise Refusal("unauthorized", "This server needs its token, as `Authorization: Bearer TOKEN`.")


def check_access(scope: Scope, token: str | None, no_token: bool, or_header: bytes = b"") -> None:
    """Demand the token. An app with none answers only on loopback, whoever serves it, unless it has `no_token`."""
    if token:
        check_bearer(scope, token, or_header)
    elif not no_token and _is_beyond_loopback((scope.get("server") or ("",))[0]):
        raise Refusal(
            "unauthorized", "This server has no token, so it answers only on loopback. Set `token` or `no_token`."
        )


@functools.lru_cache(maxsize=64)
def _is_beyond_loopback(address: str) -> bool:
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:  # a Unix socket, or a client in this process
        return False
    return not (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


async def read_body(scope: Scope, receive: Receive, limit: int) -> bytes:
    """Read the whole body. One that is announced as too large is refused unread."""
    announced = header(scope, b"content-length")
    chunks: list[bytes] = []
    size = limit + 1 if announced.isdigit() and int(announced) > limit else 0
    while size <= limit:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise Refusal("bad_request", "The client left before it had sent the body.")
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        if size <= limit and not message.get("more_body"):
            return b"".join(chunks)
    raise Refusal("too_large", f"The body is larger than the limit of {limit:,} bytes.")


def check_nesting(body: bytes) -> None:
    if len(body) > 2 * MAX_NESTING and _is_too_deep(body):
        raise Refusal("bad_request", f"The body is nested deeper than the limit of {MAX_NESTING} levels.")


def decode(body: bytes, kind: type[T]) -> T:
    """Read a JSON body as `kind`, or refuse it."""
    check_nesting(body)
    try:
        return cast(T, decoder_of(kind).decode(body))
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Refusal("bad_request", f"The body is not what this route takes: {str(error)[:300]}") from None


def _is_too_deep(body: bytes) -> bool:
    """Measure the nesting without parsing: keep only the brackets outside strings, and sum them as +1 and -1."""
    if len(body.translate(None, _NOT_OPENING)) <= MAX_NESTING:
        return False
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_DEPTH_CHANGE, _NOT_STRUCTURE)
    outside_strings = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    return max(itertools.accumulate(memoryview(outside_strings).cast("b")), default=0) > MAX_NESTING


async def respond(
    send: Send, status: int, body: bytes, headers: Iterable[tuple[bytes, bytes]] = (), content_type: bytes = JSON
) -> None:
    all_headers = [(b"content-type", content_type), (b"content-length", b"%d" % len(body)), *headers]
    await send({"type": "http.response.start", "status": status, "headers": all_headers})
    await send({"type": "http.response.body", "body": body})
