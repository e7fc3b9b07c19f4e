"""Writing a label as a binary SEG or an RT structure set, in the study of its scan."""

import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import uid
from pydicom.config import IGNORE, RAISE
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import DataElement
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset
from pydicom.tag import Tag
from pydicom.valuerep import validate_value

from segloader import __version__
from segloader._core.checks import warn
from segloader._core.files import drafted, user_path
from segloader._core.palette import completed
from segloader.errors import DataError
from segloader.images.formats.dicom.files import header_of, items, text
from segloader.images.formats.dicom.labels import short_name, slice_affine, to_cielab
from segloader.images.outlines import outlines_of
from segloader.images.scan import Colour, Frame, Scan, Segment, Source

_MAKER, _DESCRIPTION = "segloader", "Automatic segmentation"
_REQUIRED = (  # from the scan, even if empty
    *("PatientBirthDate", "PatientSex", "PositionReferenceIndicator"),
    *("StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
)
_OPTIONAL = (
    *("IssuerOfPatientID", "PatientAge", "StudyDescription", "PatientIdentityRemoved"),
    *("DeidentificationMethod", "LongitudinalTemporalInformationModified"),
)
_CODE = (
    *("CodeValue", "LongCodeValue", "URNCodeValue", "CodeMeaning"),
    *("CodingSchemeDesignator", "CodingSchemeVersion"),
)
_CHOICES = {"PatientSex": ("M", "F", "O"), "PatientIdentityRemoved": ("YES", "NO")}
_STUDY = "1.2.840.10008.3.1.2.3.1"  # the class by which planning systems refer to a study
_ITEM, _COUNT, _POINTS = (0xFFFE, 0xE000), (0x3006, 0x0046), (0x3006, 0x0050)
_LONGEST_DESCRIPTION = 1024  # bytes


def write_seg(values: np.ndarray, scan: Scan, segments: Sequence[Segment], path: Path) -> None:
    """Write the segments' values (z, y, x), on the grid of a scan that was read from DICOM.

    SEG numbers its segments 1, 2, 3, ... without gaps: here in the order of their values.
    """
    label = _Label(values, scan, segments, path)
    frames = [(n, z) for n, held in enumerate(label.slices, 1) for z in held] or [(1, 0)]
    is_lossy = text(label.original, "LossyImageCompression") == "01"  # which is inherited
    header = label.header(
        SOPClassUID=uid.SegmentationStorage,
        Modality="SEG",
        ImageType=["DERIVED", "PRIMARY"],
        ContentDate=label.date,
        ContentTime=label.time,
        ContentLabel="PREDICTION",
        ContentDescription=_DESCRIPTION,
        ContentCreatorName="",
        SegmentationType="BINARY",
        SegmentsOverlap="NO",
        SegmentSequence=[_segment(n, *one) for n, one in enumerate(label.looks, 1)],
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        NumberOfFrames=len(frames),
        Rows=values.shape[1],
        Columns=values.shape[2],
        BitsAllocated=1,
        BitsStored=1,
        HighBit=0,
        PixelRepresentation=0,
        LossyImageCompression="01" if is_lossy else "00",
    )
    if label.files:
        own = label.series.uid or uid.generate_uid(None)
        series = _item(ReferencedInstanceSequence=label.files, SeriesInstanceUID=own)
        header.ReferencedSeriesSequence = [series]
    _describe_frames(header, label, frames)
    header.add_new("PixelData", "OB", _bits(values[z] == label.values[n - 1] for n, z in frames))
    _save(header, uid.ExplicitVRLittleEndian, path)


def write_rtstruct(values: np.ndarray, scan: Scan, segments: Sequence[Segment], path: Path) -> None:
    """As `write_seg`, but each segment's value becomes its ROI number."""
    label = _Label(values, scan, segments, path)
    if not scan.placed:
        raise DataError(
            f"{path} cannot be written: an RTSTRUCT holds positions in the patient, and "
            f"{label.series.frames[0].path} gives none. Write a DICOM SEG instead."
        )
    space = _item(FrameOfReferenceUID=label.copied["FrameOfReferenceUID"])
    if label.series.uid and label.files:
        series = _item(SeriesInstanceUID=label.series.uid, ContourImageSequence=label.files)
        study = _reference(_STUDY, label.copied["StudyInstanceUID"])
        study.RTReferencedSeriesSequence, space.RTReferencedStudySequence = [series], [study]
    rois, drawings, observations = [], [], []
    for number, (name, colour), held in zip(label.values, label.looks, label.slices, strict=True):
        roi = _named("ROIName", "ROIDescription", name, number)
        roi.update(_item(ROINumber=number, ReferencedFrameOfReferenceUID=space.FrameOfReferenceUID))
        roi.ROIGenerationAlgorithm, roi.ROIGenerationDescription = "AUTOMATIC", _MAKER
        drawn = _item(ReferencedROINumber=number, ROIDisplayColor=list(colour))
        if held:
            contours = b"".join(_contours(values[z] == number, label, z) for z in held)
            drawn.add_new("ContourSequence", "OB", contours)  # the file does not store the type
        observed = _item(ObservationNumber=number, ReferencedROINumber=number)
        observed.RTROIInterpretedType = observed.ROIInterpreter = ""
        rois.append(roi)
        drawings.append(drawn)
        observations.append(observed)
    header = label.header(
        SOPClassUID=uid.RTStructureSetStorage,
        Modality="RTSTRUCT",
        OperatorsName="",
        StructureSetLabel="Prediction",
        StructureSetName=_DESCRIPTION,
        StructureSetDate=label.date,
        StructureSetTime=label.time,
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[space],
        StructureSetROISequence=rois,
        ROIContourSequence=drawings,
        RTROIObservationsSequence=observations,
    )
    _save(header, uid.ImplicitVRLittleEndian, path)  # an explicit one limits an outline to 64 kB


class _Label:
    """A label that is about to be written, and what it takes from its scan.

    Attributes:
        values: Those of its structures, rising. There is at least one, as DICOM needs.
        looks: Each structure's name and colour.
        slices: For each structure, the slices that hold some of it.
        original: The header of the scan's first file.
        copied: The attributes that are taken over from it.
        files: A reference to each of the scan's files that has a UID.
    """

    def __init__(
        self, values: np.ndarray, scan: Scan, segments: Sequence[Segment], path: Path
    ) -> None:
        if scan.series is None:
            raise DataError(
                f"{path} cannot be written: it must refer to a DICOM series, and its scan is none. "
                "List the scan's DICOM files, or write NIfTI."
            )
        kept = sorted((s for s in segments if s.value), key=lambda s: s.value) or [Segment(1)]
        self.values = [int(one.value) for one in kept]
        names = [one.name or f"class {one.value}" for one in kept]
        self.looks = list(zip(names, completed([one.colour for one in kept]), strict=True))
        self.slices = _slices_with(values, self.values)
        self.series, self.placed, self.affine = scan.series, scan.placed, slice_affine(scan)
        with Source(first := scan.series.frames[0].path).naming_damage():
            self.original = header_of(first)
            self.copied = _copied(self.original, placed=scan.placed)
        files = {frame.sop_instance: frame.sop_class for frame in scan.series.frames}
        self.files = [_reference(sop_class, name) for name, sop_class in files.items() if name]
        self.date, self.time = datetime.now().strftime("%Y%m%d %H%M%S").split()

    def header(self, **own: Any) -> Dataset:
        """A new series in the scan's study."""
        return _item(
            SpecificCharacterSet="ISO_IR 192",
            SOPInstanceUID=uid.generate_uid(None),
            InstanceNumber=1,
            InstanceCreationDate=self.date,
            InstanceCreationTime=self.time,
            SeriesInstanceUID=uid.generate_uid(None),
            SeriesNumber=1000,
            SeriesDate=self.date,
            SeriesTime=self.time,
            SeriesDescription=_DESCRIPTION,
            Manufacturer=_MAKER,
            ManufacturerModelName=_MAKER,
            DeviceSerialNumber="0",
            SoftwareVersions=__version__,
            **self.copied,
            **own,
        )


def _copied(original: Dataset, *, placed: bool) -> dict[str, Any]:
    """The patient, the study and the de-identification. A UID that the scan lacks is made up."""
    copied: dict[str, Any] = dict.fromkeys(_REQUIRED, "") | _stated(original, _REQUIRED + _OPTIONAL)
    copied |= {name: text(original, name) for name in ("PatientName", "PatientID")}
    for name in ("StudyInstanceUID", "FrameOfReferenceUID"):
        copied[name] = text(original, name) or uid.generate_uid(None)
    if not placed:
        del copied["FrameOfReferenceUID"], copied["PositionReferenceIndicator"]
    if methods := items(original, name := "DeidentificationMethodCodeSequence"):
        copied[name] = [_item(**_stated(one, _CODE)) for one in methods]
    elif copied.get("PatientIdentityRemoved") == "YES":  # which needs a method
        copied.setdefault("DeidentificationMethod", "As in the source images")
    return copied


def _item(**attributes: Any) -> Dataset:
    """Nothing is validated, as the scan's UIDs must stay even if they break DICOM's rules."""
    dataset = Dataset()
    for name, value in attributes.items():
        dataset.add(DataElement(name, dictionary_VR(name), value, validation_mode=IGNORE))
    return dataset


def _stated(header: Dataset, names: Iterable[str]) -> dict[str, str]:
    """The values that are there and valid. Only names and UIDs are worth breaking a rule for."""
    found = {}
    for name in names:
        with suppress(ValueError):
            for part in (stated := text(header, name)).encode().split(b"\\"):
                validate_value(dictionary_VR(name), part, RAISE)
            if stated and stated in _CHOICES.get(name, [stated]):
                found[name] = stated
    return found


def _code(value: str, scheme: str, meaning: str) -> list[Dataset]:
    return [_item(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning)]


def _named(label: str, description: str, name: str, number: int) -> Dataset:
    """An item with a structure's name; whole in its description, if it had to be shortened."""
    item = _item(**{label: (short := short_name(name, number))})
    if short != name:
        warn(f"DICOM cannot hold the name {name!r}, so other programs will show {short!r}.")
        if len(name.encode()) <= _LONGEST_DESCRIPTION and name.isprintable():
            item.update(_item(**{description: name}))
    return item


def _decimals(values: Any) -> list[str]:
    """Numbers within the 16 characters that DICOM allows for each."""
    return [f"{value + 0.0:.9g}" for value in np.ravel(values).tolist()]


def _reference(sop_class: str, sop_instance: str, frame: int | None = None) -> Dataset:
    within = {} if frame is None else {"ReferencedFrameNumber": frame}
    return _item(ReferencedSOPClassUID=sop_class, ReferencedSOPInstanceUID=sop_instance, **within)


def _slices_with(values: np.ndarray, wanted: list[int]) -> list[list[int]]:
    found: dict[int, list[int]] = {value: [] for value in wanted}
    for z, plane in enumerate(values):
        flat = plane.ravel()
        for value in {flat[0].item(), *np.unique(flat[1:][flat[1:] != flat[:-1]]).tolist()} - {0}:
            if value not in found:
                raise ValueError(f"no segment has the value {value}")
            found[value].append(z)
    return list(found.values())


def _save(header: Dataset, syntax: uid.UID, path: Path) -> None:
    header.file_meta = FileMetaDataset()
    header.file_meta.TransferSyntaxUID = syntax
    with drafted(user_path(path)) as draft:
        header.save_as(draft, enforce_file_format=True)


def _segment(number: int, name: str, colour: Colour) -> Dataset:
    item = _named("SegmentLabel", "SegmentDescription", name, number)
    item.SegmentNumber, item.RecommendedDisplayCIELabValue = number, to_cielab(colour)
    item.SegmentAlgorithmType, item.SegmentAlgorithmName = "AUTOMATIC", _MAKER
    item.SegmentedPropertyCategoryCodeSequence = _code("85756007", "SCT", "Tissue")
    item.SegmentedPropertyTypeCodeSequence = _code("85756007", "SCT", "Tissue")
    return item


def _describe_frames(header: Dataset, label: _Label, frames: list[tuple[int, int]]) -> None:
    """`frames` holds the segment's number and the slice of each."""
    pointers = [("ReferencedSegmentNumber", "SegmentIdentificationSequence")]
    pointers += [("ImagePositionPatient", "PlanePositionSequence")] * label.placed
    organisation = uid.generate_uid(None)
    header.DimensionOrganizationSequence = [_item(DimensionOrganizationUID=organisation)]
    header.DimensionIndexSequence = [
        _item(
            DimensionOrganizationUID=organisation,
            DimensionIndexPointer=Tag(name),
            FunctionalGroupPointer=Tag(group),
            DimensionDescriptionLabel=name,
        )
        for name, group in pointers
    ]
    spacing = np.linalg.norm(label.affine[:, 1:3], axis=0)
    down, across = (label.affine[:, 1:3] / spacing).T
    [step] = _decimals(abs(label.affine[:, 0] @ np.cross(across, down)))
    sizes = _item(PixelSpacing=_decimals(spacing), SliceThickness=step, SpacingBetweenSlices=step)
    header.SharedFunctionalGroupsSequence = [shared := _item(PixelMeasuresSequence=[sizes])]
    if label.placed:
        shared.PlaneOrientationSequence = [_item(ImageOrientationPatient=_decimals([across, down]))]
    else:
        header.update(_item(PatientOrientation=text(label.original, "PatientOrientation")))
    ranks = {z: rank for rank, z in enumerate(sorted({z for _, z in frames}), 1)}
    places = {z: _place(label.series.frames[z], placed=label.placed) for z in ranks}
    header.PerFrameFunctionalGroupsSequence = [
        _item(
            FrameContentSequence=[_item(DimensionIndexValues=[number, ranks[z]][: len(pointers)])],
            SegmentIdentificationSequence=[_item(ReferencedSegmentNumber=number)],
            **places[z],
        )
        for number, z in frames
    ]


def _place(frame: Frame, *, placed: bool) -> dict[str, list[Dataset]]:
    groups = {}
    if placed:
        groups["PlanePositionSequence"] = [_item(ImagePositionPatient=_decimals(frame.position))]
    if frame.sop_instance:
        image = _reference(frame.sop_class, frame.sop_instance, frame.number)
        purpose = "Source image for image processing operation"
        image.SpatialLocationsPreserved = "YES"
        image.PurposeOfReferenceCodeSequence = _code("121322", "DCM", purpose)
        how = _code("113076", "DCM", "Segmentation")
        derivation = _item(SourceImageSequence=[image], DerivationCodeSequence=how)
        groups["DerivationImageSequence"] = [derivation]
    return groups


def _bits(masks: Iterable[np.ndarray]) -> bytes:
    """Frames follow each other without padding, so one may start within a byte."""
    parts, rest = [], np.zeros(0, bool)
    for mask in masks:
        bits = np.concatenate([rest, mask.ravel()])
        bits, rest = np.split(bits, [bits.size // 8 * 8])
        parts.append(np.packbits(bits, bitorder="little").tobytes())
    return b"".join([*parts, np.packbits(rest, bitorder="little").tobytes()])


def _contours(mask: np.ndarray, label: _Label, z: int) -> bytes:
    """A slice's items, already encoded: a noisy prediction has too many for an object each."""
    frame, common = label.series.frames[z], _item(ContourGeometricType="CLOSED_PLANAR")
    if frame.sop_instance:
        image = _reference(frame.sop_class, frame.sop_instance, frame.number)
        common.ContourImageSequence = [image]
    start = DicomBytesIO()
    start.is_implicit_VR = start.is_little_endian = True
    write_dataset(start, common)
    contours = []
    for corners in outlines_of(mask):
        count = _element(_COUNT, b"%d" % len(corners))
        points = "\\".join(_decimals(corners @ label.affine[:, 1:3].T + frame.position)).encode()
        contours.append(_element(_ITEM, start.getvalue() + count + _element(_POINTS, points)))
    return b"".join(contours)


def _element(tag: tuple[int, int], value: bytes) -> bytes:
    value += b" " * (len(value) % 2)
    return struct.pack("<HHI", *tag, len(value)) + value
