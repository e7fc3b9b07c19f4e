"""What a folder of predictions holds: its files' names, and the record of each case."""

import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any

import xxhash

from segloader._core import files
from segloader._core.urls import for_each
from segloader.cases.case import Case, is_an_input, is_by_reader, label_files
from segloader.errors import DataError
from segloader.images.formats import DETACHED, NIFTI_GZ, PREDICTED, prediction_ending

RECORD, VERSION, TABLE = ".segloader", 1, "scores.csv"
GROUP, MARKS = "zarr.json", ".blocks"  # in an OME-Zarr: its metadata, and its written blocks
UNFINISHED = "unfinished"  # the digest of one that is still being written

WINDOWS = os.name == "nt"
_UNSAFE = re.compile(r'^\.|[/\\:*?"<>|\x00-\x1f]')
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\.|$)", re.IGNORECASE)  # no file on Windows
# A header takes % for a pattern and LIST or LOCAL for a keyword, and drops what leads a name.
# Bytes that are not UTF-8 cannot be passed to ITK.
_NOT_IN_A_HEADER = re.compile(r"[%\ud800-\udfff]|^(\s|=|LIST|LOCAL)", re.IGNORECASE)
_HELD = {
    ".png": ("uint8", "uint16"),
    **dict.fromkeys((".tif", ".tiff"), ("uint8", "uint16", "int16")),
}
ENDINGS = {
    "nifti": NIFTI_GZ,
    "seg.nrrd": ".seg.nrrd",
    "dicom-seg": ".seg.dcm",
    "rtstruct": ".rtstruct.dcm",
    "ome.zarr": (OME_ZARR := ".ome.zarr"),
}
"""For each `format` that a user can ask for."""


def stem(case: Case) -> str:
    """The id as a file name: a leading dot, slashes and the like become %2E, %2F and so on."""
    name = _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", case.id)
    return f"%{ord(name[0]):02X}{name[1:]}" if WINDOWS and _DEVICE.match(name) else name


def label_path(case: Case, folder: Path, format: str | None = None, dtype: str = "uint8") -> Path:
    """`<id>` with the ending of `format`, or else that for the first image, if it holds `dtype`."""
    if format is not None:
        return folder / (stem(case) + ENDINGS[format])
    scan = case.images[0]
    ending = NIFTI_GZ if is_by_reader(case) or scan.is_dir() else prediction_ending(scan.name)
    if dtype not in _HELD.get(ending, (dtype,)):
        ending = NIFTI_GZ
    if _NOT_IN_A_HEADER.search(stem(case)):
        ending = DETACHED.get(ending, ending)
    return folder / (stem(case) + ending)


def probability_paths(case: Case, folder: Path) -> list[Path]:
    """The NIfTI file, and the NRRD for scans on which ITK would not lay that."""
    return [folder / "probabilities" / (stem(case) + ending) for ending in (NIFTI_GZ, ".nrrd")]


def folded(case: Case) -> str:
    """What ids have in common if some file system gives them one name."""
    return unicodedata.normalize("NFC", stem(case)).casefold()


class FolderRefused(DataError):
    """The fault is the folder's, so no further scan should be tried."""


@dataclass
class CaseRecord:
    """`files` gives each file's digest. `replaced` are those that a killed run may have left."""

    id: str
    scan: str
    source: str
    files: dict[str, str] = field(default_factory=dict)
    replaced: list[str] = field(default_factory=list)
    scores: dict[str, float] = field(default_factory=dict)


def find_prediction(case: Case, folder: Path) -> Path:
    """A case's prediction, in any format. Its own scan is none, and its label the last resort."""
    usual, endings = label_path(case, folder), (*PREDICTED, *ENDINGS.values())
    others = (folder / (stem(case) + ending) for ending in endings)
    paths = list(dict.fromkeys([usual, *others]))
    found = list(compress(paths, for_each(files.exists, paths, [folder])))
    for inputs in (label_files(case), case.images):
        found = [path for path in found if not is_an_input(path, (), inputs)] or found
    if not found:
        raise DataError(
            f"{usual} does not exist, in any format. Predict it, or take it off the list."
        )
    entry = read_record(record_path(case, folder)) if found[1:] else None
    if found[1:] and not (entry and all(entry.files.get(p.name) == file_digest(p) for p in found)):
        raise DataError(f"{found[0]} and {found[1].name} could each be its prediction. Keep one.")
    return found[0]


def record_path(case: Case, folder: Path) -> Path:
    name = xxhash.xxh3_128_hexdigest(ascii(folded(case)).encode())
    return folder / RECORD / f"{name}.json"


def read_records(folder: Path) -> dict[Path, CaseRecord]:
    paths = list((folder / RECORD).glob("*.json"))
    entries = zip(paths, for_each(read_record, paths, [folder]), strict=True)
    return {path: entry for path, entry in entries if entry}


def read_record(path: Path) -> CaseRecord | None:
    try:
        entry = CaseRecord(**read_json(path))
    except TypeError:
        return None
    return None if any(".." in name.split("/") or name[0] == "/" for name in entry.files) else entry


@files.downloading()
def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged. What it vouched for then counts as another's."""
    try:
        stored = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
    if stored.pop("version", VERSION) != VERSION:
        raise FolderRefused(f"{path} is of a newer format. Upgrade segloader.")
    return stored


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with files.drafted(path) as draft:
        draft.write_text(json.dumps({"version": VERSION, **content}))


@files.downloading()
def file_digest(path: Path) -> str | None:
    """Of a file's bytes, or those of all the files in an OME-Zarr. None if there is neither."""
    if path.name.endswith(OME_ZARR) and path.is_dir():
        is_group = (path / GROUP).exists() or (path / ".zgroup").exists()
        return zarr_digest(path) if is_group and not (path / MARKS).exists() else UNFINISHED
    kind: Any = xxhash.xxh3_128
    with suppress(OSError), open(path, "rb") as file:
        return hashlib.file_digest(file, kind).hexdigest()
    return None


def zarr_digest(folder: Path) -> str:
    """Without hidden files, and those that zarr has yet to move into place."""
    named = {path.relative_to(folder).as_posix(): path for path in folder.rglob("[!.]*")}
    names = sorted(name for name in named if name[0] != "." and not name.endswith(".partial"))

    def digest(name: str) -> str:
        path = named[name]
        return f"{name} {xxhash.xxh3_128_hexdigest(path.read_bytes())}" if path.is_file() else ""

    return xxhash.xxh3_128_hexdigest("".join(for_each(digest, names, [folder])).encode())
