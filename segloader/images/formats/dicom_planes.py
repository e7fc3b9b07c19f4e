"""Where each of a DICOM file's frames lies, and how its values are rescaled."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydicom import Dataset

from segloader.images.formats.dicom_fields import DamageError, hint, items, numbers, whole
from segloader.images.formats.dicom_files import sop_class_of
from segloader.images.scan import Frame

PER_FRAME, SHARED = "PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"

_SPACINGS = ("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing")
_UNASSIGNED = (  # what a converter from single slices could put in no functional group
    "UnassignedPerFrameConvertedAttributesSequence",
    "UnassignedSharedConvertedAttributesSequence",
)
# What tells a series' volumes apart: in a functional group, and in a classic slice.
_ENHANCED_MARKS = {
    "stacks": ("FrameContentSequence", "StackID"),
    "echoes": ("MREchoSequence", "EffectiveEchoTime"),
    "b-values": ("MRDiffusionSequence", "DiffusionBValue"),
    "time points": ("FrameContentSequence", "TemporalPositionIndex"),
    "kinds of image": ("MRImageFrameTypeSequence", "ComplexImageComponent"),
}
_CLASSIC_MARKS = {"echoes": "EchoTime", "time points": "TemporalPositionIdentifier"}
_FLAT, _TISSUE, _CENTIMETRES = "1", "1", "3"  # an ultrasound region's format, content and unit


@dataclass(frozen=True)
class Plane:
    frame: Frame
    shape: tuple[int, int, int]  # rows, columns, samples
    spacing: np.ndarray | None  # x, y
    axes: np.ndarray | None  # a row each for x and y
    position: np.ndarray | None
    thickness: float
    slope: float
    intercept: float
    has_table: bool
    marks: dict[str, str]


def is_enhanced(header: Dataset) -> bool:
    return PER_FRAME in header or SHARED in header


def planes_of(path: Path, header: Dataset, count: int) -> list[Plane]:
    """A plane for each of a file's `count` frames, in the order in which they are stored."""
    shape = whole(header, "Rows"), whole(header, "Columns"), whole(header, "SamplesPerPixel")
    uids = sop_class_of(header), hint(header, "SOPInstanceUID")
    if not is_enhanced(header):
        marks = {what: hint(header, name) for what, name in _CLASSIC_MARKS.items()}
        return [_plane(Frame(path, *uids), shape, _Places(header), marks)]
    shared, own = items(header, SHARED)[:1], items(header, PER_FRAME) or [Dataset()]
    if len(own) != count:
        raise DamageError(f"it has {count:,} frames, but describes {len(own):,}")
    planes = []
    for number, groups in enumerate(own, 1):
        places = _Places(header, [groups, *shared])
        marks = {
            what: hint(places.holder(*where), where[1]) for what, where in _ENHANCED_MARKS.items()
        }
        planes.append(_plane(Frame(path, *uids, number), shape, places, marks))
    return planes


class _Places:
    """Where a frame's values may stand: in its own groups, the shared ones, or the header."""

    def __init__(self, header: Dataset, groups: Iterable[Dataset] = ()) -> None:
        self._header, self._groups = header, list(groups)

    def holder(self, group: str, name: str) -> Dataset:
        for sequence in (group, *_UNASSIGNED):
            for groups in self._groups:
                for item in items(groups, sequence)[:1]:
                    if name in item:
                        return item
        return self._header

    def numbers(self, group: str, count: int, *names: str) -> np.ndarray | None:
        found = (numbers(self.holder(group, name), name, count) for name in names)
        return next((values for values in found if values is not None), None)


def _plane(
    frame: Frame, shape: tuple[int, int, int], places: _Places, marks: dict[str, str]
) -> Plane:
    measures, rescaling = "PixelMeasuresSequence", "PixelValueTransformationSequence"
    spacing = places.numbers(measures, 2, *_SPACINGS)
    if spacing is not None and spacing.min() <= 0:
        raise DamageError("its pixel spacing is not positive")
    axes = places.numbers("PlaneOrientationSequence", 6, "ImageOrientationPatient")
    if axes is not None and np.abs(np.linalg.norm(axes.reshape(2, 3), axis=1) - 1).max() > 0.01:
        raise DamageError("its orientation is not two unit vectors")
    slope = places.numbers(rescaling, 1, "RescaleSlope")
    if slope is not None and slope[0] == 0:
        raise DamageError("its rescale slope is 0")
    intercept = places.numbers(rescaling, 1, "RescaleIntercept")
    thickness = places.numbers(measures, 1, "SpacingBetweenSlices", "SliceThickness")
    return Plane(
        frame,
        shape,
        None if spacing is None else spacing[::-1],
        None if axes is None else axes.reshape(2, 3),
        places.numbers("PlanePositionSequence", 3, "ImagePositionPatient"),
        1.0 if thickness is None else abs(thickness[0]) or 1.0,
        1.0 if slope is None else float(slope[0]),
        0.0 if intercept is None else float(intercept[0]),
        bool(items(places.holder(rescaling, "ModalityLUTSequence"), "ModalityLUTSequence")),
        marks,
    )


def region_spacings(header: Dataset) -> list[np.ndarray]:
    """The different pixel sizes (x, y), in mm, of an ultrasound picture's views of the body.

    Traces against time, such as M-mode and spectral Doppler, are no such views.
    """
    views = [
        region
        for region in items(header, "SequenceOfUltrasoundRegions")
        if hint(region, "RegionSpatialFormat") in (_FLAT, "")
        and all(hint(region, f"PhysicalUnits{axis}Direction") == _CENTIMETRES for axis in "XY")
    ]
    found: list[np.ndarray] = []
    for region in [one for one in views if hint(one, "RegionDataType") == _TISSUE] or views:
        try:
            spacing = 10 * np.abs([float(hint(region, f"PhysicalDelta{axis}")) for axis in "XY"])
        except ValueError:
            continue
        is_new = not any(np.allclose(spacing, other, rtol=1e-3, atol=0) for other in found)
        if is_new and np.isfinite(spacing).all() and spacing.min() > 0:
            found.append(spacing)
    return found
