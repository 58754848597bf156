"""Says which tokens may come next in a reply that must obey a JSON Schema. llguidance does the work."""

import functools
import json
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from tokengym.errors import EngineError, UsageError
from tokengym.sdk.engines.local.sampling import Mask


class Grammar:
    """Tracks one reply under a schema. It allows a token of `stops` only once the text is a whole JSON value."""

    def __init__(self, schema: dict[str, Any], tokenizer: Tokenizer | None, stops: tuple[int, ...]) -> None:
        if tokenizer is None or not stops:
            raise UsageError("A request with a schema needs its `tokenizer`, and a stop token to end the reply.")
        self._stops = list(stops)
        self._matcher = _compiled(json.dumps(schema), tokenizer, stops).deep_copy()

    def allowed(self, vocab_size: int) -> Mask:
        """Return the tokens that may come next. A model often has more logits than its tokenizer has tokens."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        mask = np.unpackbits(bits, count=vocab_size, bitorder="little").view(np.bool_)
        mask[[stop for stop in self._stops if stop < vocab_size]] = self._matcher.is_accepting()
        if self._matcher.is_error() or not mask.any():
            cause = self._matcher.get_error() or "it allows none of the model's tokens."
            raise EngineError(f"The reply cannot go on under its schema: {cause}")
        return mask

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)

    def restart(self) -> None:
        self._matcher.reset()


@functools.lru_cache(maxsize=64)
def _compiled(schema: str, tokenizer: Tokenizer, stops: tuple[int, ...]) -> LLMatcher:
    grammar = LLMatcher.grammar_from_json_schema(
        schema,
        # This is room enough to indent. Without a bound, a model that dislikes the schema writes spaces to the end.
        defaults={"whitespace_pattern": r"[ \t\r\n]{1,40}"},
        # A schema could otherwise tell llguidance, under "x-guidance", to skip the keywords that it cannot enforce.
        overrides={"lenient": False, "coerce_one_of": False},
    )
    matcher = LLMatcher(
        _vocabulary(tokenizer, stops), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False)
    )
    if matcher.is_error():
        raise UsageError(f"The local engine cannot enforce this schema: {matcher.get_error():.500}")
    return matcher


@functools.lru_cache(maxsize=4)
def _vocabulary(tokenizer: Tokenizer, stops: tuple[int, ...]) -> LLTokenizer:
    """Return the tokenizer as llguidance reads it, which takes about a second for a large one."""
    parts = json.loads(tokenizer.to_str()) | {"padding": None, "truncation": None}
    for token in parts["added_tokens"]:
        # llguidance keeps special tokens out of strings. A parser would take any other added token for markup too.
        token["special"] = not token["content"].isspace()
    try:
        return LLTokenizer(json.dumps(parts), eos_token=list(stops))
    except ValueError as error:
        raise UsageError(f"The local engine cannot enforce a schema with this tokenizer: {error}") from None
