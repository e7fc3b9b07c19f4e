"""Tables of a loader's time: by stage, by step and by number of threads."""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Set, ValuesView
from functools import partial
from statistics import fmean, median, median_low
from time import perf_counter
from typing import Any, TypeVar

import pandas as pd

from segloader._core.checks import entries, whole
from segloader.decoding.decode import decode
from segloader.decoding.statistics import summarize
from segloader.errors import DataError
from segloader.loaders.base import AUTOTUNE, Loader, reader_of
from segloader.profiling.recording import Recording
from segloader.profiling.running import (
    compiled_first,
    thread_counts,
    waits,
    watched,
)
from segloader.profiling.sources.base import Source
from segloader.profiling.sources.finding import is_a_pipeline, source_of
from segloader.profiling.sources.own import LoaderSource

S = TypeVar("S", bound=Source)
Loaders = Loader | Iterable[Loader] | Mapping[Any, Loader]
Key = tuple[Any, str]
_INDEX = ["loader", "dim"]


def time_loaders(
    loaders: Loaders,
    *,
    batch_size: int,
    read_threads: int = AUTOTUNE,
    batches: int | None = None,
    cold: bool = False,
) -> pd.DataFrame:
    """Time a pass over each loader's dataset, stage by stage.

    Args:
        loaders: A loader, a list of them, or a dict whose keys name the rows.
        batch_size: Patches in a batch.
        read_threads: As for `dataset`. With more than one, the stages include waiting for the GIL
            and add up to more than `step`.
        batches: How many to time. By default one pass: an epoch, or every test case.
        cold: Read every case from disk, as if the cache were far larger than memory (Linux).
            Cases that are not in memory at the start are always read that way.

    Returns:
        A row for each `(loader, dim)`, such as `("train", "3D")`. `load file`, `get sample`,
        `augment img.`, `augment np` and `conv. img.` are seconds per batch and do not overlap.
        `setup` is the seconds until the first batch, `step` the mean wait for each later one and
        `total` the whole pass, which has `batches` batches and gives `patches/s`. No other column
        includes `decode`, the seconds that a typical case takes when it is not in the cache, or
        `compile`, the seconds spent compiling the batches' kernels or loading them from disk.
        `cpu` and `waiting` (seconds), `read MiB` and major `faults` are per batch. `spread` is the
        standard error of a batch's time as a share of it, and `busy` the share of the cores that
        other programs took: above 0.15, measure again.
    """
    found = own_sources(loaders, batch_size, read_threads, cold)
    return stage_table(found, {key: source.timed(batches) for key, source in found.items()})


def time_steps(
    loaders: Any,
    *,
    batch_size: int | None = None,
    read_threads: int = 1,
    batches: int | None = None,
    cold: bool = False,
) -> pd.DataFrame:
    """Time every single step, your own included, of our loaders or of any other pipeline.

    Args:
        loaders: As for `time_loaders`; or a tf.data dataset, a torch `DataLoader` or any other
            iterable of batches; or a dict of these.
        batch_size: For what gives single patches: our loaders, and a torch `Dataset`.
        read_threads: For our loaders, as in `time_loaders`, and so is `cold`.
        batches: How many to time. By default one pass, but at most 32 of another pipeline.

    Returns:
        A row for each `(loader, dim, stage, step)`, a loader's dearest first. `mean` is seconds
        per batch, and `share` its part of the loader's time. `median` and `p95` are seconds per
        batch among the `batches` in which the step acted. `cpu`, `gil` (while this process's GIL
        was held), `waiting` and `disk` are mean seconds per batch. A name that stands twice gets
        a number, as in "Gamma #2". `dim` is empty for other pipelines.
    """
    batches = None if batches is None else whole("batches", batches)
    runs = {}
    found = _keyed(loaders, lambda each: source_of(each, batch_size, read_threads, cold))
    for key, source in found.items():
        with source.untouched():
            runs[key] = source.record(batches)
    return step_table(runs)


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
    for key, source in own_sources(loaders, batch_size, 1).items():
        loader, counted, first = source.loader, source.timed(batches), None
        for count in counts or thread_counts(loader):
            run = partial(waits, watched(loader), batch_size, count, batches)
            pace = _pace(counted._replace(waits=compiled_first(run, loader)[0]))
            first = first or pace["patches/s"]
            rows[*key, count] = pace["step"], pace["patches/s"], pace["patches/s"] / first
    index = pd.MultiIndex.from_tuples(rows, names=[*_INDEX, "threads"])
    return pd.DataFrame(list(rows.values()), index, ["step", "patches/s", "speedup"])


def own_sources(
    loaders: Any, batch_size: int, read_threads: int, cold: bool = False
) -> dict[Key, LoaderSource]:
    return _keyed(loaders, lambda each: LoaderSource.of(each, batch_size, read_threads, cold))


def _keyed(loaders: Any, make: Callable[[Any], S]) -> dict[Key, S]:
    """Each source under its row's `(loader, dim)`."""
    if isinstance(loaders, Mapping):
        pairs = [(name, make(each)) for name, each in loaders.items()]
    else:
        pairs = [(source.kind, source) for source in map(make, _listed(loaders))]
    if not pairs:
        raise ValueError("there are no loaders to time. Pass at least one.")
    found: dict[Key, S] = {}
    seen: Counter[Key] = Counter()
    for name, source in pairs:
        dim = source.dim
        if isinstance(name, tuple) and name[1:] == (dim,):
            name = name[0]
        seen[name, dim] += 1
        found[name if seen[name, dim] == 1 else f"{name} #{seen[name, dim]}", dim] = source
    return found


def _listed(loaders: Any) -> list[Any]:
    """Several pipelines; or one, if what the iterable gives are batches."""
    if isinstance(loaders, Iterator):
        first = list(itertools.islice(loaders, 1))
        if not first or is_a_pipeline(first[0]):
            return [*first, *loaders]
        return [loaders]  # whose first batch has served to warm it up
    if isinstance(loaders, list | tuple | Set | ValuesView):
        return list(loaders) if not loaders or any(map(is_a_pipeline, loaders)) else [loaders]
    return [loaders]


def stage_table(sources: Mapping[Key, LoaderSource], runs: Mapping[Key, Recording]) -> pd.DataFrame:
    rows = [
        {
            **run.stages(),
            **_pace(run),
            "decode": _decode_seconds(sources[key].loader),
            "compile": run.compile_seconds,
            **run.resources(),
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
