"""Taking values from the header of a SEG or an RTSTRUCT, and from its scan's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom.dataelem import RawDataElement
from pydicom.dataset import Dataset

from segloader.errors import DataError
from segloader.images.formats.dicom_files import open_dicom
from segloader.images.scan import Source

_UNDEFINED_LENGTH = 0xFFFFFFFF
_FARTHEST = 1e7  # mm


@contextmanager
def parsing(source: Source) -> Iterator[None]:
    """Within this block, and nowhere else, an exception means that the file is damaged."""
    try:
        yield
    except (DataError, MemoryError):
        raise
    except Exception as error:  # pydicom raises all kinds, and only when a value is asked for
        if isinstance(error, OSError) and error.errno:
            raise
        if isinstance(error, EOFError) or "No tag to read" in str(error):
            raise source.error("ends too early. Copy the file again.") from error
        raise source.damaged(error) from error


def whole_file(source: Source) -> Dataset:
    """pydicom accepts a file that was cut short, which here would lose structures in silence."""
    with open_dicom(source.path, source.max_voxels) as file:
        header = pydicom.dcmread(file, force=True)
    for element in header.elements():
        cut = isinstance(element, RawDataElement) and len(element.value or b"") < element.length
        if cut and element.length != _UNDEFINED_LENGTH:
            raise EOFError
    return header


def items(header: Dataset, *names: str) -> list[Dataset]:
    """The items of a sequence; with more names, those of the sequences inside them."""
    found = [header]
    for name in names:
        found = [item for parent in found for item in parent.get(name) or ()]
    return found


def text(header: Dataset, name: str) -> str:
    value = header.get(name)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        value = "\\".join(map(str, value))
    return "" if value is None else str(value).strip(" \0")


def numbers(header: Dataset, name: str, count: int | None = None) -> np.ndarray | None:
    """An attribute's numbers, or None if it is absent or empty."""
    if name not in header:
        return None
    value: Any = header.get_item(name).value
    if isinstance(value, bytes) and pydicom.datadict.dictionary_VR(name) in ("DS", "IS"):
        value = value.strip(b" \0\\")  # many times faster than an object for each number
        value = value.split(b"\\") if value else None
    else:
        value = header.get(name)
    if value is None or value == "":
        return None
    try:
        found = np.array(value, np.float64).ravel()
    except ValueError:
        raise ValueError(f"its {name} is not a list of numbers") from None
    if count is not None and found.size != count:
        raise ValueError(f"its {name} has {found.size} numbers, not {count}")
    if not (np.abs(found) < (_FARTHEST if found.size > 1 else 2**31)).all():
        raise ValueError(f"its {name} is huge or not finite")
    return found


def whole(header: Dataset, name: str, default: int | None = None) -> int:
    if (found := numbers(header, name, 1)) is not None:
        return int(found[0])
    if default is None:
        raise ValueError(f"it lacks a {name}")
    return default


@dataclass(frozen=True, eq=False)
class Plane:
    """Where a frame's pixels lie, in DICOM's (x, y, z) and mm."""

    position: np.ndarray
    steps: np.ndarray  # (2, 3): to the next row, and to the next column

    @property
    def normal(self) -> np.ndarray:
        normal = np.cross(self.steps[1], self.steps[0])
        return normal / np.linalg.norm(normal)


class Groups:
    """A frame's attributes, from its own functional groups, the shared ones or the file."""

    def __init__(self, header: Dataset, index: int = 0) -> None:
        own = header.get("PerFrameFunctionalGroupsSequence") or ()
        self._groups = [*own[index : index + 1], *items(header, "SharedFunctionalGroupsSequence")]
        self._header = header

    def items(self, *names: str) -> list[Dataset]:
        return next((found for group in self._groups if (found := items(group, *names))), [])

    def numbers(self, group: str, name: str, count: int) -> np.ndarray | None:
        places = [item for one in self._groups for item in items(one, group)]
        found = (numbers(place, name, count) for place in [*places, self._header])
        return next((one for one in found if one is not None), None)

    def plane(self) -> Plane | None:
        position = self.numbers("PlanePositionSequence", "ImagePositionPatient", 3)
        axes = self.numbers("PlaneOrientationSequence", "ImageOrientationPatient", 6)
        spacing = self.numbers("PixelMeasuresSequence", "PixelSpacing", 2)
        if position is None or axes is None or spacing is None:
            return None
        axes = axes.reshape(2, 3)[::-1]
        if np.abs(axes @ axes.T - np.eye(2)).max() > 0.05:
            raise ValueError("its orientation is not two unit vectors at a right angle")
        if spacing.min() < 1e-9:
            raise ValueError("its pixel spacing is not positive")
        return Plane(position, axes * spacing[:, None])


def header_of(path: Path) -> Dataset:
    with open_dicom(path) as file:
        return pydicom.dcmread(file, stop_before_pixels=True, force=True)
