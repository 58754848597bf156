"""Has a teacher model score the tokens that another model sampled, for on-policy distillation."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from msgspec.structs import replace

from tokengym.errors import TokengymError, UsageError
from tokengym.sdk.engines.base import EngineInfo, ScoreRequest
from tokengym.sdk.policies.base import Completer
from tokengym.sdk.policies.token import TokenCompleter
from tokengym.sdk.records.trajectory import Trajectory, held_segments
from tokengym.sdk.templates.tokenizer.loading import load_light_tokenizer
from tokengym.sdk.types import PromptImage, Scores, Span

ERROR_NOTE = "teacher_error"
_AT_ONCE = 64
_log = logging.getLogger("tokengym")


class Teacher:
    """Scores records through an engine that is running."""

    def __init__(self, completer: TokenCompleter, info: EngineInfo, top_k: int) -> None:
        self.name = completer.model or info.model or completer.sampler.engine.name
        self._sampler, self._tokenizer, self._top_k = completer.sampler, completer.load_tokenizer(info), top_k
        self._images = completer.image_expander(self._tokenizer)
        self._has_warned = False

    def check_student(self, student: Completer) -> None:
        """Refuse a running policy whose tokens this teacher cannot read."""
        if not isinstance(student, TokenCompleter):
            raise UsageError("A solver or a hosted model samples no tokens that a teacher could score.")
        self.check_vocabulary(student.chat_format.tokenizer)

    def check_vocabulary(self, student: Any) -> None:
        """Refuse a student's tokenizer unless each of its IDs is the same token to the teacher."""
        own = self._tokenizer.backend_tokenizer
        for token, id_ in student.backend_tokenizer.get_vocab().items():
            if own.token_to_id(token) != id_:
                raise UsageError(
                    f"The teacher has another vocabulary: token {id_} is {token!r} to the model that plays, and "
                    f"{own.id_to_token(id_)!r} to the teacher. Choose a teacher that has the same tokenizer."
                )

    async def score_or_note(self, record: Trajectory) -> None:
        """Score a record. If that fails, it keeps its tokens and its reward, and a note says why it has no scores."""
        try:
            await self.score(record)
        except TokengymError as error:
            record.notes = record.notes | {ERROR_NOTE: str(error)}
            if not self._has_warned:
                self._has_warned = True
                _log.warning("The teacher failed. Episodes are kept, and `teacher.score(batch)` mends them. %s", error)

    async def score(self, record: Trajectory) -> None:
        """Give each turn of a record that has trained tokens the teacher's scores of them."""
        spans = [span for turn in record.turns for span in turn.spans]
        scored: dict[int, tuple[int, Scores]] = {}
        session = secrets.token_hex(16)
        try:
            # One after another, so that the engine finds the trunk of a later branch in its cache.
            for number, segment in enumerate(held_segments(record)):
                if own := [span for span in spans if span.segment == number]:
                    start, end = min(span.start for span in own), max(span.end for span in own)
                    request = ScoreRequest(
                        token_ids=list(segment.token_ids[:end]), start=start, top_k=self._top_k, session=session
                    )
                    if record.images and (images := tuple(each for each in record.images[number] if each.end <= end)):
                        await self._sampler.require("images")
                        await asyncio.to_thread(self._check_images, request.token_ids, images)
                        request.images, request.vision = images, self._images.vision
                    scored[number] = start, await self._sampler.score(request)
        finally:
            self._sampler.engine.release(session)
        record.turns = [replace(turn, teacher=_of_spans(turn.spans, scored)) for turn in record.turns]
        record.run = replace(record.run, teacher=self.name)
        record.notes = {name: note for name, note in record.notes.items() if name != ERROR_NOTE}

    def _check_images(self, ids: list[int], images: tuple[PromptImage, ...]) -> None:
        """The teacher reads pixels with its own processor, which must write the same tokens as the student's."""
        for placed in images:
            if (own := self._images.tokens_of(placed.image)) != ids[placed.start : placed.end]:
                raise UsageError(
                    f"The teacher writes {len(own)} tokens for {placed.image}, and the student wrote "
                    f"{placed.end - placed.start} others. Give both the same `processor_options`."
                )


@asynccontextmanager
async def teaching(completer: Completer, top_k: int) -> AsyncIterator[Teacher]:
    """Span the use of a policy as a teacher. Entering fails quickly if it cannot score."""
    if not isinstance(completer, TokenCompleter):
        raise UsageError("A solver or a hosted model gives no logprobs, so it cannot be a teacher.")
    async with completer.sampler.running() as info:
        await completer.sampler.require("scoring")
        if top_k:  # so that a server which allows fewer says so before any episode
            await completer.sampler.score(ScoreRequest(token_ids=[1, 2, 3], start=1, top_k=top_k))
        yield await asyncio.to_thread(Teacher, completer, info, top_k)


async def score_saved(completer: Completer, records: list[Trajectory], top_k: int, tokenizer: Any) -> list[Trajectory]:
    """Return copies of some records, with a teacher's scores. The first failure raises."""
    if not isinstance(top_k, int) or top_k < 0:
        raise UsageError(f"`top_k` must be a whole number of 0 or more, not {top_k!r}.")
    copies = [replace(record) for record in records]
    with_tokens = [record for record in copies if any(turn.spans for turn in record.turns)]
    async with teaching(completer, top_k) as teacher:
        for source in [tokenizer] if tokenizer is not None else {record.run.tokenizer for record in with_tokens}:
            if source is None:
                raise UsageError("These episodes do not name their tokenizer. Pass that of their model as `tokenizer`.")
            teacher.check_vocabulary(await asyncio.to_thread(load_light_tokenizer, source))
        waiting = iter(with_tokens)

        async def work() -> None:
            for record in waiting:
                await teacher.score(record)

        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(_AT_ONCE):
                    workers.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
    return copies


def _of_spans(spans: list[Span], scored: dict[int, tuple[int, Scores]]) -> Scores | None:
    """Pick a turn's scores from those of the segments, each of which begins at a given position."""
    picked = Scores([])
    for span in spans:
        start, scores = scored[span.segment]
        places = slice(span.start - start, span.end - start)
        picked.logprobs += scores.logprobs[places]
        picked.top_ids += scores.top_ids[places]
        picked.top_logprobs += scores.top_logprobs[places]
    return picked if spans else None
