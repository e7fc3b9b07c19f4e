"""What SEG and RTSTRUCT share: the scan that a label belongs to, and its structures' numbers."""

import re
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np
from pydicom import Dataset

from segloader._core.checks import some
from segloader.images.formats.dicom.files import text
from segloader.images.scan import Colour, DamageError, Scan, Segment, Source

_LONGEST_NAME = 64  # bytes
_NEW_UIDS = (
    "If it is the same scan under new UIDs, list a NIfTI copy of the scan instead, "
    'from write_image(read_image(series), "scan.nii.gz").'
)
_SAME_VISIT = (
    "The two share a frame of reference, as the PET and CT of one visit do: if the patient "
    "lay still between them, pass resample=True."
)
# From linear sRGB to XYZ as shares of the white. That is D65, as in dcmqi and 3D Slicer.
_XYZ = np.array(
    [
        [0.4124564, 0.3575761, 0.1804375],
        [0.2126729, 0.7151522, 0.0721750],
        [0.0193339, 0.1191920, 0.9503041],
    ]
)
_XYZ /= _XYZ.sum(axis=1, keepdims=True)
_LAB = np.array([[0, 116, 0], [500, -500, 0], [0, 200, -200]])
_OFFSET = np.array([-16, 128, 128])
_SCALE = 65535 / np.array([100, 255, 255])
_KNEE = 6 / 29


def slice_affine(scan: Scan) -> np.ndarray:
    """The 3×4 map from an index (z, y, x, 1) to DICOM's (x, y, z).

    It comes from the slices' own headers if there are any, since a grid evens out a slight tilt.
    """
    affine = scan.grid.affine[2::-1]
    if scan.series is None or scan.series.steps is None:
        return affine
    first, last = (np.array(scan.series.frames[z].position) for z in (0, -1))
    count = len(scan.series.frames) - 1
    step = (last - first) / count if count else affine[:, 0]
    return np.column_stack([step, *scan.series.steps, first])


def uids(headers: list[Dataset], name: str) -> set[str]:
    return {text(header, name) for header in headers} - {""}


@dataclass(frozen=True)
class References:
    """What a label says that it was drawn on."""

    patient: str
    series: set[str]
    instances: set[str]
    frames_of_reference: set[str]


class Drawn(Enum):
    ON_IT = auto()
    BESIDE_IT = auto()  # on another series in the same frame of reference
    UNKNOWN = auto()  # one of the two has no UIDs, so only their geometry can tell


def where_drawn(source: Source, named: References) -> Drawn:
    """Refuse a label that was drawn on another series, unless it may be carried over."""
    if source.onto is None or (series := source.onto.series) is None:
        return Drawn.UNKNOWN
    shared = series.frame_of_reference in named.frames_of_reference
    apart = not shared and named.frames_of_reference and series.frame_of_reference
    if named.series and series.uid:
        theirs, ours = named.series, {series.uid}
    else:
        theirs, ours = named.instances, {frame.sop_instance for frame in series.frames} - {""}
    if theirs & ours or named.instances & {frame.converted_from for frame in series.frames}:
        if apart:
            raise source.error(
                f"names the series of {source.onto_name}, but another frame of reference, so its "
                f"positions may mean nothing there. {_NEW_UIDS}"
            )
        return Drawn.ON_IT
    if named.patient and series.patient and named.patient != series.patient:
        raise source.error(
            f"is of another patient than {source.onto_name}, by their PatientID. List the series "
            f"that it was drawn on. {_NEW_UIDS}"
        )
    if not (theirs and ours) and not apart:
        return Drawn.UNKNOWN
    if shared and source.resample:
        return Drawn.BESIDE_IT
    drawn_on = ", ".join(sorted(theirs or named.frames_of_reference)[:3])
    own = series.uid if theirs else series.frame_of_reference
    raise source.error(
        f"was drawn on another series ({drawn_on}) than {source.onto_name} "
        f'("{series.description}", {own}). List the series that it was drawn on. '
        f"{_SAME_VISIT if shared else _NEW_UIDS}"
    )


def renumbered(source: Source, segments: list[Segment]) -> list[Segment]:
    """Some programs count from 0, which here is the background."""
    result, highest = [], max([0, *(segment.value for segment in segments)])
    if highest >= 2**31:
        raise DamageError(f"it has a structure with the number {highest}")
    for segment in segments:
        if segment.value < 1:
            highest += 1
            source.warn(
                f"gives {titles([segment])} the number {segment.value}, which is read as "
                f"{highest} because 0 is the background. With class_names, its name decides."
            )
            segment = replace(segment, value=highest)
        result.append(segment)
    return result


def titles(segments: list[Segment]) -> str:
    return some((f'"{s.name}"' if s.name else f"structure {s.value}" for s in segments), 4)


def short_name(name: str, number: int) -> str:
    """The name if DICOM can hold it. Otherwise a form of it that its number keeps distinct."""
    plain = re.sub(r"[\0-\x1f\x7f]", " ", name.replace("\\", "/")).strip().encode()
    if plain == name.encode() and len(plain) <= _LONGEST_NAME:
        return name
    if len(plain) > (room := _LONGEST_NAME - len(f" #{number}")):
        plain = plain[: room - 23] + b"..." + plain[-20:]
    return f"{plain.decode(errors='ignore')} #{number}"


def full_name(short: str, description: str, number: int) -> str:
    """A name that had to be shortened stands whole in its structure's description."""
    return description if description and short_name(description, number) == short else short


def to_cielab(colour: Colour) -> list[int]:
    """The three 16-bit numbers that a SEG stores."""
    rgb = np.divide(colour, 255)
    xyz = _XYZ @ np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    root = np.where(xyz > _KNEE**3, np.cbrt(xyz), xyz / (3 * _KNEE**2) + 4 / 29)
    return np.rint((_LAB @ root + _OFFSET) * _SCALE).clip(0, 65535).astype(int).tolist()


def from_cielab(stored: np.ndarray) -> Colour:
    root = np.linalg.solve(_LAB, stored.clip(0, 65535) / _SCALE - _OFFSET)
    xyz = np.where(root > _KNEE, root**3, 3 * _KNEE**2 * (root - 4 / 29))
    linear = np.linalg.solve(_XYZ, xyz).clip(0, 1)
    rgb = np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
    return from_rgb(255 * rgb)


def from_rgb(stored: np.ndarray) -> Colour:
    red, green, blue = (round(part) for part in stored.clip(0, 255).tolist())
    return red, green, blue
