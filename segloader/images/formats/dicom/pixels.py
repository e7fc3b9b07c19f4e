"""Decoding the frames of a DICOM file."""

import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate, generate_frames
from pydicom.pixels import apply_color_lut, iter_pixels

from segloader.images.formats.dicom.files import (
    DamageError,
    fault,
    hint,
    is_gzipped,
    open_dicom,
    parsing,
    whole,
)
from segloader.images.formats.dicom.headers import DicomFile, Plane, read_header
from segloader.images.formats.itk_files import reader_of
from segloader.images.scan import Source

_BY_PYDICOM = (*uid.UncompressedTransferSyntaxes, uid.RLELossless, "")
_LAYOUT = (
    "Rows",
    "Columns",
    "SamplesPerPixel",
    "PlanarConfiguration",
    "BitsAllocated",
    "BitsStored",
    "HighBit",
    "PixelRepresentation",
)


class _UndecodedError(DamageError):
    cause = (
        "is damaged, or stored in a way that SimpleITK cannot decode. Export it again, without "
        "compression if it has any."
    )


def voxels_of(source: Source, files: list[DicomFile], planes: list[Plane]) -> np.ndarray:
    """The voxels (c, z, y, x) of the files, whose planes are given in their order along z."""
    places = {one.frame: z for z, one in enumerate(planes)}
    voxels = None
    for file in files:
        try:
            for plane, pixels in zip(file.planes, _frames(file), strict=True):
                dtype = _narrowest(pixels)
                if voxels is None:
                    voxels = np.zeros((pixels.shape[2], len(planes), *pixels.shape[:2]), dtype)
                elif pixels.shape[2] != len(voxels):
                    raise DamageError("only some of the slices are in colour")
                elif not np.can_cast(dtype, voxels.dtype):  # this slice has another rescaling
                    wider = np.result_type(dtype, voxels.dtype)
                    voxels = voxels.astype(np.float32 if wider.kind == "f" else wider)
                voxels[:, places[plane.frame]] = np.moveaxis(pixels, -1, 0)
        except DamageError as damage:
            raise fault(source, file.path, damage.cause) from damage
    assert voxels is not None
    return voxels


def _narrowest(pixels: np.ndarray) -> np.dtype:
    if pixels.dtype.kind == "f":
        return np.dtype(np.float32)
    if pixels.itemsize > 2 and -(2**15) <= pixels.min() <= pixels.max() < 2**15:
        return np.dtype(np.int16)  # an intercept widens the type, but rarely the values
    return pixels.dtype.newbyteorder("=")


def _frames(file: DicomFile) -> Iterator[np.ndarray]:
    """Each frame's values (y, x, c), in the file's order."""
    if file.planes[0].frame.number is None:
        yield _classic(file)
        return
    header = _whole_file(file)
    colours = hint(header, "PhotometricInterpretation")
    frames = _stored(header) if file.syntax in _BY_PYDICOM else _unpacked(header, file)
    for plane in file.planes:
        if (stored := next(frames, None)) is None:
            raise DamageError(f"it holds fewer than its {file.frames:,} frames")
        if colours == "PALETTE COLOR":
            with parsing():
                stored = apply_color_lut(stored.reshape(plane.shape[:2]), header)
        elif colours == "MONOCHROME1" and stored.dtype.kind != "f":
            stored = ~stored
            if stored.dtype.kind == "u":
                stored &= 2 ** min(whole(header, "BitsStored"), 8 * stored.itemsize) - 1
        yield _rescaled(stored.reshape(*plane.shape[:2], -1), plane.slope, plane.intercept)
    if next(frames, None) is not None:
        raise DamageError(f"it holds more than its {file.frames:,} frames")


def _rescaled(stored: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    if (slope, intercept) == (1, 0):
        return stored
    fits = abs(slope) * 256.0**stored.itemsize + abs(intercept) < 2**31
    if stored.dtype.kind != "f" and slope.is_integer() and intercept.is_integer() and fits:
        return stored.astype(np.int32) * int(slope) + int(intercept)
    return stored.astype(np.float64) * slope + intercept


def _whole_file(file: DicomFile) -> Dataset:
    voxels = file.frames * math.prod(file.planes[0].shape)
    with parsing(), open_dicom(file.path, voxels) as stream:
        return read_header(stream, defer_size=None)


def _stored(header: Dataset) -> Iterator[np.ndarray]:
    if not hint(header.file_meta, "TransferSyntaxUID"):
        _, little = header.original_encoding
        syntax = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        header.file_meta.TransferSyntaxUID = syntax
    with parsing():
        yield from iter_pixels(header)


def _unpacked(header: Dataset, file: DicomFile) -> Iterator[np.ndarray]:
    """Hand each compressed frame to SimpleITK as a picture with nothing to rescale or invert."""
    picture = Dataset()
    picture.file_meta = FileMetaDataset()
    picture.SOPClassUID, picture.SOPInstanceUID = uid.SecondaryCaptureImageStorage, "1.2"
    is_grey = file.planes[0].shape[2] == 1
    colours = "MONOCHROME2" if is_grey else hint(header, "PhotometricInterpretation")
    layout: Any = {name: whole(header, name) for name in _LAYOUT if hint(header, name)}
    with parsing():
        picture.update(layout)
        picture.PhotometricInterpretation = colours
        picture.file_meta.TransferSyntaxUID = uid.UID(file.syntax)
        frames = list(generate_frames(header.PixelData, number_of_frames=file.frames))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "frame.dcm")
        for frame in frames:
            with parsing():
                picture.add_new("PixelData", "OB", encapsulate([frame]))
                picture.save_as(path, enforce_file_format=True)
            yield _by_itk(path, file.planes[0])


def _classic(file: DicomFile) -> np.ndarray:
    (plane,) = file.planes
    is_rle = file.syntax == uid.RLELossless  # SimpleITK fails on some valid run-length encodings
    if not is_rle and not is_gzipped(file.path):
        return _by_itk(file.path, plane)
    with ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "slice.dcm")
        with parsing():
            stream = stack.enter_context(open_dicom(file.path, math.prod(plane.shape)))
            if is_rle:
                unpacked = pydicom.dcmread(stream, force=True)
                unpacked.decompress()
                unpacked.save_as(path)
            else:
                with open(path, "wb") as copy:
                    shutil.copyfileobj(stream, copy)
        return _by_itk(path, plane)


def _by_itk(path: Path, plane: Plane) -> np.ndarray:
    rows, columns, _ = plane.shape
    try:
        with reader_of(path, "GDCMImageIO") as reader:
            if reader.GetSize() != (columns, rows, 1):
                raise _UndecodedError
            image = reader.Execute()
    except RuntimeError as error:
        raise _UndecodedError from error
    return sitk.GetArrayFromImage(image).reshape(rows, columns, -1)
