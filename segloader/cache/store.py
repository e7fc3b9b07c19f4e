"""The checked and decoded cases behind a loader."""

import math
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, fields, replace
from typing import Any

from tqdm import tqdm

from segloader._core.checks import Finding, warn, warn_of_cases
from segloader._core.files import StrPath
from segloader._core.process import usable_cores
from segloader.cache.code_fingerprint import version_of
from segloader.cache.entry import Record
from segloader.cache.eviction import cache_folder
from segloader.cache.fill import Fetcher
from segloader.cases.case import Case, CaseList, as_read, label_files
from segloader.cases.reading import Cases, case_list
from segloader.decoding.comparison import compared
from segloader.decoding.decode import Decoded, decode
from segloader.decoding.options import DecodeOptions
from segloader.decoding.preprocess import Preprocess, steps_of
from segloader.decoding.statistics import Summary, Voxels
from segloader.errors import DataError
from segloader.images.scan import MAX_VOXELS, Reader

Check = Callable[[Case, Summary], str | None]
MAX_THREADS = 8  # each holds a whole case in memory


@dataclass
class Findings:
    """By position in the list: the records of readable cases, and the problems of bad ones."""

    listed: CaseList
    records: dict[int, Record] = field(default_factory=dict)
    problems: dict[int, list[str]] = field(default_factory=dict)
    remarks: dict[int, list[str]] = field(default_factory=dict)  # doubts from comparing cases
    cause: BaseException | None = None

    def add(self, index: int, problem: str) -> None:
        self.problems.setdefault(index, []).append(problem)

    def errors(self) -> list[Finding]:
        """One finding for each bad row or case."""
        cases = self.listed.cases
        found = [(cases[i].id, "\n".join(self.problems[i])) for i in sorted(self.problems)]
        return self.listed.bad_rows + found

    def doubts(self) -> list[Finding]:
        """One finding for each doubtful case."""
        return [
            (self.listed.cases[index].id, "\n".join(doubts))
            for index in sorted(self.records)
            if (doubts := self.doubts_of(index))
        ]

    def doubts_of(self, index: int) -> list[str]:
        return [*self.records[index].doubts, *self.remarks.get(index, ())]


def check_cases(
    listed: CaseList,
    fetcher: Fetcher,
    *,
    require_labels: bool,
    check: Check | None,
    keep: bool = True,
) -> Findings:
    found = Findings(listed)
    for index, problem in listed.duplicates().items():
        found.add(index, problem)
    _fetch(found, fetcher, keep)
    counts = Counter(found.records[i].summary.channels for i in sorted(found.records))
    usual = counts.most_common(1)[0][0] if counts else 0
    for index, case in enumerate(listed.cases):
        if require_labels and not label_files(case):
            found.add(
                index,
                f"{case.images[0]} has no label. List one in a column named label, or name "
                "the column with read_cases(..., label=). In a folder, put labels in labels/, or "
                "end their names with _seg.",
            )
        if (record := found.records.get(index)) is None:
            continue
        if (channels := record.summary.channels) != usual:
            found.add(
                index,
                f"{' + '.join(map(str, case.images))} has {channels} channel{'s' * (channels > 1)}"
                f", but other cases have {usual}. Give every case the same channels.",
            )
        if check and not record.summary.unresolved and (remark := check(case, record.summary)):
            found.add(index, remark)
    summaries = {index: found.records[index].summary for index in sorted(found.records)}
    for about, text, is_error in compared(listed.cases, summaries, fetcher._recipe):
        if about is None:
            listed.doubts.append(text)
        else:
            (found.problems if is_error else found.remarks).setdefault(about, []).append(text)
    return found


def _fetch(found: Findings, fetcher: Fetcher, keep: bool) -> None:
    cold = []
    for index in range(len(found.listed.cases)):
        try:
            if (record := fetcher.find(index)) is None:
                cold.append(index)
            else:
                found.records[index] = record
        except DataError as error:
            found.add(index, str(error))
    if not cold:
        return
    pool = ThreadPoolExecutor(min(usable_cores(), MAX_THREADS), "segloader-decode")
    try:
        jobs = {pool.submit(fetcher.make, index, keep=keep): index for index in cold}
        title = f"Reading {os.path.basename(found.listed.name or 'cases')}"
        for job in tqdm(as_completed(jobs), title, len(jobs), leave=False, unit="case", delay=1):
            try:
                found.records[jobs[job]] = job.result()
            except DataError as error:
                found.add(jobs[job], str(error))
                found.cause = found.cause or error.__cause__
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C does not wait for the queue
    fetcher.settle()


class BatchScope:
    """The block in which a thread makes one batch, and opens each case of any store only once.

    An entry that was checked after `since`, a `time.time()`, is not checked again.
    """

    def __init__(self, since: float = math.inf) -> None:
        self.since = since
        self.opened: dict[tuple[object, int], Voxels] = {}  # by who opened it, and the case

    def __enter__(self) -> None:
        self._outer, _thread.batch = _thread.batch, self  # a user's step may read another loader

    def __exit__(self, *error: object) -> None:
        _thread.batch = self._outer
        self.opened.clear()


class _Thread(threading.local):
    batch: BatchScope | None = None


_thread = _Thread()


def current_batch() -> BatchScope | None:
    """The one that this thread is making."""
    return _thread.batch


class Store:
    """Checks every case, decoding those that the cache lacks, and then serves their voxels.

    `quantiles` are the levels for `Summary.quantiles`. `check` may return a sentence on what
    else is wrong with a case; it is used only here, so a pickled store does not keep it.
    `decoding` holds any further fields of `DecodeOptions`.

    Raises:
        DataError: One for all the cases that cannot be used.
    """

    def __init__(
        self,
        cases: Cases,
        *,
        cache: bool | StrPath = True,
        orientation: str | None = "LPS",
        reader: Reader | None = None,
        preprocess: Preprocess = None,
        resample: bool = False,
        max_voxels: int = MAX_VOXELS,
        quantiles: Iterable[float] = (),
        require_labels: bool = True,
        check: Check | None = None,
        **decoding: Any,
    ) -> None:
        levels = tuple(map(float, quantiles))
        if not all(0 <= level <= 1 for level in levels):
            raise ValueError(f"quantiles must lie between 0 and 1, not {levels}")
        recipe = DecodeOptions(orientation, preprocess, resample, max_voxels, reader, **decoding)
        folder = None if cache is False else cache_folder(cache)
        listed = case_list(cases)
        self._fetcher = fetcher = Fetcher(listed.cases, folder, recipe, levels)
        found = check_cases(listed, fetcher, require_labels=require_labels, check=check)
        fetcher.announce()
        if errors := found.errors():
            fetcher.abandon()  # a notebook keeps the traceback, and with it the fetcher
            raise listed.error(errors) from found.cause
        if not listed.cases:
            raise DataError("there are no cases. Pass at least one.")

        for doubt in listed.doubts:
            warn(doubt)
        if doubts := found.doubts():
            warn_of_cases(doubts, len(listed.cases), listed.name, listed.folder)
        if fetcher.trouble:
            warn(
                f"the cache in {folder} cannot be written ({fetcher.trouble}). Cases that it "
                "lacks stay in memory, or are decoded again when needed, which is slow. Make "
                "room, or set SEGLOADER_CACHE to another folder."
            )
        if fetcher.opaque:
            warn(
                f"{fetcher.opaque}, whose changes cannot be seen, so every run "
                "decodes the cases again. Create that object inside the function, or give the "
                "function an attribute `version`, and change that whenever the object changes."
            )
        functions = [f for f in (*steps_of(preprocess), reader) if f is not None]
        if fetcher.random_case is not None and all(version_of(f) is None for f in functions):
            warn(
                f"{fetcher.functions} gives other voxels each time it runs on case "
                f"{fetcher.random_case}. The cache keeps the first result, and cannot test whether "
                "that is out of date. Seed what is random, or move it to the augmentation, or give "
                "the function an attribute `version`, and change that to renew the cache."
            )

        records = [found.records[index] for index in range(len(listed.cases))]
        self.cases = [
            as_read(case, by_reader=record.summary.by_reader)
            for case, record in zip(listed.cases, records, strict=True)
        ]
        self.summaries = [record.summary for record in records]
        self.decode_seconds = [record.decode_seconds for record in records]
        self.settings: dict[str, Any] = {
            "cache": cache,
            **vars(recipe),
            "quantiles": levels,
            "require_labels": require_labels,
            "check": check,
        }

    @property
    def recipe(self) -> DecodeOptions:
        """How the files became the arrays."""
        return DecodeOptions(
            **{field.name: self.settings[field.name] for field in fields(DecodeOptions)}
        )

    def as_in_file(self, index: int) -> Decoded:
        """Read a case again, in its file's axis order and without `preprocess`."""
        return decode(self.cases[index], replace(self.recipe, orientation=None, preprocess=None))

    def paths(self) -> dict[int, str]:
        """The file of each case that is in the cache, by its number."""
        return self._fetcher.paths()

    def open(self, index: int) -> Voxels:
        """The voxels of case number `index`. Any thread may call this, once for every patch."""
        return self._fetcher.open(index)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "settings": {**self.settings, "check": None}}
