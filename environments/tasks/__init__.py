"""Task files as people save them. Each gives the tasks of the clean file, or is refused with the line and the cause."""

from tokengym.environments.core.task_rows import TaskRow
from tokengym.environments.tasks.checking import TaskChecker, check_row, check_rows
from tokengym.environments.tasks.reading import iter_tasks, read_tasks

__all__ = ["TaskChecker", "TaskRow", "check_row", "check_rows", "iter_tasks", "read_tasks"]
