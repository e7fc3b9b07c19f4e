"""The files that the profiler writes."""

from pathlib import Path

from segloader._core.files import StrPath, user_path
from segloader.errors import DataError


def writable(path: StrPath) -> Path:
    """Make the file's folder, and fail now rather than after a long measurement."""
    path = user_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        existed = path.exists()
        path.open("ab").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise DataError(
            f"{path} cannot be written ({error.strerror}). Choose another path."
        ) from None
    return path
