"""Writing a label as an RT structure set."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydicom.dataset import Dataset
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
            drawn.ContourSequence = [
                contour for z in held for contour in _contours(values[z] == number, slices, z)
            ]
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


def _contours(mask: np.ndarray, slices: Slices, z: int) -> list[Dataset]:
    plane, frame, contours = slices.plane(z), slices.frames[z], []
    images = {"ContourImageSequence": [reference(frame)]} if frame.sop_instance else {}
    for corners in outlines_of(mask):
        contour = item(
            ContourGeometricType="CLOSED_PLANAR", NumberOfContourPoints=len(corners), **images
        )
        data = "\\".join(decimals(plane.position + corners @ plane.steps)).encode()
        # As bytes, which is many times faster than an object for each number, and the same file.
        contour.add_new("ContourData", "OB", data + b" " * (len(data) % 2))
        contours.append(contour)
    return contours
