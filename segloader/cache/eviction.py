"""The cache's folder, and what is removed from it.

Entries go when their source has changed, or when the size limit is reached. One rule protects
running loaders, on any machine: each lists its entries in a lease, and those are never removed.
"""

import contextlib
import errno
import os
import re
import shutil
import threading
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import platformdirs

from segloader._core.files import Claim, StrPath, clear_abandoned, url_stamps, user_path
from segloader._core.urls import is_url
from segloader.cache.entry import BadEntry, OtherVersion, read_entry
from segloader.cache.list_index import remove_indexes
from segloader.errors import DataError

_OURS = re.compile(r"segloader-[0-9a-f]{32}\.safetensors(\.[0-9a-f]{16}\.part)?")
_RECOUNT = 20  # a count of the folder is trusted for this many times as long as it took


def cache_folder(cache: bool | StrPath = True) -> Path:
    """The folder that a loader's `cache` argument means."""
    if cache is True:
        cache = os.environ.get("SEGLOADER_CACHE") or platformdirs.user_cache_dir("segloader")
    if not isinstance(cache, str | os.PathLike):
        raise TypeError(f"cache must be True, False or a folder, not {cache!r}")
    if is_url(cache):
        raise DataError(f"The cache cannot lie in {cache}, as it is mapped. Choose a local folder.")
    return user_path(cache).absolute()


def own_files(folder: Path) -> dict[str, os.stat_result]:
    """Our entries by name, the least recently used first."""
    found = {}
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as files:
        for file in files:
            if _OURS.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):
                    found[file.name] = file.stat()
    return dict(sorted(found.items(), key=lambda item: item[1].st_atime_ns))


def stated_limit() -> int | None:
    """SEGLOADER_CACHE_LIMIT in bytes, if it is set."""
    if not (text := os.environ.get("SEGLOADER_CACHE_LIMIT", "").strip()):
        return None
    if not (match := re.fullmatch(r"(\d+\.?\d*) *(?:([kmgt])(i?))?b?", text.lower())):
        raise DataError(f"SEGLOADER_CACHE_LIMIT must be a size such as 200GB, not {text!r}")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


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


def names_in_use(folder: Path, but: Path | None = None) -> set[str]:
    """The entries on the leases of running loaders. What dead ones have left is removed."""
    names = set()
    for claim in set(clear_abandoned(folder)) - {but}:
        with contextlib.suppress(OSError):
            names.update((claim / "lease").read_text("ascii", "replace").split())
    return names


def remove_outdated(folder: Path) -> int:
    """Remove the unused entries that are damaged, of an older format, or of a changed source."""
    count, files, in_use = 0, own_files(folder), names_in_use(folder)
    for path in (folder / name for name in files.keys() - in_use):
        try:
            entry = read_entry(str(path))
            entry.touch(files[path.name].st_atime_ns)  # the system has taken the read for a use
            # No server is asked: a URL has changed only if this run has seen that for itself.
            sources = entry.record.sources.items()
            known = {name: url_stamps.get(name, old) for name, old in sources if is_url(name)}
            if entry.record.changed_source(known) is None:
                continue
        except (OSError, MemoryError):  # such as another user's
            continue
        except BadEntry as error:
            if isinstance(error, OtherVersion) and error.is_newer:
                continue
        count += remove(path)
    return count


def remove(path: Path) -> bool:
    """Whether the file is gone. Windows removes none that a process has mapped."""
    with contextlib.suppress(OSError):
        path.unlink(missing_ok=True)
    remove_indexes(path.parent)
    return not path.exists()


class Lease:
    """One loader's share of the cache: the entries that it uses, and room for new ones.

    The list lies in a `Claim`, with the loader's unfinished entries, and ends with this object or
    its process. In a folder that cannot be written there is no list, and no error.
    """

    def __init__(self, folder: Path, names: Collection[str] = ()) -> None:
        self._folder, self._names, self._lock = folder, set[str](), threading.Lock()
        self._claim: Claim | None = None
        self._due: float | None = None
        self._reserved: dict[str, int] = {}
        self.others: set[str] = set()  # on other loaders' leases, at the last count
        self.add(names)

    def __reduce__(self) -> tuple[Any, ...]:
        return Lease, (self._folder, list(self._names))

    def add(self, names: Collection[str]) -> None:
        with contextlib.suppress(OSError):
            if names:
                self.publish(names)

    def publish(self, names: Collection[str]) -> Path:
        """Add to the list, and return the claimed folder. One that was removed is made again."""
        with self._lock:
            self._names.update(names)
            if self._claim is None or not self._claim.is_held():
                self._claim, names = Claim(self._folder, lasting=True), self._names
                (self._claim.folder / "lease").touch()
                with contextlib.suppress(OSError):  # for other users' loaders; it holds digests
                    self._claim.folder.chmod(0o755)
                    (self._claim.folder / "lease").chmod(0o644)
            with open(self._claim.folder / "lease", "ab") as file:
                file.write("".join(f"{name}\n" for name in names).encode())
            return self._claim.folder

    def end(self) -> None:
        self._claim, self._names = None, set()

    def reserve(self, name: str, size: int) -> None:
        """Make room for an entry, by removing the least recently used. Raises OSError."""
        with self._lock:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self._due is None:
                remove_outdated(self._folder)
            if self._due is None or time.monotonic() > self._due:
                self._count()
            growth = size - self._kept.get(name, 0)
            if growth >= 0 and self._kept_size + growth > self._limit:
                whose = "the cases of all running loaders" if self.others else "the cases"
                limit = f"{format_size(self._limit)}, which SEGLOADER_CACHE_LIMIT sets"
                raise OSError(errno.ENOSPC, f"{whose} exceed its limit of {limit}")
            self._kept_size += growth
            self._kept[name] = self._reserved[name] = size
            self._spare_size -= self._spare.pop(name, 0)
            self._evict()

    def settle(self) -> None:
        """After writing: allow for what other processes wrote meanwhile."""
        with self._lock, contextlib.suppress(OSError):
            if self._due is not None:
                self._count()
                self._evict()

    def _count(self) -> None:
        start = time.monotonic()
        files = own_files(self._folder)  # first, since an entry is leased before it appears
        self.others = names_in_use(self._folder, self._claim.folder if self._claim else None)
        self._kept, self._spare = dict(self._reserved), dict[str, int]()
        for name, status in reversed(files.items()):
            is_used = name in self._kept or name in self._names or name in self.others
            (self._kept if is_used else self._spare)[name] = status.st_size
        self._kept_size, self._spare_size = sum(self._kept.values()), sum(self._spare.values())
        self._limit = size_limit(self._folder, self._kept_size + self._spare_size)
        self._due = start + (time.monotonic() - start) * _RECOUNT

    def _evict(self) -> None:
        while self._spare and self._kept_size + self._spare_size > self._limit:
            name, size = self._spare.popitem()
            self._spare_size -= size
            if name in self._names or not remove(self._folder / name):
                self._kept_size += size  # it still takes room, so another must go
