"""What SEG and RTSTRUCT share: the scan that they belong to, their layers and their colours."""

import colorsys
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from pathlib import Path

import numpy as np
from pydicom.dataset import Dataset

from segloader.images.formats.dicom.label_header import (
    FramePlane,
    Groups,
    damage_in,
    header_of,
    text,
)
from segloader.images.grid import Grid
from segloader.images.scan import Colour, Scan, Segment, Series, Source

NEARLY = 0.3  # voxels by which a label may miss its scan's: the nearest is still the same one
ROUNDING = 0.05


class Slices:
    """The headers of a scan's slices, each read when it is first needed."""

    def __init__(self, scan: Scan) -> None:
        self.scan = scan
        self.frames = scan.series.frames if scan.series else ()
        self._files: dict[Path, tuple[Dataset, list[Groups]]] = {}

    def _file(self, z: int) -> tuple[Dataset, list[Groups]]:
        path = self.frames[z].path
        if path not in self._files:
            with damage_in(Source(path)):
                self._files[path] = (header := header_of(path)), Groups.of(header)
        return self._files[path]

    def header(self, z: int) -> Dataset:
        return self._file(z)[0]

    def groups(self, z: int) -> Groups:
        return self._file(z)[1][(self.frames[z].number or 1) - 1]

    def plane(self, z: int) -> FramePlane:
        """By the slice's own header, since a grid evens out small gaps and a slight tilt."""
        if self.frames:
            with damage_in(Source(self.frames[z].path)):
                if plane := self.groups(z).plane():
                    return plane
        affine = self.scan.grid.affine[2::-1]
        return FramePlane(affine @ [z, 0, 0, 1], affine[:, 1:3].T)

    @cached_property
    def affine(self) -> np.ndarray:
        """The 3×4 map from an index (z, y, x, 1) to DICOM's (x, y, z)."""
        first, last = self.plane(0), self.scan.grid.shape[0] - 1
        step = self.scan.grid.affine[2::-1, 0]
        if last:
            step = (self.plane(last).position - first.position) / last
        return np.column_stack([step, *first.steps, first.position])

    def converted_from(self) -> set[str]:
        """The UIDs of the single slices that a multi-frame file was made of."""
        found: set[str] = set()
        if self.frames[0].number is not None:
            with damage_in(Source(self.frames[0].path)):
                for z in range(len(self.frames)):
                    sources = self.groups(z).items("ConversionSourceAttributesSequence")
                    found |= uids(sources, "ReferencedSOPInstanceUID")
        return found


def uids(headers: list[Dataset], name: str) -> set[str]:
    return {text(header, name) for header in headers} - {""}


@dataclass(frozen=True)
class References:
    """The UIDs by which a label names what it was drawn on."""

    series: set[str]
    instances: set[str]
    frames_of_reference: set[str]


class Drawn(Enum):
    ON_IT = auto()
    BESIDE_IT = auto()  # on another series in the same frame of reference
    UNKNOWN = auto()  # one of the two has no UIDs, so only their geometry can tell


def where_drawn(source: Source, named: References, slices: Slices) -> Drawn:
    """Refuse a label that was drawn on another series, unless it may be carried over."""
    series = slices.scan.series
    if series is None:
        return Drawn.UNKNOWN
    shared = series.frame_of_reference in named.frames_of_reference
    apart = not shared and named.frames_of_reference and series.frame_of_reference
    if named.series and series.uid:
        theirs, ours = named.series, {series.uid}
    else:
        theirs, ours = named.instances, {frame.sop_instance for frame in series.frames} - {""}
    if theirs & ours or named.instances & slices.converted_from():
        if apart:
            source.doubt(
                f"names the series of {source.onto_name}, but another frame of reference. "
                "Check that it lies where it should."
            )
        return Drawn.ON_IT
    if not (theirs and ours) and not apart:
        return Drawn.UNKNOWN
    if shared and source.resample:
        return Drawn.BESIDE_IT
    way_out = (
        "The two share a frame of reference, as the PET and CT of one visit do: if the patient "
        "lay still between them, pass resample=True."
        if shared
        else "If it is the same scan under new UIDs, list a NIfTI copy of the scan instead, "
        'from write_image(read_image(series), "scan.nii.gz").'
    )
    raise source.error(
        f"was drawn on another series ({_theirs(named)}) than {source.onto_name} "
        f"({_ours(series, named, slices)}). List the series that it was drawn on. {way_out}"
    )


def _theirs(named: References) -> str:
    if named.series:
        return ", ".join(sorted(named.series)[:3])
    if named.instances:
        return f"the one with the image {min(named.instances)}"
    return f"in the frame of reference {min(named.frames_of_reference)}"


def _ours(series: Series, named: References, slices: Slices) -> str:
    title = text(slices.header(0), "SeriesDescription")
    parts = [title and f'"{title}"', series.uid]
    if not (named.series or named.instances):
        parts.append(f"in {series.frame_of_reference}")
    return ", ".join(filter(None, parts)) or "which has no UID"


Box = tuple[slice, ...]
Piece = tuple[Box, np.ndarray]  # a part of the grid, and which of its voxels are in a structure


def cut(corner: Iterable[int], block: np.ndarray, shape: tuple[int, ...]) -> Piece | None:
    """The part of a block that lies within a grid, when its first voxel is at `corner`."""
    box, kept = [], []
    for start, length, size in zip(corner, block.shape, shape, strict=True):
        low, high = max(start, 0), min(start + length, size)
        if low >= high:
            return None
        box.append(slice(low, high))
        kept.append(slice(low - start, high - start))
    return tuple(box), block[tuple(kept)]


def renumbered(source: Source, segments: list[Segment]) -> list[Segment]:
    """Some programs count from 0, which here is the background."""
    result, highest = [], max([0, *(segment.value for segment in segments)])
    for segment in segments:
        if segment.value < 1:
            highest += 1
            source.doubt(
                f"gives {title(segment)} the number {segment.value}, which is read as {highest} "
                "because 0 is the background. With class_names, its name decides its class."
            )
            segment = replace(segment, value=highest)
        result.append(segment)
    return result


def title(segment: Segment) -> str:
    return f'"{segment.name}"' if segment.name else f"structure {segment.value}"


def titles(segments: list[Segment]) -> str:
    more = f" and {len(segments) - 4} more" if len(segments) > 4 else ""
    return ", ".join(map(title, segments[:4])) + more


class Layers:
    """Each structure goes into the first layer in which all its voxels are free."""

    def __init__(self, source: Source, grid: Grid, segments: list[Segment]) -> None:
        self._source, self._grid = source, grid
        self._dtype = np.min_scalar_type(max([1, *(segment.value for segment in segments)]))
        self._layers: list[np.ndarray] = []
        self._segments: list[Segment] = []
        self._grow()

    def _grow(self) -> None:
        z, y, x = self._grid.shape
        self._source.check_size((len(self._layers) + 1) * z * y * x)
        self._layers.append(np.zeros((z, y, x), self._dtype))

    def add(self, segment: Segment, pieces: list[Piece]) -> None:
        index = 0
        while any(self._layers[index][box].any(where=mask) for box, mask in pieces):
            if (index := index + 1) == len(self._layers):
                self._grow()
        for box, mask in pieces:
            np.copyto(self._layers[index][box], segment.value, where=mask)
        self._segments.append(replace(segment, layer=index))

    def scan(self) -> Scan:
        if len(self._layers) == 1:
            return Scan(self._layers[0][None], self._grid, segments=tuple(self._segments))
        voxels = np.zeros((len(self._layers), *self._grid.shape), self._dtype)
        for layer in voxels[::-1]:  # each is freed once copied, and empty slices take no memory
            for z, plane in enumerate(self._layers.pop()):
                if plane.any():
                    layer[z] = plane
        return Scan(voxels, self._grid, segments=tuple(self._segments))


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
_GOLDEN = (5**0.5 - 1) / 2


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


def completed(colours: Sequence[Colour | None]) -> list[Colour]:
    """The colours, with one that no other has in place of each None."""
    taken = set(colours)

    def unused() -> Colour:
        while (colour := _nth(next(counter))) in taken:
            pass
        taken.add(colour)
        return colour

    counter = itertools.count()
    return [colour or unused() for colour in colours]


def _nth(n: int) -> Colour:
    """Steps of irrational size keep neighbours far apart, and never come round again."""
    saturation, value = 0.9 - 0.5 * (n * 2**0.5 % 1), 1 - 0.4 * (n * 3**0.5 % 1)
    return from_rgb(255 * np.array(colorsys.hsv_to_rgb(n * _GOLDEN % 1, saturation, value)))
