"""Putting a series' planes in order, and seeing that they make one even stack."""

from typing import Any

import numpy as np

from segloader.images.formats.dicom_files import fault, name_in
from segloader.images.formats.dicom_headers import CONVERT
from segloader.images.formats.dicom_planes import Plane
from segloader.images.scan import Source

_UNEVEN = 0.05  # of the step between slices: more than rounding explains
_EXPORT_ONE = (
    "Export one volume by itself, or save its frames as a file of their own, as docs/dicom.md "
    "shows."
)


def stacked(source: Source, planes: list[Plane]) -> tuple[list[Plane], np.ndarray]:
    """The planes by z, and the affine from an index (x, y, z, 1) to LPS."""
    first = planes[0]
    if first.frame.number is not None:
        _check_one_volume(source, planes, repeats=False)
    _check_alike(source, planes)
    affine = np.diag([*((1, 1) if first.spacing is None else first.spacing), 1.0, 1.0])
    if first.axes is None or first.position is None:
        return planes, affine
    normal = np.cross(*first.axes)
    planes = sorted(planes, key=lambda one: float(np.dot(normal, np.asarray(one.position))))
    affine[:3, :2] = first.axes.T * affine.diagonal()[:2]
    affine[:3, 2] = _step(source, planes, normal) if len(planes) > 1 else normal * first.thickness
    affine[:3, 3] = planes[0].position
    return planes, affine


def _name(source: Source, plane: Plane) -> str:
    path, number = plane.frame.path, plane.frame.number
    if number is None:
        return name_in(source, path)
    return f"frame {number}" + ("" if path == source.path else f" of {name_in(source, path)}")


def _way_out(planes: list[Plane], for_slices: str) -> str:
    """Advice to move or remove slices is of no use where they share a file."""
    return for_slices if len({one.frame.path for one in planes}) == len(planes) else _EXPORT_ONE


def _check_one_volume(source: Source, planes: list[Plane], *, repeats: bool) -> None:
    """`repeats` says that positions repeat. Else a mark that differs in every plane is a count."""
    for what in planes[0].marks:
        marks = list(dict.fromkeys(mark for one in planes if (mark := one.marks.get(what))))
        if (count := len(marks)) > 1 and (repeats or count < len(planes)):
            by_file = {(one.frame.path, one.marks.get(what)) for one in planes}
            if len(by_file) > len({one.frame.path for one in planes}):
                advice = _EXPORT_ONE
            else:
                advice = "Give each a folder of its own."
            some = ", ".join(marks[:4]) + ", …" * (count > 4)
            raise source.error(f"holds {count} {what} ({some}), and a scan is only one. {advice}")


def _check_alike(source: Source, planes: list[Plane]) -> None:
    first = planes[0]
    for one in planes if len(planes) > 1 else ():
        if one.axes is None or one.position is None:
            which = "" if one.frame.number is None else f" for frame {one.frame.number}"
            advice = _way_out(planes, "If these are separate pictures, list each file.")
            cause = f"has no position{which}, so the slices cannot be ordered. {advice}"
            raise fault(source, one.frame.path, cause)
        for what in ("shape", "spacing", "axes"):
            mine, theirs = getattr(one, what), getattr(first, what)
            if (mine is None) != (theirs is None) or (
                mine is not None and np.abs(np.subtract(mine, theirs)).max() > 1e-3
            ):
                raise source.error(
                    f"holds slices that differ in their {what}, such as {_name(source, first)} "
                    f"and {_name(source, one)}. "
                    + _way_out(planes, "Remove localisers and other stray images.")
                )


def _step(source: Source, planes: list[Plane], normal: np.ndarray) -> np.ndarray:
    """The vector from each slice to the next, which must be the same throughout."""
    positions = np.array([one.position for one in planes])
    gaps = np.diff(positions @ normal)

    def pair(index: Any) -> str:
        return f"{_name(source, planes[index])} and {_name(source, planes[index + 1])}"

    if gaps.min() <= 0.01 * np.clip(gaps.max(), 0.01, 1):
        _check_one_volume(source, planes, repeats=True)
        one, other = (planes[gaps.argmin() + side].frame.path for side in (0, 1))
        if one == other:
            advice = _EXPORT_ONE
        elif one.parent != other.parent:
            advice = "List one of its subfolders."
        else:
            advice = "Remove duplicates, and give each echo or time point a folder of its own."
        raise source.error(
            f"holds two slices at the same position, {pair(gaps.argmin())}. {advice}"
        )
    step = (positions[-1] - positions[0]) / len(gaps)
    errors = np.linalg.norm(positions - positions[0] - np.outer(range(len(planes)), step), axis=1)
    if errors.max() > _UNEVEN * gaps.min() + min(0.01, gaps.min() / 10):
        if np.ptp(gaps) < _UNEVEN * gaps.min() and np.ptp(gaps) * len(gaps) < errors.max():
            name = _name(source, planes[errors.argmax()])
            raise source.error(f"has unevenly stacked slices: {name} is shifted. {CONVERT}")
        raise source.error(
            f"has missing or unevenly spaced slices: the gap between {pair(gaps.argmax())} is "
            f"{gaps.max():.4g} mm, but others are {gaps.min():.4g} mm. Copy the whole series, "
            "or resample it to even slices."
        )
    return step
