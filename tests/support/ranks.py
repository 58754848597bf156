"""Runs a module in several torch processes. They meet through a file, since torchrun listens on every address."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from tests.support.processes import ROOT


def run_ranks(count, module, *arguments, env=None, timeout=600):
    """Run `python -m module` once for each rank, and fail with the output as soon as one of them fails."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        shared = os.environ | {"MEETING_FILE": f"{folder}/store", "OMP_NUM_THREADS": "1"} | (env or {})
        shared |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
        shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
        # The checkout goes last on the path, since its `tokengym` folder is only a part of the package.
        shared["PYTHONPATH"] = os.pathsep.join(filter(None, [shared.get("PYTHONPATH"), str(ROOT)]))
        command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
        processes = [
            subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, env=shared | {"RANK": rank, "LOCAL_RANK": rank})
            for rank in map(str, range(count))
        ]
        deadline = time.monotonic() + timeout
        try:
            while None in (codes := [process.poll() for process in processes]):
                if any(codes) or time.monotonic() > deadline:
                    break
                time.sleep(0.1)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        assert codes == [0] * count, f"Exit codes {codes}:\n{Path(log.name).read_text()[-6000:]}"


def join_ranks():
    """Join the process group of the `run_ranks` that started this process."""
    torch.distributed.init_process_group(
        "nccl" if torch.cuda.is_available() else "gloo",
        init_method=f"file://{os.environ['MEETING_FILE']}",
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )
