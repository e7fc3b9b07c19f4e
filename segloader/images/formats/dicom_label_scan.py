"""The scan that a DICOM label belongs to: where its slices lie, and whether it is the right one."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from pathlib import Path

import numpy as np
from pydicom.dataset import Dataset

from segloader.images.formats.dicom_label_header import Groups, Plane, damage_in, header_of, text
from segloader.images.scan import Scan, Series, Source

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

    def plane(self, z: int) -> Plane:
        """By the slice's own header, since a grid evens out small gaps and a slight tilt."""
        if self.frames:
            with damage_in(Source(self.frames[z].path)):
                if plane := self.groups(z).plane():
                    return plane
        affine = self.scan.grid.affine[2::-1]
        return Plane(affine @ [z, 0, 0, 1], affine[:, 1:3].T)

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
