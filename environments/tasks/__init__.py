"""Reads tasks from files, lists and data sets, and checks them. Start reading at `reading.py`."""

from tokengym.environments.core.task_rows import TaskRow
from tokengym.environments.tasks.checking import TaskChecker, check_row, check_rows
from tokengym.environments.tasks.reading import iter_tasks, read_tasks

__all__ = ["TaskChecker", "TaskRow", "check_row", "check_rows", "iter_tasks", "read_tasks"]
