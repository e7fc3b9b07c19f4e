"""The work that is done once for a case: decoding it, and predicting it."""

import marshal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import pandas as pd

from segloader._core import probe
from segloader._core.checks import whole
from segloader._core.files import StrPath
from segloader.cache.store import Store
from segloader.decoding.decode import decode
from segloader.decoding.statistics import summarize
from segloader.loaders.base import Loader, reader_of
from segloader.loaders.test import TestLoader
from segloader.profiling import gil
from segloader.profiling.function_statistics import Statistics, check_no_other_profiler, merge
from segloader.profiling.numba_monitoring import kernels_visible
from segloader.profiling.recording import Recording, with_gil
from segloader.profiling.running import compiled_first, kind_of
from segloader.profiling.spans import Spans, recorded_spans
from segloader.profiling.stopwatch import lap_table
from segloader.profiling.support import writable

Work = Callable[[Spans], None]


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
    works: list[Work] = [partial(_decode, reader_of(loader).store, count)]
    if model is not None:
        if not isinstance(loader, TestLoader):
            raise TypeError(f"only a TestLoader can predict, not a {type(loader).__name__}")
        works.append(partial(_predict, loader, model, options, count))
    elif options:
        raise TypeError(f"{', '.join(options)} is for `predict`, and needs a model")
    path = None if profile is None else writable(profile)
    if path:
        check_no_other_profiler()
    tables = [compiled_first(partial(_timed, work, count), loader)[0] for work in works]
    if path:
        stats: Statistics = {}
        for work in works:
            with kernels_visible(), recorded_spans(profile=True) as spans:
                work(spans)
                merge(stats, spans.results(count)[1])
        path.write_bytes(marshal.dumps(stats))
    return pd.concat(tables).rename(columns={"batches": "cases"})


def _timed(work: Work, count: int) -> pd.DataFrame:
    with recorded_spans() as spans:
        with gil.sampling() as looks:
            work(spans)
        laps = lap_table(spans.results(count)[0])
    return Recording(with_gil(laps, looks), []).steps()


@contextmanager
def _observed(observe: Any) -> Iterator[None]:
    token = probe.observer.set(observe)
    try:
        yield
    finally:
        probe.observer.reset(token)


def _decode(store: Store, count: int, spans: Spans) -> None:
    for case in store.cases[:count]:
        spans.enter(probe.DECODE, "read files")
        try:
            with _observed(spans.span):
                decoded = decode(case, store.recipe)
            with spans.span(probe.DECODE, "statistics"):
                summarize(case, decoded, store.settings["quantiles"])
        finally:
            spans.leave()
        spans.finish()


class _Enough(BaseException):
    """Ends a prediction after the cases that are to be timed."""


def _predict(
    loader: TestLoader, model: Any, options: dict[str, Any], count: int, spans: Spans
) -> None:
    left = count

    @contextmanager
    def observe(stage: str, step: str) -> Iterator[None]:
        nonlocal left
        with spans.span(stage, step):
            yield
        if step == "scoring":  # a case's last
            spans.finish()
            if not (left := left - 1):
                raise _Enough

    temporary = tempfile.TemporaryDirectory(prefix="segloader-")
    with temporary as folder, _observed(observe), suppress(_Enough):
        loader.predict(model, folder, **{**options, "progress": False})
