"""Taking values from the header of a SEG or an RTSTRUCT."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom
from pydicom.charset import convert_encodings, default_encoding
from pydicom.dataelem import RawDataElement
from pydicom.dataset import Dataset

from segloader.images.formats.dicom import files
from segloader.images.formats.dicom.files import DamageError, open_dicom, parsing
from segloader.images.scan import Source

_UNDEFINED_LENGTH = 0xFFFFFFFF
_FARTHEST = 1e7  # mm


@contextmanager
def damage_in(source: Source) -> Iterator[None]:
    """Name the file in what is found wrong with it. Any other exception passes."""
    try:
        yield
    except DamageError as error:
        if not error.args or "No tag to read" in str(error):
            raise source.error("ends too early. Copy the file again.") from error
        raise source.damaged(error) from error


def whole_file(source: Source) -> Dataset:
    """pydicom accepts a file that was cut short, which here would lose structures in silence."""
    with parsing(), open_dicom(source.path, source.max_voxels) as file:
        header = pydicom.dcmread(file, force=True)
    for element in header.values():
        if not isinstance(element, RawDataElement):
            continue
        if len(element.value or b"") < element.length < _UNDEFINED_LENGTH:
            raise DamageError
    return header


def items(header: Dataset, *names: str) -> list[Dataset]:
    """The items of a sequence; with more names, those of the sequences inside them."""
    found = [header]
    for name in names:
        found = [item for parent in found for item in files.items(parent, name)]
    return found


def _unparsed(header: Dataset, name: str) -> bytes | None:
    element = header.get_item(name, keep_deferred=True)
    return element.value if isinstance(element, RawDataElement) else None


def text(header: Dataset, name: str) -> str:
    """Without pydicom's warnings of a value that is too long, as real files' often are."""
    if (raw := _unparsed(header, name)) is None or b"\x1b" in raw:  # which switches encodings
        return files.hint(header, name)
    raw, encodings = raw.strip(b" \0"), header.original_character_set
    encoding = convert_encodings(encodings or None)[0]
    if encoding == default_encoding:  # some programs write UTF-8 and do not say so
        with suppress(UnicodeDecodeError):
            return raw.decode()
    return raw.decode(encoding, "replace")


def numbers(header: Dataset, name: str, count: int | None = None) -> np.ndarray | None:
    """An attribute's numbers, or None if it is absent or empty."""
    raw = _unparsed(header, name)
    if raw is not None and pydicom.datadict.dictionary_VR(name) in ("DS", "IS"):
        value = raw.split(b"\\") if (raw := raw.strip(b" \0\\")) else None
    else:
        value = files.value(header, name)
    if value is None:
        return None
    try:
        found = np.array(value, np.float64).ravel()
    except (TypeError, ValueError):
        raise DamageError(f"its {name} is not a list of numbers") from None
    if count is not None and found.size != count:
        raise DamageError(f"its {name} has {found.size} numbers, not {count}")
    if not (np.abs(found) < (_FARTHEST if found.size > 1 else 2**31)).all():
        raise DamageError(f"its {name} is huge or not finite")
    return found


def whole(header: Dataset, name: str, default: int | None = None) -> int:
    if (found := numbers(header, name, 1)) is not None:
        return int(found[0])
    if default is None:
        raise DamageError(f"it lacks a {name}")
    return default


@dataclass(frozen=True, eq=False)
class FramePlane:
    """Where a frame's pixels lie, in DICOM's (x, y, z) and mm."""

    position: np.ndarray
    steps: np.ndarray  # (2, 3): to the next row, and to the next column

    @property
    def normal(self) -> np.ndarray:
        normal = np.cross(self.steps[1], self.steps[0])
        return normal / np.linalg.norm(normal)


class Groups:
    """A frame's attributes, from its own functional groups, the shared ones or the file."""

    def __init__(self, header: Dataset, groups: list[Dataset]) -> None:
        self._header, self._groups = header, groups

    @classmethod
    def of(cls, header: Dataset) -> "list[Groups]":
        """One for each frame that the file describes, or else one for the file."""
        shared = items(header, "SharedFunctionalGroupsSequence")
        own = items(header, "PerFrameFunctionalGroupsSequence")
        return [cls(header, [one, *shared]) for one in own] or [cls(header, shared)]

    def items(self, *names: str) -> list[Dataset]:
        return next((found for group in self._groups if (found := items(group, *names))), [])

    def numbers(self, group: str, name: str, count: int) -> np.ndarray | None:
        places = [item for one in self._groups for item in items(one, group)]
        found = (numbers(place, name, count) for place in [*places, self._header])
        return next((one for one in found if one is not None), None)

    def plane(self) -> FramePlane | None:
        position = self.numbers("PlanePositionSequence", "ImagePositionPatient", 3)
        axes = self.numbers("PlaneOrientationSequence", "ImageOrientationPatient", 6)
        spacing = self.numbers("PixelMeasuresSequence", "PixelSpacing", 2)
        if position is None or axes is None or spacing is None:
            return None
        axes = axes.reshape(2, 3)[::-1]
        if np.abs(axes @ axes.T - np.eye(2)).max() > 0.05:
            raise DamageError("its orientation is not two unit vectors at a right angle")
        if spacing.min() < 1e-9:
            raise DamageError("its pixel spacing is not positive")
        return FramePlane(position, axes * spacing[:, None])


def header_of(path: Path) -> Dataset:
    with parsing(), open_dicom(path) as file:
        return pydicom.dcmread(file, stop_before_pixels=True, force=True)
