"""A cProfile of the work that a loader does on tf.data's threads."""

import cProfile
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from numba.core.dispatcher import Dispatcher

from segloader._core.paths import StrPath
from segloader.loaders.base import Loader
from segloader.profiling.running import compiled_first, datasets, watched
from segloader.profiling.support import writable

T = TypeVar("T")


def profile(loader: Loader, path: StrPath, *, batch_size: int, batches: int | None = None) -> Path:
    """Write a standard cProfile file of making batches, for snakeviz or `read_profile`.

    Batches are made one at a time on tf.data's threads. Compiled kernels appear under their own
    names, and compiling them is left out. `batches` is how many to make; by default one pass.
    Returns the path.
    """
    twin, path = watched(loader, None), writable(path)
    _check_no_other_profiler()

    def run() -> cProfile.Profile:
        twin._probe = probe = _Profiler(twin._engine.device)
        with _kernels_visible():
            for dataset, count in datasets(twin, batch_size, 1, batches):
                probe.left = count
                # From Python 3.12 a profiler hears every thread, and muddles their calls. Skipping
                # keeps this thread inside TensorFlow until the last profiled batch is done.
                next(iter(dataset.skip(count - 1)))
        return probe.profile

    compiled_first(run, twin)[0].dump_stats(path)
    return path


class _Profiler:
    """Profiles the next `left` batches; tf.data may prefetch a few more."""

    def __init__(self, device: str | None) -> None:
        self.profile = cProfile.Profile()
        self.left = 0
        self._device = device
        self._lock = threading.Lock()

    def batch(self, make: Callable[..., T], *args: Any) -> T:
        with self._lock:
            self.left -= 1
            return self.profile.runcall(make, *args) if self.left >= 0 else make(*args)

    def lap(self, stage: str, step: str) -> None:
        if self._device:
            sys.modules["torch"].cuda.synchronize(self._device)


def _check_no_other_profiler() -> None:
    monitoring = getattr(sys, "monitoring", None)
    if monitoring and (other := monitoring.get_tool(monitoring.PROFILER_ID)):
        raise RuntimeError(
            f"{other} is running, and from Python 3.12 only one profiler can. Call "
            "segloader.profiling.profile outside it."
        )


@contextmanager
def _kernels_visible() -> Iterator[None]:
    """From Python 3.12 numba hides its calls from cProfile, unless a kernel is told otherwise.

    Its public switch, NUMBA_ENABLE_SYS_MONITORING, is read when a kernel is defined: too early.
    """
    hidden: list[Any] = []
    if sys.version_info >= (3, 12):
        kernels = [each for each in gc.get_objects() if issubclass(type(each), Dispatcher)]
        hidden = [kernel for kernel in kernels if not getattr(kernel, "_enable_sysmon", True)]
    try:
        for kernel in hidden:
            kernel._enable_sysmon = True
        yield
    finally:
        for kernel in hidden:
            kernel._enable_sysmon = False
