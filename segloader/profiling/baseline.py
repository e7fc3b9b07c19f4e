"""Whether the loaders have become slower than in an earlier run, and the file that holds one."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from segloader._core.files import drafted
from segloader.errors import DataError
from segloader.loaders.base import Loader
from segloader.profiling.baseline_v1 import WorkloadV1
from segloader.profiling.relative_cost import Turns, measure

FILE = "baseline.json"
VERSION = 2  # any change to the workload, the batches or the way of measuring needs a new one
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
    doubtful = {one.loader: loaders[one.loader] for one in changes if one.change > _TOLERATED / 2}
    for name, more in measure(doubtful, batch_size, seconds, turn).items():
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
        if saved["format"] == _FORMAT and saved["version"] not in (1, VERSION):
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
        return Baseline(costs, dict(saved["settings"]), saved["version"])
    except DataError:
        raise
    except OSError as error:
        raise DataError(
            f"{path} cannot be read ({error.strerror}). --baseline takes the folder that an "
            "earlier `segloader profile` wrote."
        ) from None
    except (AttributeError, KeyError, TypeError, ValueError):
        raise DataError(f"{path} is damaged, or is no baseline. {again}") from None
