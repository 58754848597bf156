"""Defines the viewer's routes. They serve only the page, and the runs found under the path that was given."""

import base64
import hashlib
import hmac
from collections.abc import Awaitable, Callable
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeAlias

import fastapi
import msgspec
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import RedirectResponse

from tokengym.errors import UsageError
from tokengym.sdk.records.search import Search, Within
from tokengym.sdk.records.transcript import IMAGE_URL
from tokengym.sdk.report.behaviour import compare_behaviour
from tokengym.sdk.report.summary import compare_episodes
from tokengym.server.common.running import is_loopback
from tokengym.server.viewer.episode import describe, images_of
from tokengym.server.viewer.index import PAGE, Address, Index
from tokengym.server.viewer.library import Library
from tokengym.server.viewer.query import Only, Order, Selection, label
from tokengym.server.viewer.search import Scope, Shares
from tokengym.server.viewer.tokens import TokenTexts
from tokengym.server.viewer.training import describe_step, describe_training, same_task

SIDE_BY_SIDE = 64
_MARGIN = 30
"""How many rows the list keeps below the selected one. It is more than a window shows."""
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class _ListedEpisode(NamedTuple):
    """An episode, by its file and its number there."""

    file: Index
    number: int

    def standing(self) -> dict[str, Any]:
        """Return its row in the list and its advantage, which are known without decoding its line."""
        return {"row": self.file.row(self.number), "advantage": self.file.advantage(self.number)}

    def whole(self, turn: int | None = None, search: Search | None = None) -> dict[str, Any]:
        """Return all that the page needs to draw it."""
        return {"file": self.file.name} | self.standing() | describe(self.file.trajectory(self.number), turn, search)


def _highlighted(search: str = "", within: Scope = "all") -> Search | None:
    return Search(search, within) if search and within != "task" else None


def _address(run: str = "", group: int = 0, sample: int = 0, seat: str = "", copy: int = 0) -> Address:
    return Address(run, group, sample, seat, copy)


# FastAPI fills a parameter of these types from the query string.
Highlighted: TypeAlias = Annotated[Search | None, Depends(_highlighted)]
Addressed: TypeAlias = Annotated[Address, Depends(_address)]


def create_app(
    path: Path, *, tokenizer: Any = None, token: str | None = None, loopback_only: bool = True, wait: bool = False
) -> FastAPI:
    """Make the viewer's app. With `wait`, a folder that holds no run yet is no mistake."""
    library, token_texts, shares = Library(path), TokenTexts(tokenizer), Shares()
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

    def validations(training: str) -> dict[int, Index]:
        saved = library.steps(training).items()
        return {file.step: library.open(name) for name, file in saved if file.phase == "validation"}

    def chosen(at: Addressed, file: str = "") -> _ListedEpisode:
        index = library.open(file)
        if (number := index.find(at)) is None:
            raise UsageError(f"{index.name} has no sample {at.sample} of group {at.group} of run {at.run}.")
        return _ListedEpisode(index, number)

    Chosen: TypeAlias = Annotated[_ListedEpisode, Depends(chosen)]

    @app.get("/api/runs")
    def runs() -> Response:
        return _json(library.runs())

    @app.get("/api/training")
    def training(file: str) -> Response:
        return _json(describe_training(library.path(file), validations(file)))

    @app.get("/api/training/search")
    def training_search(file: str, search: str, within: Within = "all") -> Response:
        return _json(shares.describe(library.steps(file), search, within))

    @app.get("/api/compare")
    def compare(file: str, against: str) -> Response:
        """Compare `file` with the earlier run `against`, once both have been read."""
        indexes = library.open(against), library.open(file)
        if not all(index.is_caught_up for index in indexes):
            return _json(None)
        first, second = (index.episodes[:] for index in indexes)
        behaviour = compare_behaviour(indexes[0].sample_of_messages(first), indexes[1].sample_of_messages(second))
        result = compare_episodes(first, second, behaviour=behaviour)
        for change in result.largest_gains + result.largest_losses:
            change.task = {"label": label(change.task) or change.task_id}
        return _json({"comparison": result, "problem": indexes[0].problem or indexes[1].problem})

    @app.get("/api/compare/task")
    def compare_task(file: str, against: str, task: str, part: int = 0) -> Response:
        """Return one task's episodes from the two runs, alternating between them."""
        sides = [
            [
                _ListedEpisode(index, number)
                for number in index.matching(Selection())
                if index.episodes[number].task_id == task and not index.episodes[number].seat
            ]
            for index in (library.open(against), library.open(file))
        ]
        return _side_by_side([each for pair in zip_longest(*sides) for each in pair if each], part)

    @app.get("/api/summary")
    def summary(file: str = "") -> Response:
        index = library.open(file)
        state = {name: getattr(index, name) for name in ("loading", "version", "problem", "further_seats")}
        state["step"] = describe_step(library.path(index.name))
        return _json(state | {"count": len(index.episodes), "report": index.report()})

    @app.get("/api/episodes")
    def episodes(
        kept: Addressed,
        file: str = "",
        search: str = "",
        within: Scope = "all",
        stop_reason: str = "",
        only: Only = "",
        order: Order = "episode",
        descending: bool = False,
        start: Annotated[int, fastapi.Query(ge=0)] = 0,
    ) -> Response:
        """List a page of episodes from `start`. The page is moved if the episode at `kept` would be near its edge."""
        index = library.open(file)
        numbers = index.matching(Selection(stop_reason, only, order, descending))
        if matches := index.search(search) if search else None:
            numbers = [number for number in numbers if within in matches.scopes.get(number, ())]
        if (own := index.find(kept)) is not None and own in numbers:
            place, last_start = numbers.index(own), max(len(numbers) - PAGE, 0)
            if place < start or (place >= start + PAGE - _MARGIN and start < last_start):
                start = min(max(place - PAGE // 2, 0), last_start)
        rows = [
            index.row(number) | {"match": matches and matches.excerpt(number, within)}
            for number in numbers[start : start + PAGE]
        ]
        found = matches and {"counts": dict(matches.counts), "is_done": matches.searched >= len(index.episodes)}
        return _json({"total": len(numbers), "start": start, "page_size": PAGE, "rows": rows, "search": found})

    @app.get("/api/standing")
    def standing(at: Addressed, file: str = "") -> Response:
        """Return what can still change about an episode as the file grows, or say that it is not there."""
        index = library.open(file)
        loading = index.loading
        if (number := index.find(at)) is None:
            return _json({"row": None, "loading": loading})
        sizes = {"bytes": len(index.episodes[number].place), "group": len(index.group_of(number))}
        return _json(_ListedEpisode(index, number).standing() | sizes | {"seats": len(index.seats_of(number))})

    @app.get("/api/episode")
    def episode(own: Chosen, search: Highlighted, turn: int | None = None) -> Response:
        return _json(own.whole(turn, search))

    @app.get("/api/episode/image")
    def image(own: Chosen, image: int) -> Response:
        urls = list(images_of(own.file.trajectory(own.number)))
        if not (found := IMAGE_URL.fullmatch(urls[image]) if 0 <= image < len(urls) else None):
            raise UsageError(f"This episode has no image {image} that a page can show.")
        return Response(base64.b64decode(found[2] + "=="), media_type=found[1])

    @app.get("/api/episode/tokens")
    def tokens(own: Chosen) -> Response:
        return _json(token_texts.describe(own.file.trajectory(own.number)))

    @app.get("/api/episode/group")
    def group(own: Chosen, search: Highlighted, part: int | None = None) -> Response:
        group = [_ListedEpisode(own.file, number) for number in own.file.group_of(own.number)]
        return _side_by_side(group, part, own, search)

    @app.get("/api/episode/seats")
    def seats(own: Chosen, search: Highlighted, part: int | None = None) -> Response:
        seats = [_ListedEpisode(own.file, number) for number in own.file.seats_of(own.number)]
        return _side_by_side(seats, part, own, search)

    @app.get("/api/episode/steps")
    def steps(own: Chosen, search: Highlighted, training: str, part: int | None = None) -> Response:
        alike = same_task(own.file.episodes[own.number], validations(training).values())
        steps = [own if index is own.file else _ListedEpisode(index, number) for index, number in alike]
        return _side_by_side(steps, part, own, search)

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


def _side_by_side(
    episodes: list[_ListedEpisode], part: int | None, own: _ListedEpisode | None = None, search: Search | None = None
) -> Response:
    """Describe as many of these episodes as a page shows. By default they are the part that holds `own`."""
    if part is None:
        part = episodes.index(own) // SIDE_BY_SIDE if own and own in episodes else 0
    start = min(max(part, 0), max(len(episodes) - 1, 0) // SIDE_BY_SIDE) * SIDE_BY_SIDE
    shown = [each.whole(search=search) for each in episodes[start : start + SIDE_BY_SIDE]]
    return _json({"size": len(episodes), "start": start, "part": start // SIDE_BY_SIDE, "episodes": shown})


def _json(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")
