"""The cache's folder: where it is, which files in it are ours, and its size limit."""

import contextlib
import errno
import os
import re
import shutil
import threading
import time
from collections.abc import Container
from pathlib import Path

import platformdirs

from segloader.errors import DataError
from segloader.io.case import StrPath, user_path

_OURS = re.compile(r"segloader-[0-9a-f]{32}\.safetensors(\.[0-9a-f]{16}\.part)?")
_ABANDONED = 3600  # seconds after which a partial file's writer is taken for dead
_RECOUNT = 20  # a count of the folder is trusted for this many times as long as it took


def cache_folder(cache: bool | StrPath = True) -> Path:
    if cache is True:
        cache = os.environ.get("SEGLOADER_CACHE") or platformdirs.user_cache_dir("segloader")
    if not isinstance(cache, str | os.PathLike):
        raise TypeError(f"cache must be True, False or a folder, not {cache!r}")
    return user_path(cache).absolute()


def entry_name(key: str) -> str:
    return f"segloader-{key}.safetensors"


def own_files(folder: Path) -> dict[str, os.stat_result]:
    """Our entries and partial files by name, the least recently used first."""
    found = {}
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as files:
        for file in files:
            if _OURS.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):
                    found[file.name] = file.stat()
    return dict(sorted(found.items(), key=lambda item: item[1].st_atime_ns))


def stated_limit() -> int | None:
    """SEGLOADER_CACHE_LIMIT in bytes, if it is set."""
    text = os.environ.get("SEGLOADER_CACHE_LIMIT", "").strip()
    if not text:
        return None
    match = re.fullmatch(r"(\d+\.?\d*) *(?:([kmgt])(i?))?b?", text.lower())
    if not match:
        raise DataError(f"SEGLOADER_CACHE_LIMIT must be a size such as 200GB, not {text!r}")
    power = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def size_limit(folder: Path, used: int) -> int:
    """The stated limit, or else half of the space that the cache could take."""
    if (limit := stated_limit()) is not None:
        return limit
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    return (shutil.disk_usage(existing).free + used) // 2


def format_size(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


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
            self._remove(name)

    def _remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._folder / name)
