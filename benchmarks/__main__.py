"""`python -m benchmarks [PART...]` prints the figures of docs/performance.md, and more. Run it on a quiet machine."""

import os
import platform
import sys
from importlib import import_module, metadata

from benchmarks.figures import Row

PARTS = {
    "coding": "coding:measure",
    "coding-gateway": "coding_gateway:measure",
    "coding-template": "coding:measure_template",
    "coding-busy": "coding:measure_busy",
    "coding-peers": "coding_peers:measure",
    "growth": "growth:measure",
    "wide-tree": "fresh_processes:measure_wide_tree",
    "screenshots": "screenshots:measure",
    "episodes": "episodes:measure",
    "runners": "runners:measure",
    "steps": "steps:measure",
    "next-prompt": "next_prompt:measure",
    "parsing": "parsing:measure",
    "gymnasium": "gymnasium_calls:measure",
    "start": "steps:measure_start",
    "busy": "scale:measure_busy",
    "concurrency": "scale:measure_concurrency",
    "turns": "scale:measure_turns",
    "long-episode": "scale:measure_long_episode",
    "workers": "scale:measure_workers",
    "memory": "scale:measure_memory",
    "first-request": "fresh_processes:measure_start",
    "peak-memory": "fresh_processes:measure_memory",
    "staleness": "staleness:measure",
    "tasks": "large_tasks:measure",
    "verifiers": "verifiers_episodes:measure",
    "local-engine": "local_engine:measure",
    "viewer": "viewer:measure",
    "harnesses": "harnesses:measure",
    "containers": "containers:measure",
    "trainer": "trainer:measure",
    "long-row": "trainer:measure_long_row",
}


def main(names: list[str]) -> int:
    if unknown := set(names) - PARTS.keys():
        sys.exit(f"Unknown part {unknown.pop()!r}. The parts are: {', '.join(PARTS)}.")
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("aiohttp", "uvicorn", "transformers", "torch"))
    print(f"Python {platform.python_version()}, {versions}; {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}\n")
    print("| Work | tokengym | Beside | Result | Target | Met |\n|---|---|---|---|---|---|")
    rows: list[Row] = []
    for name in names or PARTS:
        module, function = PARTS[name].split(":")
        for row in getattr(import_module(f"benchmarks.{module}"), function)():
            rows.append(row)
            print("| " + " | ".join([*row[:-1], {True: "yes", False: "**no**", None: ""}[row.met]]) + " |", flush=True)
    return int(any(row.met is False for row in rows))


sys.exit(main(sys.argv[1:]))
