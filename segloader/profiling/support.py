"""Optional packages, and the files that the profiler writes."""

from importlib import import_module
from pathlib import Path
from types import ModuleType

from segloader._core.files import StrPath, user_path
from segloader.errors import DataError


def extra(module: str, purpose: str) -> ModuleType:
    """Import a module that only the profiling extra installs."""
    package = module.partition(".")[0]
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ImportError(
            f"{purpose} needs {package}: install the profiling extra, segloader[profiling]"
        ) from error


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
