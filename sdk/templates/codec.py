"""Markup to token IDs, and sampled IDs to text.

Where no text spells a control token, the IDs are the tokenizer's own. Where some does, it gets ordinary tokens.
"""

import json
from bisect import bisect_right
from itertools import chain, groupby
from typing import Any

from tokenizers import Tokenizer

from tokengym.errors import TemplateError
from tokengym.sdk.cache import ENTRY_COST, Cache
from tokengym.sdk.templates.controls import Controls
from tokengym.sdk.templates.plain_tokenizer import WORD_GAP, PlainTokenizer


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

        self._at_start = PlainTokenizer(backend, spaces, prefixes={"first", "always"})
        self._after_control = PlainTokenizer(backend, spaces, prefixes={"always"})
        self._mid_text = PlainTokenizer(backend, spaces, prefixes=set())
        self._words_stand_alone = not spaces and self._mid_text.keeps_words_apart()
        self._runs: Cache[str, list[int]] = Cache(2_000_000)
        self._words: Cache[str, list[int]] = Cache(4_000_000)
        self._tokens_decode_alone = _decodes_token_by_token(backend.decoder)
        self._texts: dict[int, str] = {}
        # A decoder may drop the space that starts a text, so a plain token goes first.
        self._anchor = [next((id_ for id_ in range(self.vocab_size) if backend.decode([id_]).isalnum()), 0)]
        self._anchor_length = len(backend.decode(self._anchor, skip_special_tokens=False))

    def encode(self, markup: str, *, continues: bool = False) -> list[int]:
        """The IDs of a whole prompt or, with `continues`, of text that follows other tokens."""
        first, *rest = self.controls.split(markup)
        if rest and rest[0] in self._strips_left:
            first = first.rstrip()
        ids = self._encode_run(first, self._mid_text if continues else self._at_start) if first else []
        for index in range(0, len(rest), 2):
            control, run = rest[index], rest[index + 1]
            ids.append(self.ids[control])
            if control in self._strips_right:
                run = run.lstrip()
            if self._strips_left and index + 2 < len(rest) and rest[index + 2] in self._strips_left:
                run = run.rstrip()
            if run:
                ids += self._runs.get(run) or self._runs.keep(
                    run, self._encode_run(run, self._after_control), len(run) + ENTRY_COST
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
        if self._tokens_decode_alone:
            texts = self._texts
            try:
                text = "".join(map(texts.__getitem__, ids))
            except KeyError:
                texts |= {id_: self._decode([id_]) for id_ in set(ids) - texts.keys() if id_ < self.vocab_size}
                text = "".join([texts.get(id_, "") for id_ in ids])
            if "\ufffd" not in text:  # Otherwise a character is spread over several tokens.
                return text
        return self._decode(ids)

    def _decode(self, ids: list[int]) -> str:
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
        ids = self._encode_by_word(text, plain) if self._words_stand_alone else plain.encode(text)
        return ids if self._forbidden.isdisjoint(ids) else [id_ for old in ids for id_ in self._spelt_out(old, text)]

    def _encode_by_word(self, text: str, plain: PlainTokenizer) -> list[int]:
        first, *words = WORD_GAP.split(text)
        known = list(map(self._words.get, words))
        if None in known:
            missing = list({word for word, ids in zip(words, known, strict=True) if ids is None})
            found = dict(zip(missing, self._mid_text.encode_each([" " + word for word in missing]), strict=True))
            known = [found[word] if ids is None else ids for word, ids in zip(words, known, strict=True)]
            for word, ids in found.items():
                self._words.keep(word, ids, len(word) + ENTRY_COST)
        return [*plain.encode_cached(first), *chain.from_iterable(known)]  # type: ignore[arg-type]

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
