"""Keeping the cache within its size limit."""

import contextlib
import errno
import threading
import time
from collections.abc import Container
from pathlib import Path

from segloader.cache.folder import format_size, own_files, size_limit

_ABANDONED = 3600  # seconds after which a partial file's writer is taken for dead
_RECOUNT = 20  # a count of the folder is trusted for this many times as long as it took


class Ledger:
    """Makes room for new entries by dropping the least recently used, except those in `keep`."""

    def __init__(self, folder: Path, keep: Container[str]) -> None:
        self._folder, self._keep = folder, keep
        self._lock = threading.Lock()
        self._due: float | None = None
        self._kept: dict[str, int] = {}
        self._spare: list[tuple[str, int]] = []  # the least recently used last
        self._writing: dict[str, int] = {}
        self._limit = self._kept_size = self._spare_size = 0

    def reserve(self, name: str, size: int) -> None:
        """Make room for an entry, or raise OSError. Call `release` once it is written."""
        with self._lock:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self._due is None or time.monotonic() > self._due:
                self._count()
            growth = size - self._kept.get(name, 0)
            if self._kept_size + growth > self._limit:
                raise OSError(
                    errno.ENOSPC,
                    f"the cases exceed its limit of {format_size(self._limit)}, "
                    "which SEGLOADER_CACHE_LIMIT sets",
                )
            self._kept[name] = self._writing[name] = size
            self._kept_size += growth
            self._evict()

    def release(self, name: str) -> None:
        with self._lock:
            self._writing.pop(name, None)

    def settle(self) -> None:
        """After writing: allow for what other processes wrote meanwhile."""
        with self._lock, contextlib.suppress(OSError):
            if self._due is not None:
                self._count()
                self._evict()

    def _count(self) -> None:
        start = time.monotonic()
        self._kept, self._spare = dict(self._writing), []
        for name, status in reversed(own_files(self._folder).items()):
            if name.endswith(".part"):
                if time.time() - status.st_mtime > _ABANDONED:
                    self._remove(name)
            elif name in self._keep:
                self._kept[name] = status.st_size
            else:
                self._spare.append((name, status.st_size))
        self._kept_size = sum(self._kept.values())
        self._spare_size = sum(size for _, size in self._spare)
        self._limit = size_limit(self._folder, self._kept_size + self._spare_size)
        self._due = start + (time.monotonic() - start) * _RECOUNT

    def _evict(self) -> None:
        while self._spare and self._kept_size + self._spare_size > self._limit:
            name, size = self._spare.pop()
            self._spare_size -= size
            if not self._remove(name):  # it still takes room, so another must go
                self._kept_size += size

    def _remove(self, name: str) -> bool:
        """Whether the file is gone. Windows removes none that a loader has mapped."""
        try:
            (self._folder / name).unlink(missing_ok=True)
        except OSError:
            return False
        return True
