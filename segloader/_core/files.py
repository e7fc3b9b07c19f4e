"""Paths, telling whether a file has changed, and writing files whole or not at all."""

import contextlib
import ctypes
import errno
import functools
import os
import re
import secrets
import shutil
import socket
import stat
import sys
import time
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

StrPath = str | os.PathLike[str]


def user_path(path: StrPath) -> Path:
    """With a leading ~ expanded if it names a home, where `Path.expanduser` would insist."""
    if os.fspath(path).startswith("~"):
        return Path(os.path.expanduser(path))
    return path if isinstance(path, Path) else Path(path)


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


CLAIM = ".claim"
_NAME = re.compile(r"\.writing-\w+")
_ABANDONED = 3600  # seconds
_CROWDED = 1000  # entries from which a folder is listed only once in `_REST` seconds
_REST = 60
_listed: dict[Path, float] = {}  # when each crowded folder last was


@contextlib.contextmanager
def folder_in(parent: Path) -> Iterator[Path]:
    """A new folder, which is claimed during the block and removed after it."""
    # Not tempfile's folder: on Windows, files that leave it stay closed to other users.
    folder = parent / f".writing-{secrets.token_hex(6)}"
    folder.mkdir()
    try:
        with open(folder / CLAIM, "xb", buffering=0) as claim:
            with contextlib.suppress(OSError):
                lock(claim)
                claim.write(_machine())
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def clear_abandoned(parent: Path) -> None:
    """Remove the drafts in a folder whose writers are gone. Failing to is no error."""
    if time.monotonic() < _listed.get(parent, -_REST) + _REST:
        return
    try:
        names = os.listdir(parent)
    except OSError:
        return
    if len(names) > _CROWDED:
        _listed[parent] = time.monotonic()
    for folder in (parent / name for name in names if _NAME.fullmatch(name)):
        with contextlib.suppress(OSError):
            if _is_abandoned(folder):
                shutil.rmtree(folder)


def _is_abandoned(folder: Path) -> bool:
    try:
        with open(folder / CLAIM, "r+b", buffering=0) as claim:
            machine = claim.read(300)
            if machine:  # or its writer has not locked it yet, and must find it free
                lock(claim)
    except BlockingIOError:
        return False
    except OSError:
        machine = b""
    touched = max(path.lstat().st_mtime for path in (folder, *folder.iterdir()))
    return machine == _machine() or time.time() - touched > _ABANDONED


def lock(file: BinaryIO) -> None:
    """Raises BlockingIOError if another holds the lock, and OSError where there are no locks."""
    if sys.platform == "win32":
        raise OSError("no flock")
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _machine() -> bytes:
    return os.fsencode(socket.gethostname()) + b"\n"


_PAUSES = (0.01, 0.05, 0.2, 0.5)  # seconds
_NO_ROOM = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)


@contextlib.contextmanager
def drafted(path: Path, name: str = "draft") -> Iterator[Path]:
    """A path to write to, whose file becomes `path` if the block ends without an error.

    The draft is called `name`, and lies in a hidden folder of its own beside `path`. Other files
    that are written there, such as a detached header's voxels, keep their names and move first.
    Drafts that killed runs left beside `path` are removed.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    clear_abandoned(path.parent)
    try:
        with folder_in(path.parent) as folder:
            yield (draft := folder / name)
            for other in sorted(set(folder.iterdir()) - {draft, folder / CLAIM}):
                _replace(other, path.with_name(other.name))
            _replace(draft, path)
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        message = f"cannot write {path}: {error.strerror}. Free some space."
        raise OSError(error.errno, message) from None


@contextlib.contextmanager
def drafted_privately(path: str, mtime_ns: int) -> Iterator[BinaryIO]:
    """An open file that only its owner can read, which becomes `path` with that modification time.

    Until then it is `<path>.<16 hex digits>.part`, so that a killed writer's can be found.
    """
    draft = f"{path}.{secrets.token_hex(8)}.part"
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            yield file
        os.utime(draft, ns=(time.time_ns(), mtime_ns))
        _replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


def _replace(draft: StrPath, path: StrPath) -> None:
    """Windows refuses while either file is open, as it is for a moment in a virus scanner."""
    for pause in _PAUSES if WINDOWS else ():
        with contextlib.suppress(PermissionError):
            return os.replace(draft, path)
        time.sleep(pause)
    return os.replace(draft, path)
