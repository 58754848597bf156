"""An episode with a new screenshot in each turn. Run with `MODEL_FOLDER PORT`, this module is its scripted vLLM."""

import io
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import PIL.Image
import PIL.ImageDraw
from aiohttp import web

from benchmarks import stage
from benchmarks.figures import ROUNDS, Figure, Row, within
from benchmarks.workload import source_text
from tests.support.scripted_engine import ScriptedEngine, VllmWire, call_text
from tests.support.tiny_vlms import save_tiny_processor
from tokengym import sdk
from tokengym.environments import ToolEnvironment, read_image, tool
from tokengym.sdk.templates.tokenizer.processor import ImageExpander, load_processor

_TURNS, _GROUP = 31, 4
_SIZE = 1280, 720
_PROCESSOR = {"size": {"shortest_edge": 256, "longest_edge": 240_000}}
"""This gives a screenshot about 900 tokens, as the full-sized Qwen3-VL does."""


def _screenshot() -> bytes:
    picture = PIL.Image.new("RGB", _SIZE, "white")
    PIL.ImageDraw.Draw(picture).multiline_text((8, 8), source_text(1500), "black")
    picture.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def measure() -> Iterator[Row]:
    screenshots, clicked_at = [_screenshot() for _ in range(_TURNS + 1)], []

    class Desktop(ToolEnvironment):
        def prompt(self) -> list[object]:
            self.screens = iter(screenshots)
            return [next(self.screens), "Open the settings."]

        @tool
        def click(self) -> bytes:
            """Click, and look at the screen."""
            clicked_at.append(time.process_time())
            return next(self.screens)

        def reward(self, transcript: object) -> float:
            return 0.0

    def milliseconds_by_turn() -> list[float]:
        """A turn runs from the call that gives its screenshot to the next call."""
        clicked_at[:] = [time.process_time()]
        (episode,) = sdk.rollout(Desktop, policy, [{}], max_steps=_TURNS)
        assert len(episode.images[0]) == _TURNS and episode.turns[-1].spans[0].end > 800 * _TURNS, episode.error
        return [1e3 * (after - before) for before, after in itertools.pairwise(clicked_at)]

    with tempfile.TemporaryDirectory() as folder:
        save_tiny_processor(folder, "qwen3_vl")
        with stage.server(sys.executable, "-m", "benchmarks.screenshots", folder) as engine:
            policy, out = sdk.Policy.vllm(engine.url, processor_options=_PROCESSOR), Path(folder, "group.jsonl")
            sdk.rollout(Desktop, policy, [{}], group_size=_GROUP, max_steps=3, out=out)
            rounds = [milliseconds_by_turn() for _ in range(ROUNDS)]
        copies = out.read_text().count(read_image(screenshots[0]).url)
    # A turn's neighbours steady its figure, since one screenshot takes longer to check than another.
    third, last = (Figure([statistics.median(ms[n - 2 : n + 1]) for ms in rounds], "ms") for n in (3, 30))
    yield within("CPU for turn 30, with a new screenshot in each turn", last, "turn 3", third, 2)
    yield Row(f"Copies of a shared image in the file of a group of {_GROUP}", str(copies), target="1", met=copies == 1)


if __name__ == "__main__":
    folder, port = sys.argv[1:]
    scripted = ScriptedEngine(load_processor(folder).tokenizer, lambda *_: call_text("click"), odd_splits=False)
    wire = VllmWire(scripted, root=folder, images=ImageExpander(folder, _PROCESSOR))
    web.run_app(wire.app, host="127.0.0.1", port=int(port))
