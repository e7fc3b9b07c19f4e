"""Writing a file so that it appears whole or not at all."""

import contextlib
import errno
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from segloader._core import drafts
from segloader._core.paths import StrPath

WINDOWS = os.name == "nt"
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
    drafts.clear_abandoned(path.parent)
    try:
        with drafts.folder_in(path.parent) as folder:
            yield (draft := folder / name)
            for other in sorted(set(folder.iterdir()) - {draft, folder / drafts.CLAIM}):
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
