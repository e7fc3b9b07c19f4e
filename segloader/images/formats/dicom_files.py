"""Opening a DICOM file, gzipped or not, and telling what it holds."""

import gzip
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal

import pydicom

from segloader.images.scan import MAX_VOXELS

LabelKind = Literal["seg", "rtstruct"]

_GZIP = b"\x1f\x8b\x08"
_LABEL_CLASSES: dict[str, LabelKind] = {
    "1.2.840.10008.5.1.4.1.1.66.4": "seg",
    "1.2.840.10008.5.1.4.1.1.66.7": "seg",  # a label map
    "1.2.840.10008.5.1.4.1.1.481.3": "rtstruct",
}
_MODALITY = 0x00080060


def head_of(path: Path) -> bytes:
    """A file's first 132 bytes, from inside it if it is gzipped."""
    with open(path, "rb") as file:
        head = file.read(132)
        if not _is_gzipped(head):
            return head
        file.seek(0)
        try:
            return gzip.GzipFile(fileobj=file).read(132)
        except (EOFError, gzip.BadGzipFile, zlib.error):
            return head


def _is_gzipped(head: bytes) -> bool:
    return head.startswith(_GZIP) and head[128:] != b"DICM"


def starts_as_dicom(head: bytes) -> bool:
    return head[128:] == b"DICM" or head[:2] in (b"\x02\0", b"\x08\0")  # old files: no preamble


def is_dicom_file(path: Path) -> bool:
    """Whether a file starts as DICOM does. False for what is missing or cannot be read."""
    try:
        return path.is_file() and starts_as_dicom(head_of(path))
    except OSError:
        return False


@contextmanager
def open_dicom(path: Path, max_voxels: int = MAX_VOXELS) -> Iterator[IO[bytes]]:
    """The file's bytes, unpacked if it is gzipped, for `pydicom.dcmread(file, force=True)`."""
    with open(path, "rb") as file:
        gzipped = _is_gzipped(file.read(132))
        file.seek(0)
        if not gzipped:
            yield file
            return
        with tempfile.NamedTemporaryFile() as unpacked:
            shutil.copyfileobj(gzip.GzipFile(fileobj=file), unpacked)
            unpacked.seek(0)
            yield unpacked


def kind_of(header: pydicom.Dataset) -> LabelKind | None:
    sop_class = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
    return _LABEL_CLASSES.get(str(sop_class))


def label_kind(path: Path) -> LabelKind | None:
    """Whether a file is a SEG or an RTSTRUCT, from the start of its header alone."""
    if not is_dicom_file(path):
        return None
    try:
        with open_dicom(path) as file:
            return kind_of(
                pydicom.filereader.read_partial(file, lambda tag, *_: tag > _MODALITY, force=True)
            )
    except Exception:  # whoever reads the file says what is wrong with it
        return None
