"""Turns markup into token IDs, and sampled IDs into text, so that nobody's text can become a control token.

*Markup* is a string in which every control token is meant as one. Other people's text enters markup through
`Controls.shield`, which hides the spellings of control tokens behind Unicode noncharacters. `Codec.encode` gives such a
spelling ordinary tokens. Where no text spells a control token, the IDs are the tokenizer's own.
"""

import contextlib
import functools
import json
import random
import re
import string
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, TypeVar

import fastokens
import numpy as np
from tokenizers import Tokenizer, models

from tokengym.errors import TemplateError

_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_DIGITS = "".join(map(chr, range(0xFDE0, 0xFDF0)))
_TO_DIGITS = str.maketrans("0123456789abcdef", _DIGITS)
_FROM_DIGITS = str.maketrans(_DIGITS, "0123456789abcdef")
_ESCAPED = re.compile(f"{_OPEN}([{_DIGITS}]+){_CLOSE}")
_SURROGATE = re.compile("[\ud800-\udfff]")

FENCE = _OPEN + _CLOSE
"""Stands for no text. A control token cannot form across it."""

_MANY_TOKENS = 256
"""From this many on, NumPy looks up their texts faster than a dictionary does."""

Key = TypeVar("Key")
Value = TypeVar("Value")

_Run = tuple[str, bool]
"""A stretch of text between control tokens, and whether it begins its prompt."""
Runs = dict[_Run, tuple[_Run, "array[int]"]]
"""Each run's IDs. The run is there too, so that later prompts share this one copy of its text."""

_PIECES = [
    *string.printable,
    *"\u00e9\u0301\u0323\u00a0\u00df\u0130\u017f\u0416\u0627\u0663\u0915\u093f\u200d\u2028\u2581\u3000\u65e5\ufb01\ufffd\U0001f642",
    *("  ", "    ", "\n\n", "\r\n", "\n    ", " the", "The", "HTTPServer", "snake_case", "'s", "'LL", "12345", '": "'),
]
"""Where implementations differ: white space, case, digits, contractions, marks, and what normalising changes."""


class Markup(str):
    """A message's text that we have already shielded, because it holds control tokens of our own."""

    __slots__ = ()


class Controls:
    """Finds a tokenizer's control tokens in markup, and hides their spellings in text."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self.tokens = frozenset(tokens)
        spellings = _alternatives(sorted(self.tokens)) if self.tokens else "(?!)"
        self.pattern = re.compile(f"({spellings})")
        """Matches the longest control token, leftmost first, as the tokenizer does."""
        self._to_escape = re.compile(f"(?={spellings}|{_OPEN}).", re.DOTALL)

    def split(self, markup: str) -> list[str]:
        """Return text and control tokens by turns, beginning and ending with text, which may be empty."""
        parts = [""]
        for piece in markup.split(FENCE):
            found = self.pattern.split(piece)
            if _OPEN in piece:
                found = list(map(unshield, found))
            parts[-1] += found[0]
            parts += found[1:]
        return parts

    def shield(self, text: str) -> str:
        """Return markup in which nothing that `text` spells is a control token."""
        text = encodable(text)
        if _OPEN not in text and not self.pattern.search(text):
            return text
        return self._to_escape.sub(lambda match: _OPEN + f"{ord(match[0]):x}".translate(_TO_DIGITS) + _CLOSE, text)

    def fenced(self, text: str) -> str:
        """Shield a text, and keep it from completing a control token with what stands beside it."""
        return FENCE + self.shield(text) + FENCE

    def shield_all(self, value: Any) -> Any:
        """Return a copy of JSON data with every string shielded, keys included."""
        if isinstance(value, str):
            return str(value) if isinstance(value, Markup) else self.shield(value)
        if isinstance(value, dict):
            return {self.shield_all(key): self.shield_all(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.shield_all(item) for item in value]
        return value

    def content(self, markup: str) -> str:
        """Return markup as a message's content, which is ordinary text unless it needs control tokens."""
        return Markup(markup) if self.pattern.search(markup) else unshield(markup)

    def markup(self, content: str) -> str:
        """Return a message's content as markup. This is the inverse of `content`."""
        return content if isinstance(content, Markup) else self.shield(content)


def is_shielded(markup: str) -> bool:
    return _OPEN in markup


def encodable(text: str) -> str:
    """Replace halves of characters, which JSON can spell but no tokenizer can encode."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def unshield(markup: str) -> str:
    """Return exactly the text that was shielded."""
    markup = markup.replace(FENCE, "")
    if _OPEN not in markup:
        return markup
    return _ESCAPED.sub(lambda match: chr(int(match[1].translate(_FROM_DIGITS), 16)), markup)


def _alternatives(words: list[str]) -> str:
    """Make a pattern for any of the sorted `words`, nested by prefix so that a thousand cost as little as one."""
    branches: list[str] = [
        re.escape(first) + _alternatives([word[1:] for word in group])
        for first, group in groupby(filter(None, words), key=lambda word: word[0])
    ]
    if len(branches) == 1 and words[0]:
        return branches[0]
    return f"(?:{'|'.join(branches)}){'' if words[0] else '?'}" if branches else ""


class PlainTokenizer:
    """A tokenizer without its control tokens. It uses the faster `fastokens` if that proves to give the same IDs."""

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


def _steps_of(backend: Any, prefixes: set[str]) -> str:
    """Return the JSON of a tokenizer that has no vocabulary, and that cuts up text as `backend` does.

    It adds SentencePiece's prefix space only under the schemes in `prefixes`.
    """
    shell = Tokenizer(models.BPE())
    shell.normalizer, shell.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    return json.dumps(_with_prefixes(json.loads(shell.to_str()), prefixes))


def _with_prefixes(part: Any, schemes: set[str]) -> Any:
    """Return a tokenizer's JSON without each step that adds a prefix space under a scheme not in `schemes`."""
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
    """Encodes and decodes with one tokenizer. It splits markup at control tokens, and encodes the text between them."""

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

        places = [_steps_of(backend, prefixes) for prefixes in ({"first", "always"}, {"always"}, set())]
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
        """Return the IDs of a whole prompt or, with `continues`, of text that follows other tokens."""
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
        """Tell whether the tokenizer itself gives the same IDs for markup that hides nothing."""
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
        """Decode to markup, in which a control token that was only spelt out stays text."""
        return "".join(
            self.decode(list(run)) if are_controls else self.controls.shield(self.decode(list(run)))
            for are_controls, run in groupby(ids, key=self._forbidden.__contains__)
        )

    def index_at(self, ids: list[int], character: int) -> int:
        """Return the index of the token that holds this character of `decode(ids)`."""
        return bisect_right(range(len(ids)), character, key=lambda index: len(self.decode(ids[: index + 1])))

    def _encode_run(self, text: str, plain: PlainTokenizer) -> list[int]:
        ids = plain.encode(text)
        return ids if self._forbidden.isdisjoint(ids) else [id_ for old in ids for id_ in self._spelt_out(old, text)]

    def _spelt_out(self, id_: int, text: str) -> list[int]:
        """Replace a control token that plain text reached, as it can in some vocabularies, with its characters."""
        spelling = self._backend.id_to_token(id_) or ""
        normalizer = self._backend.normalizer
        if id_ not in self._forbidden or spelling not in (normalizer.normalize_str(text) if normalizer else text):
            return [id_]  # The unknown token, or a byte that is listed as an added token.
        return [part for character in spelling for part in self._mid_text.encode(character)]


def _decodes_token_by_token(decoder: Any) -> bool:
    """Tell whether a text is its tokens' texts joined, apart from a first space and split characters."""
    if decoder is None:
        return False
    state = json.loads(decoder.__getstate__())
    steps = state.get("decoders", [state])
    kinds = [step["type"] for step in steps]
    fused = steps[kinds.index("Fuse") + 1 :] if "Fuse" in kinds else []
    return set(kinds) <= {"ByteLevel", "Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"} and all(
        step["type"] == "Strip" and not step["stop"] for step in fused
    )


class Cache(dict[Key, Value]):
    """A cache of bounded size for rendered and encoded text, in which a hit costs one dictionary look-up.

    It forgets everything when it is full. What is still in use comes back after one miss, so hits need no bookkeeping.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._used = 0

    def keep(self, key: Key, value: Value, size: int = 1) -> Value:
        if size <= self._capacity:
            if self._used + size > self._capacity:
                self.clear()
                self._used = 0
            self._used += size
            self[key] = value
        return value
