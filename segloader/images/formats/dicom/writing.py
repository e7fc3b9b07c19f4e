"""Writing a label as a binary SEG or an RT structure set."""

import re
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from pydicom.config import IGNORE
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import DataElement
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset
from pydicom.tag import Tag
from pydicom.uid import (
    UID,
    ExplicitVRLittleEndian,
    ImplicitVRLittleEndian,
    RTStructureSetStorage,
    SegmentationStorage,
    generate_uid,
)

from segloader import __version__
from segloader._core.files import drafted
from segloader.errors import DataError
from segloader.images.formats.dicom.label_header import text
from segloader.images.formats.dicom.labels import Slices, completed, to_cielab
from segloader.images.outlines import outlines_of
from segloader.images.scan import Colour, Frame, Scan, Segment

MAKER = "segloader"
_REQUIRED = (  # even if empty
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "PositionReferenceIndicator"),
    *("StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
)
_OPTIONAL = (
    *("IssuerOfPatientID", "PatientAge", "StudyDescription"),
    *("PatientIdentityRemoved", "DeidentificationMethod"),
)
_LONGEST_NAME = 64


@dataclass(frozen=True)
class Structure:
    """A segment as it is written."""

    value: int
    name: str
    colour: Colour


def item(**attributes: Any) -> Dataset:
    dataset = Dataset()
    for name, value in attributes.items():
        setattr(dataset, name, value)
    return dataset


def copied(**attributes: Any) -> Dataset:
    """For values from the scan, which must stay as they are even if they break DICOM's rules."""
    dataset = Dataset()
    for name, value in attributes.items():
        dataset.add(DataElement(name, dictionary_VR(name), value, validation_mode=IGNORE))
    return dataset


def code(value: str, scheme: str, meaning: str) -> list[Dataset]:
    return [item(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning)]


def decimals(values: Any) -> list[str]:
    """Numbers within the 16 characters that DICOM allows for each."""
    return [f"{value + 0.0:.9g}" for value in np.ravel(values).tolist()]


def reference(frame: Frame, *, whole_file: bool = False) -> Dataset:
    found = copied(
        ReferencedSOPClassUID=frame.sop_class, ReferencedSOPInstanceUID=frame.sop_instance
    )
    if frame.number is not None and not whole_file:
        found.ReferencedFrameNumber = frame.number
    return found


def references(slices: Slices) -> list[Dataset]:
    """One for each of the scan's files that has a UID."""
    files = {frame.sop_instance: frame for frame in slices.frames if frame.sop_instance}
    return [reference(frame, whole_file=True) for frame in files.values()]


def slices_of(scan: Scan, values: np.ndarray, path: Path) -> Slices:
    if scan.series is None:
        raise DataError(
            f"{path} cannot be written: it must refer to a DICOM series, and its scan is none. "
            "List the scan's DICOM files, or write NIfTI."
        )
    if values.shape != scan.grid.shape or values.dtype.kind not in "biu":
        raise ValueError(
            f"values must be whole numbers in the scan's shape, {scan.grid.shape}, "
            f"not {values.dtype} in {values.shape}"
        )
    return Slices(scan)


def structures_of(segments: Sequence[Segment]) -> list[Structure]:
    """In the order of their values, without the background, and never none: DICOM needs one."""
    kept = sorted((one for one in segments if one.value), key=lambda one: one.value)
    if len({one.value for one in kept}) < len(kept):
        raise ValueError("two segments have the same value")
    kept = kept or [Segment(1)]
    return [
        Structure(int(one.value), _name(one), colour)
        for one, colour in zip(kept, completed([one.colour for one in kept]), strict=True)
    ]


def _name(segment: Segment) -> str:
    """DICOM takes a backslash for the start of a second value."""
    name = re.sub(r"[\0-\x1f]", " ", (segment.name or "").replace("\\", "/")).strip()
    return name[:_LONGEST_NAME].rstrip() or f"class {segment.value}"


def slices_with(values: np.ndarray, structures: list[Structure]) -> list[list[int]]:
    """For each structure, the slices that hold some of it."""
    found: dict[int, list[int]] = {structure.value: [] for structure in structures}
    for z, plane in enumerate(values):
        flat = plane.ravel()
        for value in {flat[0].item(), *np.unique(flat[1:][flat[1:] != flat[:-1]]).tolist()} - {0}:
            if value not in found:
                raise ValueError(f"no segment has the value {value}")
            found[value].append(z)
    return list(found.values())


def new_header(slices: Slices, sop_class: UID, modality: str) -> Dataset:
    """A new series in the scan's study. A UID that the scan lacks is made up."""
    now = datetime.now()
    date, time = now.strftime("%Y%m%d"), now.strftime("%H%M%S")
    header = item(
        SpecificCharacterSet="ISO_IR 192",
        SOPClassUID=sop_class,
        SOPInstanceUID=generate_uid(None),
        InstanceNumber=1,
        InstanceCreationDate=date,
        InstanceCreationTime=time,
        Modality=modality,
        SeriesInstanceUID=generate_uid(None),
        SeriesNumber=1000,
        SeriesDate=date,
        SeriesTime=time,
        SeriesDescription="Automatic segmentation",
        Manufacturer=MAKER,
        ManufacturerModelName=MAKER,
        DeviceSerialNumber="0",
        SoftwareVersions=__version__,
    )
    theirs = slices.header(0)
    values = {name: text(theirs, name) for name in (*_REQUIRED, *_OPTIONAL)}
    for name in ("StudyInstanceUID", "FrameOfReferenceUID"):
        values[name] = text(theirs, name) or generate_uid(None)
    header.update(copied(**{name: v for name, v in values.items() if v or name in _REQUIRED}))
    if not text(theirs, "FrameOfReferenceUID") and not slices.scan.placed:
        del header.FrameOfReferenceUID, header.PositionReferenceIndicator
    return header


def save(header: Dataset, syntax: UID, path: Path) -> None:
    header.file_meta = FileMetaDataset()
    header.file_meta.TransferSyntaxUID = syntax
    with drafted(Path(path)) as draft:
        header.save_as(draft, enforce_file_format=True)


def write_seg(values: np.ndarray, scan: Scan, segments: Sequence[Segment], path: Path) -> None:
    """Write the segments' values (z, y, x), on the grid of a scan that was read from DICOM.

    SEG numbers its segments 1, 2, 3, ... without gaps: here in the order of their values.
    """
    slices, structures = slices_of(scan, values, path), structures_of(segments)
    held = enumerate(slices_with(values, structures), 1)
    frames = [(number, z) for number, each in held for z in each] or [(1, 0)]
    header = new_header(slices, SegmentationStorage, "SEG")
    header.update(
        item(
            ImageType=["DERIVED", "PRIMARY"],
            ContentDate=header.SeriesDate,
            ContentTime=header.SeriesTime,
            ContentLabel="PREDICTION",
            ContentDescription=header.SeriesDescription,
            ContentCreatorName="",
            SegmentationType="BINARY",
            SegmentsOverlap="NO",
            SegmentSequence=[_segment(*one) for one in enumerate(structures, 1)],
            SamplesPerPixel=1,
            PhotometricInterpretation="MONOCHROME2",
            NumberOfFrames=len(frames),
            Rows=values.shape[1],
            Columns=values.shape[2],
            BitsAllocated=1,
            BitsStored=1,
            HighBit=0,
            PixelRepresentation=0,
            LossyImageCompression="00",
        )
    )
    if text(slices.header(0), "LossyImageCompression") == "01":  # what is derived inherits it
        header.LossyImageCompression = "01"
    if scan.series and scan.series.uid:
        header.ReferencedSeriesSequence = [
            copied(SeriesInstanceUID=scan.series.uid, ReferencedInstanceSequence=references(slices))
        ]
    _describe_frames(header, slices, frames)
    masks = (values[z] == structures[number - 1].value for number, z in frames)
    header.add_new("PixelData", "OB", _bits(masks))
    save(header, ExplicitVRLittleEndian, path)


def _segment(number: int, structure: Structure) -> Dataset:
    return item(
        SegmentNumber=number,
        SegmentLabel=structure.name,
        SegmentAlgorithmType="AUTOMATIC",
        SegmentAlgorithmName=MAKER,
        RecommendedDisplayCIELabValue=to_cielab(structure.colour),
        SegmentedPropertyCategoryCodeSequence=code("85756007", "SCT", "Tissue"),
        SegmentedPropertyTypeCodeSequence=code("85756007", "SCT", "Tissue"),
    )


def _describe_frames(header: Dataset, slices: Slices, frames: list[tuple[int, int]]) -> None:
    """`frames` holds the segment's number and the slice of each."""
    placed = slices.scan.placed
    pointers = [("ReferencedSegmentNumber", "SegmentIdentificationSequence")]
    pointers += [("ImagePositionPatient", "PlanePositionSequence")] * placed
    uid = generate_uid(None)
    header.DimensionOrganizationSequence = [item(DimensionOrganizationUID=uid)]
    header.DimensionIndexSequence = [
        item(
            DimensionOrganizationUID=uid,
            DimensionIndexPointer=Tag(name),
            FunctionalGroupPointer=Tag(group),
            DimensionDescriptionLabel=name,
        )
        for name, group in pointers
    ]
    header.SharedFunctionalGroupsSequence = [_shared(slices)]
    if not placed:
        header.update(copied(PatientOrientation=text(slices.header(0), "PatientOrientation")))
    used = sorted({z for _, z in frames})
    places = {z: (rank, _place(slices, z)) for rank, z in enumerate(used, 1)}
    header.PerFrameFunctionalGroupsSequence = [
        item(
            FrameContentSequence=[item(DimensionIndexValues=[number, places[z][0]][: 1 + placed])],
            SegmentIdentificationSequence=[item(ReferencedSegmentNumber=number)],
            **places[z][1],
        )
        for number, z in frames
    ]


def _shared(slices: Slices) -> Dataset:
    plane = slices.plane(0)
    spacing = np.linalg.norm(plane.steps, axis=1)
    [step] = decimals(abs(slices.affine[:, 0] @ plane.normal))
    measures = item(PixelSpacing=decimals(spacing), SliceThickness=step, SpacingBetweenSlices=step)
    shared = item(PixelMeasuresSequence=[measures])
    if slices.scan.placed:
        axes = decimals((plane.steps / spacing[:, None])[::-1])
        shared.PlaneOrientationSequence = [item(ImageOrientationPatient=axes)]
    return shared


def _place(slices: Slices, z: int) -> dict[str, list[Dataset]]:
    groups = {}
    if slices.scan.placed:
        position = decimals(slices.plane(z).position)
        groups["PlanePositionSequence"] = [item(ImagePositionPatient=position)]
    if slices.frames[z].sop_instance:
        image = reference(slices.frames[z])
        image.SpatialLocationsPreserved = "YES"
        image.PurposeOfReferenceCodeSequence = code(
            "121322", "DCM", "Source image for image processing operation"
        )
        how = code("113076", "DCM", "Segmentation")
        groups["DerivationImageSequence"] = [
            item(SourceImageSequence=[image], DerivationCodeSequence=how)
        ]
    return groups


def _bits(masks: Iterable[np.ndarray]) -> bytes:
    """Frames follow each other without padding, so one may start within a byte."""
    parts, rest = [], np.zeros(0, bool)
    for mask in masks:
        bits = np.concatenate([rest, mask.ravel()])
        bits, rest = np.split(bits, [bits.size // 8 * 8])
        parts.append(np.packbits(bits, bitorder="little").tobytes())
    return b"".join([*parts, np.packbits(rest, bitorder="little").tobytes()])


_STUDY = "1.2.840.10008.3.1.2.3.1"  # the class by which planning systems refer to a study
_ITEM, _COUNT, _POINTS = (0xFFFE, 0xE000), (0x3006, 0x0046), (0x3006, 0x0050)


def write_rtstruct(values: np.ndarray, scan: Scan, segments: Sequence[Segment], path: Path) -> None:
    """Write the segments' values (z, y, x), on the grid of a scan that was read from DICOM.

    Each segment's value becomes its ROI number.
    """
    slices, structures = slices_of(scan, values, path), structures_of(segments)
    if not scan.placed:
        raise DataError(
            f"{path} cannot be written: an RTSTRUCT holds positions in the patient, and "
            f"{slices.frames[0].path} gives none. Write a DICOM SEG instead."
        )
    header = new_header(slices, RTStructureSetStorage, "RTSTRUCT")
    header.update(
        item(
            OperatorsName="",
            StructureSetLabel="Prediction",
            StructureSetName=header.SeriesDescription,
            StructureSetDate=header.SeriesDate,
            StructureSetTime=header.SeriesTime,
            ApprovalStatus="UNAPPROVED",
            ReferencedFrameOfReferenceSequence=[_frame_of_reference(header, slices)],
            StructureSetROISequence=[],
            ROIContourSequence=[],
            RTROIObservationsSequence=[],
        )
    )
    for structure, held in zip(structures, slices_with(values, structures), strict=True):
        number = structure.value
        header.StructureSetROISequence.append(
            copied(
                ROINumber=number,
                ROIName=structure.name,
                ReferencedFrameOfReferenceUID=header.FrameOfReferenceUID,
                ROIGenerationAlgorithm="AUTOMATIC",
                ROIGenerationDescription=MAKER,
            )
        )
        drawn = item(ReferencedROINumber=number, ROIDisplayColor=list(structure.colour))
        if held:
            contours = b"".join(_contours(values[z] == number, slices, z) for z in held)
            drawn.add_new("ContourSequence", "OB", contours)  # the file does not store the type
        header.ROIContourSequence.append(drawn)
        header.RTROIObservationsSequence.append(
            item(
                ObservationNumber=number,
                ReferencedROINumber=number,
                RTROIInterpretedType="",
                ROIInterpreter="",
            )
        )
    save(header, ImplicitVRLittleEndian, path)  # an explicit one limits an outline to 64 kB


def _frame_of_reference(header: Dataset, slices: Slices) -> Dataset:
    found = copied(FrameOfReferenceUID=header.FrameOfReferenceUID)
    if slices.scan.series and (uid := slices.scan.series.uid):
        found.RTReferencedStudySequence = [
            copied(
                ReferencedSOPClassUID=_STUDY,
                ReferencedSOPInstanceUID=header.StudyInstanceUID,
                RTReferencedSeriesSequence=[
                    copied(SeriesInstanceUID=uid, ContourImageSequence=references(slices))
                ],
            )
        ]
    return found


def _contours(mask: np.ndarray, slices: Slices, z: int) -> bytes:
    """A slice's items, already encoded: a noisy prediction has too many for an object each."""
    plane, frame = slices.plane(z), slices.frames[z]
    common = item(ContourGeometricType="CLOSED_PLANAR")
    if frame.sop_instance:
        common.ContourImageSequence = [reference(frame)]
    start = DicomBytesIO()
    start.is_implicit_VR = start.is_little_endian = True
    write_dataset(start, common)
    contours = []
    for corners in outlines_of(mask):
        count = _element(_COUNT, b"%d" % len(corners))
        points = "\\".join(decimals(plane.position + corners @ plane.steps)).encode()
        contours.append(_element(_ITEM, start.getvalue() + count + _element(_POINTS, points)))
    return b"".join(contours)


def _element(tag: tuple[int, int], value: bytes) -> bytes:
    value += b" " * (len(value) % 2)
    return struct.pack("<HHI", *tag, len(value)) + value
