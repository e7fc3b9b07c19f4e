"""Opening a DICOM file, gzipped or not, and taking typed values from its header."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydicom
from pydicom import Dataset, Sequence
from pydicom.filereader import read_partial
from pydicom.multival import MultiValue

from segloader.errors import DataError
from segloader.images.scan import MAX_VOXELS, Source


class DamageError(ValueError):
    """What is wrong with a file. Without a detail, it has been cut short."""

    @property
    def cause(self) -> str:
        if not self.args:
            return "ends before its pixels do. Copy the file again."
        return f"is damaged ({str(self)[:200].rstrip('. ')}). Copy it again."


@contextmanager
def parsing() -> Iterator[None]:
    """Put this around a library's work on a file's bytes, where any type of error may come."""
    try:
        yield
    except (DamageError, DataError, MemoryError):
        raise
    except EOFError:
        raise DamageError from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise DamageError(" ".join(str(error).split()) or type(error).__name__) from error


def value(header: Dataset, name: str) -> Any:
    """None for a value that is absent or empty."""
    if name not in header:
        return None
    with parsing():
        found = header[name].value
    return None if isinstance(found, str | bytes) and not found.strip() else found


def hint(header: Dataset, name: str) -> str:
    """A value as text, or "" if it is absent or damaged: for what the voxels do not depend on."""
    try:
        found = value(header, name)
    except DamageError:
        return ""
    if isinstance(found, MultiValue | list):
        return "\\".join(map(str, found))
    return "" if found is None else str(found).strip()


def numbers(header: Dataset, name: str, count: int) -> np.ndarray | None:
    if (found := value(header, name)) is None:
        return None
    try:
        values = np.array(found, np.float64).reshape(count)
    except (TypeError, ValueError):
        wanted = "a number" if count == 1 else f"{count} numbers"
        raise DamageError(f"its {name} is not {wanted}") from None
    if not np.isfinite(values).all():
        raise DamageError(f"its {name} is not finite")
    return values


def whole(header: Dataset, name: str, default: int | None = None) -> int:
    """A count or a size. It must be there, unless it has a default."""
    found = value(header, name)
    if found is None and default is not None:
        return default
    if not isinstance(found, int) or found < 0:
        raise DamageError(f"its {name} is {'missing' if found is None else 'impossible'}")
    return int(found)


def items(header: Dataset, name: str) -> list[Dataset]:
    found = value(header, name)
    if found is not None and not isinstance(found, Sequence):
        raise DamageError(f"its {name} is not a sequence")
    return list(found or ())


LabelKind = Literal["seg", "rtstruct"]

_LABEL_CLASSES: dict[str, LabelKind] = {
    "1.2.840.10008.5.1.4.1.1.66.4": "seg",
    "1.2.840.10008.5.1.4.1.1.66.7": "seg",  # a label map
    "1.2.840.10008.5.1.4.1.1.481.3": "rtstruct",
}
_SOP_CLASS = 0x00080016
_HEADER = 1 << 28  # bytes that a gzipped file may hold besides its pixels
_IN_MEMORY = 1 << 24  # a larger gzipped file is unpacked as it is read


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


def starts_as_dicom(head: bytes) -> bool:
    return head[128:] == b"DICM" or head[:2] in (b"\x02\0", b"\x08\0")  # old files: no preamble


def is_dicom_file(path: Path) -> bool:
    """Whether a file starts as DICOM does. False for what is missing or cannot be read."""
    try:
        return path.is_file() and starts_as_dicom(head_of(path))
    except OSError:
        return False


def is_gzipped(path: Path) -> bool:
    with open(path, "rb") as file:
        return _is_gzipped(file.read(132))


def _is_gzipped(head: bytes) -> bool:
    return head.startswith(b"\x1f\x8b\x08") and head[128:] != b"DICM"


@contextmanager
def open_dicom(path: Path, max_voxels: int = MAX_VOXELS) -> Iterator[Any]:
    """The file's bytes, for `pydicom.dcmread(file, force=True)`.

    A gzipped file is unpacked, once it has passed its checksum and is seen to be no larger than
    `max_voxels` explains. Damage to it raises what `gzip` raises.
    """
    with _stream(path, max_voxels) as file:
        if not isinstance(file, gzip.GzipFile):
            yield file
        elif len(start := file.read(_IN_MEMORY)) < _IN_MEMORY:
            yield io.BytesIO(start)
        else:
            del start
            if file.seek(limit := 8 * max_voxels + _HEADER) == limit:
                raise DataError(
                    f"{path} unpacks to more than {max_voxels:,} voxels can fill. If that is its "
                    "true size, run gunzip on it."
                )
            file.seek(0)
            yield file


@contextmanager
def _stream(path: Path, max_voxels: int = MAX_VOXELS) -> Iterator[Any]:
    with open(path, "rb") as file:
        gzipped = _is_gzipped(file.read(132))
        file.seek(0)
        stream: Any = gzip.GzipFile(fileobj=file) if gzipped else file
        if _inflates_beyond(stream, 8 * max_voxels + _HEADER):
            raise DataError(
                f"{path} inflates to more than {max_voxels:,} voxels can fill. If that is its true "
                "size, save it uncompressed."
            )
        stream.seek(0)
        yield stream


def _inflates_beyond(file: Any, limit: int) -> bool:
    """pydicom would inflate a file of the deflated transfer syntax whole, however large."""
    head = file.read(1024)
    if pydicom.uid.DeflatedExplicitVRLittleEndian.encode() not in head:
        return False
    start = 132 * (head[128:132] == b"DICM") + 12  # past the length of the file's meta group
    file.seek(start + int.from_bytes(head[start - 4 : start], "little"))
    inflater, size = zlib.decompressobj(-15), 0
    with suppress(zlib.error):  # whoever reads the file says what is wrong with it
        while size <= limit and not inflater.eof:
            if not (data := inflater.unconsumed_tail or file.read(1 << 16)):
                break
            size += len(inflater.decompress(data, 1 << 22))
    return size > limit


def sop_class_of(header: pydicom.Dataset) -> str:
    return hint(header, "SOPClassUID") or hint(header.file_meta, "MediaStorageSOPClassUID")


def kind_of(header: pydicom.Dataset) -> LabelKind | None:
    return _LABEL_CLASSES.get(sop_class_of(header))


def label_kind(path: Path) -> LabelKind | None:
    """Whether a file is a SEG or an RTSTRUCT, from the start of its header alone."""
    if not is_dicom_file(path):
        return None
    try:
        with _stream(path) as file, parsing():
            header = read_partial(file, lambda tag, *_: not 0 < tag <= _SOP_CLASS, force=True)
    except (DamageError, OSError):  # whoever reads the file says what is wrong with it
        return None
    return kind_of(header)


def name_in(source: Source, path: Path) -> str:
    """What messages call one of a source's files."""
    return path.name if path == source.path else path.relative_to(source.path).as_posix()


def fault(source: Source, path: Path, cause: str) -> DataError:
    """The error for one of a source's files."""
    if path == source.path:
        return source.error(cause)
    return source.error(f"holds {name_in(source, path)}, which {cause}")
