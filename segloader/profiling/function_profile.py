"""A cProfile of the work that a loader does on tf.data's threads."""

import cProfile
import marshal
import operator
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from segloader._core.paths import StrPath
from segloader._kernels.job_runner import run_jobs
from segloader.loaders.base import Loader
from segloader.profiling.numba_monitoring import kernels_visible
from segloader.profiling.running import (
    compiled_first,
    datasets,
    device_of,
    kind_of,
    watched,
)
from segloader.profiling.support import writable

T = TypeVar("T")


def profile(loader: Loader, path: StrPath, *, batch_size: int, batches: int | None = None) -> Path:
    """Write a standard cProfile file of making batches, for snakeviz or `read_profile`.

    Batches are made one at a time on tf.data's threads. Compiled kernels appear under their own
    names, and compiling them is left out. `batches` is how many to make; by default one pass.
    Returns the path.
    """
    kind_of(loader)
    path = writable(path)
    _check_no_other_profiler()

    def run() -> _Profiler:
        probe = _Profiler(device_of(loader))
        with kernels_visible():
            for dataset, count in datasets(watched(loader, probe), batch_size, 1, batches):
                probe.left = count
                # From Python 3.12 a profiler hears every thread, and muddles their calls. Skipping
                # keeps this thread inside TensorFlow until the last profiled batch is done.
                next(iter(dataset.skip(count - 1)))
        return probe

    path.write_bytes(marshal.dumps(compiled_first(run, loader)[0].statistics()))
    return path


class _Profiler:
    """Profiles the next `left` batches; tf.data may prefetch a few more."""

    def __init__(self, device: str | None) -> None:
        self.profile = cProfile.Profile()
        self.left = 0
        self._device = device
        self._lock = threading.Lock()
        self._queued: list[Sequence[tuple[Any, float]]] = []

    def batch(self, make: Callable[..., T], *args: Any) -> T:
        with self._lock:
            self.left -= 1
            return self.profile.runcall(make, *args) if self.left >= 0 else make(*args)

    def lap(self, stage: str, step: str) -> None:
        if self._device:
            sys.modules["torch"].cuda.synchronize(self._device)

    def queued(self) -> None:
        pass

    def run_queued(self, run: Callable[[], Sequence[tuple[Any, float]]]) -> None:
        calls = run()
        if self.left >= 0:
            self._queued.append(calls)

    def statistics(self) -> dict[Any, Any]:
        """What a cProfile file holds, with the kernels that `run_jobs` called below it."""
        self.profile.create_stats()
        stats: dict[Any, Any] = dict(self.profile.stats)
        runner = _key(run_jobs)
        if runner not in stats:
            return stats
        took = defaultdict(list)
        for kernel, seconds in chain.from_iterable(self._queued):
            took[_key(kernel)].append(max(seconds, 1e-9))
        *counts, own, cumulative, callers = stats[runner]
        inside = sum(map(sum, took.values()))
        scale = min(own / inside, 1)
        for key, times in took.items():
            added = len(times), len(times), sum(times) * scale, sum(times) * scale
            *before, others = stats.get(key, (0, 0, 0.0, 0.0, {}))
            stats[key] = (*map(operator.add, before, added), {**others, runner: added})
        stats[runner] = (*counts, own - inside * scale, cumulative, callers)
        return stats


def _key(kernel: Any) -> tuple[str, int, str]:
    code = kernel.py_func.__code__
    return code.co_filename, code.co_firstlineno, code.co_name


def _check_no_other_profiler() -> None:
    monitoring = getattr(sys, "monitoring", None)
    if monitoring and (other := monitoring.get_tool(monitoring.PROFILER_ID)):
        raise RuntimeError(
            f"{other} is running, and from Python 3.12 only one profiler can. Call "
            "segloader.profiling.profile outside it."
        )
