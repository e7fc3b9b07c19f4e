"""Tables of a loader's time: by stage, by step and by number of threads."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from statistics import fmean, median, median_low
from time import perf_counter
from typing import Any

import pandas as pd

from segloader._core.checks import entries, whole
from segloader.decoding.decode import decode
from segloader.decoding.statistics import summarize
from segloader.errors import DataError
from segloader.loaders.base import AUTOTUNE, Loader, reader_of
from segloader.profiling.recording import Recording, record
from segloader.profiling.running import (
    compiled_first,
    kind_of,
    thread_counts,
    waits,
    watched,
)

Loaders = Loader | Iterable[Loader] | Mapping[Any, Loader]
Key = tuple[Any, str]
_INDEX = ["loader", "dim"]


def time_loaders(
    loaders: Loaders, *, batch_size: int, read_threads: int = AUTOTUNE, batches: int | None = None
) -> pd.DataFrame:
    """Time a pass over each loader's dataset, stage by stage.

    Args:
        loaders: A loader, a list of them, or a dict whose keys name the rows.
        batch_size: Patches in a batch.
        read_threads: As for `dataset`. With more than one, the stages include waiting for the GIL
            and add up to more than `step`.
        batches: How many to time. By default one pass: an epoch, or every test case.

    Returns:
        A row for each `(loader, dim)`, such as `("train", "3D")`. `load file`, `get sample`,
        `augment img.`, `augment np` and `conv. img.` are seconds per batch and do not overlap.
        `setup` is the seconds until the first batch, `step` the mean wait for each later one and
        `total` the whole pass, which has `batches` batches and gives `patches/s`. No other column
        includes `decode`, the seconds that a typical case takes when it is not in the cache, or
        `compile`, the seconds spent compiling the batches' kernels or loading them from disk.
    """
    found = named(loaders)
    runs = {key: record(one, batch_size, read_threads, batches) for key, one in found.items()}
    return stage_table(found, runs)


def time_steps(
    loaders: Loaders, *, batch_size: int, read_threads: int = 1, batches: int | None = None
) -> pd.DataFrame:
    """Time every single step, your own included. The arguments are those of `time_loaders`.

    Returns:
        A row for each `(loader, dim, stage, step)`, a loader's dearest first. `mean` is seconds
        per batch, and `share` its part of the loader's time. `median` and `p95` are seconds per
        batch among the `batches` in which the step acted. A name that stands twice in a recipe
        gets a number, as in "Gamma #2".
    """
    found = named(loaders)
    return step_table(
        {key: record(one, batch_size, read_threads, batches) for key, one in found.items()}
    )


def time_threads(
    loaders: Loaders,
    *,
    batch_size: int,
    threads: Iterable[int] | None = None,
    batches: int | None = None,
) -> pd.DataFrame:
    """Time each loader at several `read_threads`: by default 1, 2, 4 and so on up to the cores.

    The other arguments are those of `time_loaders`.

    Returns:
        A row for each `(loader, dim, threads)`, with `step` in seconds, `patches/s`, and `speedup`
        over the first number of threads.
    """
    given = None if threads is None else entries("threads", threads)
    if given == ():
        raise ValueError("threads must list at least one number")
    counts = given and [whole("each entry of threads", count) for count in given]
    rows = {}
    for key, loader in named(loaders).items():
        counted, first = record(loader, batch_size, 1, batches), None
        for count in counts or thread_counts(loader):
            run = partial(waits, watched(loader), batch_size, count, batches)
            pace = _pace(counted._replace(waits=compiled_first(run, loader)[0]))
            first = first or pace["patches/s"]
            rows[*key, count] = pace["step"], pace["patches/s"], pace["patches/s"] / first
    index = pd.MultiIndex.from_tuples(rows, names=[*_INDEX, "threads"])
    return pd.DataFrame(list(rows.values()), index, ["step", "patches/s", "speedup"])


def named(loaders: Any) -> dict[Key, Loader]:
    """Each loader under its row's `(loader, dim)`."""
    if isinstance(loaders, Mapping):
        pairs = list(loaders.items())
    else:
        # A loader iterates over its patches, and a dataset over its batches.
        single = isinstance(loaders, Loader | str) or hasattr(loaders, "element_spec")
        listed = [loaders] if single or not isinstance(loaders, Iterable) else list(loaders)
        pairs = [(kind_of(loader), loader) for loader in listed]
    if not pairs:
        raise ValueError("there are no loaders to time. Pass at least one.")
    found: dict[Key, Loader] = {}
    seen: Counter[Key] = Counter()
    for name, loader in pairs:
        kind_of(loader)
        dim = f"{loader.spec.ndim}D"
        if isinstance(name, tuple) and name[1:] == (dim,):
            name = name[0]
        seen[name, dim] += 1
        found[name if seen[name, dim] == 1 else f"{name} #{seen[name, dim]}", dim] = loader
    return found


def stage_table(loaders: Mapping[Key, Loader], runs: Mapping[Key, Recording]) -> pd.DataFrame:
    rows = [
        {
            **run.stages(),
            **_pace(run),
            "decode": _decode_seconds(loaders[key]),
            "compile": run.compile_seconds,
        }
        for key, run in runs.items()
    ]
    return pd.DataFrame(rows, pd.MultiIndex.from_tuples(runs, names=_INDEX))


def step_table(runs: Mapping[Key, Recording]) -> pd.DataFrame:
    return pd.concat({key: run.steps() for key, run in runs.items()}, names=_INDEX)


def _decode_seconds(loader: Loader) -> float:
    """Decode the case of median size again: the times in the cache may include compiling.

    They stand in if the files are gone, or if that would run the user's preprocessing again.
    """
    store, recipe = reader_of(loader).store, reader_of(loader).store.recipe
    sizes = [math.prod(summary.grid.shape) for summary in store.summaries]
    case = loader.cases[sizes.index(median_low(sizes))]

    def run() -> float:
        start = perf_counter()
        summarize(case, decode(case, recipe), store.settings["quantiles"])
        return perf_counter() - start

    if not recipe.preprocess:
        with contextlib.suppress(DataError, OSError):
            return compiled_first(run, loader)[0]
    return median(store.decode_seconds)


def _pace(run: Recording) -> dict[str, float]:
    first, *later = seconds = run.seconds
    return {
        "setup": first,
        "step": fmean(later) if later else math.nan,
        "total": sum(seconds),
        "batches": len(seconds),
        "patches/s": run.patches / sum(seconds),
    }
