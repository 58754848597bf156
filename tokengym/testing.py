"""Test an agent or an environment with no model: an engine that says what you tell it to, and a check of its tokens.

engine = ScriptedEngine([ToolCall("submit_guess", {"guess": "crane"}), "I give up."])
batch = sdk.rollout("wordle", engine.policy(), agent=my_agent)
assert_exact(batch, engine.log)
"""

import asyncio
import contextlib
import random
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeAlias, Unpack

from msgspec.structs import replace

from tokengym.environments import ToolCall
from tokengym.sdk import ContextOverflow, Engine, EngineInfo, Generation, Policy, Request, Trajectory
from tokengym.sdk.engines.base import Feature, ScoreRequest
from tokengym.sdk.policy import TokenKeywords
from tokengym.sdk.templates import ChatFormat
from tokengym.sdk.templates.tokenizer.loading import load_template
from tokengym.sdk.types import PromptImage, Scores

__all__ = ["ScriptedEngine", "assert_exact"]

ScriptedTurn: TypeAlias = str | ToolCall | list[int] | Generation | BaseException

_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


class Exchange(NamedTuple):
    """One request to a scripted engine, with what the engine answered."""

    request: Request
    generation: Generation


class ScriptedEngine(Engine):
    """An engine that replies from a script, for testing an agent or an environment with no model.

    It accepts images and schemas, and follows its script all the same. As a teacher it makes up a logprob for each
    token, which depends only on the tokens and images up to there.

    Args:
        script: An episode's replies in order, of which the last repeats, or a function from a prompt's text to a reply.
            Text or a `ToolCall` gets an end token. Token IDs or a `Generation` are sent as they are. An exception is
            raised.
        tokenizer: A transformers tokenizer. By default it is a built-in one, with a token for each byte.
        max_context: The most tokens that the engine holds.
        delay: How many seconds each request takes.
    """

    name = "scripted"
    """What records have as their `run.engine`."""

    def __init__(
        self,
        script: Sequence[ScriptedTurn] | Callable[[str], ScriptedTurn],
        tokenizer: Any = None,
        *,
        max_context: int | None = None,
        delay: float = 0.0,
    ) -> None:
        self.script, self.tokenizer = [script] if isinstance(script, str) else script, tokenizer or _byte_tokenizer()
        self.max_context, self.delay = max_context, delay
        self.log: list[Exchange] = []
        """Each request so far with its generation, to pass to `assert_exact`."""
        self._format_options: dict[str, Any] = {}
        self._turns: Counter[str] = Counter()

    def policy(self, **keywords: Unpack[TokenKeywords]) -> Policy:
        """Return a policy that plays through this engine. It takes the keywords of `TokenOptions`."""
        keywords.setdefault("tokenizer", self.tokenizer)
        self._format_options = {name: keywords.get(name) for name in ("chat_template", "tool_format")}
        return Policy(self, **keywords)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[EngineInfo]:
        yield EngineInfo(model="scripted", max_context=self.max_context, logprob_mode="processed")

    async def generate(self, request: Request) -> Generation:
        await asyncio.sleep(self.delay)
        room = min(request.max_tokens, (self.max_context or 10**9) - len(request.prompt_ids))
        if room <= 0:
            raise ContextOverflow("The prompt does not fit.")
        said, rng = self._line(self._turns[request.session], request), random.Random(request.seed)
        if isinstance(said, BaseException):
            self._turns[request.session] += not callable(self.script)
            raise said
        if isinstance(said, ToolCall):
            said = self._chat_format.style.format.render_calls([said])
        if isinstance(said, str):
            said = [*self._encode(said, rng), self.tokenizer.eos_token_id]
        if not isinstance(said, Generation):
            ids = list(said[:room])
            said = Generation(ids, [-rng.random() for _ in ids], "stop" if len(ids) == len(said) else "length")
        self._turns[request.session] += 1
        self.log.append(Exchange(replace(request, prompt_ids=list(request.prompt_ids)), said))
        return said

    async def require(self, feature: Feature) -> None:
        return

    async def score(self, request: ScoreRequest) -> Scores:
        await asyncio.sleep(self.delay)
        ids = request.token_ids[request.start :]
        hashes = list(_prefix_hashes(request.token_ids, request.images))[request.start :]
        scores = Scores([-0.5 - random.Random(hashed).random() for hashed in hashes])
        if ranks := range(request.top_k):
            scores.top_ids = [[(id_ + rank) % len(self.tokenizer) for rank in ranks] for id_ in ids]
            scores.top_logprobs = [[logprob - 2 * rank for rank in ranks] for logprob in scores.logprobs]
        return scores

    def _line(self, turn: int, request: Request) -> ScriptedTurn:
        if callable(self.script):
            return self.script(self.tokenizer.decode(request.prompt_ids))
        return self.script[min(turn, len(self.script) - 1)]

    def _encode(self, text: str, rng: random.Random) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    @cached_property
    def _chat_format(self) -> ChatFormat:
        template, tool_format = map(self._format_options.get, ("chat_template", "tool_format"))
        return ChatFormat(self.tokenizer, chat_template=load_template(template), tool_format=tool_format)


def assert_exact(episodes: Iterable[Trajectory], log: Iterable[Exchange], *, all_trained: bool = True) -> None:
    """Assert that each trained token was sampled once, with its logprob, after exactly the tokens before it.

    `log` is the `ScriptedEngine.log` of the engine that played. With `all_trained`, each sampled token must be trained
    too. Turn that off for `train=False`, stop strings and schemas.
    """
    sampled: Counter[tuple[int, float]] = Counter()
    for request, generation in log:
        hashes = list(_prefix_hashes(request.prompt_ids + generation.token_ids, request.images))[
            len(request.prompt_ids) :
        ]
        sampled.update(zip(hashes, generation.logprobs, strict=True))
    if not sampled:
        raise AssertionError(
            "The engine sampled nothing, so there is nothing to check. A worker's copy keeps its own log."
        )
    for episode in episodes:
        for number, segment in enumerate(episode.segments):
            hashes = list(_prefix_hashes(segment.token_ids, episode.images[number] if episode.images else ()))
            for position, token in enumerate(zip(hashes, segment.logprobs, strict=True)):
                sampled[token] -= segment.loss_mask[position]
                if sampled[token] < 0:
                    raise AssertionError(
                        f"Group {episode.group}, sample {episode.sample}, segment {number}: the token at {position} is "
                        "trained twice, or the engine did not sample it after those tokens with that logprob."
                    )
    if all_trained and sampled.total():
        raise AssertionError(f"{sampled.total()} sampled tokens are trained nowhere.")


def _prefix_hashes(ids: list[int], images: Sequence[PromptImage]) -> Iterator[int]:
    """Yield for each token a hash of it, and of all the tokens and images before it."""
    hashed, digests = 0, {placed.start: int(placed.image.digest, 16) for placed in images}
    for position, id_ in enumerate(ids):
        yield (hashed := hash((hashed, id_, digests.get(position, 0))))


@cache
def _byte_tokenizer() -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: id_ for id_, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<|start|>", "<|end|>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_TEMPLATE, eos_token="<|end|>")
