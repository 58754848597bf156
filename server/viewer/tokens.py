"""Gives the page the text of each recorded token. If no tokenizer can be loaded, the page shows IDs and says why."""

import codecs
import re
import threading
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from tokengym.errors import TokengymError
from tokengym.sdk.records.trajectory import Trajectory
from tokengym.sdk.templates.codec import Codec
from tokengym.sdk.templates.tokenizer.loading import load_light_tokenizer
from tokengym.server.viewer.episode import images_of

# A byte-level vocabulary spells each byte that is not a visible character with the next one from U+0100 on.
_UNSEEN = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
_BYTES_OF_STAND_INS = {256 + rank: byte for rank, byte in enumerate(_UNSEEN)}


class _Vocabulary:
    def __init__(self, source: Any) -> None:
        self._tokenizer = load_light_tokenizer(source)
        self.codec = Codec(self._tokenizer)

    def texts(self, ids: Sequence[int]) -> list[str]:
        """Return each token's text. A character that takes several tokens is shown on the last of them."""
        spelt = {id_: self._bytes(id_) for id_ in set(ids)}
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return [
            decoder.decode(own, final=not b"\x80" <= following < b"\xc0")  # those bytes go on with a character
            for own, following in pairwise([*(spelt[id_] for id_ in ids), b""])
        ]

    def pieces(self, ids: set[int]) -> dict[int, str]:
        """Return each token as the vocabulary itself spells it."""
        return {id_: self._tokenizer.convert_ids_to_tokens(id_) for id_ in ids if 0 <= id_ < self.codec.vocab_size}

    def _bytes(self, id_: int) -> bytes:
        if not 0 <= id_ < self.codec.vocab_size:
            return f"[{id_}]".encode()
        text = self.codec.decode([id_])
        if "\ufffd" not in text or "\ufffd" in (piece := self._tokenizer.convert_ids_to_tokens(id_)):
            return text.encode()
        if fallback := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(fallback[1])
        return bytes(piece.translate(_BYTES_OF_STAND_INS), "latin-1", "replace")


class TokenTexts:
    def __init__(self, tokenizer: Any = None) -> None:
        """`tokenizer` replaces the one that each record names. It is loaded now, so that a mistake shows at once."""
        self._override = None if tokenizer is None else _Vocabulary(tokenizer)
        self._named: dict[str, _Vocabulary | str] = {}
        self._lock = threading.Lock()

    def describe(self, episode: Trajectory) -> dict[str, Any]:
        segments = [
            {name: list(getattr(segment, name)) for name in ("token_ids", "loss_mask", "logprobs")}
            for segment in episode.segments
        ]
        numbers = images_of(episode)
        images = [
            [{"start": each.start, "end": each.end, "image": numbers.get(each.image.url)} for each in own]
            for own in episode.images
        ]
        described: dict[str, Any] = {"segments": segments, "images": images, "texts": None, "problem": None}
        if not segments:
            return described
        vocabulary = self._override or self._named_in(episode)
        if isinstance(vocabulary, str):
            return described | {"problem": vocabulary}
        used = {id_ for segment in episode.segments for id_ in segment.token_ids}
        if unknown := sum(not 0 <= id_ < vocabulary.codec.vocab_size for id_ in used):
            described["problem"] = f"{unknown} of these IDs are not in the tokenizer. Is it the right one?"
        return described | {
            "texts": [vocabulary.texts(segment.token_ids) for segment in episode.segments],
            "pieces": vocabulary.pieces(used),
            "controls": sorted(used & set(vocabulary.codec.ids.values())),
        }

    def _named_in(self, episode: Trajectory) -> _Vocabulary | str:
        name = episode.run.tokenizer or episode.run.model
        if not name:
            return "The record names no tokenizer. Give one with --tokenizer."
        with self._lock:
            if name not in self._named:
                try:
                    self._named[name] = _Vocabulary(name)
                except TokengymError as error:
                    self._named[name] = str(error)
            return self._named[name]
