"""Finding each case's entry, or decoding the case and writing one."""

import contextlib
import math
import os
import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from tqdm import tqdm

from segloader._core.buffers import BufferPool
from segloader._core.files import WINDOWS, rename, settled_stamp, stamp
from segloader._core.probe import working_seconds
from segloader._core.process import keeping_denormals, usable_cores, usable_memory
from segloader._core.urls import Refused, Unreachable, for_each, is_url
from segloader.cache.compression import Compression, compressed, plain
from segloader.cache.direct_fill import DirectFill, Unsuited, is_worth_trying
from segloader.cache.entry import (
    BadEntry,
    Entry,
    Record,
    brick_words,
    checksum_of,
    named_arrays,
    plan_entry,
    read_entry,
    record_of,
    write_arrays,
)
from segloader.cache.eviction import Lease, names_in_use, remove, stated_limit
from segloader.cache.keys import Keys, key_files
from segloader.cache.list_index import LONG_LIST, read_index, write_index
from segloader.cases.case import Case, anchored, files_of
from segloader.decoding.decode import decode
from segloader.decoding.labels.locations import stored
from segloader.decoding.large.in_place import InPlace, in_place
from segloader.decoding.large.survey import survey, voxels_of
from segloader.decoding.options import DecodeOptions
from segloader.decoding.summary import Summary, Voxels, summarize
from segloader.errors import DataError
from segloader.images.scan import Allocate, fresh

MAX_THREADS = 8  # each holds a whole case in memory
_MODE = 0o600 if WINDOWS else 0o400  # Windows removes no file that is read-only


class Fetcher:
    """Brings a list of cases into the cache. `folder` is the cache, or None for memory alone.

    `compress` is as for the loaders, and the list is one of so many equal `shards`.

    Attributes:
        records: What is known of each readable case, by its number.
        entries: Where its voxels are, unless they are `held` in memory or must be decoded again.
        in_place: The voxels of cases that are read from their own files.
        trouble: Why an entry could not be written, if one could not.
    """

    def __init__(
        self,
        cases: list[Case],
        folder: Path | None,
        options: DecodeOptions,
        levels: tuple[float, ...],
        compress: bool | None = None,
        shards: int = 1,
    ) -> None:
        self.options, self._folder, self._levels = options, folder, levels
        self._cases = [anchored(case) for case in cases]
        self.records: dict[int, Record] = {}
        self.entries: dict[int, Entry] = {}
        self.held: OrderedDict[int, Voxels] = OrderedDict()
        self.in_place: dict[int, Voxels] = {}
        self._opened: dict[int, InPlace | None] = {}
        self.trouble: str | None = None
        self._held_size = 0
        self._compression = Compression(compress, folder, len(cases) * shards)
        self.__setstate__({})
        if folder is not None:
            stated_limit()  # a misspelt limit is reported now, not on the first write
            self.keys, self.lease = Keys(folder, options, levels), Lease(folder)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None, "_turns": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._lock, self._turns = threading.Lock(), [threading.Lock() for _ in range(64)]
        for voxels in self.held.values():
            for array in _arrays(voxels):
                array.flags.writeable = False

    def fetch(self, title: str, *, keep: bool = True) -> dict[int, DataError]:
        """Set `records`, decoding in parallel what the cache lacks. Returns the bad cases."""
        urls = [path for case in self._cases for path in files_of(case) if is_url(path)]
        if self._folder is None or urls or len(self._cases) < LONG_LIST or not self.keys.lasting:
            return self._fetch(title, keep, urls)
        indexed = read_index(self._folder, name := self.keys.list_name(self._cases))
        self.entries |= indexed
        self.records |= {index: entry.record for index, entry in indexed.items()}
        errors = self._fetch(title, keep, urls)
        entries = self.entries.items()
        lasting = {i: e for i, e in entries if e.offset is None and i not in self.in_place}
        if any(entry is not indexed.get(index) for index, entry in lasting.items()):
            write_index(self._folder, name, lasting)
        return errors

    def _fetch(self, title: str, keep: bool, urls: list[Path]) -> dict[int, DataError]:
        theirs = names_in_use(self._folder) if self._folder else set()  # and clear up after kills
        for_each(self._look_up, [i for i in range(len(self._cases)) if i not in self.entries], urls)
        self._announce(*self.entries.values())
        if keep:
            self._convert(theirs)
        if not (cold := [i for i in range(len(self._cases)) if i not in self.entries]):
            return {}
        errors, buffers = {}, BufferPool(spares=4, headroom=0.25, smallest=1 << 22)
        threads = MAX_THREADS if urls else min(usable_cores(), MAX_THREADS)  # some will be waiting
        pool = ThreadPoolExecutor(threads, "segloader-decode")
        try:
            jobs = {pool.submit(self._make, i, buffers.allocate, keep): i for i in cold}
            bar = tqdm(as_completed(jobs), title, len(jobs), leave=False, unit="case", delay=1)
            for job in bar:
                try:
                    job.result()
                except DataError as error:
                    _raise_if_lost(error)
                    errors[jobs[job]] = error
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C does not wait for the queue
        buffers.release()
        if self._folder is not None:
            if keep and not errors:  # only now is the list's size known
                self._convert(theirs | self.lease.others, cold)
            self.lease.settle()
            self.keys.after_decoding()
        return errors

    def _convert(self, theirs: set[str], new: Collection[int] = ()) -> None:
        """Write again the entries that are in the wrong form, unless other loaders use them.

        Without `compress`, only entries that this run has made are uncompressed.
        """
        compression, new = self._compression, set(new)
        compression.note(self.records, sum(entry.size for entry in self.entries.values()))
        wrong = [
            index
            for index, entry in self.entries.items()
            if compression.suits(entry.record.summary) != (was := bool(entry.record.brick_words))
            and (not was or compression.compress is False or index in new)
            and entry.offset is None
            and os.path.basename(entry.path) not in theirs
        ]
        if wrong:
            with ThreadPoolExecutor(min(usable_cores(), MAX_THREADS), "segloader-decode") as pool:
                done = pool.map(self._rewrite, wrong)
                list(tqdm(done, "Rewriting the cache", len(wrong), leave=False, delay=1))

    def _rewrite(self, index: int) -> None:
        old = self.entries[index]
        with contextlib.suppress(OSError, BadEntry, MemoryError):  # it serves, or is restored
            voxels = old.open(verify=True)[0]
            voxels = plain(voxels) if old.record.brick_words else compressed(voxels)
            self.entries[index] = entry = self._written(old.path, old.record, voxels, True)
            self.records[index] = entry.record

    @keeping_denormals
    def restore(self, index: int) -> Voxels:
        """The entry is gone or damaged: take another process's, or decode the case again."""
        with self._turns[index % len(self._turns)]:
            if voxels := self.held.get(index):
                return voxels
            old, is_mappable = self.records[index], True
            if (entry := self._entry_of(index, old.sources)) and _is_same(entry.record, old):
                try:
                    voxels, self.entries[index] = entry.open(verify=True)[0], entry
                    return voxels
                except BadEntry:
                    remove(Path(entry.path))
                except (OSError, MemoryError):
                    is_mappable = False
            try:
                record, voxels = self._decode(index, fresh)
                self._check_same(record, old)
            except DataError as error:
                raise DataError(
                    f"case {self._cases[index].id} has left the cache and cannot be restored. "
                    f"{error} Build the loader again."
                ) from None
            self.records[index] = record = replace(record, summary=old.summary)
            voxels = self._in_form(index, record, voxels)
            entry = self._keep(index, record, voxels) if is_mappable else None
            if entry and _is_same(entry.record, record):
                self.entries[index] = entry
            else:
                self._hold(index, voxels)
            return voxels

    def _check_same(self, new: Record, old: Record) -> None:
        if _is_same(new, old):
            return
        if changed := old.changed_source():
            raise DataError(f"{changed} has changed.")
        if self.options.reader or self.options.preprocess:
            raise DataError(
                "Its files are as they were, but reader or preprocess now gives other voxels. "
                "Make the function repeatable: seed what is random in it."
            )
        if not _differ_by_rounding(new.summary, old.summary):
            raise DataError("Its files look as they were, but give other voxels. Check their disk.")

    def _path(self, index: int, stamps: dict[str, str]) -> str:
        level = opened.level if (opened := self._opened.get(index)) else None
        return os.path.join(self._folder or "", self.keys.name(self._cases[index], stamps, level))

    def _entry_of(self, index: int, stamps: dict[str, str]) -> Entry | None:
        """A sound entry of the case as it was when its files had those stamps."""
        if self._folder is None:
            return None
        path = self._path(index, stamps)
        entry = _sound_entry(path) if self.keys.lasting else None
        if entry is None or entry.record.changed_source(stamps):
            entry = self.keys.run_file.entries.get(os.path.basename(path))
            return None if entry is None or entry.record.changed_source(stamps) else entry
        entry.touch()
        return entry

    def _find(self, index: int) -> Entry | None:
        files = key_files(self._cases[index]) if self._folder else ()
        entry = self._entry_of(index, stamps := {str(path): stamp(path) for path in files})
        if not entry and index not in self._opened:
            self._opened[index] = opened = in_place(self._cases[index], self.options)
            entry = self._entry_of(index, stamps) if opened else None
        if entry and (opened := self._opened.get(index)):
            try:
                locations = entry.open(copy=True, verify=True)[0].locations
            except (OSError, BadEntry):
                remove(Path(entry.path))
                return None
            self.in_place[index] = voxels_of(opened, entry.record.summary, locations)
        if entry:
            self.records[index], self.entries[index] = entry.record, entry
        return entry

    def _look_up(self, index: int) -> None:
        try:
            self._find(index)
        except DataError as error:  # decoding will report it
            _raise_if_lost(error)

    def _announce(self, *entries: Entry) -> None:
        if names := [os.path.basename(entry.path) for entry in entries if entry.offset is None]:
            self.lease.add(names)

    @keeping_denormals
    def _make(self, index: int, allocate: Allocate, keep: bool) -> None:
        if entry := self._find(index):  # another process has just made it
            return self._announce(entry)
        is_written = keep and self._folder is not None and not self.trouble
        if not is_written or not (entry := self._fill_directly(index, allocate)):
            record, voxels = self._decode(index, fresh if keep and not is_written else allocate)
            self.records[index] = record
            voxels = self._in_form(index, record, voxels) if keep else voxels
            entry = self._keep(index, record, voxels) if keep else None
            if record.summary.in_place:
                self.in_place[index] = voxels
            elif keep and not entry:
                self._hold(index, voxels)
        if entry:
            self.records[index], self.entries[index] = entry.record, entry

    def _decode(self, index: int, allocate: Allocate) -> tuple[Record, Voxels]:
        case = self._cases[index]
        stamps = {str(path): settled_stamp(path) for path in key_files(case)}
        start = working_seconds()
        if opened := self._opened.get(index):
            summary, voxels, warnings, seen = survey(case, opened, self._levels)
        else:
            decoded = decode(case, self.options, allocate)
            summary, voxels = summarize(case, decoded, self._levels)
            warnings, seen = decoded.warnings, decoded.companions
        record = record_of(summary, voxels, warnings, stamps | seen, checksum_of(voxels))
        if changed := record.changed_source():
            raise DataError(f"{changed} changed while it was read. Wait until it is written.")
        return replace(record, decode_seconds=working_seconds() - start), voxels

    def _fill_directly(self, index: int, allocate: Allocate) -> Entry | None:
        """Write the entry while decoding. On any failure, the ordinary way finds and names it."""
        case = self._cases[index]
        with contextlib.suppress(Unsuited, DataError, OSError, MemoryError):
            if not (self._levels or self._compression.is_on) and is_worth_trying(
                case, self.options
            ):
                stamps = {str(path): settled_stamp(path) for path in key_files(case)}
                fill = DirectFill(case, self.options, self._path(index, stamps), stamps, allocate)
                self._compression.note({index: fill.planned.record})
                if not self._compression.is_on:
                    return self._write(fill.planned, fill.write)
        return None

    def _in_form(self, index: int, record: Record, voxels: Voxels) -> Voxels:
        self._compression.note({index: record})
        return compressed(voxels) if self._compression.suits(record.summary) else voxels

    def _keep(self, index: int, record: Record, voxels: Voxels) -> Entry | None:
        if self._folder is None:
            return None
        try:
            return self._written(self._path(index, record.sources), record, voxels)
        except OSError as error:
            self.trouble = error.strerror or str(error)
            return None

    def _written(self, path: str, record: Record, voxels: Voxels, replacing: bool = False) -> Entry:
        record = replace(record, brick_words=brick_words(voxels))
        entry, header = plan_entry(path, record)

        def write(file: BinaryIO) -> Entry:
            file.write(header)
            write_arrays(file, record, voxels)
            return entry

        return self._write(entry, write, replacing)

    def _write(
        self, planned: Entry, write: Callable[[BinaryIO], Entry], replacing: bool = False
    ) -> Entry:
        """Write an entry. Unless `replacing`, one that another loader may have mapped is kept."""
        path, name = planned.path, os.path.basename(planned.path)
        self.lease.reserve(name, planned.size)
        old = _sound_entry(path) if name in self.lease.others else None
        if not self.keys.lasting or (old and old.record.changed_source()):
            return self.keys.run_file.add(planned, write)
        draft = self.lease.publish([name]) / f"{secrets.token_hex(8)}.part"
        try:
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, _MODE)) as file:
                entry = write(file)
            os.utime(draft, ns=(time.time_ns(), entry.seal))
            theirs = None if replacing else _sound_entry(path)
            if theirs and not theirs.record.changed_source():
                return theirs
            rename(draft, path)
            return entry
        finally:
            with contextlib.suppress(OSError):
                os.unlink(draft)

    def _hold(self, index: int, voxels: Voxels) -> None:
        room = math.inf if self._folder is None else usable_memory() / 4
        with self._lock:
            self.held[index] = voxels
            self._held_size += sum(array.nbytes for array in _arrays(voxels))
            while self._held_size > room and len(self.held) > 1:
                dropped = self.held.popitem(last=False)[1]
                self._held_size -= sum(array.nbytes for array in _arrays(dropped))


def _raise_if_lost(error: DataError) -> None:
    """Each further case would only wait for the same server."""
    if isinstance(error, Unreachable) and not isinstance(error, Refused):
        raise error


def _sound_entry(path: str) -> Entry | None:
    try:
        return read_entry(path)
    except (OSError, BadEntry, MemoryError):
        return None


def _arrays(voxels: Voxels) -> list[np.ndarray]:
    return [*named_arrays(voxels).values(), *stored(voxels.locations)]


def _is_same(one: Record, two: Record) -> bool:
    """The same voxels in the same place."""
    return one.checksum == two.checksum and _lie_alike(one.summary, two.summary)


def _differ_by_rounding(one: Summary, two: Summary) -> bool:
    """Whether the statistics are those of the same scan, interpolated on another CPU."""
    if not _lie_alike(one, two) or one.label_counts != two.label_counts:
        return False
    ours, theirs = ([s.minimum, s.maximum, s.mean, s.std] for s in (one, two))
    return bool(np.all(np.abs(np.subtract(ours, theirs)) <= 1e-6 * np.abs(ours).max(axis=0)))


def _lie_alike(one: Summary, two: Summary) -> bool:
    grids = (one.grid, two.grid), (one.file_grid, two.file_grid)
    kinds = [(each.channels, each.dtype, each.label_values) for each in (one, two)]
    return kinds[0] == kinds[1] and all(
        a.shape == b.shape and np.allclose(a.affine, b.affine, 1e-12, 1e-12) for a, b in grids
    )
