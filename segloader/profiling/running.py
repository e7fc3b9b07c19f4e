"""Running a copy of a loader through its own tf.data pipeline, with a probe on the hook."""

import itertools
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, Any, TypeVar

from numba.core import event

from segloader._core.checks import whole
from segloader._core.probe import Probe
from segloader._core.process import usable_cores
from segloader.augment.augmentation import Augmentation
from segloader.loaders.base import AnyLoader, Loader, reader_of, with_reader
from segloader.loaders.patch_reader import PatchReader
from segloader.loaders.planners import RandomPatches
from segloader.loaders.train import PatchLoader, TrainLoader
from segloader.profiling.meters.stopwatch import LEAST_BATCHES, Wait, take

if TYPE_CHECKING:
    import tensorflow as tf

T = TypeVar("T")


def kind_of(loader: Any) -> str:
    """Which of the three loaders this is, as the tables name it."""
    if not isinstance(loader, Loader):
        raise TypeError(
            f"expected a TrainLoader, ValidationLoader or TestLoader, not {type(loader).__name__}. "
            "Pass the loader itself, without calling its `dataset`."
        )
    if isinstance(loader, PatchLoader):
        return "train" if isinstance(loader, TrainLoader) else "validation"
    return "test"


def watched(loader: AnyLoader, probe: Probe | None = None) -> AnyLoader:
    """A copy that gives the same patches, so that the user's loader is never touched."""
    kind_of(loader)
    return with_reader(loader, watched_reader(reader_of(loader), probe))


def watched_reader(reader: PatchReader, probe: Probe | None) -> PatchReader:
    """With a probe, and with a name of its own for each step of the recipe."""
    from segloader.profiling.sources.loaders import distinctly_named

    planner = reader.planner
    if isinstance(planner, RandomPatches) and planner.recipe is not None:
        planner = replace(planner, recipe=distinctly_named(planner.recipe))
    return replace(reader, planner=planner, probe=probe)


def recipe_of(loader: Loader) -> Augmentation | None:
    planner = reader_of(loader).planner
    return planner.recipe if isinstance(planner, RandomPatches) else None


def with_recipe(loader: AnyLoader, recipe: Augmentation) -> AnyLoader:
    reader = reader_of(loader)
    assert isinstance(reader.planner, RandomPatches)
    return with_reader(loader, replace(reader, planner=replace(reader.planner, recipe=recipe)))


def device_of(loader: Loader) -> str | None:
    """The GPU that the loader's engine works on, if any."""
    return reader_of(loader).engine.device


def datasets(
    loader: Any, batch_size: int, read_threads: int, batches: int | None
) -> Iterator[tuple["tf.data.Dataset", int]]:
    """The datasets of one pass, or of that many batches, each with how many to take from it."""
    kind, epochs = kind_of(loader), 1
    left = None if batches is None else whole("batches", batches)
    if left and kind == "train":
        epochs = -(-left // max(len(loader) // whole("batch_size", batch_size), 1))
    if kind == "test":
        parts: list[dict[str, Any]] = [{"case": case.id} for case in loader.cases]
    else:
        parts = [{"n_epochs": epochs} if kind == "train" else {}]
    for options in parts if left is None else itertools.cycle(parts):
        dataset = loader.dataset(batch_size, read_threads=read_threads, **options)
        count = int(dataset.cardinality())
        if left is not None:
            count = min(count, left)
            left -= count
        yield dataset, count
        if left == 0:
            return


def waits_by_dataset(
    loader: Loader,
    batch_size: int,
    read_threads: int,
    batches: int | None,
    seconds: float = math.inf,
) -> list[list[Wait]]:
    """Take batches as fast as they come, for at most about `seconds`."""
    parts = []
    for dataset, count in datasets(loader, batch_size, read_threads, batches):
        parts.append(part := take(dataset, count, seconds))
        seconds -= part[-1][1] - part[0][0]
        if len(part) < count or (seconds < 0 and sum(map(len, parts)) >= LEAST_BATCHES):
            break
    return parts


def waits(loader: Loader, batch_size: int, read_threads: int, batches: int | None) -> list[Wait]:
    return list(itertools.chain(*waits_by_dataset(loader, batch_size, read_threads, batches)))


def compiled_first(run: Callable[[], T], loader: Loader | None = None) -> tuple[T, float]:
    """The result of a `run` in which nothing was compiled, and the seconds that compiling took.

    A rare step may need its kernel at any point of a run. Patches repeat exactly, so a second
    run needs none. Triton does not say when it compiles, so on a GPU there are always two.
    """
    with event.install_listener("numba:compiler_lock", _CompilerClock()) as clock:
        result = run()
    if clock.seconds or (loader is not None and device_of(loader)):
        result = run()
    return result, clock.seconds


class _CompilerClock(event.Listener):
    """The time in which any thread compiles a kernel, or loads one from numba's cache."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._depth, self._since = 0, 0.0
        self._lock = threading.Lock()

    def on_start(self, _: Any) -> None:
        with self._lock:
            if self._depth == 0:
                self._since = perf_counter()
            self._depth += 1

    def on_end(self, _: Any) -> None:
        with self._lock:
            if self._depth == 1:
                self.seconds += perf_counter() - self._since
            self._depth = max(self._depth - 1, 0)


def thread_counts(loader: Loader) -> list[int]:
    """1, 2, 4 and so on, up to the cores in reach. A GPU engine has one thread, whatever is set."""
    if device_of(loader):
        return [1]
    cores = max(usable_cores(), 2)
    return [*(2**n for n in range((cores - 1).bit_length())), cores]
