"""The cache's folder: its size limit, the entries that are in use, and removing the others."""

import contextlib
import errno
import functools
import gc
import os
import re
import secrets
import shutil
import socket
import tempfile
import threading
import time
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import platformdirs

from segloader._core.files import StrPath, user_path
from segloader.errors import DataError

_OURS = re.compile(r"segloader-[0-9a-f]{32}\.safetensors(\.[0-9a-f]{16}\.part)?")


def cache_folder(cache: bool | StrPath = True) -> Path:
    if cache is True:
        cache = os.environ.get("SEGLOADER_CACHE") or platformdirs.user_cache_dir("segloader")
    if not isinstance(cache, str | os.PathLike):
        raise TypeError(f"cache must be True, False or a folder, not {cache!r}")
    return user_path(cache).absolute()


def entry_name(key: str) -> str:
    return f"segloader-{key}.safetensors"


def entry_of_draft(name: str) -> str | None:
    """The entry that this file is to become, if it is one of our partial files."""
    match = name.endswith(".part") and _OURS.fullmatch(name)
    return name.removesuffix(match[1]) if match else None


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


BEAT = 30.0  # seconds between two touches of a lease
LAPSE = 600.0  # seconds without a write after which a lease's or a draft's owner is taken for dead
_GATHER = 0.2  # seconds for which new names are gathered into one write
_LEASE = re.compile(r"segloader-lease-[0-9a-f]{16}")


class Lease:
    """The names of one loader's entries. It ends with this object, or with its process.

    In a folder that cannot be written there is no lease, and no error.
    """

    def __init__(self, folder: Path, names: Iterable[str] = ()) -> None:
        self._folder, self._names = folder, set(names)
        self._begin()

    def _begin(self) -> None:
        self.path = self._folder / f"segloader-lease-{secrets.token_hex(8)}"
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._unwritten = list(self._names)
        self._written_at = 0.0
        self._remove = weakref.finalize(self, _remove_own, self.path, self._pid)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Lease, (self._folder, list(self._names))

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def add(self, name: str) -> None:
        """Others may not see the name until `renew` is called."""
        if name not in self._names:
            self._leave_the_parents()
            with self._lock:
                self._names.add(name)
                self._unwritten.append(name)
            if time.monotonic() > self._written_at + _GATHER:
                self.renew()

    def renew(self) -> None:
        """Write what is new and show a sign of life. A lease that was removed comes back."""
        self._leave_the_parents()
        with self._lock:
            if not self._names:
                return
            _heart.keep_alive(self)
            with contextlib.suppress(OSError):
                try:
                    os.utime(self.path)  # to the file server's time
                    self._append(self._unwritten)
                except FileNotFoundError:
                    self._append([_process(self._pid), *self._names])
                    os.chmod(self.path, 0o644)  # for other users' loaders; it holds only digests
                self._unwritten = []
            self._written_at = time.monotonic()

    def end(self) -> None:
        with self._lock:
            self._names.clear()
            self._remove()

    def _append(self, lines: list[str]) -> None:
        if lines:
            with open(self.path, "a", encoding="utf-8") as file:  # closing shows it to other nodes
                file.write("\n".join(lines) + "\n")

    def _leave_the_parents(self) -> None:
        if self._pid != os.getpid():  # after a fork
            self._begin()


def _remove_own(path: Path, pid: int) -> None:
    if pid == os.getpid():
        with contextlib.suppress(OSError):
            path.unlink()


class _Heart:
    """The one thread that renews this process's leases."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self._lock, self._running = threading.Lock(), False

    def keep_alive(self, lease: Lease) -> None:
        with self._lock:
            self._leases.add(lease)
            if not self._running:
                threading.Thread(target=self._run, name="segloader-leases", daemon=True).start()
                self._running = True

    def _run(self) -> None:
        while not threading.Event().wait(BEAT) and self._beat():
            pass

    def _beat(self) -> bool:
        with self._lock:
            leases = list(self._leases)
            self._running = bool(leases)
        for lease in leases:
            lease.renew()
        return bool(leases)


_heart = _Heart()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_heart.reset)


def names_in_use(folder: Path, *, but: Lease | None = None, tidy: bool = True) -> set[str]:
    """The entries on live leases. `tidy` removes the leases and drafts that dead runs have left."""
    try:
        files = os.listdir(folder)
    except OSError:
        return set()
    live: set[str] = set()
    orphaned: set[str] = set()
    litter = []
    for path in (folder / name for name in files if _LEASE.fullmatch(name)):
        if but is None or path != but.path:
            with contextlib.suppress(OSError):
                owner, *names = path.read_text("utf-8", "replace").split("\n")
                alive = _is_running(owner)
                if alive or (alive is None and not _has_lapsed(path)):
                    live.update(names)
                else:
                    orphaned.update(names)
                    litter.append(path)
    if tidy:
        for name in files:
            if entry := entry_of_draft(name):
                unclaimed = entry in orphaned and entry not in live and entry not in (but or ())
                with contextlib.suppress(OSError):
                    if unclaimed or _has_lapsed(folder / name):
                        (folder / name).unlink()
        for path in litter:
            with contextlib.suppress(OSError):
                path.unlink()
    return live


def _has_lapsed(path: Path) -> bool:
    written = path.stat().st_mtime
    if time.time() - written <= LAPSE:
        return False
    with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=path.parent) as file:
        return os.fstat(file.fileno()).st_mtime - written > LAPSE  # our clock may be ahead
    return True


def _process(pid: int) -> str:
    return f"{_machine()} {pid} {_start_of(pid)}"


def _is_running(owner: str) -> bool | None:
    """Whether the process that `_process` described still runs; None if that cannot be seen."""
    match = re.fullmatch(r"(.+) (\d{1,9}) (\S+)", owner)
    if os.name != "posix" or not match or match[1] != _machine():
        return None
    try:
        os.kill(int(match[2]), 0)  # sends nothing
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    start = _start_of(int(match[2]))
    return None if "unknown" in (start, match[3]) else start == match[3]


def _start_of(pid: int) -> str:
    """When the process began, which tells it from a later one with its number."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return "ended" if fields[0] == b"Z" else fields[19].decode()
    except (OSError, IndexError):
        return "unknown"


@functools.cache
def _machine() -> str:
    """Processes with the same text here see each other's numbers. Containers do not."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text("ascii").strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()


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
