"""Telling, without reading it, whether a file has changed."""

import ctypes
import functools
import os
import stat
import time
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import xxhash

from segloader._core.paths import StrPath

MISSING = "missing"
WINDOWS = os.name == "nt"
_TREE = os.sep + "**"
_UNIX_EPOCH = 116_444_736 * 10**9  # in Windows' steps of 100 ns since 1601


def stamp(path: StrPath) -> str:
    """Text that changes with a file, or with any file directly in a folder."""
    return _look(path)[0]


def settled_stamp(path: StrPath) -> str:
    """The stamp, once the clock has moved on far enough for any later write to change it."""
    text, changed = _look(path)
    tick = 2.0 if changed % 10**9 == 0 else 0.02  # some file systems keep whole seconds
    age = time.time() - changed / 1e9
    if -tick < age < tick:
        time.sleep(tick - age)
        return stamp(path)
    return text


def tree(folder: StrPath) -> str:
    """A name to take the stamp of, which stands for a folder's files at any depth."""
    return os.fspath(folder) + _TREE


def _look(path: StrPath) -> tuple[str, int]:
    """The stamp, and the time of the last change."""
    name = os.fspath(path)
    folder = name.removesuffix(_TREE)
    try:
        status = os.stat(folder)
        if not stat.S_ISDIR(status.st_mode):
            return _describe(folder, status)
        files = dict(_files(folder, deep=folder != name, seen=set()))
    except (OSError, ValueError):
        return MISSING, 0
    listing = ascii([(file, files[file][0]) for file in sorted(files)])
    changed = max((changed for _, changed in files.values()), default=0)
    return xxhash.xxh3_128_hexdigest(listing.encode()), changed


def _files(folder: str, *, deep: bool, seen: set[str]) -> Iterator[tuple[str, tuple[str, int]]]:
    with os.scandir(folder) as listing:
        entries = list(listing)
    for entry in entries:
        if entry.is_file():  # on Windows, entry.stat() has no inode and may be out of date
            yield entry.name, _describe(entry.path, os.stat(entry.path))
    for entry in sorted(entries, key=lambda entry: entry.name) if deep else ():
        if entry.is_dir() and (real := os.path.realpath(entry.path)) not in seen:
            seen.add(real)
            for name, found in _files(entry.path, deep=True, seen=seen):
                yield f"{entry.name}/{name}", found


def _describe(path: str, status: os.stat_result) -> tuple[str, int]:
    # Copying tools restore the modification time, but not the change time.
    changed = status.st_ctime_ns
    if WINDOWS:  # where ctime is the time of creation
        changed = _windows_change_time(path) or max(changed, status.st_mtime_ns)
    return f"{status.st_size} {status.st_mtime_ns} {changed} {status.st_ino}", changed


def _windows_change_time(path: str) -> int | None:
    """The change time that NTFS keeps and os.stat leaves out; None where there is none."""
    info = (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO: created, read, written, changed, attributes
    try:
        with open(path, "rb", buffering=0) as file:
            handle = ctypes.c_void_p(import_module("msvcrt").get_osfhandle(file.fileno()))
            found = _kernel32().GetFileInformationByHandleEx(handle, 0, info, ctypes.sizeof(info))
    except OSError:
        return None
    return (info[3] - _UNIX_EPOCH) * 100 if found and info[3] > 0 else None


@functools.cache
def _kernel32() -> Any:
    return vars(ctypes)["WinDLL"]("kernel32")
