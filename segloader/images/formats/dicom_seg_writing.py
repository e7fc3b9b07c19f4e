"""Writing a label as a binary DICOM SEG, the kind that most programs read."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from pydicom.dataset import Dataset
from pydicom.tag import Tag
from pydicom.uid import ExplicitVRLittleEndian, SegmentationStorage, generate_uid

from segloader.images.formats.dicom_label_colours import to_cielab
from segloader.images.formats.dicom_label_header import text
from segloader.images.formats.dicom_label_scan import Slices
from segloader.images.formats.dicom_label_writing import (
    MAKER,
    Structure,
    code,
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
from segloader.images.scan import Scan, Segment


def write(values: np.ndarray, scan: Scan, segments: Sequence[Segment], path: Path) -> None:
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
