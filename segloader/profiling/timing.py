"""Where a loader's time goes: by stage, step, thread, function and case."""

import itertools
import json
import marshal
import math
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Set, ValuesView
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, median, median_low
from time import perf_counter
from typing import Any, TypeVar

import pandas as pd

from segloader._core import probe
from segloader._core.checks import entries, whole
from segloader._core.files import StrPath, writable
from segloader.cache.store import Store
from segloader.decoding.decode import decode
from segloader.decoding.large.in_place import InPlace, in_place
from segloader.decoding.large.survey import survey
from segloader.decoding.summary import summarize
from segloader.errors import DataError
from segloader.loaders.base import AUTOTUNE, Loader, reader_of
from segloader.loaders.test import TestLoader
from segloader.profiling.meters.functions import Statistics, check_no_other_profiler, merged
from segloader.profiling.meters.stopwatch import Recording, Spans, recorded_spans, spread, with_gil
from segloader.profiling.meters.usage import sampling_gil, undisturbed
from segloader.profiling.sources import is_a_pipeline, source_of
from segloader.profiling.sources.base import BatchSource
from segloader.profiling.sources.loaders import LoaderSource, kind_of

S = TypeVar("S", bound=BatchSource)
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
    """Time a pass over each loader's batches, stage by stage.

    Args:
        loaders: A loader, a list of them, or a dict whose keys name the rows.
        batch_size: Patches in a batch.
        read_threads: As for `batches`. With more than one, the stages include waiting for the GIL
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

    Examples:
        >>> train = sl.TrainLoader("train.csv", sl.PatchSpec((8, 16, 16), num_classes=3))
        >>> table = sl.profiling.time_loaders(train, batch_size=2, batches=4)
        >>> int(table.loc[("train", "3D"), "batches"])
        4
    """
    found = own_sources(loaders, batch_size, read_threads, cold)
    runs = {key: source.record(batches, sample_gil=False) for key, source in found.items()}
    return stage_table(found, runs)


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
        loaders: As for `time_loaders`; or a tf.data dataset or `Pipeline`, a torch `DataLoader`
            or any other iterable of batches; or a dict of these.
        batch_size: For what gives single patches: our loaders, and a torch `Dataset`.
        read_threads: For our loaders, as in `time_loaders`, and so is `cold`.
        batches: How many to time. By default one pass, but at most 32 of another pipeline.

    Returns:
        A row for each `(loader, dim, stage, step)`, a loader's costliest first. `mean` is seconds
        per batch, and `share` its part of the loader's time. `median` and `p95` are seconds per
        batch among the `batches` in which the step acted. `cpu`, `gil` (while this process's GIL
        was held), `waiting` and `disk` are mean seconds per batch. A name that stands twice gets
        a number, as in "Gamma #2". `dim` is empty for other pipelines.

    Examples:
        >>> recipe = sl.augment.Augmentation(array=[sl.augment.Blur(0.7)])
        >>> train = sl.TrainLoader("train.csv", sl.PatchSpec((8, 16, 16), 3), augment=recipe)
        >>> steps = sl.profiling.time_steps(train, batch_size=2, batches=4)
        >>> int(steps.loc[("train", "3D", "augment np", "Blur"), "batches"])
        4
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
    if (counts := None if threads is None else entries("threads", threads)) == ():
        raise ValueError("threads must list at least one number")
    rows = {}
    for key, source in own_sources(loaders, batch_size, 1).items():
        counted, first = source.record(batches, sample_gil=False), None
        for count in counts or source.thread_counts():
            waits = source.undisturbed(partial(replace(source, read_threads=count).waits, batches))
            pace = _pace(counted._replace(waits=waits))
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
    rows = []
    for key, run in runs.items():
        count = run.laps["batch"].nunique()
        stages = run.laps.groupby("stage")["seconds"].sum().reindex(probe.STAGES, fill_value=0.0)
        cpu, waiting, read, faults = run.laps[["cpu", "waiting", "read", "faults"]].sum() / count
        once = {"decode": _decode_seconds(sources[key].loader), "compile": run.compile_seconds}
        used = {"cpu": cpu, "waiting": waiting, "read MiB": read / 2**20, "faults": faults}
        noise = {"spread": spread(run.batch_seconds()), "busy": run.busy}
        rows.append(dict(stages / count) | _pace(run) | once | used | noise)
    return pd.DataFrame(rows, pd.MultiIndex.from_tuples(runs, names=_INDEX))


def step_table(runs: Mapping[Key, Recording]) -> pd.DataFrame:
    return pd.concat({key: run.steps() for key, run in runs.items()}, names=_INDEX)


def _decode_seconds(loader: Loader) -> float:
    """Decode the case of median size again: the times in the cache may include compiling.

    Those times are used if the files are gone or read in place, or for the user's `preprocess`.
    """
    store = reader_of(loader).store
    sizes = [math.prod(summary.grid.shape) for summary in store.summaries]
    case = loader.cases[sizes.index(median_low(sizes))]

    def run() -> float:
        start = perf_counter()
        summarize(case, decode(case, store.options), store.settings["quantiles"])
        return perf_counter() - start

    if not (store.options.preprocess or any(one.in_place for one in store.summaries)):
        with suppress(DataError, OSError):
            return undisturbed(run)[0]
    return median(store.decode_seconds)


def _pace(run: Recording) -> dict[str, float]:
    first, *later = seconds = [came - asked for asked, came in run.waits]
    return {
        "setup": first,
        "step": fmean(later) if later else math.nan,
        "total": sum(seconds),
        "batches": len(seconds),
        "patches/s": run.laps.drop_duplicates("batch")["patches"].sum() / sum(seconds),
    }


def trace(
    loader: Loader,
    path: StrPath,
    *,
    batch_size: int,
    read_threads: int = AUTOTUNE,
    batches: int | None = None,
) -> Path:
    """Write a timeline of the loader's threads as JSON, for Perfetto or chrome://tracing.

    Each worker's track shows its batches and their steps; the first track shows the waits for
    them. The arguments are those of `time_loaders`. Returns the path.
    """
    path = writable(path)
    source = LoaderSource.of(loader, batch_size, read_threads, cold=False)
    write_trace(source.record(batches, sample_gil=False), path)
    return path


def write_trace(run: Recording, path: Path) -> None:
    origin = run.waits[0][0]

    def span(name: str, category: str, track: int, start: float, seconds: float) -> dict[str, Any]:
        # Both ends are rounded to microseconds, so that neighbours touch and never overlap.
        begin, end = (round((time - origin) * 1e6) for time in (start, start + seconds))
        where = {"pid": 1, "tid": track, "ts": begin, "dur": end - begin}
        return {"name": name, "cat": category, "ph": "X", **where}

    tracks = {thread: n for n, thread in enumerate(dict.fromkeys(run.laps["thread"]), 1)}
    titles = ["waiting for a batch", *(f"worker {n}" for n in tracks.values())]
    events: list[dict[str, Any]] = [
        {"name": "thread_name", "ph": "M", "pid": 1, "tid": track, "args": {"name": title}}
        for track, title in enumerate(titles)
    ]
    events += [span("wait", "wait", 0, asked, came - asked) for asked, came in run.waits]
    for number, laps in run.laps.groupby("batch"):
        track, start = tracks[laps["thread"].iloc[0]], laps["start"].iloc[0]
        end = (laps["start"] + laps["seconds"]).max()
        events.append(span(f"batch {number}", "batch", track, start, end - start))
        events += [
            span(lap.step, lap.stage, track, lap.start, lap.seconds) for lap in laps.itertuples()
        ]
    path.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}), encoding="utf-8")


def profile(
    loader: Any, path: StrPath, *, batch_size: int | None = None, batches: int | None = None
) -> Path:
    """Write a standard cProfile file of making batches, for snakeviz or `read_profile`.

    `loader`, `batch_size` and `batches` are as for `time_steps`. Our loaders make their batches
    one at a time for this, and a `DataLoader` is profiled inside its workers. Compiled kernels
    appear under their own names, and compiling ours is left out. Returns the path.
    """
    source = source_of(loader, batch_size, 1)
    batches = None if batches is None else whole("batches", batches)
    path = writable(path)
    check_no_other_profiler()
    with source.untouched():
        path.write_bytes(marshal.dumps(source.profile(batches)))
    return path


def time_cases(
    loader: Loader,
    model: Any = None,
    *,
    cases: int = 3,
    profile: StrPath | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Time the work that is done once for a case: decoding and, with a model, prediction.

    All of it runs on one thread, although a loader decodes several cases at once, and `predict`
    overlaps its steps. The cache is left alone, and predictions go to a temporary folder.

    Args:
        loader: Any of the three; with a model, a `TestLoader`.
        model: As for `TestLoader.predict`, which also gets any further `options`.
        cases: How many of the first cases to time.
        profile: A path. The work is then done once more, to write a cProfile file there.

    Returns:
        A row for each `(stage, step)`, with the columns of `time_steps` in seconds per case, and
        `cases` for `batches`. The stage "decode" has "read files", each `preprocess` function and
        "statistics"; "predict" has "windows", "model", "stitching", "writing" and "scoring".
    """
    kind_of(loader)
    count = min(whole("cases", cases), len(loader.cases))
    works: list[Callable[[Spans], None]] = [partial(_decode, reader_of(loader).store, count)]
    if model is not None:
        if not isinstance(loader, TestLoader):
            raise TypeError(f"only a TestLoader can predict, not a {type(loader).__name__}")
        works.append(partial(_predict, loader, model, options, count))
    elif options:
        raise TypeError(f"{', '.join(options)} is for `predict`, and needs a model")
    path = None if profile is None else writable(profile)
    device = reader_of(loader).engine.device
    tables = [undisturbed(partial(_timed, work, count, False), device)[0][0] for work in works]
    if path:
        check_no_other_profiler()
        stats = merged(_timed(work, count, True)[1] for work in works)
        path.write_bytes(marshal.dumps(stats))
    return pd.concat(tables).rename(columns={"batches": "cases"})


def _timed(work: Callable[[Spans], None], count: int, profile: bool) -> tuple[Any, Statistics]:
    with recorded_spans(profile) as spans, sampling_gil(not profile) as samples:
        copy_context().run(work, spans)  # so the observer that it sets is gone afterwards
        laps, stats = spans.results(count)
    return Recording(with_gil(laps, samples), []).steps(), stats


def _decode(store: Store, count: int, spans: Spans) -> None:
    probe.observer.set(spans.span)
    levels = store.settings["quantiles"]
    for case in store.cases[:count]:
        with spans.span(probe.DECODE, "read files"):
            found = in_place(case, store.options) or decode(case, store.options)
        with spans.span(probe.DECODE, "statistics"):
            (survey if isinstance(found, InPlace) else summarize)(case, found, levels)  # type: ignore[arg-type]
        spans.finish()


class _Enough(BaseException):
    """Ends a prediction after the cases that are to be timed."""


def _predict(
    loader: TestLoader, model: Any, options: dict[str, Any], count: int, spans: Spans
) -> None:
    done = itertools.count(1)

    @contextmanager
    def observe(stage: str, step: str) -> Iterator[None]:
        with spans.span(stage, step):
            yield
        if step == "scoring":  # a case's last
            spans.finish()
            if next(done) == count:
                raise _Enough

    probe.observer.set(observe)
    with tempfile.TemporaryDirectory(prefix="segloader-") as folder, suppress(_Enough):
        loader.predict(model, folder, **{**options, "progress": False})
