"""Paths, telling whether a file has changed, and writing files whole or not at all."""

import contextlib
import ctypes
import errno
import functools
import glob
import os
import re
import secrets
import shutil
import socket
import stat
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, cast

import xxhash

from segloader._core.urls import Downloads, Url, downloads, is_url
from segloader.errors import DataError

StrPath = str | os.PathLike[str]

WINDOWS = os.name == "nt"
CLAIM = ".claim"
_CLAIMED = re.compile(r"\.writing-\w+")
_TOUCH, _LAPSE = 60, 3600  # seconds
_TREE = os.sep + "**"
_UNIX_EPOCH = 116_444_736 * 10**9  # in Windows' steps of 100 ns since 1601
_crowded: dict[Path, float] = {}  # until when `drafted` does not list these folders again
# The latest URL that was stamped at or below each place, since names lack credentials.
_stamped: dict[Url, Url] = {}
url_stamps: dict[str, str] = {}  # the latest stamp of each


def user_path(path: StrPath) -> Path:
    """A `Url`, or a path with a leading ~ expanded if it names a home."""
    if isinstance(path, Path) and not str(path).startswith("~"):
        return path
    if is_url(path):
        return cast(Path, Url.parse(path) if isinstance(path, str) else path)
    return Path(os.path.expanduser(path))


def exists(path: Path) -> bool:
    """False also for a name that no file can have, where `Path.exists` would raise."""
    return path.exists() if is_url(path) else os.path.exists(path)


def real(path: Path) -> Path:
    """The path without links. A loop of them raises nothing, unlike in `Path.resolve`."""
    return path if is_url(path) else Path(os.path.realpath(path))


def writable(path: StrPath) -> Path:
    """Make the folder of an output, and refuse now rather than after long work."""
    path = user_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if is_url(path):
            (trial := path.with_name(f".writing-{secrets.token_hex(6)}")).write_bytes(b"")
            trial.unlink()
            return path
        existed = path.exists()
        path.open("ab").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise DataError(
            f"{path} cannot be written ({error.strerror}). Choose another path."
        ) from None
    return path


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
    return f"{folder if is_url(folder) else os.fspath(folder)}{_TREE}"


def folders(top: Path, depth: int) -> str:
    """A name to take the stamp of, which stands for the local folders at that depth below `top`.

    It changes when a file in one is added, removed or replaced, and takes no look at the files.
    """
    return f"{top}{_TREE}{depth}"


def _look(path: StrPath) -> tuple[str, int]:
    """The stamp, and the time of the last change."""
    if is_url(path):
        return _url_stamp(path), 0
    name = os.fspath(path)
    folder = name.removesuffix(_TREE)
    try:
        if name[:-1].endswith(_TREE):
            top = name[:-1].removesuffix(_TREE)
            found = glob.glob(os.path.join(glob.escape(top), *"*" * int(name[-1]), ""))
            files = {one: _describe(one, os.stat(one)) for one in found}
        elif stat.S_ISDIR((status := os.stat(folder)).st_mode):
            files = dict(_files(folder, deep=folder != name, seen=set()))
        else:
            return _describe(folder, status)
    except (OSError, ValueError):
        return "missing", 0
    listing = ascii([(file, files[file][0]) for file in sorted(files)])
    changed = max((changed for _, changed in files.values()), default=0)
    return xxhash.xxh3_128_hexdigest(listing.encode()), changed


def _url_stamp(path: StrPath) -> str:
    name = str(path).removesuffix(_TREE)
    if isinstance(path, Url):
        _stamped.update(dict.fromkeys((url := path, *path.parents), path))
    else:
        url = Url.named(name)
        near = next((_stamped[one] for one in (url, *url.parents) if one in _stamped), url)
        url = near if near == url else near.at(url.path)
    url_stamps[str(path)] = text = url.stamp(deep=name != str(path))
    return text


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


class Claim:
    """A new hidden folder in `parent`, which is removed with this object or by `close`.

    Its owner holds a lock on a file in it, which the system drops when the process ends. Some
    network drives keep locks to one machine, and Windows has none of this kind. So a free lock
    shows a dead owner only on the machine that the file names; elsewhere the folder must also have
    lain untouched for an hour. A `lasting` claim is therefore touched every minute.
    """

    def __init__(self, parent: Path, *, lasting: bool = False) -> None:
        # Not tempfile's folder: on Windows, files that leave it stay closed to other users.
        self.folder, self._pid = parent / f".writing-{secrets.token_hex(6)}", os.getpid()
        self.folder.mkdir()
        file, ended = open(self.folder / CLAIM, "xb", buffering=0), threading.Event()  # noqa: SIM115
        self.close = weakref.finalize(self, _end_claim, self.folder, file, ended, self._pid)
        with contextlib.suppress(OSError):
            lock(file)
            file.write(_machine())
        if lasting:
            threading.Thread(target=_keep_touching, args=(self.folder, ended), daemon=True).start()

    def is_held(self) -> bool:
        """False in a forked process, and once someone has removed the folder."""
        return self._pid == os.getpid() and (self.folder / CLAIM).exists()


def _end_claim(folder: Path, file: BinaryIO, ended: threading.Event, pid: int) -> None:
    file.close()
    if pid == os.getpid():
        ended.set()
        shutil.rmtree(folder, ignore_errors=True)


def _keep_touching(folder: Path, ended: threading.Event) -> None:
    while not ended.wait(_TOUCH):
        with contextlib.suppress(OSError):
            os.utime(folder)


@contextlib.contextmanager
def folder_in(parent: Path) -> Iterator[Path]:
    """A new folder, which is claimed during the block and removed after it. It is always local."""
    with contextlib.closing(scratch_claim() if is_url(parent) else Claim(parent)) as claim:
        yield claim.folder


def scratch_claim() -> Claim:
    """A folder among the temporary files. Those that killed runs left there are removed."""
    clear_abandoned(parent := Path(tempfile.gettempdir()))
    (claim := Claim(parent, lasting=True)).folder.chmod(0o700)
    return claim


@contextlib.contextmanager
def downloading() -> Iterator[None]:
    """A block in which a `Url` is a local path too. Its copies are removed after the outermost.

    A failed request fails the block, even if code in it took the error for something else.
    """
    if downloads.get() is not None:
        yield
        return
    claims, turn = list[Claim](), threading.Lock()

    def folder() -> Path:
        with turn:
            claims[:] = claims or [scratch_claim()]
        return claims[0].folder

    token = downloads.set(block := Downloads(folder))
    try:
        yield
    except Exception:
        if block.failure is None:
            raise
    finally:
        downloads.reset(token)
        for claim in claims:
            claim.close()
    if block.failure:
        raise block.failure


def clear_abandoned(parent: Path) -> list[Path]:
    """Remove the claimed folders whose owners are dead, and return the others. Raises nothing."""
    live: list[Path] = []
    if is_url(parent):
        return live
    with contextlib.suppress(OSError):
        if len(names := os.listdir(parent)) > 1000:
            _crowded[parent] = time.monotonic() + 60
        for folder in [parent / name for name in names if _CLAIMED.fullmatch(name)]:
            with contextlib.suppress(OSError):
                if _is_abandoned(folder):
                    shutil.rmtree(folder)
                else:
                    live.append(folder)
    return live


def _is_abandoned(folder: Path) -> bool:
    try:
        with open(folder / CLAIM, "r+b", buffering=0) as claim:
            if machine := claim.read(300):  # or its owner has yet to lock it, and must find it free
                lock(claim)
    except BlockingIOError:
        return False
    except OSError:
        machine = b""
    with contextlib.suppress(OSError):  # a draft may be renamed meanwhile
        paths = folder, *folder.iterdir()
        return machine == _machine() or time.time() - max(map(os.path.getmtime, paths)) > _LAPSE
    return False


def lock(file: BinaryIO) -> None:
    """Raises BlockingIOError if another holds the lock, and OSError where there are no locks."""
    if sys.platform == "win32":
        raise OSError("no flock")
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def lock_file(path: Path) -> Path:
    """The file to lock. A bucket has no locks, so a local file stands in, for this machine only."""
    if not is_url(path):
        return path
    name = xxhash.xxh3_128_hexdigest(ascii((path, os.path.expanduser("~"))).encode())
    return Path(tempfile.gettempdir(), f"segloader-{name}.lock")


def _machine() -> bytes:
    return os.fsencode(socket.gethostname()) + b"\n"


@contextlib.contextmanager
def drafted(path: Path, name: str = "draft") -> Iterator[Path]:
    """A path to write to, whose file becomes `path` if the block ends without an error.

    The draft is called `name`, and lies in a hidden folder of its own beside `path`. Other files
    that are written there, such as a detached header's voxels, keep their names and move first.
    Drafts that killed runs left beside `path` are removed.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if time.monotonic() > _crowded.get(path.parent, 0):
        clear_abandoned(path.parent)
    try:
        with folder_in(path.parent) as folder:
            yield (draft := folder / name)
            for other in sorted(set(folder.iterdir()) - {draft, folder / CLAIM}):
                rename(other, path.with_name(other.name))
            rename(draft, path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT):
            raise
        message = f"cannot write {path}: {error.strerror}. Free some space."
        raise OSError(error.errno, message) from None


def rename(draft: StrPath, path: StrPath) -> None:
    """Replace `path`. Windows refuses while either file is open, as in a virus scanner."""
    if isinstance(path, Url):
        path.upload(Path(draft))
        return os.unlink(draft)
    for pause in (0.01, 0.05, 0.2, 0.5) if WINDOWS else ():
        with contextlib.suppress(PermissionError):
            return os.replace(draft, path)
        time.sleep(pause)
    return os.replace(draft, path)
