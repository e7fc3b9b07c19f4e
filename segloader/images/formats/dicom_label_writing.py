"""What a SEG and an RTSTRUCT that we write have in common."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from pydicom.config import IGNORE
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import DataElement
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import UID, generate_uid

from segloader import __version__
from segloader._core.atomic import drafted
from segloader.errors import DataError
from segloader.images.formats.dicom_label_colours import completed
from segloader.images.formats.dicom_label_header import text
from segloader.images.formats.dicom_label_scan import Slices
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
