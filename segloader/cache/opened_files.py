"""The further files that the user's functions read, such as a table or a configuration.

Python reports each file that it opens to an audit hook. Files that C code opens are not seen.
"""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any, TypeVar

from segloader._core.files import MISSING, settled_stamp
from segloader.cache.own_modules import is_installed, is_library
from segloader.cases.case import Case, files_of

Result = TypeVar("Result")

_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/")
_MOST_SHARED = 16
_local = threading.local()
# A function may read a table once and keep it, also from one loader to the next. So the first
# files that it reads count for all its cases, unless they are named after one.
_shared: dict[str, dict[str, str]] = {}


def watched(run: Callable[[], Result], case: Case, functions: str) -> tuple[Result, dict[str, str]]:
    """The result of `run`, and the stamps of the files that the user's code read for it.

    `functions` is any text that is the same for the same functions.
    """
    _install()
    _local.watch = watch = _Watch(case, _shared.setdefault(functions, {}))
    try:
        result = run()
    finally:
        _local.watch = None
    return result, watch.shared | watch.stamps


class _Watch:
    def __init__(self, case: Case, shared: dict[str, str]) -> None:
        self.shared = shared
        self.stamps: dict[str, str] = {}
        self._id, self._files = case.id, [Path(os.path.abspath(f)) for f in files_of(case)]
        self._written: set[str] = set()
        self._start = time.time()

    def note(self, name: str, flags: int) -> None:
        if "__pycache__" in name:
            name = source_from_cache(name)
        if flags & (os.O_WRONLY | os.O_RDWR):
            self._written.add(name)
            self.stamps.pop(name, None)
            self.shared.pop(name, None)
        elif name not in self._written and name not in self.stamps and self._is_input(name):
            self.stamps[name] = stamp = settled_stamp(name)
            if name in self.shared or (
                len(self.shared) < _MOST_SHARED and stamp != MISSING and not self._is_named(name)
            ):
                self.shared[name] = stamp

    def _is_input(self, name: str) -> bool:
        if name.startswith(_SYSTEM) and not name.startswith("/dev/shm/"):
            return False
        if is_installed(name) or any(map(Path(name).is_relative_to, self._files)):
            return False
        if Path(name).is_relative_to(Path(__file__).parents[1]):
            return False
        if not os.path.exists(name):
            return True  # it may appear later
        return os.path.isfile(name) and not self._start < os.stat(name).st_ctime <= time.time()

    def _is_named(self, name: str) -> bool:
        stems = {self._id, *(file.name.partition(".")[0] for file in self._files)}
        return bool(stems & {Path(name).name.partition(".")[0], Path(name).parent.name})


@functools.cache
def _install() -> None:
    sys.addaudithook(_hook)


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and (watch := getattr(_local, "watch", None)) is not None:
        _local.watch = None  # on Windows, taking a stamp opens the file
        with contextlib.suppress(OSError, TypeError, ValueError):  # such as a descriptor
            if _is_in_the_users_code():
                watch.note(os.path.abspath(os.fsdecode(arguments[0])), arguments[2])
        _local.watch = watch


def _is_in_the_users_code() -> bool:
    frame = sys._getframe().f_back
    while frame is not None and frame.f_code is not watched.__code__:
        if not is_library(sys.modules.get(frame.f_globals.get("__name__", ""))):
            return True
        frame = frame.f_back
    return False
