"""Writing a label as an RT structure set."""

import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydicom.dataset import Dataset
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset
from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage

from segloader.errors import DataError
from segloader.images.formats.dicom_label_scan import Slices
from segloader.images.formats.dicom_label_writing import (
    MAKER,
    copied,
    decimals,
    item,
    new_header,
    reference,
    references,
    save,
    slices_of,
    slices_with,
    structures_of,
)
from segloader.images.formats.dicom_rtstruct_tracing import outlines_of
from segloader.images.scan import Scan, Segment

_STUDY = "1.2.840.10008.3.1.2.3.1"  # the class by which planning systems refer to a study
_ITEM, _COUNT, _POINTS = (0xFFFE, 0xE000), (0x3006, 0x0046), (0x3006, 0x0050)


def write(values: np.ndarray, scan: Scan, segments: Sequence[Segment], path: Path) -> None:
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
