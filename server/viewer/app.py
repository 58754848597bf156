"""The viewer's routes. They serve only the page and the runs found under the path that was given."""

import hashlib
import hmac
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import fastapi
import msgspec
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import RedirectResponse

from tokengym.errors import UsageError
from tokengym.server.common.running import is_loopback
from tokengym.server.viewer.episode import describe
from tokengym.server.viewer.index import PAGE, Address, Index
from tokengym.server.viewer.library import Library
from tokengym.server.viewer.query import Only, Order, Selection
from tokengym.server.viewer.tokens import TokenTexts
from tokengym.server.viewer.training import describe_training, same_task

SIDE_BY_SIDE = 64
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class _Episode(NamedTuple):
    file: Index
    number: int

    def standing(self) -> dict[str, Any]:
        """What is known of it without reading its line."""
        return {"row": self.file.row(self.number), "advantage": self.file.advantage(self.number)}

    def whole(self, turn: int | None = None) -> dict[str, Any]:
        return self.standing() | describe(self.file.trajectory(self.number), turn)


def create_app(
    path: Path, *, tokenizer: Any = None, token: str | None = None, loopback_only: bool = True, wait: bool = False
) -> FastAPI:
    """Make the viewer's app. With `wait`, a folder that holds no run yet is no mistake."""
    library, token_texts = Library(path), TokenTexts(tokenizer)
    if not library.runs() and not wait:
        raise UsageError(f"{path} holds no trajectory file (*.jsonl or *.jsonl.gz).")
    assets = {asset.name: asset for asset in Path(__file__).parent.iterdir() if asset.suffix in _MEDIA_TYPES}
    app = FastAPI(openapi_url=None)

    @app.middleware("http")
    async def guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        # Another site could otherwise point its own name at this port and read the episodes.
        if loopback_only and not is_loopback(request.url.hostname or ""):
            return _json({"error": "Open the viewer at localhost or 127.0.0.1."}, 403)
        try:
            response = (_sign_in(request, token) if token else None) or await answer(request)
        except UsageError as error:
            response = _json({"error": str(error)}, 400)
        response.headers.update(_HEADERS)
        return response

    def saved_by(training: str) -> dict[int, Index]:
        return {step: library.open(name) for step, name in library.steps(training).items()}

    def address(run: str = "", group: int = 0, sample: int = 0, seat: str = "", copy: int = 0) -> Address:
        return Address(run, group, sample, seat, copy)

    def chosen(at: Annotated[Address, Depends(address)], number: int | None = None, file: str = "") -> _Episode:
        index = library.open(file)
        if number is None and (number := index.find(at)) is None:
            raise UsageError(f"{index.name} has no sample {at.sample} of group {at.group} of run {at.run}.")
        if not 0 <= number < len(index.episodes):
            raise UsageError(f"There is no episode {number} among the {len(index.episodes):,} read.")
        return _Episode(index, number)

    @app.get("/api/runs")
    def runs() -> Response:
        return _json(library.runs())

    @app.get("/api/files")
    def files() -> Response:
        return _json(library.names())

    @app.get("/api/training")
    def training(file: str) -> Response:
        return _json(describe_training(library.path(file), saved_by(file)))

    @app.get("/api/summary")
    def summary(file: str = "") -> Response:
        index = library.open(file)
        state = {name: getattr(index, name) for name in ("loading", "version", "problem", "further_seats")}
        return _json(state | {"count": len(index.episodes), "report": index.report()})

    @app.get("/api/episodes")
    def episodes(
        file: str = "",
        search: str = "",
        stop_reason: str = "",
        only: Only = "",
        order: Order = "episode",
        descending: bool = False,
        page: Annotated[int, fastapi.Query(ge=0)] = 0,
    ) -> Response:
        index = library.open(file)
        numbers = index.matching(Selection(search, stop_reason, only, order, descending))
        rows = [index.row(number) for number in numbers[page * PAGE : (page + 1) * PAGE]]
        return _json({"total": len(numbers), "page_size": PAGE, "rows": rows})

    @app.get("/api/standing")
    def standing(at: Annotated[Address, Depends(address)], file: str = "") -> Response:
        """All that later lines of the file can change about an episode, or why it is not there."""
        index = library.open(file)
        loading = index.loading
        if (number := index.find(at)) is None:
            return _json({"row": None, "loading": loading})
        sizes = {"bytes": len(index.episodes[number].place), "group": len(index.group_of(number))}
        return _json(_Episode(index, number).standing() | sizes | {"seats": len(index.seats_of(number))})

    @app.get("/api/episode")
    @app.get("/api/episodes/{number}")
    def episode(own: Annotated[_Episode, Depends(chosen)], turn: int | None = None) -> Response:
        return _json(own.whole(turn))

    @app.get("/api/episode/tokens")
    @app.get("/api/episodes/{number}/tokens")
    def tokens(own: Annotated[_Episode, Depends(chosen)]) -> Response:
        return _json(token_texts.describe(own.file.trajectory(own.number)))

    @app.get("/api/episode/group")
    @app.get("/api/episodes/{number}/group")
    def group(own: Annotated[_Episode, Depends(chosen)]) -> Response:
        return _side_by_side(own, [_Episode(own.file, number) for number in own.file.group_of(own.number)])

    @app.get("/api/episode/seats")
    def seats(own: Annotated[_Episode, Depends(chosen)]) -> Response:
        return _side_by_side(own, [_Episode(own.file, number) for number in own.file.seats_of(own.number)])

    @app.get("/api/episode/steps")
    def steps(own: Annotated[_Episode, Depends(chosen)], training: str) -> Response:
        alike = same_task(own.file.episodes[own.number], saved_by(training).values())
        return _side_by_side(own, [own if index is own.file else _Episode(index, number) for index, number in alike])

    @app.get("/")
    @app.get("/{name}")
    def asset(name: str = "index.html") -> Response:
        if name not in assets:
            return _json({"error": "Not found."}, 404)
        return Response(assets[name].read_bytes(), media_type=_MEDIA_TYPES[assets[name].suffix])

    return app


def _sign_in(request: Request, token: str) -> Response | None:
    """Return None for a request that has the token. A browser brings it once in the address, and then as a cookie."""
    # A browser sends a cookie to every port of a host, so each token has its own.
    digest = _digest(token)
    cookie = f"tokengym-view-{_digest(digest)[:8]}"
    bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
    if request.scope["path"] == "/" and hmac.compare_digest(_digest(request.query_params.get("token", "")), digest):
        response = RedirectResponse(".", 303)  # which takes the token out of the address bar
        response.set_cookie(cookie, digest, httponly=True, samesite="lax")
        return response
    if any(
        hmac.compare_digest(given.encode(), digest.encode())
        for given in (request.cookies.get(cookie, ""), _digest(bearer))
    ):
        return None
    return _json({"error": "This viewer needs its token. Open the address that it printed, with ?token=TOKEN."}, 401)


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def _side_by_side(own: _Episode, episodes: list[_Episode]) -> Response:
    start = episodes.index(own) // SIDE_BY_SIDE * SIDE_BY_SIDE if own in episodes else 0
    shown = [each.whole() | {"file": each.file.name} for each in episodes[start : start + SIDE_BY_SIDE]]
    return _json({"size": len(episodes), "episodes": shown})


def _json(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")
