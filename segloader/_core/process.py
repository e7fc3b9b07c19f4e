"""This process: the cores and memory that it may use, its floating-point mode, and its end."""

import atexit
import ctypes
import functools
import gc
import math
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path, PurePosixPath
from typing import Any, ParamSpec, TypeVar

ASSUMED_MEMORY = 8e9  # where the system does not say
MEBIBYTE = 2**20  # Slurm's unit
ROOT = Path("/")  # where /proc and the cgroups' mounts are looked for


def usable_cores() -> int:
    """How many cores this process can keep busy. A quota of 1.5 cores counts as 2."""
    quotas = (_quota(group) for group in _control_groups("cpu"))
    return math.ceil(min(_allowed_cores(), _slurm_cores(), *quotas))


def usable_memory() -> float:
    """The bytes of memory that this process may use, with the others in its job or container."""
    limits = (
        _limit(_read(group / name))
        for group in _control_groups("memory")
        # Version 2 kills a process above the first and stalls it above the second.
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes")
    )
    return min(_installed_memory(), _slurm_memory(), *limits)


def _allowed_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # which also shows a cgroup's cpuset
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _installed_memory() -> float:
    if sys.platform == "win32":
        kibibytes = ctypes.c_ulonglong()
        ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kibibytes))
        return 1024.0 * kibibytes.value or ASSUMED_MEMORY
    try:
        pages, size = os.sysconf("SC_PHYS_PAGES"), os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return ASSUMED_MEMORY
    return float(pages * size) if min(pages, size) > 0 else ASSUMED_MEMORY


# Not every cluster enforces its grants with cgroups, so Slurm's own variables are read as well.


def _slurm_cores() -> float:
    return min(_variable("SLURM_CPUS_PER_TASK"), _variable("SLURM_CPUS_ON_NODE"))


def _slurm_memory() -> float:
    by_core = _variable("SLURM_MEM_PER_CPU") * _variable("SLURM_CPUS_ON_NODE")
    return min(_variable("SLURM_MEM_PER_NODE"), by_core) * MEBIBYTE


def _variable(name: str) -> float:
    return _limit(os.environ.get(name, ""))


def _quota(group: Path) -> float:
    """The cores' worth of time that one cgroup allows."""
    time, _, period = _read(group / "cpu.max").partition(" ")
    if not time:  # version 1 has a file for each
        time, period = _read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")
    return _limit(time) / _limit(period) if _limit(period) < math.inf else math.inf


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, each of whose limits binds it."""
    places = _places(controller)
    for kind, top, mount in _mounts(controller):
        place = places.get(kind)
        if place is None or ".." in place.parts or not place.is_relative_to(top):
            continue  # this mount shows another branch
        below = place.relative_to(top)
        yield from (mount / part for part in (below, *below.parents))


def _places(controller: str) -> dict[str, PurePosixPath]:
    """This process's cgroup, by kind of file system: "cgroup" is version 1, and "cgroup2"."""
    places = {}
    for controllers, path in re.findall(r"(?m)^\d+:([^:\n]*):(.*)$", _proc("cgroup")):
        if not controllers:
            places["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            places["cgroup"] = PurePosixPath(path)
    return places


def _mounts(controller: str) -> Iterator[tuple[str, PurePosixPath, Path]]:
    """Each mount that may hold the controller: its kind, the cgroup at its top, and its folder."""
    # A line is: id, parent, device, top, folder, options and tags, "-", kind, source, options.
    line = r"(?m)^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"
    for top, folder, kind, options in re.findall(line, _proc("mountinfo")):
        if kind == "cgroup2" or controller in options.split(","):
            yield kind, PurePosixPath(_unescaped(top)), ROOT / _unescaped(folder).lstrip("/")


def _unescaped(path: str) -> str:
    """mountinfo writes spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)


def _proc(name: str) -> str:
    return _read(ROOT / "proc" / "self" / name)


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8", "surrogateescape").strip()
    except OSError:
        return ""


def _limit(text: str) -> float:
    """A positive whole number. Anything else, such as "max", -1 or Slurm's 0, is no limit."""
    return float(text) if text.isdecimal() and int(text) > 0 else math.inf


Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_SMALLEST = 5e-324
_Environment = ctypes.c_int64 * 16  # room for any platform's fenv_t
_MCW_DN = 0x03000000  # Windows' bits for denormals; 0 keeps them


def flushes() -> bool:
    """Whether this thread takes denormals for zero, as operands or as results."""
    return not _SMALLEST + _SMALLEST > 0.0


def keeping_denormals(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`function` in C's default floating-point mode. The thread gets its own mode back after."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not flushes():
            return function(*args, **kwargs)
        restore = _use_default_mode()
        try:
            return function(*args, **kwargs)
        finally:
            restore()

    return call


def _use_default_mode() -> Callable[[], object]:
    """Returns what undoes it. The C library knows the CPU's register: MXCSR, or FPCR on ARM."""
    library, default = _c_library()
    if os.name == "nt":
        before = library["_controlfp"](0, 0)
        library["_controlfp"](0, _MCW_DN)
        return lambda: library["_controlfp"](before, _MCW_DN)
    saved = _Environment()
    library.fegetenv(saved)
    library.fesetenv(default)
    return lambda: library.fesetenv(saved)


@functools.cache
def _c_library() -> tuple[Any, Any]:
    """The library, and its FE_DFL_ENV. PyDLL keeps the GIL during a call."""
    if os.name == "nt":
        return ctypes.PyDLL("ucrtbase"), None
    library = ctypes.PyDLL(None)
    if sys.platform == "darwin":
        return library, ctypes.byref(ctypes.c_char.in_dll(library, "_FE_DFL_ENV"))
    if not hasattr(library, "fesetenv"):
        library = ctypes.PyDLL("libm.so.6")
    return library, ctypes.c_void_p(-1)  # in glibc and musl


EXIT_WAIT = 10.0  # seconds that Python's exit may be held up
QUIET = 0.3  # seconds without a call after which TensorFlow's threads are taken to be idle


class _Calls:
    """The calls that TensorFlow's threads are making."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = 0
        self._last = -math.inf
        self._closed = False

    def __enter__(self) -> None:
        with self._lock:
            self._last = time.monotonic()
            if self._closed:
                raise StopIteration  # the one exception that TensorFlow does not log
            self._running += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._last = time.monotonic()
            self._running -= 1

    def close(self) -> None:
        """Refuse new calls, and wait those out too: prefetching goes on until a buffer fills."""
        with self._lock:
            self._closed = True
        deadline = time.monotonic() + EXIT_WAIT
        while (now := time.monotonic()) < deadline and (self._running or now < self._last + QUIET):
            time.sleep(0.02)


calls = _Calls()
atexit.register(calls.close)


_LOOK = 0.5  # seconds between two looks at the parent


def run_child(connection: Connection, parent: int) -> None:
    """Receive a function, call it with the connection, and end with it or with the parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process; the parent decides
    if os.name == "posix":
        os.set_inheritable(connection.fileno(), False)
        threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        connection.recv()(connection)
    gc.collect()  # which ends the leases on the cache, even if the exit is then cut short


def _end_with(parent: int) -> None:
    """An idle worker sees its pipe close, but one that is stuck in a step does not."""
    while os.getppid() == parent:
        time.sleep(_LOOK)
    time.sleep(2 * _LOOK)
    os.kill(os.getpid(), signal.SIGKILL)
