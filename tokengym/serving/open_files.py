"""Raises the process's limit on open files, since every connection takes one and the usual limit is 1,024."""

import contextlib
import sys


def raise_open_file_limit(wanted: int = 2**20) -> int:
    """Raise the limit to `wanted`, or as near as the system allows, and return how many of those files may be open."""
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
        return allowed
    return soft
