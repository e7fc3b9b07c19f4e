"""A folder of DICOM slices, or a single one.

pydicom reads each header, which gives the order and the geometry, and shows that the file is
whole. SimpleITK then decodes and rescales each slice by itself.
"""

import os
import re
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom.pixels.utils import get_expected_length

from segloader.errors import DataError
from segloader.images.formats.dicom_files import is_dicom_file, label_kind, open_dicom
from segloader.images.geometry import placed
from segloader.images.itk_files import reader_of
from segloader.images.scan import Frame, Scan, Series, Source

__all__ = ["is_dicom_file", "label_kind", "open_dicom", "read"]

_CONVERT = "Convert it to NIfTI, with dcm2niix for instance."
_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_UNDEFINED_LENGTH = 0xFFFFFFFF
_UNEVEN = 0.05  # of the step between slices: more than rounding explains


@dataclass(frozen=True)
class _Slice:
    path: Path
    series: str
    title: str
    shape: tuple[int, int, int]  # rows, columns, samples
    spacing: np.ndarray | None  # x, y
    axes: np.ndarray | None  # a row each for x and y
    position: np.ndarray | None
    thickness: float
    is_rle: bool
    is_inverted: bool
    has_table: bool
    frame_of_reference: str
    frame: Frame


def read(source: Source) -> Scan:
    if source.is_label and source.path.is_dir():
        files = [path for path in source.path.iterdir() if is_dicom_file(path)]
        if len(files) == 1 and label_kind(files[0]):
            source = replace(source, path=files[0])
    if kind := label_kind(source.path):
        if not source.is_label:
            raise source.error(
                f"is a DICOM {kind.upper()}, which is a label and not a scan. List it in the "
                "label column, and as the image the series that it was drawn on."
            )
        return import_module(f"{__package__}.dicom_{kind}").read(source)
    if source.path.is_dir():
        stack = _slices(source)
    elif single := _describe(source, source.path):
        stack = [single]
    else:
        raise source.error("is a DICOM file that holds no image. List the folder of a series.")
    first = stack[0]
    _check_alike(source, stack)
    rows, columns, samples = first.shape
    source.check_size(len(stack) * rows * columns * samples)
    if first.spacing is None:
        source.doubt("gives no pixel spacing; 1 mm is assumed.")
    if any(one.is_inverted for one in stack):
        source.doubt(
            "is MONOCHROME1 (low values are white), so its stored values are inverted, as "
            "SimpleITK does. Check that they are what you expect."
        )
    if any(one.has_table for one in stack):
        source.doubt(
            "has a modality lookup table, which is not applied: its values are the stored ones. "
            "Export it with the table applied."
        )
    affine = np.diag([*((1, 1) if first.spacing is None else first.spacing), 1.0, 1.0])
    if first.axes is None or first.position is None:  # a radiograph or a screenshot
        scan = placed(source, _voxels(source, stack), affine, 2)
        return replace(scan, placed=False, series=_series(stack))
    normal = np.cross(*first.axes)
    stack.sort(key=lambda one: float(np.dot(normal, np.asarray(one.position))))
    affine[:3, :2] = first.axes.T * affine.diagonal()[:2]
    affine[:3, 2] = _step(source, stack, normal) if len(stack) > 1 else normal * first.thickness
    affine[:3, 3] = stack[0].position
    return replace(placed(source, _voxels(source, stack), affine), series=_series(stack))


def _series(stack: list[_Slice]) -> Series:
    return Series(stack[0].series, stack[0].frame_of_reference, tuple(one.frame for one in stack))


def _slices(source: Source) -> list[_Slice]:
    paths = sorted(path for path in source.path.iterdir() if not path.name.startswith("."))
    slices: list[_Slice] = []
    others, foreign = [], []
    for path in paths:
        if path.is_file():
            with open(path, "rb") as file:
                head = file.read(132)
            if head.startswith(b"version https://git-lfs"):
                raise source.error("holds Git LFS pointers, not the data. Run `git lfs pull`.")
            bare = head[:2] in (b"\x02\0", b"\x08\0")  # old files have no preamble
            if head[128:] == b"DICM" or bare:
                if one := _describe(source, path):
                    slices.append(one)
            elif path.suffix.lower() in (".dcm", ".ima") or not head[:128].strip(b"\0"):
                others.append(path)
            else:
                foreign.append(path)
        elif not path.exists():
            others.append(path)
    if not slices:
        below = "one of its subfolders" if any(map(Path.is_dir, paths)) else "an image file"
        raise source.error(f"is a folder with no DICOM images directly in it. List {below}.")
    endings = {".dcm", ".ima", *(one.path.suffix.lower() for one in slices)}
    for path in others:
        if path.suffix.lower() in endings or path.suffix[1:].isdigit():
            raise _fault(source, path, "is empty or damaged. Copy it again, or remove it.")
    patterns = {_pattern(one.path) for one in slices}
    for path in foreign:  # a lost first or last slice leaves no gap to notice
        if _pattern(path) in patterns:
            cause = "is named like a slice but is not DICOM. Copy it again, or remove it."
            raise _fault(source, path, cause)
    return slices


def _pattern(path: Path) -> str:
    """A file's name, whatever its numbers."""
    return re.sub(r"[0-9a-fA-F]*\d[0-9a-fA-F]*", "0", path.name)


def _fault(source: Source, path: Path, cause: str) -> DataError:
    return source.error(cause if path == source.path else f"holds {path.name}, which {cause}")


def _describe(source: Source, path: Path) -> _Slice | None:
    """One file's header; None for a file without an image, such as a report or a DICOMDIR."""
    try:
        with open(path, "rb") as file:
            header = pydicom.dcmread(file, defer_size=1024, force=True)
            kind = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
            if not any(name in header for name in _PIXELS):
                known = kind is not None and kind.type == "SOP Class"
                known &= "Modality" in header or "DirectoryRecordSequence" in header
                if known and "Image Storage" not in kind.name and "Rows" not in header:
                    return None
                raise EOFError
            if path != source.path and header.get("Modality") in ("RTDOSE", "SEG"):
                return None
            if int(header.get("NumberOfFrames") or 1) > 1:
                raise _fault(source, path, f"is a multi-frame DICOM file. {_CONVERT}")
            if "MOSAIC" in (header.get("ImageType") or ()):
                raise _fault(source, path, f"is a Siemens mosaic of many slices. {_CONVERT}")
            _check_whole(header, os.fstat(file.fileno()).st_size)
            return _slice(path, header)
    except (DataError, PermissionError):
        raise
    except EOFError:
        raise _fault(source, path, "ends before its pixels do. Copy the file again.") from None
    except Exception as error:
        raise _fault(source, path, f"is damaged ({str(error)[:200]}). Copy it again.") from error


def _check_whole(header: Any, size: int) -> None:
    syntax = header.file_meta.get("TransferSyntaxUID")
    name = next(name for name in _PIXELS if name in header)
    element = header.get_item(name, keep_deferred=True)
    stored, allocated = header.get("BitsStored", header.BitsAllocated), header.BitsAllocated
    if allocated not in (1, 8, 16, 32, 64) or not 0 < stored <= allocated:
        raise ValueError(f"it claims {stored} of {allocated} bits a pixel")
    if header.SamplesPerPixel not in (1, 3) or header.get("PixelRepresentation", 0) not in (0, 1):
        raise ValueError("its pixel type is impossible")
    if element.length == _UNDEFINED_LENGTH:  # compressed: pydicom has found its end
        return
    expected = get_expected_length(header)
    held = size - element.value_tell
    if syntax is not None and syntax.is_transfer_syntax and syntax.is_deflated:
        held = element.length
    if min(element.length, held) < expected:
        raise EOFError
    if element.length > expected + 2:
        raise ValueError(f"it holds {element.length:,} bytes of pixels, not {expected:,}")


def _slice(path: Path, header: Any) -> _Slice:
    def numbers(count: int, *names: str) -> np.ndarray | None:
        for name in names:
            if header.get(name) not in (None, ""):
                values = np.array(header.get(name), np.float64).reshape(count)
                if not np.isfinite(values).all():
                    raise ValueError(f"its {name} is not finite")
                return values
        return None

    spacing = numbers(2, "PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing")
    if spacing is not None and spacing.min() <= 0:
        raise ValueError("its pixel spacing is not positive")
    axes = numbers(6, "ImageOrientationPatient")
    if axes is not None and np.abs(np.linalg.norm(axes.reshape(2, 3), axis=1) - 1).max() > 0.01:
        raise ValueError("its orientation is not two unit vectors")
    if (slope := numbers(1, "RescaleSlope")) is not None and slope[0] == 0:
        raise ValueError("its rescale slope is 0")
    numbers(1, "RescaleIntercept")
    thickness = numbers(1, "SpacingBetweenSlices", "SliceThickness")
    return _Slice(
        path,
        str(header.get("SeriesInstanceUID", "")),
        str(header.get("SeriesDescription") or header.get("SeriesInstanceUID") or "unnamed"),
        (int(header.Rows), int(header.Columns), int(header.SamplesPerPixel)),
        None if spacing is None else spacing[::-1],
        None if axes is None else axes.reshape(2, 3),
        numbers(3, "ImagePositionPatient"),
        1.0 if thickness is None else abs(thickness[0]) or 1.0,
        header.file_meta.get("TransferSyntaxUID") == pydicom.uid.RLELossless,
        header.get("PhotometricInterpretation") == "MONOCHROME1",
        bool(header.get("ModalityLUTSequence")),
        str(header.get("FrameOfReferenceUID", "")),
        Frame(path, str(header.get("SOPClassUID", "")), str(header.get("SOPInstanceUID", ""))),
    )


def _check_alike(source: Source, stack: list[_Slice]) -> None:
    series = Counter(one.series for one in stack)
    if len(series) > 1:
        titles = {one.series: one.title for one in stack}
        names = "; ".join(f"{titles[uid]}: {count} files" for uid, count in series.most_common(4))
        raise source.error(f"holds {len(series)} series ({names}). Give each a folder of its own.")
    first = stack[0]
    for one in stack if len(stack) > 1 else ():
        if one.axes is None or one.position is None:
            raise _fault(source, one.path, "has no position, so the slices cannot be ordered.")
        for what in ("shape", "spacing", "axes"):
            mine, theirs = getattr(one, what), getattr(first, what)
            if (mine is None) != (theirs is None) or (
                mine is not None and np.abs(np.subtract(mine, theirs)).max() > 1e-3
            ):
                raise source.error(
                    f"holds slices that differ in their {what}, such as {first.path.name} and "
                    f"{one.path.name}. Remove localisers and other stray images."
                )


def _step(source: Source, stack: list[_Slice], normal: np.ndarray) -> np.ndarray:
    """The vector from each slice to the next, which must be the same throughout."""
    positions = np.array([one.position for one in stack])
    gaps = np.diff(positions @ normal)

    def pair(index: Any) -> str:
        return f"{stack[index].path.name} and {stack[index + 1].path.name}"

    if gaps.min() <= 0.01 * gaps.max():
        raise source.error(
            f"holds two slices at the same position, {pair(gaps.argmin())}. Remove duplicates, "
            "and give each echo or time point a folder of its own."
        )
    step = (positions[-1] - positions[0]) / len(gaps)
    errors = np.linalg.norm(positions - positions[0] - np.outer(range(len(stack)), step), axis=1)
    if errors.max() > _UNEVEN * gaps.min() + min(0.01, gaps.min() / 10):
        if np.ptp(gaps) < _UNEVEN * gaps.min() and np.ptp(gaps) * len(gaps) < errors.max():
            name = stack[errors.argmax()].path.name
            raise source.error(f"has unevenly stacked slices: {name} is shifted. {_CONVERT}")
        raise source.error(
            f"has missing or unevenly spaced slices: the gap between {pair(gaps.argmax())} is "
            f"{gaps.max():.4g} mm, but others are {gaps.min():.4g} mm. Copy the whole series, "
            "or resample it to even slices."
        )
    return step


def _decoded(one: _Slice) -> sitk.Image:
    path = one.path
    with ExitStack() as stack:
        if one.is_rle:  # SimpleITK fails on some valid run-length encodings
            unpacked = pydicom.dcmread(path, force=True)
            unpacked.decompress()
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "slice.dcm")
            unpacked.save_as(path)
        return stack.enter_context(reader_of(path, "GDCMImageIO")).Execute()


def _voxels(source: Source, stack: list[_Slice]) -> np.ndarray:
    rows, columns, _ = stack[0].shape
    voxels = np.empty(0)
    for z, one in enumerate(stack):
        try:
            image = _decoded(one)
            pixels = np.moveaxis(
                sitk.GetArrayViewFromImage(image).reshape(rows, columns, -1), -1, 0
            )
        except (RuntimeError, ValueError, AttributeError) as error:
            cause = "is damaged, or compressed in a way that SimpleITK cannot decode."
            raise _fault(source, one.path, f"{cause} Export it again.") from error
        dtype = np.dtype(np.float32) if pixels.dtype.kind == "f" else pixels.dtype
        if (
            dtype.itemsize > 2
            and dtype.kind in "iu"
            and -(2**15) <= pixels.min() <= pixels.max() < 2**15
        ):
            dtype = np.dtype(np.int16)  # an intercept widens the type, but rarely the values
        if z == 0:
            voxels = np.empty((len(pixels), len(stack), rows, columns), dtype)
        elif not np.can_cast(dtype, voxels.dtype):  # this slice has another rescaling
            wider = np.result_type(dtype, voxels.dtype)
            voxels = voxels.astype(np.float32 if wider.kind == "f" else wider)
        voxels[:, z] = pixels
    return voxels
