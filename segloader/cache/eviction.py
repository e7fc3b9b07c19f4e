"""Keeping the cache within its size limit."""

import contextlib
import errno
import gc
import threading
import time
from pathlib import Path

from segloader.cache.folder import format_size, own_files, size_limit
from segloader.cache.leases import Lease, names_in_use

_RECOUNT = 20  # a count of the folder is trusted for this many times as long as it took


class Ledger:
    """Makes room for new entries by dropping the least recently used that are on no lease."""

    def __init__(self, folder: Path, lease: Lease) -> None:
        self._folder, self._lease = folder, lease
        self._lock = threading.Lock()
        self._due: float | None = None
        self._others: set[str] = set()  # on other loaders' leases
        self._collected = False
        self._kept: dict[str, int] = {}
        self._spare: dict[str, int] = {}  # the least recently used last
        self._writing: dict[str, int] = {}
        self._limit = self._kept_size = self._spare_size = 0

    def is_used_by_others(self, name: str) -> bool:
        with self._lock:
            with contextlib.suppress(OSError):
                self._count_if_due()
            return name in self._others

    def reserve(self, name: str, size: int) -> None:
        """Lease an entry and make room, or raise OSError. Call `release` once it is written."""
        with self._lock:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lease.add(name)
            self._lease.renew()
            self._count_if_due()
            if not self._fits(name, size) and self._others and not self._collected:
                self._collected = True
                gc.collect()  # a loader that was let go of may still hold its lease
                self._count()
            if not self._fits(name, size):
                whose = "the cases of all running loaders" if self._others else "the cases"
                raise OSError(
                    errno.ENOSPC,
                    f"{whose} exceed its limit of {format_size(self._limit)}, "
                    "which SEGLOADER_CACHE_LIMIT sets",
                )
            self._kept_size += size - self._kept.get(name, 0)
            self._kept[name] = self._writing[name] = size
            self._evict()

    def drop(self, name: str) -> None:
        """Remove an entry that is of no more use, unless another loader has it."""
        if (self._folder / name).exists() and not self.is_used_by_others(name):
            with self._lock:
                if self._remove(name):
                    self._spare_size -= self._spare.pop(name, 0)

    def release(self, name: str) -> None:
        with self._lock:
            self._writing.pop(name, None)

    def settle(self) -> None:
        """After writing: allow for what other processes wrote meanwhile."""
        with self._lock, contextlib.suppress(OSError):
            if self._due is not None:
                self._count()
                self._evict()

    def _fits(self, name: str, size: int) -> bool:
        return self._kept_size + size - self._kept.get(name, 0) <= self._limit

    def _count_if_due(self) -> None:
        if self._due is None or time.monotonic() > self._due:
            self._count()

    def _count(self) -> None:
        start = time.monotonic()
        files = own_files(self._folder)  # first, since an entry is leased before it appears
        self._others = names_in_use(self._folder, but=self._lease)
        self._kept, self._spare = dict(self._writing), {}
        for name, status in reversed(files.items()):
            if name in self._lease or name in self._others:
                self._kept[name] = status.st_size
            elif not name.endswith(".part"):
                self._spare[name] = status.st_size
        self._kept_size = sum(self._kept.values())
        self._spare_size = sum(self._spare.values())
        self._limit = size_limit(self._folder, self._kept_size + self._spare_size)
        self._due = start + (time.monotonic() - start) * _RECOUNT

    def _evict(self) -> None:
        while self._spare and self._kept_size + self._spare_size > self._limit:
            name, size = self._spare.popitem()
            self._spare_size -= size
            if name not in self._kept and (name in self._lease or not self._remove(name)):
                self._kept_size += size  # it still takes room, so another must go

    def _remove(self, name: str) -> bool:
        """Whether the file is gone. Windows removes none that a loader has mapped."""
        try:
            (self._folder / name).unlink(missing_ok=True)
        except OSError:
            return False
        return True
