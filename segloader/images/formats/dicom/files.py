"""Opening a DICOM file, gzipped or not, and taking typed values from its header.

pydicom parses a value when it is first used, and damage can give it any type. These functions
turn that into a `DamageError`. Text and decimals come straight from the file's bytes: a label has
millions of them, and pydicom warns of the overlong values that real files often have.
"""

import gzip
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, Sequence, uid
from pydicom.charset import convert_encodings, default_encoding
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.filereader import read_partial
from pydicom.multival import MultiValue
from pydicom.valuerep import STR_VR

from segloader.errors import DataError
from segloader.images.scan import MAX_VOXELS, DamageError, Source, parsing
from segloader.images.voxel_blocks import Unpacked, encoding_of, head_of

PER_FRAME, SHARED = "PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"
UNDEFINED_LENGTH = 0xFFFFFFFF

_UNASSIGNED = (  # what a converter from single slices could put in no functional group
    "UnassignedPerFrameConvertedAttributesSequence",
    "UnassignedSharedConvertedAttributesSequence",
)
_LABEL_CLASSES = {
    "1.2.840.10008.5.1.4.1.1.66.4": "seg",
    "1.2.840.10008.5.1.4.1.1.66.7": "seg",  # a label map
    "1.2.840.10008.5.1.4.1.1.481.3": "rtstruct",
}
_SOP_CLASS = 0x00080016
_FARTHEST = 1e7  # mm
_HEADER = 1 << 28  # bytes that a compressed file may hold besides its pixels
_IN_MEMORY = 1 << 24  # a larger gzipped file is unpacked as it is read


def is_dicom_file(path: Path) -> bool:
    """Whether a file starts as DICOM does. False for what is missing or cannot be read."""
    try:
        head = head_of(path, 132) if path.is_file() else b""
    except (OSError, DamageError):
        return False
    return head[128:] == b"DICM" or head[:2] in (b"\x02\0", b"\x08\0")  # old files: no preamble


@contextmanager
def open_dicom(path: Path, max_voxels: int = MAX_VOXELS) -> Iterator[Any]:
    """The file's bytes, for `read_header`.

    A gzipped file is unpacked, once it has passed its checksum and is seen to be no larger than
    `max_voxels` explains. Damage to it raises what `gzip` raises.
    """
    limit = 8 * max_voxels + _HEADER
    with path.open("rb") as raw:
        file: Any = gzip.GzipFile(fileobj=raw) if encoding_of(path) == "gzip" else raw
        overlong = False
        if file is not raw and len(start := file.read(_IN_MEMORY)) < _IN_MEMORY:
            file = io.BytesIO(start)
        elif file is not raw:
            overlong = file.seek(limit) == limit
        if overlong or _inflates_beyond(file, limit):
            raise DataError(
                f"{path} unpacks to more than {max_voxels:,} voxels can fill. If that is its "
                "true size, save it uncompressed."
            )
        file.seek(0)
        yield file


def _inflates_beyond(file: Any, limit: int) -> bool:
    """pydicom would inflate a file of the deflated transfer syntax whole, however large."""
    file.seek(0)
    if uid.DeflatedExplicitVRLittleEndian.encode() not in (head := file.read(1024)):
        return False
    start = 132 * (head[128:132] == b"DICM") + 12  # past the length of the file's meta group
    start += int.from_bytes(head[start - 4 : start], "little")
    return Unpacked(file, start, "deflate").skip(limit + 1) > limit


def read_header(file: Any, defer_size: int | None = 1024) -> Dataset:
    """A run of zeros ends the header, where pydicom would parse it eight bytes at a time."""
    return read_partial(file, lambda tag, *_: tag == 0, defer_size, force=True)


def header_of(path: Path, last_tag: int = 0x7FDFFFFF) -> Dataset:
    """A file's header, by default up to its pixels."""
    with parsing(), open_dicom(path) as file:
        return read_partial(file, lambda tag, *_: not 0 < tag <= last_tag, force=True)


def whole_file(path: Path, max_voxels: int) -> Dataset:
    """pydicom accepts a file that was cut short, which would lose a label's structures."""
    with parsing(), open_dicom(path, max_voxels) as file:
        header = read_header(file, defer_size=None)
    raw = (element for element in header.values() if isinstance(element, RawDataElement))
    if any(len(one.value or b"") < one.length < UNDEFINED_LENGTH for one in raw):
        raise DamageError
    return header


def sop_class_of(header: Dataset) -> str:
    return text(header, "SOPClassUID") or text(header.file_meta, "MediaStorageSOPClassUID")


def kind_of(header: Dataset) -> str | None:
    """Whether a header is that of a "seg", an "rtstruct" or neither."""
    return _LABEL_CLASSES.get(sop_class_of(header))


def label_kind(path: Path) -> str | None:
    """As `kind_of`, from the start of a file alone."""
    try:
        return kind_of(header_of(path, _SOP_CLASS)) if is_dicom_file(path) else None
    except (DamageError, OSError):  # whoever reads the file says what is wrong with it
        return None


def name_in(source: Source, path: Path) -> str:
    """What messages call one of a source's files."""
    return path.name if path == source.path else path.relative_to(source.path).as_posix()


def fault(source: Source, path: Path, cause: str) -> DataError:
    """The error for one of a source's files."""
    if path == source.path:
        return source.error(cause)
    return source.error(f"holds {name_in(source, path)}, which {cause}")


def value(header: Dataset, name: str) -> Any:
    """None for a value that is absent or empty."""
    if name not in header:
        return None
    with parsing():
        found = header[name].value
    return None if isinstance(found, str) and not found.strip() else found


def _unparsed_text(header: Dataset, name: str) -> bytes | None:
    element = header.get_item(name, keep_deferred=True)
    is_raw = isinstance(element, RawDataElement) and dictionary_VR(name) in STR_VR
    return element.value if is_raw else None


def text(header: Dataset, name: str) -> str:
    """A value as text, or "" if it is absent or damaged."""
    try:
        if (raw := _unparsed_text(header, name)) is None or b"\x1b" in raw:  # switches encodings
            found = value(header, name)
            parts = found if isinstance(found, MultiValue | list) else [found]
            return "" if found is None else "\\".join(map(str, parts)).strip()
        raw = raw.strip(b" \0")
        with parsing():
            encoding = convert_encodings(header.original_character_set or None)[0]
    except DamageError:
        return ""
    if encoding == default_encoding:  # some programs write UTF-8 and do not say so
        with suppress(UnicodeDecodeError):
            return raw.decode()
    return raw.decode(encoding, "replace")


def numbers(header: Dataset, name: str, count: int | None = None) -> np.ndarray | None:
    """An attribute's numbers, or None if it is absent or empty."""
    if (raw := _unparsed_text(header, name)) is not None:
        stored = raw.split(b"\\") if (raw := raw.strip(b" \0\\")) else None
    else:
        stored = value(header, name)
    if stored is None:
        return None
    try:
        found = np.array(stored, np.float64).ravel()
    except (TypeError, ValueError):
        raise DamageError(f"its {name} is not a list of numbers") from None
    if count is not None and found.size != count:
        raise DamageError(f"its {name} has {found.size} numbers, not {count}")
    if not (np.abs(found) < (_FARTHEST if found.size > 1 else 1e15)).all():
        raise DamageError(f"its {name} is huge or not finite")
    return found


def whole(header: Dataset, name: str, default: int | None = None) -> int:
    """A whole number. It must be there, unless it has a default."""
    if (found := numbers(header, name, 1)) is not None:
        return int(found[0])
    if default is None:
        raise DamageError(f"it lacks {name}")
    return default


def items(header: Dataset, *names: str) -> list[Dataset]:
    """The items of a sequence; with more names, those of the sequences inside them."""
    found = [header]
    for name in names:
        sequences = [one for parent in found if (one := value(parent, name)) is not None]
        if not all(isinstance(one, Sequence) for one in sequences):
            raise DamageError(f"its {name} is not a sequence")
        found = [item for sequence in sequences for item in sequence]
    return found


class FrameTags:
    """A frame's attributes, from its own functional groups, the shared ones or the header."""

    def __init__(self, header: Dataset, groups: list[Dataset]) -> None:
        self._header, self._groups = header, groups

    @classmethod
    def of(cls, header: Dataset) -> "list[FrameTags]":
        """One for each of the file's frames."""
        shared, count = items(header, SHARED)[:1], whole(header, "NumberOfFrames", 1) or 1
        found = [cls(header, [own, *shared]) for own in items(header, PER_FRAME)]
        if max(len(found), 1) != count:
            raise DamageError(f"it has {count:,} frames, but describes {len(found):,}")
        return found or [cls(header, shared)]

    def items(self, *names: str) -> list[Dataset]:
        return next((found for group in self._groups if (found := items(group, *names))), [])

    def holder(self, group: str, name: str) -> Dataset:
        """Where `name` stands, which an enhanced file keeps in the sequence `group`."""
        found = (i for key in (group, *_UNASSIGNED) for g in self._groups for i in items(g, key))
        return next((item for item in found if name in item), self._header)

    def numbers(self, group: str, count: int, *names: str) -> np.ndarray | None:
        """The numbers of the first of `names` that has any."""
        found = (numbers(self.holder(group, name), name, count) for name in names)
        return next((values for values in found if values is not None), None)

    def number(self, group: str, *names: str, default: float = 0.0) -> float:
        return default if (found := self.numbers(group, 1, *names)) is None else float(found[0])

    def position(self) -> np.ndarray | None:
        return self.numbers("PlanePositionSequence", 3, "ImagePositionPatient")

    def axes(self) -> np.ndarray | None:
        """The unit vectors to the next row and to the next column, in DICOM's (x, y, z)."""
        if (axes := self.numbers("PlaneOrientationSequence", 6, "ImageOrientationPatient")) is None:
            return None
        axes = axes.reshape(2, 3)[::-1]
        if np.abs(axes @ axes.T - np.eye(2)).max() > 0.03:
            raise DamageError("its orientation is not two unit vectors at a right angle")
        return axes

    def spacing(self) -> np.ndarray | None:
        """The millimetres between rows and between columns."""
        names = "PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing"
        spacing = self.numbers("PixelMeasuresSequence", 2, *names)
        if spacing is not None and spacing.min() < 1e-9:
            raise DamageError("its pixel spacing is not positive")
        return spacing
