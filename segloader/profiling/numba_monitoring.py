"""Showing numba's kernels to cProfile."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numba.extending import is_jitted


@contextmanager
def kernels_visible() -> Iterator[None]:
    """From Python 3.12 numba hides its calls from cProfile, unless a kernel is told otherwise.

    Its public switch, NUMBA_ENABLE_SYS_MONITORING, is read when a kernel is defined: too early.
    With a numba that lacks the attribute, a kernel's time goes to the function that calls it.
    """
    hidden: list[Any] = []
    if sys.version_info >= (3, 12):
        kernels = [each for each in gc.get_objects() if _is_kernel(each)]
        hidden = [kernel for kernel in kernels if not getattr(kernel, "_enable_sysmon", True)]
    try:
        for kernel in hidden:
            kernel._enable_sysmon = True
        yield
    finally:
        for kernel in hidden:
            kernel._enable_sysmon = False


def _is_kernel(thing: Any) -> bool:
    """By `type` first, since `isinstance` wakes lazy modules and dead proxies."""
    return str(getattr(type(thing), "__module__", "")).startswith("numba.") and is_jitted(thing)
