"""The cache's folder: where it is, which files in it are ours, and its size limit."""

import contextlib
import os
import re
import shutil
from pathlib import Path

import platformdirs

from segloader._core.files import StrPath, user_path
from segloader.errors import DataError

_OURS = re.compile(r"segloader-[0-9a-f]{32}\.safetensors(\.[0-9a-f]{16}\.part)?")


def cache_folder(cache: bool | StrPath = True) -> Path:
    if cache is True:
        cache = os.environ.get("SEGLOADER_CACHE") or platformdirs.user_cache_dir("segloader")
    if not isinstance(cache, str | os.PathLike):
        raise TypeError(f"cache must be True, False or a folder, not {cache!r}")
    return user_path(cache).absolute()


def entry_name(key: str) -> str:
    return f"segloader-{key}.safetensors"


def entry_of_draft(name: str) -> str | None:
    """The entry that this file is to become, if it is one of our partial files."""
    match = name.endswith(".part") and _OURS.fullmatch(name)
    return name.removesuffix(match[1]) if match else None


def own_files(folder: Path) -> dict[str, os.stat_result]:
    """Our entries and partial files by name, the least recently used first."""
    found = {}
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as files:
        for file in files:
            if _OURS.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):
                    found[file.name] = file.stat()
    return dict(sorted(found.items(), key=lambda item: item[1].st_atime_ns))


def stated_limit() -> int | None:
    """SEGLOADER_CACHE_LIMIT in bytes, if it is set."""
    text = os.environ.get("SEGLOADER_CACHE_LIMIT", "").strip()
    if not text:
        return None
    match = re.fullmatch(r"(\d+\.?\d*) *(?:([kmgt])(i?))?b?", text.lower())
    if not match:
        raise DataError(f"SEGLOADER_CACHE_LIMIT must be a size such as 200GB, not {text!r}")
    power = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def size_limit(folder: Path, used: int) -> int:
    """The stated limit, or else half of the space that the cache could take."""
    if (limit := stated_limit()) is not None:
        return limit
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    return (shutil.disk_usage(existing).free + used) // 2


def format_size(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
