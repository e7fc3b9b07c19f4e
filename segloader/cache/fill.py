"""Getting each case's voxels: from the cache if they are there, else from its files."""

import contextlib
import itertools
import math
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from segloader._core.buffers import BufferPool
from segloader._core.files import settled_stamp, stamp
from segloader._core.probe import working_seconds
from segloader._core.process import keeping_denormals, usable_memory
from segloader.cache import entry as entry_file
from segloader.cache.direct_fill import DirectFill, Unsuited, is_worth_trying
from segloader.cache.entry import BadEntry, Entry, Record
from segloader.cache.eviction import Lease, Ledger, names_in_use, stated_limit
from segloader.cache.keys import Keys
from segloader.cache.opened_files import watched
from segloader.cache.rerun import Rerun, differs_by_rounding, is_same
from segloader.cache.watch import Pace, Watch
from segloader.cases.case import Case, anchored, files_of
from segloader.decoding.decode import decode
from segloader.decoding.labels.locations import stored
from segloader.decoding.options import DecodeOptions
from segloader.decoding.statistics import Voxels, summarize
from segloader.errors import DataError
from segloader.images.allocation import Allocate, fresh

MAX_MAPS = 4096  # Linux allows a process 65,530
_SMALL = 2**15  # bytes up to which an entry is quicker to read than to map and unmap
_MAX_COPIES = 256  # of those that do not stay; far more than are in use at a time
_SHARE_FOR_COPIES = 1 / 64  # of memory, up to which they stay


class Fetcher:
    """The voxels of a list of cases. `folder` is the cache, or None for memory alone."""

    def __init__(
        self,
        cases: list[Case],
        folder: Path | None,
        recipe: DecodeOptions,
        levels: tuple[float, ...],
    ) -> None:
        self.folder = folder
        self.trouble: str | None = None  # why an entry could not be written
        self._cases = [anchored(case) for case in cases]
        self._recipe, self._levels = recipe, levels
        self._records: dict[int, Record] = {}
        self._entries: dict[int, Entry] = {}
        self._stamps: dict[int, list[str]] = {}  # of each case's files, which name its entry
        self.functions = " or ".join(n for n in ("reader", "preprocess") if getattr(recipe, n))
        self._keys = self._lease = self._rerun = None
        if folder is not None:
            stated_limit()  # a misspelt limit is reported now, not on the first write
            self._keys, self._lease = Keys(recipe, levels), Lease(folder)
            if self.functions:
                self._rerun = Rerun(recipe, levels, self._keys.salt)
            names_in_use(folder)  # clears away what killed runs have left
        self.opaque = self._keys and self._keys.opaque  # why no entry can be used again
        self._held: OrderedDict[int, Voxels] = OrderedDict()
        self._held_size = 0
        self._start()
        self._room_for_copies = usable_memory() * _SHARE_FOR_COPIES if len(cases) > MAX_MAPS else 0

    def _start(self) -> None:
        self._maps: OrderedDict[int, tuple[Voxels, Watch]] = OrderedDict()
        self._copies: dict[int, Voxels] = {}
        self._room_for_copies = 0.0  # so it stays in worker processes, which may be many
        self.pace, self._lock = Pace(), threading.Lock()
        self._pool = BufferPool(spares=4, headroom=0.25, smallest=1 << 22)
        self._turns = [threading.Lock() for _ in range(64)]
        self._ledger = Ledger(self.folder, self._lease) if self.folder and self._lease else None

    def __getstate__(self) -> dict[str, Any]:
        own = ("_maps", "_copies", "pace", "_lock", "_pool", "_turns", "_ledger")
        return {name: value for name, value in vars(self).items() if name not in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for voxels in self._held.values():
            for array in (voxels.image, voxels.label, *stored(voxels.locations)):
                if array is not None:
                    array.flags.writeable = False
        self._start()
        self.announce()

    @property
    def random_case(self) -> str | None:
        """A case on which the user's functions gave two results, so that nothing was compared."""
        return self._rerun.random_case if self._rerun else None

    def find(self, index: int) -> Record | None:
        """Look a case up in the cache. Only the user's functions can make that read voxels."""
        if self.folder is None:
            return None
        case = self._cases[index]
        self._stamps[index] = [stamp(path) for path in files_of(case)]
        return self._find(index)

    @keeping_denormals
    def make(self, index: int, *, keep: bool = True) -> Record:
        """Decode a case, unless another process has just done so."""
        if record := self.find(index):
            return record
        if keep and self._ledger and self._keys:  # first, since that makes room for the new one
            for name in self._keys.former_names(self._cases[index], self._stamps.get(index, ())):
                self._ledger.drop(name)
        if keep and (record := self._fill_directly(index)):
            return record
        stays = keep and (self.folder is None or self.trouble)  # in memory
        record, voxels = self._decode(index, fresh if stays else self._pool.allocate)
        self._records[index] = record
        if keep:
            self._keep(index, record, voxels, is_there=partial(self._find, index))
        return self._records[index]

    def announce(self) -> None:
        """Make sure that other loaders know which entries this one uses."""
        if self._lease is not None:
            self._lease.renew()

    def abandon(self) -> None:
        """No case will be opened, so the entries are free to go."""
        if self._lease is not None:
            self._lease.end()

    def settle(self) -> None:
        self._pool.release()
        self.announce()
        if self._ledger is not None:
            self._ledger.settle()

    def paths(self) -> dict[int, str]:
        return {index: entry.path for index, entry in self._entries.items()}

    def open(self, index: int) -> Voxels:
        return self._held.get(index) or self.from_entry(index) or self._restore(index)

    def from_entry(self, index: int) -> Voxels | None:
        """The case's voxels, if its entry is still what it was."""
        if index in self._copies:
            return self._copies[index]
        found = self._maps.get(index)
        if found is not None and not found[1].changed():
            try:  # noqa: SIM105 (suppress would double the cost of a hit)
                self._maps.move_to_end(index)
            except KeyError:  # another thread has just dropped it
                pass
            return found[0]
        return self._map(index)

    def _variants(self, index: int) -> Iterator[tuple[str, Entry | None]]:
        """The paths for a case's entry and what each holds, up to the first without a sound one."""
        assert self.folder is not None and self._keys is not None
        for variant in itertools.count():
            name = self._keys.name(self._cases[index], self._stamps[index], variant)
            path = os.path.join(self.folder, name)
            yield path, (entry := _sound_entry(path))
            if entry is None:
                return

    def _find(self, index: int) -> Record | None:
        for _, entry in self._variants(index):
            if (
                entry is not None
                and all(stamp(path) == seen for path, seen in entry.record.companions.items())
                and (self._rerun is None or self._rerun.accepts(self._cases[index], entry.record))
            ):
                entry.touch()
                self._records[index] = entry.record
                self._use(index, entry)
                return entry.record
        return None

    def _adopt(self, index: int, record: Record) -> bool:
        """Take an entry that is in the cache, if it is sound and holds the very same case."""
        for _, entry in self._variants(index):
            if entry is not None and is_same(entry.record, record):
                self._use(index, entry)
                return True
        return False

    def _use(self, index: int, entry: Entry) -> None:
        assert self._lease is not None
        self._lease.add(os.path.basename(entry.path))
        self._entries[index] = entry

    def _vacancy(self, index: int, ledger: Ledger) -> tuple[str, Callable[[], None]]:
        """Where a new entry replaces none that is in use, and a test that this still holds."""
        path, old = next(
            (path, entry)
            for path, entry in self._variants(index)
            if entry is None or not ledger.is_used_by_others(os.path.basename(path))
        )

        def check() -> None:
            if (now := _sound_entry(path)) and (old is None or now.prefix != old.prefix):
                raise _Taken

        return path, check

    def _decode(self, index: int, allocate: Allocate = fresh) -> tuple[Record, Voxels]:
        case = self._cases[index]
        files = files_of(case)
        stamps = {str(path): settled_stamp(path) for path in files}
        start = working_seconds()
        run = partial(decode, case, self._recipe, allocate)
        if self._rerun and self._keys:
            (decoded, read), generation = (
                watched(run, case, self._keys.salt),
                self._rerun.generation,
            )
        else:
            decoded, read, generation = run(), {}, ""
        _check_unchanged(stamps | decoded.companions)
        self._stamps[index] = [stamps[str(path)] for path in files]
        summary, voxels = summarize(case, decoded, self._levels)
        checksum = entry_file.checksum_of(voxels)
        counts = entry_file.location_counts(voxels)
        seconds = working_seconds() - start
        companions = read | decoded.companions
        record = Record(summary, decoded.doubts, companions, seconds, counts, checksum, generation)
        return record, voxels

    def _fill_directly(self, index: int) -> Record | None:
        """Write the entry while decoding. On any failure, the ordinary way finds and names it."""
        case = self._cases[index]
        files = files_of(case)
        if (
            self._ledger is None
            or self.trouble
            or self._levels
            or not is_worth_trying(case, self._recipe)
        ):
            return None
        stamps = {str(path): settled_stamp(path) for path in files}
        self._stamps[index] = [stamps[str(path)] for path in files]
        path, check_vacant = self._vacancy(index, self._ledger)

        def check() -> None:
            _check_unchanged(stamps)
            check_vacant()

        try:
            fill = DirectFill(case, self._recipe, path, self._pool.allocate)
            stamps |= fill.planned.record.companions
            self._ledger.reserve(os.path.basename(path), fill.planned.size)
            entry = fill.write(check)
        except _Taken:
            return self._find(index)
        except (Unsuited, DataError, OSError, MemoryError):
            return None
        finally:
            self._ledger.release(os.path.basename(path))
        self._records[index], self._entries[index] = entry.record, entry
        return entry.record

    def _keep(
        self, index: int, record: Record, voxels: Voxels, is_there: Callable[[], object]
    ) -> None:
        """Write the entry or hold the voxels, unless `is_there` finds another process's entry."""
        while self._ledger is not None:
            path, check_vacant = self._vacancy(index, self._ledger)
            if is_there():
                return
            entry, header = entry_file.plan_entry(path, record)
            try:
                self._ledger.reserve(os.path.basename(path), entry.size)
                entry_file.write_entry(entry, header, voxels, check_vacant)
                self._entries[index] = entry
                return
            except _Taken:
                continue
            except OSError as error:
                if self._adopt(index, record):  # Windows replaces no file that a loader has mapped
                    return
                self.trouble = error.strerror or str(error)
                break
            finally:
                self._ledger.release(os.path.basename(path))
        self._hold(index, voxels)

    def _hold(self, index: int, voxels: Voxels) -> None:
        room = math.inf if self.folder is None else usable_memory() / 4
        with self._lock:
            self._held[index] = voxels
            self._held_size += _size(voxels)
            while self._held_size > room and len(self._held) > 1:
                self._held_size -= _size(self._held.popitem(last=False)[1])

    def _map(self, index: int) -> Voxels | None:
        self._maps.pop(index, None)
        if (entry := self._entries.get(index)) is None:
            return None
        watch = Watch(entry.path, self.pace)
        copy = entry.size <= _SMALL and len(self._cases) > MAX_MAPS  # no map would last an epoch
        try:
            try:
                voxels = entry.map(copy=copy)
            except MemoryError:  # out of address space, or of maps
                self._maps.clear()
                voxels = entry.map()
            if copy and self._room_for_copies > 2 * entry.size:
                entry.verify(voxels)  # after which nothing that befalls its file can matter
                self._room_for_copies -= entry.size + 2000  # with Python's objects
                return self._copies.setdefault(index, voxels)
        except (OSError, BadEntry, MemoryError):
            return None
        self._maps[index] = voxels, watch
        if len(self._maps) > MAX_MAPS or (copy and len(self._maps) > _MAX_COPIES):
            with contextlib.suppress(KeyError):
                self._maps.popitem(last=False)
        return voxels

    @keeping_denormals
    def _restore(self, index: int) -> Voxels:
        """The entry is gone or damaged: take another process's, or decode the case again."""
        with self._turns[index % len(self._turns)]:
            if voxels := self._held.get(index):
                return voxels
            if self._adopt(index, self._records[index]):
                self.announce()
                if voxels := self._map(index):
                    return voxels
                voxels = self._again(index)[1]  # it is sound, but cannot be mapped
                self._hold(index, voxels)
                return voxels
            record, voxels = self._again(index)
            self._records[index] = record
            self._keep(index, record, voxels, is_there=partial(self._adopt, index, record))
            return voxels

    def _again(self, index: int) -> tuple[Record, Voxels]:
        """The case anew, with the statistics that this loader and others already work with."""
        old, stamps = self._records[index], self._stamps[index]
        try:
            record, voxels = self._decode(index)
            named = zip(map(str, files_of(self._cases[index])), stamps, strict=True)
            changed = [
                path for path, seen in (*named, *old.companions.items()) if stamp(path) != seen
            ]
            if is_same(record, old) or (
                not changed and not self.functions and differs_by_rounding(record, old)
            ):
                return replace(record, summary=old.summary), voxels
            if changed:
                cause = f"{changed[0]} has changed."
            elif self.functions:
                cause = (
                    f"Its files are as they were, but {self.functions} now gives other voxels. "
                    "Make the function repeatable: seed what is random in it."
                )
            else:
                cause = "Its files look as they were, but give other voxels. Check their disk."
        except DataError as error:
            cause = str(error)
        self._stamps[index] = stamps
        raise DataError(
            f"case {self._cases[index].id} has left the cache and cannot be restored. {cause} "
            "Build the loader again."
        )


class _Taken(Exception):
    """Another process has just written the entry, and may have mapped it."""


def _sound_entry(path: str) -> Entry | None:
    try:
        return entry_file.read_entry(path)
    except (OSError, BadEntry, MemoryError):
        return None


def _check_unchanged(stamps: dict[str, str]) -> None:
    for path, seen in stamps.items():
        if stamp(path) != seen:
            raise DataError(f"{path} changed while it was read. Wait until it is written.")


def _size(voxels: Voxels) -> int:
    return voxels.image.nbytes + (0 if voxels.label is None else voxels.label.nbytes)
