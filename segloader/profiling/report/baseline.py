"""Whether the loaders have become slower than in an earlier run, and the file that holds one.

Each step's CPU time is measured in units of a small fixed workload, so the comparison holds on a
busy machine. A shared machine's speed can halve and recover within a second, in CPU time too, so
the workload runs before and after each batch. That also empties the processor's caches for every
batch, whether or not other programs share the core.
"""

import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from time import thread_time
from typing import Any, NamedTuple

import numpy as np

from segloader._core.files import drafted
from segloader.errors import DataError
from segloader.loaders.base import Loader, reader_of
from segloader.loaders.planners import SlidingWindows
from segloader.profiling.meters.stopwatch import DISK, Stopwatch
from segloader.profiling.meters.usage import no_full_collections
from segloader.profiling.sources.loaders import recipe_of, watched_reader

_BATCHES = 12
_TURNS = 10  # which the loaders take in alternation, so machine noise affects each equally

Turns = dict[str, list[float]]
"""For each step, its cost per patch in each turn."""
Turn = Callable[[Loader, list[range], float], dict[str, float]]
"""Makes these batches for about so many seconds, and gives each step's cost per patch."""


class Workload:
    """The kinds of work that a loader does. A busy neighbour slows each in its own way.

    Scattered reads are left out, since their time varies more than any loader's.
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


class WorkloadV1:
    """Measures in the units of a baseline of version 1, which no factor converts to the present.

    That version has two forms. One holds 5 or 10 turns of each loader, and takes low quantiles.
    The other holds as many rounds as fitted in its time, takes means, and has a shorter workload.
    """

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


FILE = "baseline.json"
VERSION = 3  # any change to the workload, the batches or the way of measuring needs a new one
_FORMAT = "segloader-baseline"
_TOLERATED = 0.13  # how much two runs of the same code may differ, whatever their turns show


class Baseline(NamedTuple):
    """An earlier run: each loader's costs, and the settings that it had."""

    costs: Mapping[str, Turns]
    settings: Mapping[str, str]
    version: int = VERSION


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

    @property
    def is_undecided(self) -> bool:
        """Whether it measured as slower, but by less than the noise."""
        return _TOLERATED < self.change <= self.noise

    def __str__(self) -> str:
        text = f"{self.loader} takes {self.change:+.0%} CPU time (noise: {self.noise:.0%})"
        return (
            f"{text}, of which {self.step} adds {self.step_change:.0%}" if self.is_slower else text
        )


def compare(name: str, before: Turns, after: Turns) -> Change:
    (old, old_error), (new, new_error) = _total(before), _total(after)
    grown = {
        step: np.median(costs) - np.median(before.get(step, 0)) for step, costs in after.items()
    }
    step = max(grown, key=lambda each: grown[each])
    noise = max(_TOLERATED, 2 * math.hypot(old_error, new_error) / old)
    return Change(name, new / old - 1, noise, step, float(grown[step] / old))


def _total(turns: Turns) -> tuple[float, float]:
    """The median of the turns' sums, and its standard error."""
    sums = np.sum(list(turns.values()), axis=0)
    middle = float(np.median(sums))
    deviation = 1.4826 * float(np.median(np.abs(sums - middle)))  # as a normal distribution's
    return middle, 1.2533 * deviation / math.sqrt(len(sums))


def checked(
    loaders: Mapping[str, Loader], batch_size: int, seconds: float, before: Baseline | None
) -> tuple[dict[str, Turns], list[Change]]:
    """Measure, and compare. A loader that is anywhere near the limit gets as many turns again."""
    costs = measure(loaders, batch_size, seconds)
    if before is None:
        return costs, []
    known = {name: loaders[name] for name in before.costs if name in loaders}
    turn = WorkloadV1(before.costs).turn if before.version == 1 else None
    alike = measure(known, batch_size, seconds, turn) if turn else costs
    changes = [compare(name, before.costs[name], alike[name]) for name in known]
    close = {one.loader: loaders[one.loader] for one in changes if one.change > _TOLERATED / 2}
    for name, more in measure(close, batch_size, seconds, turn).items():
        for step, turns in alike[name].items():
            turns += more.get(step, [0.0] * len(turns))
    return costs, [compare(name, before.costs[name], alike[name]) for name in known]


def save(folder: Path, costs: Mapping[str, Turns], settings: Mapping[str, str]) -> None:
    rounded = {
        name: {step: [float(f"{cost:.4g}") for cost in each] for step, each in turns.items()}
        for name, turns in costs.items()
    }
    saved = {"format": _FORMAT, "version": VERSION, "settings": settings, "costs": rounded}
    with drafted(folder / FILE) as draft:
        draft.write_text(json.dumps(saved), encoding="utf-8")


def load(folder: Path) -> Baseline:
    """The run that wrote this folder."""
    path = folder / FILE
    again = (
        "Write a new one: run `segloader profile` on the code to compare with, with `-o FOLDER`."
    )
    if not path.exists() and (folder / "stages.csv").exists():
        raise DataError(
            f"{folder} cannot be a baseline, as it has no CPU times: its run did not finish, or "
            "it was written by segloader 0.1.0. "
            f"{again} Its .prof files still work in segloader.profiling.compare_profiles."
        )
    try:
        saved: Any = json.loads(path.read_text("utf-8"))
        if saved["format"] == _FORMAT and saved["version"] not in (1, 2, VERSION):
            raise DataError(
                f"{path} is a baseline of version {saved['version']}, and this segloader reads "
                f"those up to version {VERSION}. {again}"
            )
        costs = {
            name: {step: list(map(float, each)) for step, each in turns.items()}
            for name, turns in saved["costs"].items()
        }
        if not all(0 < _total(turns)[0] < math.inf for turns in costs.values()):
            raise ValueError
        settings = (
            saved["settings"] if saved["version"] == VERSION else _migrated(saved["settings"])
        )
        return Baseline(costs, dict(settings), saved["version"])
    except DataError:
        raise
    except OSError as error:
        raise DataError(
            f"{path} cannot be read ({error.strerror}). --baseline takes the folder that an "
            "earlier `segloader profile` wrote."
        ) from None
    except (AttributeError, KeyError, TypeError, ValueError):
        raise DataError(f"{path} is damaged, or is no baseline. {again}") from None


def _migrated(settings: Mapping[str, str]) -> dict[str, str]:
    """Versions 1 and 2 hold the `repr` of the spec and the recipe, which changes with releases."""
    new = {name: value for name, value in settings.items() if name != "spec"}
    if shape := re.match(r"PatchSpec\((\(.*?\))", spec := settings.get("spec", "")):
        spacing = re.search(r", spacing=(\(.*?\))", spec)
        new |= {"patch shape": shape[1], "spacing": spacing[1] if spacing else "None"}
    if "augmentation" in new:
        new["augmentation"] = "off" if new["augmentation"] == "None" else "on"
    return new


def settings_of(loader: Loader, batch_size: int) -> dict[str, str]:
    """What two runs must have in common to be compared."""
    return {
        "batch size": str(batch_size),
        "number of cases": str(len(loader.cases)),
        "patch shape": str(loader.spec.shape),
        "spacing": str(loader.spec.spacing),
        "augmentation": "off" if recipe_of(loader) is None else "on",
        "engine": type(reader_of(loader).engine).__name__,
    }


def comparable(folder: Path, loaders: Mapping[str, Loader], batch_size: int) -> Baseline:
    """The run that wrote this folder, which must have timed the same work."""
    before, now = load(folder), settings_of(next(iter(loaders.values())), batch_size)
    differences = [
        f"its {name} was {before.settings[name]}, and is now {value}"
        for name, value in now.items()
        if before.settings.get(name, value) != value
    ]
    if not set(before.costs) & set(loaders):
        differences = [f"it timed {', '.join(before.costs)}, and this {', '.join(loaders)}"]
    if differences:
        raise DataError(
            f"{folder} cannot be compared with this run: {'; '.join(differences)}. Give both runs "
            "the same list, --spec and flags."
        )
    return before
