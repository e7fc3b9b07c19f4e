"""The cores and memory that this process may use.

A job on a cluster or in a container sees the whole machine but has only a share of it. Each answer
is the smallest of what the machine has, what Slurm has granted and what the process's control
groups (cgroups) allow. A limit that cannot be read counts as none.
"""

import ctypes
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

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
