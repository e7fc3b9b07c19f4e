"""What one DICOM file is, from its header: a scan's slices, a scout, a report or a label."""

import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydicom import Dataset
from pydicom.pixels.utils import get_expected_length
from pydicom.uid import UID, DeflatedExplicitVRLittleEndian

from segloader.images.formats.dicom.files import (
    PER_FRAME,
    SHARED,
    UNDEFINED_LENGTH,
    FrameTags,
    items,
    kind_of,
    open_dicom,
    read_header,
    sop_class_of,
    text,
    whole,
)
from segloader.images.formats.dicom.pixels import PIXELS, pixel_layout
from segloader.images.geometry import sizes
from segloader.images.scan import DamageError, Frame, Series, Source, parsing

Role = Literal["image", "scout", "screenshot", "report", "label", "other", "broken", "foreign"]

CONVERT = "Convert it to NIfTI, with dcm2niix for instance."
# What tells a series' volumes apart: in a functional group, and in a classic slice.
_ENHANCED_MARKS = {
    "stacks": ("FrameContentSequence", "StackID"),
    "echoes": ("MREchoSequence", "EffectiveEchoTime"),
    "b-values": ("MRDiffusionSequence", "DiffusionBValue"),
    "time points": ("FrameContentSequence", "TemporalPositionIndex"),
    "kinds of image": ("MRImageFrameTypeSequence", "ComplexImageComponent"),
}
_CLASSIC_MARKS = {"echoes": ("", "EchoTime"), "time points": ("", "TemporalPositionIdentifier")}
_FLAT, _TISSUE, _CENTIMETRES = "1", "1", "3"  # an ultrasound region's format, content and unit


@dataclass(frozen=True)
class FrameLayout:
    """A frame's size and geometry. `spacing` and `axes` are for rows, and then for columns."""

    frame: Frame
    shape: tuple[int, int, int]  # rows, columns, samples
    spacing: np.ndarray | None
    axes: np.ndarray | None
    thickness: float
    marks: dict[str, str]


@dataclass
class DicomFile:
    """`fault` says why the file cannot be read, which matters only if its series is wanted.

    A "foreign" file is not DICOM. A "broken" one is empty, zeroed, or has only DICOM's ending.
    """

    path: Path
    role: Role = "image"
    series: Series = field(default_factory=lambda: Series("", "", ()))
    number: str = ""
    acquired: str = ""
    frames: int = 1
    planes: list[FrameLayout] = field(default_factory=list)
    fault: str | None = None
    is_damaged: bool = False
    calibrated: bool = False


def describe(source: Source, path: Path) -> DicomFile:
    found = DicomFile(path)
    try:
        with ExitStack() as stack:  # long values are read only when they are used
            with parsing():
                file = stack.enter_context(open_dicom(path, source.max_voxels))
                header, size = read_header(file), file.seek(0, os.SEEK_END)
            _fill(found, header, size, in_folder=path != source.path)
    except DamageError as damage:
        found.fault, found.is_damaged = damage.cause, True
    return found


def _fill(found: DicomFile, header: Dataset, size: int, *, in_folder: bool) -> None:
    found.series = Series(
        text(header, "SeriesInstanceUID"),
        text(header, "FrameOfReferenceUID"),
        frames=(),
        patient=text(header, "PatientID"),
        modality=text(header, "Modality"),
        description=text(header, "SeriesDescription"),
    )
    found.number, found.role = text(header, "SeriesNumber"), _role(header, in_folder=in_folder)
    if found.role in ("label", "report", "other"):
        return
    found.acquired = text(header, "AcquisitionDate") + text(header, "AcquisitionTime")
    found.frames = whole(header, "NumberOfFrames", 1) or 1
    if found.frames == 1 or PER_FRAME in header:
        found.planes = _planes(found.path, header, _checked_layout(header, size))
    is_inverted = text(header, "PhotometricInterpretation") == "MONOCHROME1"
    if "MOSAIC" in text(header, "ImageType").split("\\"):
        found.fault = f"is a Siemens mosaic of many slices. {CONVERT}"
    elif found.frames != 1 and not any(one.frame.position for one in found.planes):
        found.fault = (
            f"is a multi-frame file that gives no position for each of its {found.frames:,} "
            "frames, as a cine loop does. To take them as slices, pass reader=SimpleITK.ReadImage."
        )
    elif is_inverted and found.series.modality in ("CT", "PT"):
        found.fault = (
            "is a CT or PET marked MONOCHROME1, so it is unclear whether its values are inverted. "
            "If they are true as stored, set PhotometricInterpretation to MONOCHROME2."
        )
    elif found.frames == 1 and (regions := _region_spacings(header)):
        (plane,) = found.planes
        if plane.spacing is None and len(regions) == 1:
            found.planes, found.calibrated = [replace(plane, spacing=regions[0])], True
        elif plane.spacing is not None and not np.allclose(regions, plane.spacing, 0.01):
            found.fault = (
                f"has a pixel spacing of {sizes(plane.spacing)} mm, but its ultrasound regions say "
                f"{' and '.join(map(sizes, regions))} mm. Remove the wrong one from its header."
            )


def _is_enhanced(header: Dataset) -> bool:
    return PER_FRAME in header or SHARED in header


def _role(header: Dataset, *, in_folder: bool) -> Role:
    if kind_of(header):
        return "label"
    with parsing():
        kind = UID(sop_class_of(header))
    if not any(name in header for name in PIXELS):
        known = kind.type == "SOP Class"
        known &= "Modality" in header or "DirectoryRecordSequence" in header
        needs_pixels = "Rows" in header and "SpectroscopyData" not in header
        if not known or "Image Storage" in kind.name or needs_pixels:
            raise DamageError
        is_report = any(word in kind.name for word in (" SR ", "Report", "Encapsulated"))
        return "report" if is_report else "other"
    if in_folder and text(header, "Modality") in ("RTDOSE", "SEG"):
        return "other"
    if {"LOCALIZER", "SCOUT"} & set(text(header, "ImageType").upper().split("\\")):
        return "scout"
    is_placed = text(header, "ImagePositionPatient") or _is_enhanced(header)
    is_capture = "Secondary Capture" in kind.name or "SCREEN SAVE" in text(header, "ImageType")
    return "screenshot" if is_capture and not is_placed else "image"


def _checked_layout(header: Dataset, size: int) -> tuple[int, int, int]:
    """A frame's shape, once a file of `size` bytes is seen to hold all its pixels."""
    shape, name = pixel_layout(header), next(name for name in PIXELS if name in header)
    is_deflated = text(header.file_meta, "TransferSyntaxUID") == DeflatedExplicitVRLittleEndian
    with parsing():
        element: Any = header.get_item(name, keep_deferred=True)
        held = element.length if is_deflated else min(element.length, size - element.value_tell)
        if element.length != UNDEFINED_LENGTH and held < get_expected_length(header):
            raise DamageError
    return shape


def _planes(path: Path, header: Dataset, shape: tuple[int, int, int]) -> list[FrameLayout]:
    """One for each frame, in the order in which they are stored."""
    enhanced, planes = _is_enhanced(header), []
    sop_class, instance = sop_class_of(header), text(header, "SOPInstanceUID")
    where = _ENHANCED_MARKS if enhanced else _CLASSIC_MARKS
    for number, tags in enumerate(FrameTags.of(header), 1):
        position, originals = tags.position(), tags.items("ConversionSourceAttributesSequence")
        at = None if position is None else tuple(position.tolist())
        original = text(originals[0], "ReferencedSOPInstanceUID") if originals else ""
        frame = Frame(path, sop_class, instance, number if enhanced else None, at, original)
        step = tags.number("PixelMeasuresSequence", "SpacingBetweenSlices", "SliceThickness")
        marks = {what: text(tags.holder(*place), place[1]) for what, place in where.items()}
        thickness = abs(step) or 1.0
        planes.append(FrameLayout(frame, shape, tags.spacing(), tags.axes(), thickness, marks))
    return planes


def _region_spacings(header: Dataset) -> list[np.ndarray]:
    """The different pixel sizes (y, x), in mm, of an ultrasound picture's views of the body.

    Traces against time, such as M-mode and spectral Doppler, are no such views.
    """
    views = [
        region
        for region in items(header, "SequenceOfUltrasoundRegions")
        if text(region, "RegionSpatialFormat") in (_FLAT, "")
        and all(text(region, f"PhysicalUnits{axis}Direction") == _CENTIMETRES for axis in "XY")
    ]
    found: list[np.ndarray] = []
    for region in [one for one in views if text(one, "RegionDataType") == _TISSUE] or views:
        with suppress(ValueError):
            spacing = 10 * np.abs([float(text(region, f"PhysicalDelta{axis}")) for axis in "YX"])
            is_new = not any(np.allclose(spacing, other, rtol=1e-3, atol=0) for other in found)
            if is_new and np.isfinite(spacing).all() and spacing.min() > 0:
                found.append(spacing)
    return found
