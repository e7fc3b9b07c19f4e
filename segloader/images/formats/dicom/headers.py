"""What one DICOM file is, where its frames lie, and how their values are rescaled."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydicom import Dataset
from pydicom.filereader import read_partial
from pydicom.pixels.utils import get_expected_length
from pydicom.uid import UID, DeflatedExplicitVRLittleEndian

from segloader.images.formats.dicom.files import (
    DamageError,
    hint,
    items,
    kind_of,
    numbers,
    open_dicom,
    parsing,
    sop_class_of,
    whole,
)
from segloader.images.geometry import sizes
from segloader.images.scan import Frame, Source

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


Role = Literal["image", "scout", "screenshot", "report", "label", "other"]

CONVERT = "Convert it to NIfTI, with dcm2niix for instance."
_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_UNDEFINED_LENGTH = 0xFFFFFFFF


@dataclass
class DicomFile:
    """`fault` says why the file cannot be read, which matters only if its series is wanted."""

    path: Path
    role: Role = "image"
    series: str = ""
    description: str = ""
    number: str = ""
    frame_of_reference: str = ""
    patient: str = ""
    modality: str = ""
    syntax: str = ""
    frames: int = 1
    planes: list[Plane] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    fault: str | None = None
    is_damaged: bool = False
    calibrated: bool = False


def describe(source: Source, path: Path) -> DicomFile:
    found = DicomFile(path)
    try:
        with ExitStack() as stack:
            with parsing():
                file = stack.enter_context(open_dicom(path, source.max_voxels))
                header = read_header(file)
            _fill(source, found, header, file)
    except DamageError as damage:
        found.fault, found.is_damaged = damage.cause, True
    return found


def read_header(file: Any, defer_size: int | None = 1024) -> Dataset:
    """A run of zeros ends the header, where pydicom would parse it eight bytes at a time."""
    return read_partial(file, lambda tag, *_: tag == 0, defer_size, force=True)


def _fill(source: Source, found: DicomFile, header: Dataset, file: Any) -> None:
    found.series = hint(header, "SeriesInstanceUID")
    found.description = hint(header, "SeriesDescription")
    found.number = hint(header, "SeriesNumber")
    found.role = _role(header, in_folder=found.path != source.path)
    if found.role in ("label", "report", "other"):
        return
    found.frame_of_reference = hint(header, "FrameOfReferenceUID")
    found.patient, found.modality = hint(header, "PatientID"), hint(header, "Modality")
    found.syntax = hint(header.file_meta, "TransferSyntaxUID")
    found.frames = whole(header, "NumberOfFrames", 1) or 1
    if "MOSAIC" in hint(header, "ImageType").split("\\"):
        found.fault = f"is a Siemens mosaic of many slices. {CONVERT}"
        return
    if found.frames == 1 or PER_FRAME in header:
        _check_whole(header, found.syntax, file)
        found.planes = planes_of(found.path, header, found.frames)
    if found.frames > 1 and not any(one.position is not None for one in found.planes):
        found.fault = (
            f"is a multi-frame file that gives no position for each of its {found.frames:,} "
            "frames, as a cine loop does. To take them as slices, pass reader=SimpleITK.ReadImage."
        )
        return
    if not is_enhanced(header):
        _calibrate(found, region_spacings(header))
    if hint(header, "PhotometricInterpretation") == "MONOCHROME1":
        found.doubts.append(
            "is MONOCHROME1 (low values are white), so its stored values are inverted, as "
            "SimpleITK does. Check that they are what you expect."
        )
    if any(one.has_table for one in found.planes):
        found.doubts.append(
            "has a modality lookup table, which is not applied: its values are the stored ones. "
            "Export it with the table applied."
        )


def _role(header: Dataset, *, in_folder: bool) -> Role:
    if kind_of(header):
        return "label"
    with parsing():
        kind = UID(sop_class_of(header))
    if not any(name in header for name in _PIXELS):
        known = kind.type == "SOP Class"
        known &= "Modality" in header or "DirectoryRecordSequence" in header
        if not known or "Image Storage" in kind.name or _needs_pixels(header):
            raise DamageError
        is_report = any(word in kind.name for word in (" SR ", "Report", "Encapsulated"))
        return "report" if is_report else "other"
    if in_folder and hint(header, "Modality") in ("RTDOSE", "SEG"):
        return "other"
    if {"LOCALIZER", "SCOUT"} & set(hint(header, "ImageType").upper().split("\\")):
        return "scout"
    is_placed = hint(header, "ImagePositionPatient") or is_enhanced(header)
    is_capture = "Secondary Capture" in kind.name or "SCREEN SAVE" in hint(header, "ImageType")
    return "screenshot" if is_capture and not is_placed else "image"


def _needs_pixels(header: Dataset) -> bool:
    return "Rows" in header and "SpectroscopyData" not in header


def _check_whole(header: Dataset, syntax: str, file: Any) -> None:
    allocated = whole(header, "BitsAllocated")
    stored = whole(header, "BitsStored", allocated)
    if allocated not in (1, 8, 16, 32, 64) or not 0 < stored <= allocated:
        raise DamageError(f"it claims {stored} of {allocated} bits a pixel")
    if (
        whole(header, "SamplesPerPixel") not in (1, 3)
        or whole(header, "PixelRepresentation", 0) > 1
    ):
        raise DamageError("its pixel type is impossible")
    if not whole(header, "Rows") * whole(header, "Columns"):
        raise DamageError("it has no rows or no columns")
    name = next(name for name in _PIXELS if name in header)
    with parsing():
        element: Any = header.get_item(name, keep_deferred=True)
        length, start = element.length, element.value_tell
        if length == _UNDEFINED_LENGTH:  # compressed: pydicom has found its end
            return
        expected = get_expected_length(header)
        size = file.seek(0, os.SEEK_END)
    held = length if syntax == DeflatedExplicitVRLittleEndian else size - start
    if min(length, held) < expected:
        raise DamageError
    if length > expected + 2:
        raise DamageError(f"it holds {length:,} bytes of pixels, not {expected:,}")


def _calibrate(found: DicomFile, spacings: list[np.ndarray]) -> None:
    """Give an ultrasound picture the pixel size of its regions, unless it states its own."""
    (plane,) = found.planes
    listed = " and ".join(sizes(one[::-1]) for one in spacings)
    if len(spacings) > 1:
        found.doubts.append(
            f"shows views whose pixels differ in size ({listed} mm). Export each view by itself."
        )
    elif spacings and plane.spacing is None:
        found.planes, found.calibrated = [replace(plane, spacing=spacings[0])], True
    elif spacings and plane.spacing is not None and not np.allclose(spacings, plane.spacing, 0.01):
        found.doubts.append(
            f"has a pixel spacing of {sizes(plane.spacing[::-1])} mm, which is used, but its "
            f"ultrasound region says {listed} mm. Check which is right."
        )
