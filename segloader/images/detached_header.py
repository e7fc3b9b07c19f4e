"""Finding the file in which a detached header keeps its voxels, without reading the image."""

import os
import re
from pathlib import Path

from segloader.images.formats import DETACHED, ending_of

_DATA_FILE = re.compile(
    rb"^\s*(?:ElementDataFile\s*=|data ?file:)(.*)$", re.MULTILINE | re.IGNORECASE
)


def voxel_files(path: Path) -> list[Path]:
    """The files that may hold the voxels of the header at `path`; none for any other file."""
    if ending := ending_of(path.name, (".hdr", ".hdr.gz")):
        stem = path.name[: -len(ending)]
        return [path.with_name(stem + other) for other in (".img", ".img.gz", ".IMG")]
    if path.suffix.lower() not in DETACHED or not path.is_file():
        return []
    with open(path, "rb") as file:
        found = _DATA_FILE.search(file.read(1 << 20))
    return [path.parent / os.fsdecode(found[1].strip())] if found else []
