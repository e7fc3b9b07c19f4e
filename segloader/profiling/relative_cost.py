"""Each step's CPU time, in units of a small fixed workload.

A shared machine's speed can halve and recover within a second, in CPU time too, so each batch is
set against the runs of the workload just before and after it. A small batch also takes half as
long again when other work has emptied the processor's caches. With the workload before every
batch all start cold, whether or not other programs take turns on the core.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from time import thread_time

import numpy as np

from segloader.loaders.base import Loader, reader_of
from segloader.loaders.planners import SlidingWindows
from segloader.profiling.garbage import no_full_collections
from segloader.profiling.running import watched_reader
from segloader.profiling.stopwatch import DISK, Stopwatch

_BATCHES = 12
_TURNS = 10  # which the loaders take one after another, so that all meet the same slow spells

Turns = dict[str, list[float]]
"""For each step, its cost per patch in each turn."""
Turn = Callable[[Loader, list[range], float], dict[str, float]]
"""Makes these batches for about so many seconds, and gives each step's cost per patch."""


class Workload:
    """The kinds of work that a loader does. A busy neighbour slows each in its own way.

    Scattered reads are left out: their time wavers by itself, more than any loader's.
    """

    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        self._values, self._copy = rng.random((2, 2**20), np.float32)
        self._rows = rng.random((3, 4096), np.float32)

    def seconds(self) -> float:
        start, (row, grown, back) = thread_time(), self._rows
        table: dict[int, tuple[int, float]] = {}
        for number in range(400):  # plain Python
            table[number % 64] = number, max(number * 0.5, len(table))
        for seed in range(3):  # many small calls
            matrix = np.eye(3) @ np.diag(np.random.default_rng(seed).random(3))
            np.stack([np.clip(matrix, 0, 1), matrix]).max()
        planes = self._values[: 2**16].reshape(2, -1)
        np.copyto(self._copy[: 2**16].reshape(-1, 2), planes.T)  # moving an axis
        np.add(self._values, 1, out=self._copy)  # a stream through memory
        for _ in range(16):  # arithmetic on vectors
            np.log(np.exp(row, out=grown), out=back)
        return thread_time() - start

    def turn(self, loader: Loader, batches: list[range], seconds: float) -> dict[str, float]:
        stopwatch, end = Stopwatch(alone=True), thread_time() + seconds
        reader, units = watched_reader(reader_of(loader), stopwatch), [self.seconds()]
        while len(units) == 1 or thread_time() < end:
            for numbers in batches:
                reader.read(numbers)
                units.append(self.seconds())
        made, costs = stopwatch.batches(), defaultdict[str, float](float)
        patches = sum(batch.patches for batch in made)
        # Windows counts CPU time in ticks, so most runs of the workload take none there.
        least = max(float(np.mean(units)) / 2, 1e-6)
        for batch, around in zip(made, itertools.pairwise(units), strict=True):
            unit = max(sum(around) / 2, least)
            for stage, step, usage in batch.laps:
                if step != DISK:
                    costs[f"{step} ({stage})"] += usage.cpu / unit / patches
        return costs


@no_full_collections()
def measure(
    loaders: Mapping[str, Loader], batch_size: int, seconds: float, turn: Turn | None = None
) -> dict[str, Turns]:
    """Each loader gets about twice `seconds` of CPU time, the fixed workload's included."""
    turn, turns = turn or Workload().turn, defaultdict(list)
    batches = {
        name: list(itertools.islice(_batches(loader, batch_size), _BATCHES))
        for name, loader in loaders.items()
    }
    for name, loader in loaders.items():
        for numbers in batches[name]:  # which compiles their kernels, and reads their voxels
            reader_of(loader).read(numbers)
    for name in [*loaders] * _TURNS:
        turns[name].append(turn(loaders[name], batches[name], 2 * seconds / _TURNS))
    return {
        name: {step: [costs.get(step, 0) for costs in each] for step in each[0]}
        for name, each in turns.items()
    }


def _batches(loader: Loader, size: int) -> Iterator[range]:
    planner = reader_of(loader).planner
    if not isinstance(planner, SlidingWindows):
        return (range(first, first + size) for first in itertools.count(0, size))
    cases = map(planner.numbers, range(len(loader.cases)))
    return (each[first : first + size] for each in cases for first in range(0, len(each), size))
