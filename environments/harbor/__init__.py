"""`harbor:FOLDER` plays tasks in Harbor's format, each in a container. Start reading at `task.py`."""

from tokengym.environments.harbor.environment import adapt

__all__ = ["adapt"]
