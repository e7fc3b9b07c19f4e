"""Writing a file so that it appears whole or not at all."""

import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from segloader._core.paths import StrPath

WINDOWS = os.name == "nt"
_PAUSES = (0.01, 0.05, 0.2, 0.5)  # seconds


@contextlib.contextmanager
def drafted(path: Path, name: str = "draft") -> Iterator[Path]:
    """A path to write to, whose file becomes `path` if the block ends without an error.

    The draft is called `name`, and lies in a hidden folder of its own beside `path`. Other files
    that are written there, such as a detached header's voxels, keep their names and move first.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not tempfile's folder: on Windows, files that leave it stay closed to other users.
    folder = path.parent / f".writing-{secrets.token_hex(6)}"
    folder.mkdir()
    try:
        yield (draft := folder / name)
        for other in sorted(set(folder.iterdir()) - {draft}):
            _replace(other, path.with_name(other.name))
        _replace(draft, path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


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
