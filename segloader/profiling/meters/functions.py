"""cProfile statistics: joining them, and reading and comparing their files."""

import operator
import os
import pstats
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from cProfile import Profile
from typing import Any, TypeVar

import pandas as pd

from segloader._core.files import StrPath, downloading, user_path
from segloader._kernels.jobs import run_jobs
from segloader.errors import DataError
from segloader.profiling.meters.usage import synchronise

T = TypeVar("T")
Key = tuple[str, int, str]
"""A function's file, line and name."""
Statistics = dict[Key, Any]
"""For each function: its calls without and with recursion, own and whole seconds, and callers."""


def statistics_of(profile: Profile) -> Statistics:
    profile.create_stats()
    return dict(profile.stats)


def merged(parts: Iterable[Statistics]) -> Statistics:
    """The sum of several profiles."""
    stats: Statistics = {}
    for key, (*figures, callers) in (entry for part in parts for entry in part.items()):
        *before, known = stats.get(key, (0, 0, 0.0, 0.0, {}))
        for caller, more in callers.items():
            known[caller] = tuple(map(operator.add, known.get(caller, (0, 0, 0.0, 0.0)), more))
        stats[key] = (*map(operator.add, before, figures), known)
    return stats


class FunctionProbe:
    """The probe that profiles a loader's batches, which must be made on one thread."""

    def __init__(self, device: str | None) -> None:
        self._profile, self._device = Profile(), device
        self._kernels: defaultdict[Any, list[float]] = defaultdict(list)
        self._runner: Any = None

    def batch(self, make: Callable[..., T], *args: Any) -> T:
        return self._profile.runcall(make, *args)

    def lap(self, stage: str, step: str) -> None:
        synchronise(self._device)

    def queued(self) -> None:
        pass

    def run_queued(self, run: Callable[[], Sequence[tuple[Any, float]]]) -> None:
        self._runner = run
        for kernel, seconds in run():
            self._kernels[kernel].append(max(seconds, 1e-9))

    def statistics(self) -> Statistics:
        """The profile, with each queued kernel as a function below the call that ran it."""
        stats = statistics_of(self._profile)
        if not self._kernels:
            return stats
        runner = _key(run_jobs.py_func)
        if runner not in stats:  # from Python 3.12, numba hides its calls from cProfile
            runner = _key(self._runner)
        *counts, own, cumulative, callers = stats[runner]
        inside = sum(map(sum, self._kernels.values()))
        scale = min(own / inside, 1)
        stats[runner] = (*counts, own - inside * scale, cumulative, callers)
        parts = [stats]
        for kernel, times in self._kernels.items():
            added = len(times), len(times), sum(times) * scale, sum(times) * scale
            parts.append({_key(kernel.py_func): (*added, {runner: added})})
        return merged(parts)


def _key(function: Any) -> Key:
    code = function.__code__
    return code.co_filename, code.co_firstlineno, code.co_name


def check_no_other_profiler() -> None:
    monitoring = getattr(sys, "monitoring", None)
    if monitoring and (other := monitoring.get_tool(monitoring.PROFILER_ID)):
        raise RuntimeError(
            f"{other} is running, and from Python 3.12 only one profiler can. Call "
            "segloader.profiling.profile outside it."
        )


_MEASURES = ["ncalls", "tottime", "cumtime"]


@downloading()
def read_profile(path: StrPath) -> pd.DataFrame:
    """Read any cProfile file as a table, sorted by cumulative time.

    Returns:
        The columns `function`, `file`, `line`, `ncalls` (recursive calls included), `tottime`
        (seconds in the function itself) and `cumtime` (seconds with all that it calls).

    Raises:
        DataError: If the file is missing or is no profile.
    """
    name = user_path(path)
    try:
        stats = vars(pstats.Stats(os.fspath(name)))["stats"]
        rows = [
            (function, file, line, calls, own, cumulative)
            for (file, line, function), (_, calls, own, cumulative, _) in stats.items()
        ]
    except OSError as error:
        raise DataError(f"{name} cannot be read ({error.strerror}). Check the path.") from None
    except (AttributeError, EOFError, MemoryError, TypeError, ValueError):
        raise DataError(
            f"{name} is empty, cut short or no cProfile file. Write it again with "
            "segloader.profiling.profile or `python -m cProfile -o`."
        ) from None
    table = pd.DataFrame(rows, columns=["function", "file", "line", *_MEASURES])
    return table.sort_values("cumtime", ascending=False, kind="stable", ignore_index=True)


def compare_profiles(before: StrPath | pd.DataFrame, after: StrPath | pd.DataFrame) -> pd.DataFrame:
    """Show what got slower or faster between two profiles, given as paths or as their tables.

    Functions are matched by name and file name, so they may have moved to other lines or another
    checkout; those that share both are added up. Compare profiles of the same number of batches.

    Returns:
        The columns `function` and `file`; `ncalls`, `tottime` and `cumtime`, each with `_before`
        and `_after` (0 where a profile lacks the function); and `tottime_change` and
        `cumtime_change` in seconds. Whatever slowed most in its own time comes first, and
        whatever sped up most comes last.
    """
    tables = [
        one if isinstance(one, pd.DataFrame) else read_profile(one) for one in (before, after)
    ]
    short = _short_names([set(table["file"]) for table in tables])
    old, new = (
        table.assign(
            file=table["file"].map(short),
            function=table["function"].str.replace(r" at 0x[0-9a-fA-F]+", "", regex=True),
        )
        .groupby(["function", "file"])[_MEASURES]
        .sum()
        for table in tables
    )
    old, new = old.align(new, fill_value=0)
    columns = {}
    for measure in _MEASURES:
        kind = int if measure == "ncalls" else float
        columns[f"{measure}_before"] = old[measure].astype(kind)
        columns[f"{measure}_after"] = new[measure].astype(kind)
        if kind is float:
            columns[f"{measure}_change"] = new[measure] - old[measure]
    order = ["tottime_change", "cumtime_change"]
    return pd.DataFrame(columns).sort_values(order, ascending=False).reset_index()


def _short_names(profiles: list[set[str]]) -> dict[str, str]:
    """Each path's shortest ending that tells it from the others in its profile."""

    def endings(paths: Iterable[str], depth: int) -> list[str]:
        return ["/".join(re.split(r"[\\/]", path)[-depth:]) for path in paths]

    namesakes: defaultdict[str, list[str]] = defaultdict(list)
    for path in set.union(*profiles):
        namesakes[endings([path], 1)[0]].append(path)
    short: dict[str, str] = {}
    for paths in namesakes.values():
        groups = [files.intersection(paths) for files in profiles]
        for depth in range(1, max(map(len, paths)) + 2):
            if all(len(set(endings(group, depth))) == len(group) for group in groups):
                break
        short.update(zip(paths, endings(paths, depth), strict=True))
    return short
