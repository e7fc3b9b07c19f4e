"""Keeping cases out of memory while a loader is timed.

Timing a loader brings its cache into memory, so that only the first moments would show a slow
disk. Cases that are found on the disk alone are therefore read from it every time.
"""

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import numpy as np

from segloader.cache.entry import BadEntry, Entry, map_file, named_arrays, read_entry
from segloader.cache.store import Store, current_batch
from segloader.decoding.summary import Voxels
from segloader.loaders.base import AnyLoader, Loader, reader_of, with_reader
from segloader.loaders.planners import SlidingWindows

_RESIDENT = 0.25  # the share of its pages from which a case counts as in memory
_MADV_PAGEOUT = 21


def as_found(loader: AnyLoader, cold: bool = False) -> AnyLoader:
    """A loader that reads from disk the cases that are not in memory now, or with `cold` all."""
    reader = reader_of(loader)
    in_order = isinstance(reader.planner, SlidingWindows)
    if cold and sys.platform != "linux":
        raise ValueError("a cold run needs Linux. Elsewhere, restart the computer before a run.")
    if sys.platform != "linux" or isinstance(reader.store, _ColdStore):
        return loader
    paths = reader.store.paths()
    if cold and not paths:
        raise ValueError("a cold run needs a loader whose cases are in a cache on disk")
    paths = {case: path for case, path in paths.items() if cold or not _is_in_memory(path)}
    if not paths:
        return loader
    store = cast(Store, _ColdStore(reader.store, paths, in_order))
    return with_reader(loader, replace(reader, store=store))


def cold_cases(loader: Loader) -> int:
    """How many cases a loader from `as_found` reads from disk."""
    store = reader_of(loader).store
    return len(store.cold) if isinstance(store, _ColdStore) else 0


class _ColdStore:
    """A store that maps the cases at `paths` anew for each batch, without their pages.

    Dropping pages is no work of the loader's, so another thread does it after the batch if it can.
    Cases that are read `in_order` keep theirs until their last window.
    """

    def __init__(self, store: Store, paths: Mapping[int, str], in_order: bool) -> None:
        self.cold, self._store, self._in_order = paths, store, in_order
        self._cleaner = ThreadPoolExecutor(1, "segloader-cold")
        self._cleaned: dict[int, Future[None]] = {}
        self._entries: dict[int, Entry] = {}
        self._last: int | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._store, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ColdStore, (self._store, self.cold, self._in_order)

    def open(self, index: int) -> Voxels:
        if index not in self.cold:
            return self._store.open(index)
        opened = batch.opened if (batch := current_batch()) else {}
        if (self, index) not in opened:  # or it would drop what an earlier patch has asked for
            opened[self, index] = voxels = self._from_disk(index)
            if batch and not self._in_order:
                weakref.finalize(batch, self._clean_later, index, [voxels]).atexit = False
        return opened[self, index]

    def _clean_later(self, index: int, held: list[Voxels]) -> None:
        def clean() -> None:
            held.clear()  # which unmaps them
            _drop_pages(self.cold[index], False)

        with suppress(RuntimeError):  # Python is shutting down
            self._cleaned[index] = self._cleaner.submit(clean)

    def _from_disk(self, index: int) -> Voxels:
        is_next_window = self._in_order and index == self._last and len(self._store.cases) > 1
        self._last = index
        path, is_warm = self.cold[index], False
        try:
            if index not in self._entries:
                self._entries[index] = read_entry(path)
                if is_warm := _is_in_memory(path):
                    _page_out(self._store.open(index))
            if cleaning := self._cleaned.pop(index, None):
                cleaning.result()
            elif not is_next_window:
                _drop_pages(path, is_warm)
            return self._entries[index].map()
        except (OSError, BadEntry):  # it has left the cache, and the store knows what to do
            return self._store.open(index)


def _is_in_memory(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            data = map_file(file.fileno(), os.fstat(file.fileno()).st_size)
    except (OSError, MemoryError):
        return True
    pages = np.ones(-(-data.size // mmap.PAGESIZE), np.uint8)  # and so it stays if the call fails
    where = ctypes.c_void_p(data.ctypes.data), ctypes.c_size_t(data.size)
    ctypes.CDLL(None).mincore(*where, ctypes.c_void_p(pages.ctypes.data))
    return bool(np.mean(pages & 1) >= _RESIDENT)


def _page_out(voxels: Voxels) -> None:
    """The system keeps a file's pages while any map holds them. This changes no value."""
    for array in (*named_arrays(voxels).values(), *voxels.locations.values()):
        start = array.ctypes.data // mmap.PAGESIZE * mmap.PAGESIZE
        size = ctypes.c_size_t(array.ctypes.data + array.nbytes - start)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, _MADV_PAGEOUT)


def _drop_pages(path: str, flush: bool) -> None:
    if sys.platform == "linux":
        with open(path, "rb", buffering=0) as file:
            if flush:  # pages that are not yet written cannot be dropped; it stalls the disk
                os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
