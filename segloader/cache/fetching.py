"""Getting each case's voxels: from the cache if they are there, else from its files."""

import contextlib
import math
import os
import threading
import time
from collections import OrderedDict
from pathlib import Path
from typing import Any

from segloader._core.buffers import BufferPool
from segloader._core.limits import usable_memory
from segloader._core.stamps import settled_stamp, stamp
from segloader.cache import entry_file
from segloader.cache.direct_fill import DirectFill, Unsuited, is_worth_trying
from segloader.cache.entry_file import BadEntry, Entry, Record
from segloader.cache.eviction import Ledger
from segloader.cache.folder import stated_limit
from segloader.cache.keys import Keys
from segloader.cache.memory_map import Watch
from segloader.cases.case import Case, anchored, files_of
from segloader.decoding.decode import decode
from segloader.decoding.recipe import Recipe
from segloader.decoding.statistics import Voxels, summarize
from segloader.errors import DataError
from segloader.images.allocation import Allocate, fresh

MAX_MAPS = 4096  # Linux allows a process 65,530


class Fetcher:
    """The voxels of a list of cases. `folder` is the cache, or None for memory alone."""

    def __init__(
        self, cases: list[Case], folder: Path | None, recipe: Recipe, levels: tuple[float, ...]
    ) -> None:
        self.folder = folder
        self.trouble: str | None = None  # why an entry could not be written
        self._cases = [anchored(case) for case in cases]
        self._recipe, self._levels = recipe, levels
        self._records: dict[int, Record] = {}
        self._entries: dict[int, Entry] = {}
        self._paths: dict[int, str] = {}
        self._names: set[str] = set()
        self._keys = None
        if folder is not None:
            stated_limit()  # a misspelt limit is reported now, not on the first write
            self._keys = Keys(recipe, levels)
        self.opaque = self._keys and self._keys.opaque  # why no entry can be used again
        self._held: OrderedDict[int, Voxels] = OrderedDict()
        self._held_size = 0
        self._start()

    def _start(self) -> None:
        self._maps: OrderedDict[int, tuple[Voxels, Watch]] = OrderedDict()
        self._lock = threading.Lock()
        self._pool = BufferPool(spares=4, headroom=0.25, smallest=1 << 22)
        self._turns = [threading.Lock() for _ in range(64)]
        self._ledger = None if self.folder is None else Ledger(self.folder, self._names)

    def __getstate__(self) -> dict[str, Any]:
        own = ("_maps", "_lock", "_pool", "_turns", "_ledger")
        return {name: value for name, value in vars(self).items() if name not in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for voxels in self._held.values():
            for array in (voxels.image, voxels.label, *voxels.locations.values()):
                if array is not None:
                    array.flags.writeable = False
        self._start()

    def find(self, index: int) -> Record | None:
        """Look a case up in the cache, reading no voxels."""
        if self.folder is None:
            return None
        self._name(index, [stamp(path) for path in files_of(self._cases[index])])
        try:
            entry = entry_file.read_entry(self._paths[index])
        except (OSError, BadEntry):
            return None
        if any(stamp(path) != seen for path, seen in entry.record.companions.items()):
            return None
        entry.touch()
        self._records[index], self._entries[index] = entry.record, entry
        return entry.record

    def make(self, index: int, *, keep: bool = True) -> Record:
        """Decode a case, unless another process has just done so."""
        record = self.find(index) or (self._fill_directly(index) if keep else None)
        if record is None:
            stays = keep and (self.folder is None or self.trouble)  # in memory
            record, voxels = self._decode(index, fresh if stays else self._pool.allocate)
            self._records[index] = record
            if keep:
                self._keep(index, record, voxels)
        return record

    def settle(self) -> None:
        self._pool.release()
        if self._ledger is not None:
            self._ledger.settle()

    def open(self, index: int) -> Voxels:
        found = self._maps.get(index)
        if found is not None and not found[1].changed():
            try:  # noqa: SIM105 (suppress would double the cost of a hit)
                self._maps.move_to_end(index)
            except KeyError:  # another thread has just dropped it
                pass
            return found[0]
        return self._held.get(index) or self._map(index) or self._restore(index)

    def _name(self, index: int, stamps: list[str]) -> None:
        if self.folder is not None and self._keys is not None:
            name = self._keys.name(self._cases[index], stamps)
            self._names.add(name)
            self._paths[index] = os.path.join(self.folder, name)

    def _decode(self, index: int, allocate: Allocate = fresh) -> tuple[Record, Voxels]:
        case = self._cases[index]
        files = files_of(case)
        stamps = {str(path): settled_stamp(path) for path in files}
        start = time.perf_counter()
        decoded = decode(case, self._recipe, allocate)
        _check_unchanged(stamps | decoded.companions)
        self._name(index, [stamps[str(path)] for path in files])
        summary, voxels = summarize(case, decoded, self._levels)
        checksum = entry_file.checksum_of(voxels)
        counts = [len(found) for found in voxels.locations.values()]
        seconds = time.perf_counter() - start
        record = Record(summary, decoded.doubts, decoded.companions, seconds, counts, checksum)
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
        self._name(index, [stamps[str(path)] for path in files])
        name = os.path.basename(self._paths[index])
        try:
            fill = DirectFill(case, self._recipe, self._paths[index], self._pool.allocate)
            stamps |= fill.planned.record.companions
            self._ledger.reserve(name, fill.planned.size)
            entry = fill.write(lambda: _check_unchanged(stamps))
        except (Unsuited, DataError, OSError, MemoryError):
            return None
        finally:
            self._ledger.release(name)
        self._records[index], self._entries[index] = entry.record, entry
        return entry.record

    def _keep(self, index: int, record: Record, voxels: Voxels) -> None:
        if self._ledger is not None:
            entry, header = entry_file.plan_entry(self._paths[index], record)
            name = os.path.basename(entry.path)
            try:
                self._ledger.reserve(name, entry.size)
                entry_file.write_entry(entry, header, voxels)
                self._entries[index] = entry
                return
            except OSError as error:
                if self._adopt(index, record):  # Windows replaces no file that a loader has mapped
                    return
                self.trouble = error.strerror or str(error)
            finally:
                self._ledger.release(name)
        self._hold(index, voxels)

    def _adopt(self, index: int, record: Record) -> bool:
        """Take the entry that is in the cache, if it is sound and holds the very same case."""
        try:
            entry = entry_file.read_entry(self._paths[index])
        except (OSError, BadEntry, MemoryError):
            return False
        if found := _is_same(entry.record, record):
            self._entries[index] = entry
        return found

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
        watch = Watch(entry.path)
        try:
            try:
                voxels = entry.map()
            except MemoryError:  # out of address space, or of maps
                self._maps.clear()
                voxels = entry.map()
        except (OSError, BadEntry, MemoryError):
            return None
        self._maps[index] = voxels, watch
        if len(self._maps) > MAX_MAPS:
            with contextlib.suppress(KeyError):
                self._maps.popitem(last=False)
        return voxels

    def _restore(self, index: int) -> Voxels:
        """The entry is gone or damaged: take another process's, or decode the case again."""
        with self._turns[index % len(self._turns)]:
            if voxels := self._held.get(index):
                return voxels
            if self._adopt(index, self._records[index]):
                if voxels := self._map(index):
                    return voxels
                voxels = self._again(index)[1]  # it is sound, but cannot be mapped
                self._hold(index, voxels)
                return voxels
            record, voxels = self._again(index)
            self._keep(index, record, voxels)
            return voxels

    def _again(self, index: int) -> tuple[Record, Voxels]:
        try:
            record, voxels = self._decode(index)
            if _is_same(record, self._records[index]):
                return record, voxels
            names = ", ".join(map(str, files_of(self._cases[index])))
            cause = f"One of its files ({names}) has changed"
            own = " or ".join(n for n in ("reader", "preprocess") if getattr(self._recipe, n))
            cause += f", or {own} is not repeatable." if own else "."
        except DataError as error:
            cause = str(error)
        raise DataError(
            f"case {self._cases[index].id} has left the cache and cannot be restored. {cause} "
            "Build the loader again."
        )


def _is_same(record: Record, other: Record) -> bool:
    return (record.checksum, record.summary) == (other.checksum, other.summary)


def _check_unchanged(stamps: dict[str, str]) -> None:
    for path, seen in stamps.items():
        if stamp(path) != seen:
            raise DataError(f"{path} changed while it was read. Wait until it is written.")


def _size(voxels: Voxels) -> int:
    return voxels.image.nbytes + (0 if voxels.label is None else voxels.label.nbytes)
