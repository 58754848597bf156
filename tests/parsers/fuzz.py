"""Coverage-guided fuzzing of one parser. It needs atheris, and takes libFuzzer's flags.

python -m tests.parsers.fuzz hermes -max_total_time=600
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tokengym.sdk.parsers"]):
    from tokengym.sdk.parsers import FORMATS
    from tokengym.sdk.parsers.streaming import CallStream

from tests.parsers.invariants import TOOLS, check_any_text, fragments

NAMES = sys.argv[1].split(",")
FRAGMENTS = {name: fragments(name) for name in NAMES}


def check(data):
    """The first byte picks the settings. Of the others, those from 128 up stand for pieces of markup."""
    if not data:
        return
    name = NAMES[(data[0] >> 2) % len(NAMES)]
    markup = FRAGMENTS[name]
    parts = [chr(byte) if byte < 128 else markup[byte % len(markup)] for byte in data[1:]]
    text = "".join(parts)
    check_any_text(text, name, TOOLS if data[0] & 1 else None, bool(data[0] & 2))
    if name == "nemotron_json" and len(parts) < 60:
        stream = CallStream(FORMATS[name])
        sent = [*map(stream.feed, parts), stream.finish()]
        joined = "".join(text for text, _ in sent), [call for _, calls in sent for call in calls]
        assert joined == CallStream(FORMATS[name]).finish(text)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for index, name in enumerate(NAMES):
            for number, fragment in enumerate(FRAGMENTS[name]):
                with contextlib.suppress(UnicodeError):
                    seed = bytes([index << 2 | number % 4]) + fragment.replace("é", "e").encode("ascii")
                    Path(corpus, f"{index}-{number}").write_bytes(seed)
        atheris.Setup(
            [sys.argv[0], corpus, "-max_len=600", "-timeout=20", "-print_final_stats=1", *sys.argv[2:]], check
        )
        atheris.Fuzz()
