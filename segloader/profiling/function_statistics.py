"""What a cProfile file holds, and how to join or add to it."""

import operator
import sys
from collections import defaultdict
from collections.abc import Iterable
from cProfile import Profile
from typing import Any

Key = tuple[str, int, str]
"""A function's file, line and name."""
Statistics = dict[Key, Any]
"""For each function: its calls without and with recursion, own and whole seconds, and callers."""


def statistics_of(profile: Profile) -> Statistics:
    profile.create_stats()
    return dict(profile.stats)


def add(stats: Statistics, key: Key, figures: Iterable[float], callers: dict[Key, Any]) -> None:
    *before, known = stats.get(key, (0, 0, 0.0, 0.0, {}))
    known = dict(known)
    for caller, more in callers.items():
        known[caller] = tuple(map(operator.add, known.get(caller, (0, 0, 0.0, 0.0)), more))
    stats[key] = (*map(operator.add, before, figures), known)


def merge(stats: Statistics, more: Statistics, caller: Key | None = None) -> float:
    """Add `more`, with its outermost functions below `caller`. Returns their seconds."""
    for key, (*figures, callers) in more.items():
        add(stats, key, figures, callers or ({caller: tuple(figures)} if caller else {}))
    return sum(whole for *_, whole, callers in more.values() if not callers)


def with_kernels(stats: Statistics, calls: Iterable[tuple[Any, float]]) -> Statistics:
    """With the kernels that `run_jobs` called below it. `calls` has each one's seconds."""
    from segloader._kernels.job_queue import run_jobs

    runner, took = _key(run_jobs), defaultdict(list)
    for kernel, seconds in calls:
        took[_key(kernel)].append(max(seconds, 1e-9))
    if runner not in stats or not took:
        return stats
    *counts, own, cumulative, callers = stats[runner]
    inside = sum(map(sum, took.values()))
    scale = min(own / inside, 1)
    for key, times in took.items():
        added = len(times), len(times), sum(times) * scale, sum(times) * scale
        add(stats, key, added, {runner: added})
    stats[runner] = (*counts, own - inside * scale, cumulative, callers)
    return stats


def _key(kernel: Any) -> Key:
    code = kernel.py_func.__code__
    return code.co_filename, code.co_firstlineno, code.co_name


def check_no_other_profiler() -> None:
    monitoring = getattr(sys, "monitoring", None)
    if monitoring and (other := monitoring.get_tool(monitoring.PROFILER_ID)):
        raise RuntimeError(
            f"{other} is running, and from Python 3.12 only one profiler can. Call "
            "segloader.profiling.profile outside it."
        )
