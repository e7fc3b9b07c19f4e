"""Making one even stack of a series' frames, ordered by position."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from segloader.images.formats.dicom.files import FrameTags, fault, name_in, whole_file
from segloader.images.formats.dicom.headers import CONVERT, DicomFile, FrameLayout
from segloader.images.formats.dicom.pet import with_suv
from segloader.images.formats.dicom.pixels import Pixels
from segloader.images.geometry import placed
from segloader.images.scan import DamageError, Frame, Scan, Source

_UNEVEN = 0.05  # of the step between slices: more than rounding explains
_SEPARATE = (
    "Remove duplicates and stray images. Export one volume by itself, give each a folder of its "
    "own, or save its frames as a file, as docs/dicom.md shows."
)


def scan_of(source: Source, files: list[DicomFile]) -> Scan:
    """The scan that the files of one series make."""
    for file in files:
        if file.fault is not None:
            raise fault(source, file.path, file.fault)
    planes = [plane for file in files for plane in file.planes]
    first = planes[0]
    if first.frame.number is not None:
        _check_one_volume(source, planes, repeats=False)
    _check_alike(source, planes)
    source.check_size(len(planes) * math.prod(first.shape))
    if first.spacing is None and len(planes) > 1:
        raise source.error("gives its slices' positions, but no PixelSpacing. Export it again.")
    if first.spacing is None:
        source.warn("gives no single pixel spacing, so its lengths are in pixels.")
    spacing = np.ones(2) if first.spacing is None else first.spacing
    affine, steps = np.diag([*spacing[::-1], 1.0, 1.0]), None
    if first.axes is not None and first.frame.position:  # a radiograph has no place
        normal, steps = np.cross(*first.axes[::-1]), first.axes * spacing[:, None]
        planes.sort(key=lambda one: float(normal @ np.array(one.frame.position)))
        onward = _step(source, planes, normal) if len(planes) > 1 else normal * first.thickness
        affine[:3] = np.column_stack([*steps[::-1], onward, np.array(planes[0].frame.position)])
    frames = tuple(plane.frame for plane in planes)
    scan = placed(source, _voxels(source, files, frames), affine, 2 if steps is None else 3)
    onto = source.onto
    is_own = source.is_label and onto and onto.series and onto.series.frames == frames
    # A mask may serve as its own image, in a trial. Intensities go beyond a mask's values.
    if is_own and (scan.voxels.min() < 0 or scan.voxels.max() > 255):
        raise source.error("is the scan itself, not a label. List its SEG, its RTSTRUCT or a mask.")
    series = replace(files[0].series, frames=frames, steps=steps)
    if series.modality == "PT":
        series = with_suv(series, min(files, key=lambda file: file.acquired or "~").path)
    scan = replace(scan, series=series, placed=steps is not None)
    return replace(scan, has_spacing=first.spacing is not None, calibrated=files[0].calibrated)


def _voxels(source: Source, files: list[DicomFile], frames: tuple[Frame, ...]) -> np.ndarray:
    """The voxels (c, z, y, x) of the files, whose frames are given in their order along z."""
    places, voxels = {frame: z for z, frame in enumerate(frames)}, np.zeros(0)
    for file in files:
        try:
            header = whole_file(file.path, source.max_voxels)
            pixels, tags = Pixels(header), FrameTags.of(header)
            for index, plane in enumerate(file.planes):
                values = np.moveaxis(pixels.values(index, tags[index]), -1, 0)
                dtype = _narrowest(values)
                if not voxels.size:
                    voxels = np.zeros((len(values), len(frames), *values.shape[1:]), dtype)
                elif len(values) != len(voxels):
                    raise DamageError("only some of the slices are in colour")
                elif not np.can_cast(dtype, voxels.dtype):  # this slice has another rescaling
                    wider = np.result_type(dtype, voxels.dtype)
                    voxels = voxels.astype(np.float32 if wider.kind == "f" else wider)
                voxels[:, places[plane.frame]] = values
        except DamageError as damage:
            raise fault(source, file.path, damage.cause) from damage
    return voxels


def _narrowest(values: np.ndarray) -> np.dtype:
    if values.dtype.kind == "f":
        return np.dtype(np.float32)
    if values.itemsize > 2 and -(2**15) <= values.min() <= values.max() < 2**15:
        return np.dtype(np.int16)  # an intercept widens the type, but rarely the values
    return values.dtype


def _plane_name(source: Source, plane: FrameLayout) -> str:
    path, number = plane.frame.path, plane.frame.number
    if number is None:
        return name_in(source, path)
    return f"frame {number}" + ("" if path == source.path else f" of {name_in(source, path)}")


def _check_one_volume(source: Source, planes: list[FrameLayout], *, repeats: bool) -> None:
    """`repeats` says that positions repeat. Else a mark that differs in every plane is a count."""
    for what in planes[0].marks:
        marks = list(dict.fromkeys(mark for one in planes if (mark := one.marks.get(what))))
        if (count := len(marks)) > 1 and (repeats or count < len(planes)):
            some = ", ".join(marks[:4]) + ", …" * (count > 4)
            raise source.error(f"holds {count} {what} ({some}), not one scan. {_SEPARATE}")


def _check_alike(source: Source, planes: list[FrameLayout]) -> None:
    first = planes[0]
    for one in planes if len(planes) > 1 else ():
        if one.axes is None or one.frame.position is None:
            which = "" if one.frame.number is None else f" for frame {one.frame.number}"
            advice = "If these are separate pictures, list each file."
            cause = f"has no position{which}, so the slices cannot be ordered. {advice}"
            raise fault(source, one.frame.path, cause)
        for what in ("shape", "spacing", "axes"):
            mine, theirs = getattr(one, what), getattr(first, what)
            if mine is theirs:  # as when both are None
                continue
            if mine is None or theirs is None or np.abs(np.subtract(mine, theirs)).max() > 1e-3:
                pair = f"{_plane_name(source, first)} and {_plane_name(source, one)}"
                cause = f"holds slices that differ in their {what}, such as {pair}"
                raise source.error(f"{cause}. {_SEPARATE}")


def _step(source: Source, planes: list[FrameLayout], normal: np.ndarray) -> np.ndarray:
    """The vector from each slice to the next, which must be the same throughout."""
    positions = np.array([one.frame.position for one in planes])
    gaps = np.diff(positions @ normal)

    def pair(index: Any) -> str:
        return f"{_plane_name(source, planes[index])} and {_plane_name(source, planes[index + 1])}"

    if gaps.min() <= 0.01 * np.clip(gaps.max(), 0.01, 1):
        _check_one_volume(source, planes, repeats=True)
        cause = f"holds two slices at the same position, {pair(gaps.argmin())}"
        raise source.error(f"{cause}. {_SEPARATE}")
    step = (positions[-1] - positions[0]) / len(gaps)
    errors = np.linalg.norm(positions - positions[0] - np.outer(range(len(planes)), step), axis=1)
    if errors.max() > _UNEVEN * gaps.min() + min(0.01, gaps.min() / 10):
        if np.ptp(gaps) < _UNEVEN * gaps.min() and np.ptp(gaps) * len(gaps) < errors.max():
            name = _plane_name(source, planes[errors.argmax()])
            raise source.error(f"has unevenly stacked slices: {name} is shifted. {CONVERT}")
        raise source.error(
            f"has missing or unevenly spaced slices: the gap between {pair(gaps.argmax())} is "
            f"{gaps.max():.4g} mm, but others are {gaps.min():.4g} mm. Copy the whole series, "
            "or resample it to even slices."
        )
    return step
