"""A tokenizer without its control tokens, so that no text can become one."""

import json
import re
import string
from typing import Any

from tokenizers import Tokenizer, models

from tokengym.sdk.cache import ENTRY_COST, Cache

WORD_GAP = re.compile(r" (?<=[!-~] )(?=[!-~])")
"""One space between two visible ASCII characters."""


class PlainTokenizer:
    """SentencePiece's prefix space is added only under the schemes in `prefixes`."""

    def __init__(self, backend: Any, spaces: list[Any], prefixes: set[str]) -> None:
        shell = Tokenizer(models.BPE())
        shell.normalizer, shell.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        self._tokenizer = Tokenizer.from_str(json.dumps(_with_prefixes(json.loads(shell.to_str()), prefixes)))
        self._tokenizer.model = backend.model  # Shared, not copied.
        self._tokenizer.add_tokens(spaces)
        self._true_ids = {self._tokenizer.token_to_id(t.content): backend.token_to_id(t.content) for t in spaces}
        self._cache: Cache[str, list[int]] = Cache(500_000)

    def encode(self, text: str) -> list[int]:
        return self._ids(self._tokenizer.encode(text, add_special_tokens=False))

    def encode_cached(self, text: str) -> list[int]:
        return self._cache.get(text) or self._cache.keep(text, self.encode(text), len(text) + ENTRY_COST)

    def encode_each(self, words: list[str]) -> list[list[int]]:
        encoding: Any = self._tokenizer.encode(words, is_pretokenized=True, add_special_tokens=False)
        each: list[list[int]] = [[] for _ in words]
        for word, id_ in zip(encoding.word_ids, self._ids(encoding), strict=True):
            each[word].append(id_)
        return each

    def keeps_words_apart(self) -> bool:
        """Whether the tokens on one side of a word gap never depend on the other side, so words can be cached."""
        visible = string.ascii_letters + string.digits + string.punctuation
        words = [word for a in visible for b in "aZ7.'\"}" for word in (a + b, b + a, a + a)]
        words += ["of", "the", "12345", "it's", "x\n\ny", "x  y", "x \n y", "cafe\u0301,", "a/\n/b"]
        words = ["start", *(" " + word for word in words)]
        if self._pieces("".join(words)) == [piece for word in words for piece in self._pieces(word)]:
            return True
        # SentencePiece's BPE does not cut text up first, but it can only merge into tokens that it has.
        model = self._tokenizer.model
        return (
            isinstance(model, models.BPE)
            and not (model.ignore_merges or model.continuing_subword_prefix or model.end_of_word_suffix)
            and self._pieces(" a b") == ["▁a▁b"]
            and self._pieces("".join(words)) == ["".join(piece for word in words for piece in self._pieces(word))]
            and not re.search("[!-~]▁", "\n".join(self._tokenizer.get_vocab()))
        )

    def _pieces(self, text: str) -> list[str]:
        normalizer, splitter = self._tokenizer.normalizer, self._tokenizer.pre_tokenizer
        text = normalizer.normalize_str(text) if normalizer is not None else text
        return [piece for piece, _ in splitter.pre_tokenize_str(text)] if splitter is not None else [text]

    def _ids(self, encoding: Any) -> list[int]:
        ids: list[int] = encoding.ids
        return [self._true_ids.get(id_, id_) for id_ in ids] if self._true_ids else ids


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
