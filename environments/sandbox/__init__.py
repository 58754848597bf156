"""A place to run a model's commands. Start reading at `base.py`, and then `shell.py`."""

from tokengym.environments.sandbox.base import Limits, Ran, Sandbox, SetUp
from tokengym.environments.sandbox.bubblewrap import Bubblewrap
from tokengym.environments.sandbox.container import Container
from tokengym.environments.sandbox.images import Dockerfile
from tokengym.environments.sandbox.local import Unconfined
from tokengym.environments.sandbox.shell import ShellSandbox

__all__ = ["Bubblewrap", "Container", "Dockerfile", "Limits", "Ran", "Sandbox", "SetUp", "ShellSandbox", "Unconfined"]
