"""The cores and memory that this process may use."""

import contextlib
import os
from pathlib import Path


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_memory() -> float:
    """The bytes of memory that this process may use."""
    try:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return 8e9
    with contextlib.suppress(OSError, ValueError):  # a container's limit
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
