"""Paths as users give them."""

import os
from pathlib import Path

StrPath = str | os.PathLike[str]


def user_path(path: StrPath) -> Path:
    """With a leading ~ expanded if it names a home, where `Path.expanduser` would insist."""
    if os.fspath(path).startswith("~"):
        return Path(os.path.expanduser(path))
    return path if isinstance(path, Path) else Path(path)
