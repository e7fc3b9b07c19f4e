"""The checked and decoded cases behind a loader."""

import contextlib
import math
import os
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from segloader._core.checks import Finding, counted, warn, warn_of_cases
from segloader._core.files import StrPath
from segloader._core.process import usable_memory
from segloader.cache.entry import BadEntry, Entry, Record
from segloader.cache.eviction import cache_folder
from segloader.cache.fill import Fetcher
from segloader.cases.case import Case, CaseList, as_read, label_files
from segloader.cases.reading import Cases, case_list
from segloader.decoding.consistency import compared
from segloader.decoding.decode import Decoded, decode
from segloader.decoding.options import DecodeOptions
from segloader.decoding.summary import Summary, Voxels
from segloader.errors import DataError

Check = Callable[[Case, Summary], str | None]
MAX_MAPS = 4096  # for each store; Linux allows a process 65,530
_SMALL = 2**15  # bytes up to which an entry is quicker to read than to map and unmap
_MAX_COPIES = 256  # of those that do not stay; far more than are in use at a time
_SHARE_FOR_COPIES = 1 / 64  # of memory, up to which they stay


@dataclass
class Findings:
    """By position in the list: the records of readable cases, and the problems of bad ones."""

    listed: CaseList
    records: dict[int, Record]
    problems: dict[int, list[str]] = field(default_factory=dict)
    remarks: dict[int, list[str]] = field(default_factory=dict)  # warnings from comparing cases
    cause: BaseException | None = None

    def add(self, index: int, problem: str) -> None:
        self.problems.setdefault(index, []).append(problem)

    def errors(self) -> list[Finding]:
        """One finding for each bad row or case."""
        cases = self.listed.cases
        found = [(cases[i].id, "\n".join(self.problems[i])) for i in sorted(self.problems)]
        return self.listed.bad_rows + found

    def warnings(self) -> list[Finding]:
        """One finding for each case with a warning."""
        return [
            (self.listed.cases[index].id, "\n".join(warnings))
            for index in sorted(self.records)
            if (warnings := self.warnings_of(index))
        ]

    def warnings_of(self, index: int) -> list[str]:
        return [*self.records[index].warnings, *self.remarks.get(index, ())]


def check_cases(
    listed: CaseList,
    fetcher: Fetcher,
    *,
    require_labels: bool,
    check: Check | None,
    keep: bool = True,
) -> Findings:
    """Go through every case, and collect all that is wrong. With `keep`, the voxels are kept."""
    found = Findings(listed, fetcher.records)
    for index, problem in listed.duplicates().items():
        found.add(index, problem)
    title = f"Reading {os.path.basename(listed.name or 'cases')}"
    for index, error in fetcher.fetch(title, keep=keep).items():
        found.add(index, str(error))
        found.cause = found.cause or error.__cause__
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
                f"{' + '.join(map(str, case.images))} has {counted(channels, 'channel')}, "
                f"but other cases have {usual}. Give every case the same channels.",
            )
        if check and not record.summary.unresolved and (remark := check(case, record.summary)):
            found.add(index, remark)
    summaries = {index: found.records[index].summary for index in sorted(found.records)}
    for about, text, is_error in compared(listed.cases, summaries, fetcher.options):
        if about is None:
            listed.warnings.append(text)
        else:
            (found.problems if is_error else found.remarks).setdefault(about, []).append(text)
    return found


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
    else is wrong with a case. `compress` and `shards` are those of `Fetcher`, and
    `decoding` holds the fields of `DecodeOptions`.

    Raises:
        DataError: One for all the cases that cannot be used.
    """

    def __init__(
        self,
        cases: Cases,
        *,
        cache: bool | StrPath = True,
        compress: bool | None = None,
        shards: int = 1,
        quantiles: Iterable[float] = (),
        require_labels: bool = True,
        check: Check | None = None,
        **decoding: Any,
    ) -> None:
        levels = tuple(map(float, quantiles))
        if not all(0 <= level <= 1 for level in levels):
            raise ValueError(f"quantiles must lie between 0 and 1, not {levels}")
        self.options = options = DecodeOptions(**decoding)
        folder = None if cache is False else cache_folder(cache)
        listed = case_list(cases)
        self._fetcher = fetcher = Fetcher(listed.cases, folder, options, levels, compress, shards)
        found = check_cases(listed, fetcher, require_labels=require_labels, check=check)
        if errors := found.errors():
            if folder:  # a notebook keeps the traceback, and with it the lease
                fetcher.lease.end()
            raise listed.error(errors) from found.cause
        if not listed.cases:
            raise DataError("there are no cases. Pass at least one.")

        for warning in () if options.surveying else listed.warnings:  # a spec may yet settle them
            warn(warning)
        if not options.surveying and (warnings := found.warnings()):
            warn_of_cases(warnings, len(listed.cases), listed.name, listed.folder)
        if fetcher.trouble:
            warn(
                f"the cache in {folder} cannot be written ({fetcher.trouble}). Cases that it "
                "lacks stay in memory, or are decoded again when needed, which is slow. Make "
                "room, or set SEGLOADER_CACHE to another folder."
            )
        if folder and fetcher.keys.unpicklable:
            warn(
                "preprocess or reader has a version, but is bound to an object whose state cannot "
                f"be read ({fetcher.keys.unpicklable}). So its results are not kept, and every run "
                "decodes the cases again. Create that object inside the function."
            )

        records = [found.records[index] for index in range(len(listed.cases))]
        self.cases = [
            as_read(case, by_reader=record.summary.by_reader)
            for case, record in zip(listed.cases, records, strict=True)
        ]
        self.summaries = [record.summary for record in records]
        self.decode_seconds = [record.decode_seconds for record in records]
        self.settings: dict[str, Any] = {"cache": cache, "compress": compress, "quantiles": levels}
        by_boxes = any(one.brick_words or one.summary.in_place for one in records)
        self.is_plain = not by_boxes and all(one.in_memory for one in fetcher.held.values())
        self.decodes_again = bool(fetcher.trouble)  # some cases, whenever they are opened
        self._is_long = len(self.cases) > MAX_MAPS  # then no map lasts an epoch
        self.__setstate__({})
        self._room_for_copies = usable_memory() * _SHARE_FOR_COPIES if self._is_long else 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_maps": None, "_copies": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._maps: OrderedDict[int, _Mapped] = OrderedDict()  # the least recently used first
        self._copies: dict[int, Voxels] = {}
        self._room_for_copies = 0.0  # so it stays in worker processes, which may be many

    def as_in_file(self, index: int) -> Decoded:
        """Read a case again, in its file's axis order and without `preprocess`."""
        return decode(self.cases[index], replace(self.options, orientation=None, preprocess=None))

    def paths(self) -> dict[int, str]:
        """The file of each case that is in the cache, by its number."""
        return {i: e.path for i, e in self._fetcher.entries.items() if e.offset is None}

    def open(self, index: int) -> Voxels:
        """The voxels of case number `index`. Any thread may call this, once for every patch.

        The entry is checked, unless the thread's `BatchScope` says that this has been done. One
        that is damaged or gone is restored from the case's files.
        """
        opened = _thread.batch.opened if _thread.batch else {}
        if (voxels := opened.get((self, index))) is None:
            voxels = opened[self, index] = self.at_hand(index) or self._fetcher.restore(index)
        return voxels

    def at_hand(self, index: int) -> Voxels | None:
        """The same, or None if the case would have to be restored."""
        since = _thread.batch.since if _thread.batch else math.inf
        mapped = self._maps.get(index)
        if mapped is not None and (mapped.checked > since or mapped.check()):
            try:  # noqa: SIM105 (suppress would double the cost of a hit)
                self._maps.move_to_end(index)
            except KeyError:  # another thread has just dropped it
                pass
            return mapped.voxels
        self._maps.pop(index, None)
        fetcher = self._fetcher
        kept = self._copies.get(index) or fetcher.held.get(index) or fetcher.in_place.get(index)
        return kept or self._map(index)

    def _map(self, index: int) -> Voxels | None:
        if (entry := self._fetcher.entries.get(index)) is None:
            return None
        now, copy = time.time(), self._is_long and entry.size <= _SMALL
        stays = copy and self._room_for_copies > 2 * entry.size  # and is never checked again
        restore = partial(self._fetcher.restore, index)
        try:
            voxels, inode = entry.open(copy=copy, verify=stays, restore=restore)
        except MemoryError:  # out of address space, or of maps
            self._maps.clear()
            return None
        except (OSError, BadEntry):
            return None
        if stays:
            self._room_for_copies -= entry.size + 2000  # with Python's objects
            return self._copies.setdefault(index, voxels)
        self._maps[index] = _Mapped(voxels, entry, inode, now)
        if len(self._maps) > (min(_MAX_COPIES, MAX_MAPS) if copy else MAX_MAPS):
            with contextlib.suppress(KeyError):  # another thread has cleared them
                self._maps.popitem(last=False)
        return voxels


@dataclass(slots=True)
class _Mapped:
    voxels: Voxels
    entry: Entry
    inode: int
    checked: float  # when the file was last seen unchanged

    def check(self) -> bool:
        """Whether the file is unchanged. One that is gone may have been written to first."""
        now = time.time()
        with contextlib.suppress(OSError):
            status = os.stat(self.entry.path)
            if status.st_ino == self.inode and self.entry.is_sealed(status):
                self.checked = now
                return True
        return False
