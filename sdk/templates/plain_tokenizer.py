"""A tokenizer without its control tokens, so that no text can become one."""

import contextlib
import functools
import json
import random
import string
from typing import Any

import fastokens
from tokenizers import Tokenizer, models

_PIECES = [
    *string.printable,
    *"\u00e9\u0301\u0323\u00a0\u00df\u0130\u017f\u0416\u0627\u0663\u0915\u093f\u200d\u2028\u2581\u3000\u65e5\ufb01\ufffd\U0001f642",
    *("  ", "    ", "\n\n", "\r\n", "\n    ", " the", "The", "HTTPServer", "snake_case", "'s", "'LL", "12345", '": "'),
]
"""Where implementations differ: white space, case, digits, contractions, marks, and what normalising changes."""


class PlainTokenizer:
    """Encodes with `fastokens` where that is proved to give the same IDs, and otherwise with `tokenizers`."""

    def __init__(self, backend: Any, spaces: list[Any], steps: str) -> None:
        self._tokenizer = Tokenizer.from_str(steps)
        self._tokenizer.model = backend.model  # Shared, not copied.
        self._tokenizer.add_tokens(spaces)
        self._true_ids = {self._tokenizer.token_to_id(t.content): backend.token_to_id(t.content) for t in spaces}
        fast = _load_fast(self._tokenizer.to_str())
        self._fast = fast if fast and self._agrees_with(fast, [token.content for token in spaces]) else None

    @property
    def is_fast(self) -> bool:
        return self._fast is not None

    def encode(self, text: str) -> list[int]:
        ids = None
        if self._fast:
            with contextlib.suppress(ValueError):  # It refuses a byte that has no token, which `tokenizers` leaves out.
                ids = self._fast.encode(text).ids
        if ids is None:
            ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        return [self._true_ids.get(id_, id_) for id_ in ids] if self._true_ids else ids

    def _agrees_with(self, fast: fastokens.Tokenizer, spaces: list[str]) -> bool:
        """Compare the two on awkward texts, and on texts that are made of this vocabulary's own tokens."""
        rng, size = random.Random(0), self._tokenizer.get_vocab_size()
        tokens = [self._tokenizer.id_to_token(rng.randrange(size)) or "" for _ in range(200)]
        words = [token.replace("\u0120", " ").replace("\u2581", " ") for token in tokens]
        texts = ["".join(rng.choices(_PIECES + spaces + words * (number % 2), k=40)) for number in range(40)]
        try:
            return all(fast.encode(t).ids == self._tokenizer.encode(t, add_special_tokens=False).ids for t in texts)
        except ValueError:
            return False


@functools.lru_cache(maxsize=4)
def _load_fast(tokenizer_json: str) -> fastokens.Tokenizer | None:
    """Load a tokenizer, which takes up to two seconds, or return None for a kind that `fastokens` cannot read."""
    try:
        return fastokens.Tokenizer.from_json_str(tokenizer_json)
    except ValueError:
        return None


def steps_of(backend: Any, prefixes: set[str]) -> str:
    """Return the JSON of a tokenizer that has no vocabulary, and that cuts up text as `backend` does.

    It adds SentencePiece's prefix space only under the schemes in `prefixes`.
    """
    shell = Tokenizer(models.BPE())
    shell.normalizer, shell.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    return json.dumps(_with_prefixes(json.loads(shell.to_str()), prefixes))


def _with_prefixes(part: Any, schemes: set[str]) -> Any:
    """A tokenizer's JSON, less each step that adds a prefix space under a scheme that is not in `schemes`."""
    if isinstance(part, list):
        return [_with_prefixes(item, schemes) for item in part]
    if not isinstance(part, dict):
        return part
    part = {key: _with_prefixes(value, schemes) for key, value in part.items()}
    if part.get("type") == "Metaspace" and part["prepend_scheme"] not in schemes:
        return part | {"prepend_scheme": "never"}
    if part.get("type") == "ByteLevel" and not schemes:
        return part | {"add_prefix_space": False}
    if part.get("type") == "Prepend" and not schemes:
        return {"type": "Sequence", "normalizers": []}
    return part
