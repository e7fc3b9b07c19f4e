"""Which entries live loaders use, in any process and on any machine that shares the folder.

Each loader lists its entries in a small file, its lease, and touches that while it lives. No lock
is taken, since many network file systems have none that other machines see.
"""

import contextlib
import functools
import os
import re
import secrets
import socket
import tempfile
import threading
import time
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from segloader.cache.folder import entry_of_draft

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
