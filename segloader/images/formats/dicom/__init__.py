"""A DICOM scan: a folder with a series or a study, an enhanced file, or a single picture.

pydicom reads each header, which gives the order and the geometry, and shows that the file is
whole. A SEG or an RTSTRUCT goes to a reader of its own.
"""

import math
from dataclasses import replace
from importlib import import_module

import numpy as np

from segloader.images.formats.dicom.files import fault, is_dicom_file, label_kind, open_dicom
from segloader.images.formats.dicom.headers import DicomFile, describe
from segloader.images.formats.dicom.pixels import voxels_of
from segloader.images.formats.dicom.series import label_in, series_in, stacked
from segloader.images.geometry import placed
from segloader.images.scan import Frame, Scan, Series, Source

__all__ = ["is_dicom_file", "label_kind", "open_dicom", "read"]


def read(source: Source) -> Scan:
    if source.is_label and source.path.is_dir() and (path := label_in(source)):
        source = replace(source, path=path)  # which shares the doubts and the companions
    if source.path.is_dir():
        return _scan(source, series_in(source))
    if kind := label_kind(source.path):
        if not source.is_label:
            raise source.error(
                f"is a DICOM {kind.upper()}, which is a label and not a scan. List it as the "
                "label, and as the image the series that it was drawn on."
            )
        return import_module(f"{__name__}.{kind}").read(source)
    file = describe(source, source.path)
    if not file.planes and file.fault is None:
        wanted = "a SEG, an RTSTRUCT or a mask" if source.is_label else "the folder of a series"
        raise source.error(f"is a DICOM file that holds no image. List {wanted}.")
    return _scan(source, [file])


def _scan(source: Source, files: list[DicomFile]) -> Scan:
    for file in files:
        if file.fault is not None:
            raise fault(source, file.path, file.fault)
    planes, affine = stacked(source, [plane for file in files for plane in file.planes])
    first = planes[0]
    source.check_size(len(planes) * math.prod(first.shape))
    if first.spacing is None:
        source.doubt("gives no pixel spacing; 1 mm is assumed.")
    for doubt in dict.fromkeys(doubt for file in files for doubt in file.doubts):
        source.doubt(doubt)
    is_placed = first.axes is not None and first.position is not None  # a radiograph is not
    scan = placed(source, voxels_of(source, files, planes), affine, 3 if is_placed else 2)
    frames = tuple(plane.frame for plane in planes)
    if source.is_label and _is_the_scan(frames, scan.voxels, source.onto):
        raise source.error(
            "is the scan itself, not a label. List its SEG, its RTSTRUCT or a mask as the label."
        )
    one = files[0]
    series = Series(one.series, one.frame_of_reference, frames, one.patient, one.modality)
    return replace(
        scan,
        placed=is_placed,
        has_spacing=first.spacing is not None,
        series=series,
        calibrated=one.calibrated,
    )


def _is_the_scan(frames: tuple[Frame, ...], voxels: np.ndarray, scan: Scan | None) -> bool:
    """A mask may serve as its own image, in a trial. Intensities go beyond a mask's values."""
    if scan is None or scan.series is None or scan.series.frames != frames:
        return False
    return bool(voxels.min() < 0 or voxels.max() > 255)
