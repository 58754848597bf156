"""Markup to token IDs, and sampled IDs to text.

Where no text spells a control token, the IDs are the tokenizer's own. Where some does, it gets ordinary tokens.
"""

import json
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from tokengym.errors import TemplateError
from tokengym.sdk.templates.controls import Controls
from tokengym.sdk.templates.plain_tokenizer import PlainTokenizer, steps_of

_MANY_TOKENS = 256
"""From this many on, NumPy looks up their texts faster than a dictionary does."""

_Run = tuple[str, bool]
"""A stretch of text between control tokens, and whether it begins its prompt."""
Runs = dict[_Run, tuple[_Run, "array[int]"]]
"""Each run's IDs. The run is there too, so that later prompts share this one copy of its text."""


class _Texts(dict[int, str]):
    """Each token's text, found when it is first asked for."""

    def __init__(self, find: Callable[[int], str], vocab_size: int) -> None:
        self._find = find
        # The last place is for every ID past the vocabulary, to which a model's embeddings may be padded.
        self._array, self._is_missing = np.full(vocab_size + 1, "", object), np.arange(vocab_size + 1) < vocab_size

    def __missing__(self, id_: int) -> str:
        return self.setdefault(id_, self._find(id_))

    def joined(self, ids: Sequence[int]) -> str:
        if len(ids) < _MANY_TOKENS:
            return "".join(map(self.__getitem__, ids))
        for id_ in set(np.compress(self._is_missing.take(ids, mode="clip"), ids).tolist()):
            self._array[id_], self._is_missing[id_] = self[id_], False
        return "".join(self._array.take(ids, mode="clip").tolist())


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

        places = [steps_of(backend, prefixes) for prefixes in ({"first", "always"}, {"always"}, set())]
        plain = {steps: PlainTokenizer(backend, spaces, steps) for steps in set(places)}  # most have one for all three
        self._at_start, self._after_control, self._mid_text = map(plain.__getitem__, places)
        self._tokens_decode_alone = _decodes_token_by_token(backend.decoder)
        self._special = frozenset(id_ for id_, token in added.items() if token.special)
        self._texts = _Texts(lambda id_: self._decode([id_]), self.vocab_size)
        self._plain_texts = _Texts(lambda id_: "" if id_ in self._special else self._texts[id_], self.vocab_size)
        # A decoder may drop the space that starts a text, so a plain token goes first.
        self._anchor = [next((id_ for id_ in range(self.vocab_size) if backend.decode([id_]).isalnum()), 0)]
        self._anchor_length = len(backend.decode(self._anchor, skip_special_tokens=False))

    def encode(self, markup: str, *, continues: bool = False) -> list[int]:
        """The IDs of a whole prompt or, with `continues`, of text that follows other tokens."""
        ids: list[int] = []
        for control, run in self._pieces(markup):
            if control:
                ids.append(self.ids[control])
            if run:
                plain = self._after_control if control else self._mid_text if continues else self._at_start
                ids += self._encode_run(run, plain)
        return ids

    def encode_again(self, markup: str, known: Runs) -> tuple["array[int]", Runs]:
        """Return the IDs of a whole prompt, and its runs. Those of an earlier prompt, in `known`, are not encoded."""
        ids, runs = array("I"), Runs()
        for control, run in self._pieces(markup):
            if control:
                ids.append(self.ids[control])
            if run:
                plain, key = self._after_control if control else self._at_start, (run, not control)
                key, found = known.get(key) or (key, array("I", self._encode_run(run, plain)))
                runs[key] = key, found
                ids += found
        return ids, runs

    def _pieces(self, markup: str) -> Iterator[tuple[str, str]]:
        """Yield each control token with the text that follows it. The text at the start follows an empty one."""
        parts = ["", *self.controls.split(markup), ""]
        for index in range(0, len(parts) - 1, 2):
            control, run, following = parts[index : index + 3]
            run = run.lstrip() if control in self._strips_right else run
            yield control, run.rstrip() if following in self._strips_left else run

    def agrees_on(self, markup: str) -> bool:
        """Whether the tokenizer itself gives the same IDs for markup that hides nothing."""
        ours = self.encode(markup)
        theirs: list[int] = self._backend.encode(markup, add_special_tokens=False).ids
        # The backend remembers the padding and truncation of its last caller.
        return bool(self._backend.padding or self._backend.truncation) or ours == theirs

    def decode(self, ids: Sequence[int], *, skip_special: bool = False) -> str:
        """Return the text of tokens that follow others, so a leading space is kept."""
        if self._tokens_decode_alone:
            text = (self._plain_texts if skip_special else self._texts).joined(ids)
            if "\ufffd" not in text:  # Otherwise a character is spread over several tokens.
                return text
        return self._decode([id_ for id_ in ids if id_ not in self._special] if skip_special else ids)

    def _decode(self, ids: Sequence[int]) -> str:
        known = [id_ for id_ in ids if id_ < self.vocab_size]  # A model's embeddings may be padded past it.
        text: str = self._backend.decode(self._anchor + known, skip_special_tokens=False)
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

    def _encode_run(self, text: str, plain: PlainTokenizer) -> list[int]:
        ids = plain.encode(text)
        return ids if self._forbidden.isdisjoint(ids) else [id_ for old in ids for id_ in self._spelt_out(old, text)]

    def _spelt_out(self, id_: int, text: str) -> list[int]:
        """Some models hold control tokens in their own vocabulary too, and can reach them from plain text."""
        spelling = self._backend.id_to_token(id_) or ""
        normalizer = self._backend.normalizer
        if id_ not in self._forbidden or spelling not in (normalizer.normalize_str(text) if normalizer else text):
            return [id_]  # The unknown token, or a byte that is listed as an added token.
        return [part for character in spelling for part in self._mid_text.encode(character)]


def _decodes_token_by_token(decoder: Any) -> bool:
    """Whether a text is its tokens' texts joined, once the space at its start and split characters are set aside."""
    if decoder is None:
        return False
    state = json.loads(decoder.__getstate__())
    steps = state.get("decoders", [state])
    kinds = [step["type"] for step in steps]
    fused = steps[kinds.index("Fuse") + 1 :] if "Fuse" in kinds else []
    return set(kinds) <= {"ByteLevel", "Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"} and all(
        step["type"] == "Strip" and not step["stop"] for step in fused
    )
