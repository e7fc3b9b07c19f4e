"""The hidden folders in which files are drafted, and clearing those that killed runs left.

A writer holds a lock on a file in its folder, and the system drops that lock when the process
ends. Some network drives keep locks to one machine, and Windows has none of this kind. So a free
lock shows that the writer is dead only on the machine that the file names. Any other draft must
have lain untouched for an hour.
"""

import contextlib
import os
import re
import secrets
import shutil
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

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
