import subprocess
import sys
from pathlib import Path

from tests.support.processes import ROOT, on_loopback_alone


def test_a_real_cluster_of_two_nodes():
    # Ray listens on every interface, and may call beyond this machine.
    command = on_loopback_alone(sys.executable, "-m", "pytest", "-v", Path(__file__).with_name("on_ray.py"))
    assert subprocess.run(command, cwd=ROOT).returncode == 0
