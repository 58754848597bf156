"""The viewer in Chromium, on a file of 100,000 six-turn episodes that then grows."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from msgspec.structs import replace
from playwright.sync_api import Page, expect

from benchmarks import workload
from benchmarks.figures import ROUNDS, Figure, Row, cpu_seconds
from tests.support.browser import chromium, viewing
from tests.support.processes import TOKENGYM
from tokengym import sdk
from tokengym.sdk.records.files import encode

EPISODES, ADDED, GROUP_SIZE = 100_000, 1_000, 8
FIRST_PAGE_SECONDS, READ_SHARE = 2, 1.01
RARE, LAST = "I give up", "the very last episode"


def measure() -> Iterator[Row]:
    with workload.instant_engine() as url:
        played = sdk.rollout("wordle", sdk.Policy.vllm(url, thinking=False), workload.tasks(64), seed=0)
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        path = Path(folder, "large.jsonl")
        size = _append(path, played, range(EPISODES))
        page = browser.new_page()
        _first_page(page, path)  # a warm-up
        from_command, from_request, cpu = zip(*(_first_page(page, path) for _ in range(ROUNDS)), strict=True)
        first = Figure(list(from_command), "s")
        yield Row(
            f"Viewer, from the command to the first page of {size / 1e9:.1f} GB",
            str(first),
            f"from the page's request: {Figure(list(from_request), 's')}",
            f"{Figure(list(cpu), 's')} of the viewer's CPU",
            target=f"{FIRST_PAGE_SECONDS} s",
            met=first.median <= FIRST_PAGE_SECONDS,
        )
        yield from _search(page, path)
        started = time.monotonic()
        with viewing(path) as viewer:
            page.goto(viewer.url)
            _await_count(page, EPISODES)
            yield Row(
                f"Viewer, until all {EPISODES:,} episodes are listed", str(Figure([time.monotonic() - started], "s"))
            )
            yield _search_once_listed(page, viewer.pid)
            process = psutil.Process(viewer.pid)
            before, added = process.io_counters().read_chars, 0
            for start in range(EPISODES, EPISODES + ADDED, ADDED // ROUNDS):
                added += _append(path, played, range(start, start + ADDED // ROUNDS))
                _await_count(page, start + ADDED // ROUNDS)
            read = process.io_counters().read_chars - before
        yield Row(
            f"Viewer, bytes read to follow {ADDED:,} more",
            f"{read / 1e6:.2f} MB",
            f"added: {added / 1e6:.2f} MB",
            f"{read / added:.3f}x",
            f"within {READ_SHARE}x",
            read <= READ_SHARE * added,
        )


def _append(path: Path, played: sdk.Batch, numbers: range) -> int:
    """Gives the bytes written."""
    written = 0
    with path.open("ab") as file:
        for group, sample in (divmod(number, GROUP_SIZE) for number in numbers):
            episode = replace(played[group % len(played)], group=group, sample=sample, task_id=f"{group:016x}")
            if (number := group * GROUP_SIZE + sample) % 1000 == 999:
                said = {"role": "user", "content": f"{RARE}, {LAST if number == EPISODES - 1 else 'again'}."}
                episode = replace(episode, messages=[*episode.messages, said])
            written += file.write(encode(episode))
        file.flush()
        os.fsync(file.fileno())
    return written


def _first_page(page: Page, path: Path) -> tuple[float, float, float]:
    """Seconds until a hundred rows and the first board are there: from the command, from the request, and of CPU."""
    started = time.monotonic()
    with viewing(path) as viewer:
        asked = time.monotonic()
        page.goto(viewer.url)
        page.wait_for_function(
            "() => document.querySelector('#rows tr:nth-child(100)') && document.querySelector('.board')"
        )
        shown, cpu = time.monotonic(), cpu_seconds([viewer.pid])
        page.goto("about:blank")
    return shown - started, shown - asked, cpu


def _search(page: Page, path: Path) -> Iterator[Row]:
    """Time the first result from a viewer that has read nothing yet, and from the command line."""
    with viewing(path) as viewer:
        asked, before = time.monotonic(), cpu_seconds([viewer.pid])
        page.goto(f"{viewer.url}/#search={RARE}")
        page.locator("#rows mark").first.wait_for(timeout=600_000)
        seconds, cpu = time.monotonic() - asked, cpu_seconds([viewer.pid]) - before
        page.goto("about:blank")
    yield _search_row("Viewer, first result for text in 1 episode of 1,000", seconds, cpu)
    started = time.monotonic()
    with subprocess.Popen([*TOKENGYM, "search", path, RARE], stdout=subprocess.PIPE) as command:
        command.stdout.readline()
        seconds, cpu = time.monotonic() - started, cpu_seconds([command.pid])
        command.stdout.read()
        whole = time.monotonic() - started, cpu_seconds([command.pid])
    yield _search_row("`tokengym search`, from its start to the first result", seconds, cpu)
    yield _search_row("`tokengym search`, to the end of the file", *whole, has_target=False)


def _search_once_listed(page: Page, pid: int) -> Row:
    asked, before = time.monotonic(), cpu_seconds([pid])
    page.fill("#search", LAST)
    page.locator("#rows mark").wait_for(timeout=600_000)
    seconds, cpu = time.monotonic() - asked, cpu_seconds([pid]) - before
    page.fill("#search", "")
    return _search_row("Viewer, text that only the last episode holds", seconds, cpu, has_target=False)


def _search_row(name: str, seconds: float, cpu: float, has_target: bool = True) -> Row:
    target = {"target": f"{FIRST_PAGE_SECONDS} s", "met": seconds <= FIRST_PAGE_SECONDS} if has_target else {}
    return Row(name, str(Figure([seconds], "s")), f"{Figure([cpu], 's')} of its CPU", **target)


def _await_count(page: Page, count: int) -> None:
    expect(page.locator("#count")).to_contain_text(f"of {count:,}", timeout=600_000)
