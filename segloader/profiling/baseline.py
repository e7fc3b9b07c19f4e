"""Whether the loaders have become slower than in an earlier run.

A shared machine's speed changes from minute to minute, in CPU time too. So the same batches are
made again and again, in turns with a small fixed workload, and each cost is given in units of it.
"""

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from time import perf_counter, thread_time
from typing import Any, NamedTuple

import numpy as np

from segloader._core.atomic import drafted
from segloader.errors import DataError
from segloader.loaders.base import Loader, reader_of
from segloader.loaders.planners import SlidingWindows
from segloader.profiling.running import watched_reader
from segloader.profiling.stopwatch import DISK, Stopwatch

FILE = "baseline.json"
_FORMAT, _VERSION = "segloader-baseline", 1  # another workload or other batches need a new version
_BATCHES = 12
_LEAST_ROUNDS = 3
_TURN = 4e-3  # seconds of the loader's work between two runs of the fixed workload
_TOLERATED = 0.13  # how much two runs of the same code may differ, beyond what their rounds show
_TRIES = 3

Rounds = dict[str, list[float]]
"""For each step, its cost per patch in each round."""


class Change(NamedTuple):
    """How one loader's CPU time differs from the baseline's, as shares of the latter."""

    loader: str
    change: float
    noise: float
    step: str  # the step that grew most
    step_change: float

    @property
    def is_slower(self) -> bool:
        return self.change > self.noise

    def __str__(self) -> str:
        text = f"{self.loader} takes {self.change:+.0%} CPU time (noise: {self.noise:.0%})"
        return (
            f"{text}, of which {self.step} adds {self.step_change:.0%}" if self.is_slower else text
        )


class _Workload:
    """Python, scattered reads and arithmetic, in about the mix that a loader has."""

    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        self._values = rng.random(2**18, np.float32)
        self._places = rng.integers(2**18, size=2**16)
        self._out = np.empty(2**16, np.float32)

    def seconds(self) -> float:
        start, out = thread_time(), self._out
        table: dict[int, tuple[int, float]] = {}
        for number in range(1500):
            table[number % 64] = number, max(number * 0.5, len(table))
        for _ in range(3):
            np.take(self._values, self._places, out=out)
            np.sqrt(np.multiply(np.add(out, 1, out=out), out, out=out), out=out)
        return thread_time() - start


def measure(loader: Loader, batch_size: int, seconds: float) -> Rounds:
    batches = list(itertools.islice(_batches(loader, batch_size), _BATCHES))
    reader, workload = watched_reader(reader_of(loader), None), _Workload()
    for numbers in batches:  # which compiles their kernels, and reads their voxels
        reader.read(numbers)
    rounds: list[dict[str, float]] = []
    end, patches = perf_counter() + seconds, sum(map(len, batches))
    while len(rounds) < _LEAST_ROUNDS or perf_counter() < end:
        timed = replace(reader, probe=(stopwatch := Stopwatch(alone=True)))
        units, since = [workload.seconds()], perf_counter()
        for numbers in batches:
            timed.read(numbers)
            if perf_counter() - since > _TURN or numbers is batches[-1]:
                units.append(workload.seconds())
                since = perf_counter()
        costs: dict[str, float] = {}
        unit = max(float(np.mean(units)), 1e-6)
        for batch in stopwatch.batches():
            for stage, step, usage in batch.laps:
                name = f"{step} ({stage})"
                if step != DISK:
                    costs[name] = costs.get(name, 0) + usage.cpu / unit / patches
        rounds.append(costs)
    return {step: [costs.get(step, 0) for costs in rounds] for step in rounds[0]}


def _batches(loader: Loader, size: int) -> Iterator[range]:
    planner = reader_of(loader).planner
    if not isinstance(planner, SlidingWindows):
        return (range(first, first + size) for first in itertools.count(0, size))
    cases = map(planner.numbers, range(len(loader.cases)))
    return (each[first : first + size] for each in cases for first in range(0, len(each), size))


def compare(name: str, before: Rounds, after: Rounds) -> Change:
    (old, old_error), (new, new_error) = _total(before), _total(after)
    grown = {
        step: np.median(costs) - np.median(before.get(step, 0)) for step, costs in after.items()
    }
    step = max(grown, key=lambda each: grown[each])
    noise = max(_TOLERATED, 3 * math.hypot(old_error, new_error) / old)
    return Change(name, new / old - 1, noise, step, float(grown[step] / old))


def _total(rounds: Rounds) -> tuple[float, float]:
    """The median of the rounds' sums, and its standard error."""
    sums = np.sum(list(rounds.values()), axis=0)
    middle = float(np.median(sums))
    deviation = 1.4826 * float(np.median(np.abs(sums - middle)))  # as a normal distribution's
    return middle, 1.2533 * deviation / math.sqrt(len(sums))


def checked(
    loaders: Mapping[str, Loader],
    batch_size: int,
    seconds: float,
    before: Mapping[str, Rounds] | None,
) -> tuple[dict[str, Rounds], list[Change]]:
    """Measure, and compare. A loader counts as slower only if it is so several times running."""
    costs = {name: measure(loader, batch_size, seconds) for name, loader in loaders.items()}
    known = {name: rounds for name, rounds in (before or {}).items() if name in costs}
    changes = {name: compare(name, known[name], costs[name]) for name in known}
    for name in [*known] * (_TRIES - 1):
        if changes[name].is_slower:
            costs[name] = measure(loaders[name], batch_size, seconds)
            changes[name] = compare(name, known[name], costs[name])
    return costs, list(changes.values())


def save(folder: Path, costs: Mapping[str, Rounds], settings: Mapping[str, str]) -> None:
    rounded = {
        name: {step: [float(f"{cost:.4g}") for cost in each] for step, each in rounds.items()}
        for name, rounds in costs.items()
    }
    saved = {"format": _FORMAT, "version": _VERSION, "settings": settings, "costs": rounded}
    with drafted(folder / FILE) as draft:
        draft.write_text(json.dumps(saved), encoding="utf-8")


def load(folder: Path) -> tuple[dict[str, Rounds], dict[str, str]]:
    """The costs and the settings of the run that wrote this folder."""
    path = folder / FILE
    again = (
        "Write a new one: run `segloader profile` on the code to compare with, with `-o FOLDER`."
    )
    if not path.exists() and (folder / "stages.csv").exists():
        raise DataError(
            f"{folder} was written by segloader 0.1.0, which kept no CPU times, so it cannot be a "
            f"baseline. {again} Its .prof files still work in segloader.profiling.compare_profiles."
        )
    try:
        saved: Any = json.loads(path.read_text("utf-8"))
        if saved["format"] == _FORMAT and saved["version"] != _VERSION:
            raise DataError(
                f"{path} is a baseline of version {saved['version']}, and this segloader measures "
                f"those of version {_VERSION}. {again}"
            )
        costs = {
            name: {step: list(map(float, each)) for step, each in rounds.items()}
            for name, rounds in saved["costs"].items()
        }
        if not all(0 < _total(rounds)[0] < math.inf for rounds in costs.values()):
            raise ValueError
        return costs, dict(saved["settings"])
    except DataError:
        raise
    except OSError as error:
        raise DataError(
            f"{path} cannot be read ({error.strerror}). --baseline takes the folder that an "
            "earlier `segloader profile` wrote."
        ) from None
    except (AttributeError, KeyError, TypeError, ValueError):
        raise DataError(f"{path} is damaged, or is no baseline. {again}") from None
