"""The agent loop under the real verl, in an environment of its own."""

import subprocess
from pathlib import Path

from tests.support.processes import ROOT, on_loopback_alone
from tests.support.programs import verl_python


def test_verls_own_workers_get_exact_rows_and_right_baselines():
    checks = Path(__file__).with_name("with_verl.py")
    command = on_loopback_alone(verl_python(), "-m", "pytest", "-q", "--noconftest", "--tb=short", checks)
    assert subprocess.run(command, cwd=ROOT).returncode == 0
