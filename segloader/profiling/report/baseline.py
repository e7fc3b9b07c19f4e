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
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from time import thread_time
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from segloader._core.files import drafted
from segloader.errors import DataError
from segloader.loaders.base import Loader, reader_of
from segloader.loaders.planners import SlidingWindows
from segloader.profiling.meters.stopwatch import DISK, Stopwatch
from segloader.profiling.sources.loaders import recipe_of, watched_reader

FILE = "baseline.json"
VERSION = 3  # any change to the workload, the batches or the way of measuring needs a new one
PASSED, SLOWER, UNDECIDED = 0, 1, 3  # exit statuses
_FORMAT = "segloader-baseline"
_TOLERATED = 0.13  # how much two runs of the same code may differ, whatever their turns show
_TOO_NOISY = 0.3  # noise that could hide a slowdown of a quarter and more
_BATCHES = 12
_TURNS = 10  # which the loaders take in alternation, so machine noise affects each equally

Turns = dict[str, list[float]]
"""For each step, its cost per patch in each turn."""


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
        _interpreted(400, 3)
        planes = self._values[: 2**16].reshape(2, -1)
        np.copyto(self._copy[: 2**16].reshape(-1, 2), planes.T)  # moving an axis
        np.add(self._values, 1, out=self._copy)  # a stream through memory
        for _ in range(16):  # arithmetic on vectors
            np.log(np.exp(row, out=grown), out=back)
        return thread_time() - start

    def turn(self, loader: Loader, batches: list[range], seconds: float) -> dict[str, float]:
        """Make these batches for about so many seconds, and give each step's cost per patch."""
        cpu, units = self._made(loader, batches, seconds, least=1, gap=-1)
        # Windows counts CPU time in ticks, so most runs of the workload take none there.
        around = np.convolve(units, [0.5, 0.5], "valid").clip(max(np.mean(units) / 2, 1e-6))
        cpu = cpu.div(around, axis=0)
        return dict(cpu.sum() / (len(cpu) / len(batches) * sum(map(len, batches))))

    def _made(
        self, loader: Loader, batches: list[range], seconds: float, least: int, gap: float
    ) -> tuple[pd.DataFrame, list[float]]:
        """The CPU seconds of each batch and step, without the disk; and those of the workload.

        It makes at `least` so many rounds, and runs the workload whenever `gap` seconds are over.
        """
        stopwatch, end = Stopwatch(alone=True), thread_time() + seconds
        reader = watched_reader(reader_of(loader), stopwatch)
        units, since = [self.seconds()], thread_time()
        while (least := least - 1) >= 0 or thread_time() < end:
            for numbers in batches:
                reader.read(numbers)
                if thread_time() - since > gap:
                    units.append(self.seconds())
                    since = thread_time()
        laps = stopwatch.laps().loc[lambda table: table["step"] != DISK]
        names = laps["step"] + " (" + laps["stage"] + ")"
        return laps.groupby(["batch", names])["cpu"].sum().unstack(fill_value=0.0), units


class WorkloadV1(Workload):
    """Measures in the units of a baseline of version 1, which no factor converts to the present.

    That version has two forms. One holds 5 or 10 turns of each loader, and takes low quantiles.
    The other holds as many rounds as fitted in its time, takes means, and has a shorter workload.
    """

    def __init__(self, costs: Mapping[str, Turns]) -> None:
        counts = {len(each) for turns in costs.values() for each in turns.values()}
        self._in_turns = counts <= {5, 10}
        super().__init__()
        self._places = np.random.default_rng(0).integers(2**18, size=2**16)
        self._out = np.empty(2**16, np.float32)

    def seconds(self) -> float:
        start, out = thread_time(), self._out
        entries, matrices, reads = (1000, 8, 2) if self._in_turns else (1500, 0, 3)
        _interpreted(entries, matrices)
        for _ in range(reads):
            np.take(self._values, self._places, out=out)
            np.sqrt(np.multiply(np.add(out, 1, out=out), out, out=out), out=out)
        if self._in_turns:
            np.add(self._values, 1, out=self._copy)
        return thread_time() - start

    def turn(self, loader: Loader, batches: list[range], seconds: float) -> dict[str, float]:
        cpu, units = self._made(loader, batches, seconds, 2, 5e-3 if self._in_turns else 4e-3)
        usual = partial(np.quantile, q=0.2, axis=0) if self._in_turns else partial(np.mean, axis=0)
        unit = max(float(usual(units)), 1e-6) * sum(map(len, batches))
        rounds = cpu.to_numpy().reshape((-1, len(batches), cpu.shape[1]))
        return dict(zip(cpu, usual(rounds).sum(axis=0) / unit, strict=True))


def _interpreted(entries: int, matrices: int) -> None:
    """Plain Python, and then many small calls of NumPy."""
    table: dict[int, tuple[int, float]] = {}
    for number in range(entries):
        table[number % 64] = number, max(number * 0.5, len(table))
    for seed in range(matrices):
        matrix = np.eye(3) @ np.diag(np.random.default_rng(seed).random(3))
        np.stack([np.clip(matrix, 0, 1), matrix]).max()


def measure(
    loaders: Mapping[str, Loader], batch_size: int, seconds: float, workload: Workload
) -> dict[str, Turns]:
    """Each loader gets about twice `seconds` of CPU time, the fixed workload's included."""
    batches = {name: _batches(loader, batch_size) for name, loader in loaders.items()}
    for name, loader in loaders.items():
        for numbers in batches[name]:  # which compiles their kernels, and reads their voxels
            reader_of(loader).read(numbers)
    turns = defaultdict(list)
    for name in [*loaders] * _TURNS:
        turns[name].append(workload.turn(loaders[name], batches[name], 2 * seconds / _TURNS))
    return {
        name: {step: [costs.get(step, 0) for costs in each] for step in each[0]}
        for name, each in turns.items()
    }


def _batches(loader: Loader, size: int) -> list[range]:
    """The numbers of the patches in the loader's first batches."""
    planner, cases = reader_of(loader).planner, range(len(loader.cases))
    runs: Any = [range(size * _BATCHES)]
    if isinstance(planner, SlidingWindows):
        runs = map(planner.numbers, cases)
    batches = (each[first : first + size] for each in runs for first in range(0, len(each), size))
    return list(itertools.islice(batches, _BATCHES))


class Baseline(NamedTuple):
    """An earlier run: each loader's costs, and the settings that it had."""

    folder: Path
    costs: Mapping[str, Turns]
    settings: Mapping[str, str]
    version: int


class CostChange(NamedTuple):
    """How one loader's CPU time differs from the baseline's, as shares of the latter."""

    change: float
    noise: float
    text: str


def compare(name: str, before: Turns, after: Turns) -> CostChange:
    (old, old_error), (new, new_error) = _total(before), _total(after)
    change, noise = new / old - 1, max(_TOLERATED, 2 * math.hypot(old_error, new_error) / old)
    text = f"{name} takes {change:+.0%} CPU time (noise: {noise:.0%})"
    if change > noise:
        grown = {step: np.median(after[step]) - np.median(before.get(step, 0)) for step in after}
        step = max(grown, key=lambda each: grown[each])
        text += f", of which {step} adds {grown[step] / old:.0%}"
    return CostChange(change, noise, text)


def _total(turns: Turns) -> tuple[float, float]:
    """The median of the turns' sums, and its standard error."""
    sums = np.sum(list(turns.values()), axis=0)
    middle = float(np.median(sums))
    deviation = 1.4826 * float(np.median(np.abs(sums - middle)))  # as a normal distribution's
    return middle, 1.2533 * deviation / math.sqrt(len(sums))


def update(
    folder: Path, loaders: Mapping[str, Loader], size: int, seconds: float, before: Baseline | None
) -> tuple[list[str], int]:
    """Measure and save a baseline. Returns sentences on the earlier one, and the exit status."""
    costs, status = measure(loaders, size, seconds, workload := Workload()), PASSED
    lines: list[str] = []
    if before is not None:
        known, now = {name: loaders[name] for name in before.costs if name in loaders}, costs
        if before.version == 1:
            now = measure(known, size, seconds, workload := WorkloadV1(before.costs))
        first = {name: compare(name, before.costs[name], now[name]) for name in known}
        # A loader that is anywhere near the limit gets as many turns again.
        close = {name: known[name] for name in known if first[name].change > _TOLERATED / 2}
        for name, more in measure(close, size, seconds, workload).items():
            for step, turns in now[name].items():
                turns += more.get(step, [0.0] * len(turns))
        changes = [compare(name, before.costs[name], now[name]) for name in known]
        lines, status = _verdict(sorted(changes, reverse=True), before.folder)
    # A run that has not passed must not become the measure of the next.
    if status == PASSED or not (before and before.folder.resolve() == folder.resolve()):
        save(folder, costs, settings_of(next(iter(loaders.values())), size))
    return lines, status


def _verdict(changes: list[CostChange], folder: Path) -> tuple[list[str], int]:
    method = "This compares CPU time with a fixed workload, which holds on a busy machine too."
    if slower := [f"Slower than {folder}: {c.text}." for c in changes if c.change > c.noise]:
        return [*slower, method], SLOWER
    if unsure := [c for c in changes if c.change > _TOLERATED or c.noise > _TOO_NOISY]:
        advice = "Measure both again with more --seconds."
        return [f"No verdict against {folder}: {unsure[0].text}. {advice}"], UNDECIDED
    return [f"No slower than {folder}. At the worst, {changes[0].text}.", method], PASSED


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
    again = "Write a new one: run `segloader profile -o FOLDER` on the code to compare with."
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
        return Baseline(folder, costs, _migrated(saved["settings"]), saved["version"])
    except DataError:
        raise
    except OSError as error:
        raise DataError(f"{path} cannot be read ({error.strerror}). {again}") from None
    except (AttributeError, KeyError, TypeError, ValueError):
        raise DataError(f"{path} is damaged, or is no baseline. {again}") from None


def _migrated(settings: Mapping[str, str]) -> dict[str, str]:
    """Versions 1 and 2 hold the `repr` of the spec and the recipe, which changes with releases."""
    new = {name: value for name, value in settings.items() if name != "spec"}
    if shape := re.match(r"PatchSpec\((\(.*?\))", spec := settings.get("spec", "")):
        spacing = re.search(r", spacing=(\(.*?\))", spec)
        new |= {"patch shape": shape[1], "spacing": spacing[1] if spacing else "None"}
    if "augmentation" in new:
        new["augmentation"] = "off" if new["augmentation"] in ("None", "off") else "on"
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
