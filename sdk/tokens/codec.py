"""Markup to token IDs, and sampled IDs to text.

Where no text spells a control token, the IDs are the tokenizer's own. Where some does, it gets ordinary tokens.
"""

import json
import re
import string
from bisect import bisect_right
from itertools import chain, groupby
from typing import Any

from tokenizers import Tokenizer, models

from tokengym.errors import TemplateError
from tokengym.sdk.tokens.cache import Cache
from tokengym.sdk.tokens.controls import Controls, unshield

_WORD_GAP = re.compile(r" (?<=[!-~] )(?=[!-~])")
"""One space between two visible ASCII characters."""
_ENTRY_COST = 64
"""What a cache entry costs beyond its text, in characters."""


class Codec:
    def __init__(self, tokenizer: Any) -> None:
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if not isinstance(backend, Tokenizer):
            raise TemplateError(
                f"{type(tokenizer).__name__} is not backed by the `tokenizers` library, so its control tokens cannot "
                "be kept apart from text. Pass a tokenizer that has a tokenizer.json, as AutoTokenizer gives."
            )
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        # Some vocabularies list runs of white space as added tokens. They are text, whoever writes them.
        spaces = [token for token in added.values() if token.content.isspace()]
        self._added = {token.content: token for token in added.values() if not token.content.isspace()}
        self.ids = {token.content: id_ for id_, token in added.items() if not token.content.isspace()}
        """The ID of each control token."""
        self.controls = Controls(self.ids)
        self._forbidden = frozenset(self.ids.values())
        self._strips_left = frozenset(text for text, token in self._added.items() if token.lstrip)
        self._strips_right = frozenset(text for text, token in self._added.items() if token.rstrip)
        self.vocab_size: int = max(backend.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1)

        self._at_start = _Plain(backend, spaces, prefixes={"first", "always"})
        self._after_control = _Plain(backend, spaces, prefixes={"always"})
        self._mid_text = _Plain(backend, spaces, prefixes=set())
        self._words_stand_alone = not spaces and self._mid_text.keeps_words_apart()
        self._runs: Cache[str, list[int]] = Cache(2_000_000)
        self._words: Cache[str, list[int]] = Cache(4_000_000)
        # A decoder may drop the space that starts a text, so a plain token goes first.
        self._anchor = [next((id_ for id_ in range(self.vocab_size) if backend.decode([id_]).isalnum()), 0)]
        self._anchor_length = len(backend.decode(self._anchor, skip_special_tokens=False))

    def encode(self, markup: str, *, continues: bool = False) -> list[int]:
        """The IDs of a whole prompt or, with `continues`, of text that follows other tokens."""
        first, *rest = self.controls.pattern.split(markup)
        first = unshield(first)
        if rest and rest[0] in self._strips_left:
            first = first.rstrip()
        ids = self._encode_run(first, self._mid_text if continues else self._at_start) if first else []
        for index in range(0, len(rest), 2):
            control, run = rest[index], unshield(rest[index + 1])
            ids.append(self.ids[control])
            if control in self._strips_right:
                run = run.lstrip()
            if self._strips_left and index + 2 < len(rest) and rest[index + 2] in self._strips_left:
                run = run.rstrip()
            if run:
                ids += self._runs.get(run) or self._runs.keep(
                    run, self._encode_run(run, self._after_control), len(run) + _ENTRY_COST
                )
        return ids

    def agrees_on(self, markup: str) -> bool:
        """Whether the tokenizer itself gives the same IDs for markup that hides nothing."""
        ours = self.encode(markup)
        theirs: list[int] = self._backend.encode(markup, add_special_tokens=False).ids
        # The backend remembers the padding and truncation of its last caller.
        return bool(self._backend.padding or self._backend.truncation) or ours == theirs

    def decode(self, ids: list[int]) -> str:
        """The text of tokens that follow others, so a leading space is kept."""
        text: str = self._backend.decode(self._anchor + ids, skip_special_tokens=False)
        return text[self._anchor_length :]

    def decode_markup(self, ids: list[int]) -> str:
        """As `decode`, but a control token that was only spelt out stays text."""
        return "".join(
            self.decode(list(run)) if are_controls else self.controls.shield(self.decode(list(run)))
            for are_controls, run in groupby(ids, key=self._forbidden.__contains__)
        )

    def index_at(self, ids: list[int], character: int) -> int:
        """The index of the token that holds this character of `decode(ids)`."""
        return bisect_right(range(len(ids)), character, key=lambda index: len(self.decode(ids[: index + 1])))

    def _encode_run(self, text: str, plain: "_Plain") -> list[int]:
        ids = self._encode_by_word(text, plain) if self._words_stand_alone else plain.encode(text)
        return ids if self._forbidden.isdisjoint(ids) else [id_ for old in ids for id_ in self._spelt_out(old, text)]

    def _encode_by_word(self, text: str, plain: "_Plain") -> list[int]:
        first, *words = _WORD_GAP.split(text)
        known = list(map(self._words.get, words))
        if None in known:
            missing = list({word for word, ids in zip(words, known, strict=True) if ids is None})
            found = dict(zip(missing, self._mid_text.encode_each([" " + word for word in missing]), strict=True))
            known = [found[word] if ids is None else ids for word, ids in zip(words, known, strict=True)]
            for word, ids in found.items():
                self._words.keep(word, ids, len(word) + _ENTRY_COST)
        return [*plain.encode_cached(first), *chain.from_iterable(known)]  # type: ignore[arg-type]

    def _spelt_out(self, id_: int, text: str) -> list[int]:
        """Some models hold control tokens in their own vocabulary too, and can reach them from plain text."""
        spelling = self._backend.id_to_token(id_)
        normalizer = self._backend.normalizer
        if id_ not in self._forbidden or spelling not in (normalizer.normalize_str(text) if normalizer else text):
            return [id_]  # The unknown token, or a byte that is listed as an added token.
        return [part for character in spelling for part in self._mid_text.encode(character)]


class _Plain:
    """The tokenizer without its control tokens. SentencePiece's prefix space is kept only under the given schemes."""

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
        return self._cache.get(text) or self._cache.keep(text, self.encode(text), len(text) + _ENTRY_COST)

    def encode_each(self, words: list[str]) -> list[list[int]]:
        encoding = self._tokenizer.encode(words, is_pretokenized=True, add_special_tokens=False)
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
