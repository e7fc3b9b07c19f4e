"""Costs in the units of a baseline of version 1, so that such a file can still be compared with.

That version has two forms. One holds 5 or 10 turns of each loader, and takes low quantiles. The
other holds as many rounds as fitted in its time, takes means, and has a shorter workload.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from time import thread_time

import numpy as np

from segloader.loaders.base import Loader, reader_of
from segloader.profiling.relative_cost import Turns
from segloader.profiling.running import watched_reader
from segloader.profiling.stopwatch import DISK, Stopwatch


class WorkloadV1:
    """The workload and the way of measuring that these costs were made with."""

    def __init__(self, costs: Mapping[str, Turns]) -> None:
        counts = {len(each) for turns in costs.values() for each in turns.values()}
        self._in_turns = counts <= {5, 10}
        rng = np.random.default_rng(0)
        self._values, self._copy = rng.random((2, 2**20), np.float32)
        self._places = rng.integers(2**18, size=2**16)
        self._out = np.empty(2**16, np.float32)

    def seconds(self) -> float:
        start, out = thread_time(), self._out
        entries, matrices, reads = (1000, 8, 2) if self._in_turns else (1500, 0, 3)
        table: dict[int, tuple[int, float]] = {}
        for number in range(entries):
            table[number % 64] = number, max(number * 0.5, len(table))
        for seed in range(matrices):
            matrix = np.eye(3) @ np.diag(np.random.default_rng(seed).random(3))
            np.stack([np.clip(matrix, 0, 1), matrix]).max()
        for _ in range(reads):
            np.take(self._values, self._places, out=out)
            np.sqrt(np.multiply(np.add(out, 1, out=out), out, out=out), out=out)
        if self._in_turns:
            np.add(self._values, 1, out=self._copy)
        return thread_time() - start

    def turn(self, loader: Loader, batches: list[range], seconds: float) -> dict[str, float]:
        stopwatch, rounds, end = Stopwatch(alone=True), 0, thread_time() + seconds
        reader = watched_reader(reader_of(loader), stopwatch)
        units, since = [self.seconds()], thread_time()
        while rounds < 2 or thread_time() < end:
            for numbers in batches:
                reader.read(numbers)
                if thread_time() - since > (5e-3 if self._in_turns else 4e-3):
                    units.append(self.seconds())
                    since = thread_time()
            rounds += 1
        used: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((rounds, len(batches))))
        for number, batch in enumerate(stopwatch.batches()):
            for stage, step, usage in batch.laps:
                if step != DISK:
                    used[f"{step} ({stage})"].flat[number] += usage.cpu
        usual = partial(np.quantile, q=0.2, axis=0) if self._in_turns else partial(np.mean, axis=0)
        unit = max(float(usual(units)), 1e-6) * sum(map(len, batches))
        return {step: float(usual(cpu).sum() / unit) for step, cpu in used.items()}
