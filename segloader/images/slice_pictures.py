"""A volume's label as a folder with one picture for each slice."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from segloader.images.formats import READ, ending_of
from segloader.images.grid import Grid
from segloader.images.scan import Scan, Source

_MOST_MASKS = 8  # with no scan to tell, more numbered pictures than this are taken for slices
_NAME_THEM = "Name each picture as its DICOM file is named, or save the label as NIfTI."


def is_slice_stack(folder: Path, onto: Scan | None) -> bool:
    """Whether a label's folder holds the slices of the scan `onto`, and not masks of all of it."""
    pictures = _pictures(folder)
    if not pictures or (onto is not None and onto.grid.shape[0] == 1):
        return False
    if onto is None:
        return len(pictures) > _MOST_MASKS and _numbers(pictures) is not None
    first = READ[str(ending_of(pictures[0].name))]
    return first.module != "tiff" or first.load().is_one_page(pictures[0])


def read_slices(source: Source, read: Callable[[Source], Scan]) -> Scan:
    """The pictures as one label, each on its slice of `source.onto`."""
    if (onto := source.onto) is None:
        raise source.error("holds a picture for each slice, which needs its scan. List that too.")
    paths = _pictures(source.path)
    if len(paths) != onto.grid.shape[0]:
        raise source.error(
            f"holds {len(paths):,} pictures, but {source.onto_name} has {onto.grid.shape[0]:,} "
            "slices. Give every slice one, even if it is empty, and remove any others."
        )
    source.check_size(len(paths) * onto.grid.shape[1] * onto.grid.shape[2])
    flat = replace(onto, grid=Grid((1, *onto.grid.shape[1:])), placed=False)
    slices = []
    for path in _by_slice(source, paths, onto):
        slices.append(one := read(replace(source, path=path, onto=flat)))
        if one.grid.shape != flat.grid.shape:
            raise source.error(
                f"holds {path.name}, which is not the size of a slice of {source.onto_name}. "
                "Check that they belong together."
            )
    return _stacked(source, slices, Grid(onto.grid.shape))


def _pictures(folder: Path) -> list[Path]:
    """In natural order, so that 2 comes before 10. Empty if the folder holds other images too."""
    paths = [p for p in folder.iterdir() if p.name[0] != "."] if folder.is_dir() else []
    kinds = {path: READ[ending] for path in paths if (ending := ending_of(path.name))}
    return sorted(kinds, key=_natural) if all(one.picture for one in kinds.values()) else []


def _natural(path: Path) -> list[str]:
    return [part.zfill(80) for part in re.split(r"(\d+)", path.name)]


def _numbers(paths: Sequence[Path]) -> list[int] | None:
    """The one number in which the files' names differ; None if they differ in more."""
    parts = [re.split(r"([0-9]+)", path.stem) for path in paths]
    varied = [set(column) for column in zip(*parts, strict=False) if len(set(column)) > 1]
    if len({len(one) for one in parts}) > 1 or len(varied) != 1:
        return None
    return sorted(map(int, varied[0])) if all(map(str.isdecimal, varied[0])) else None


def _by_slice(source: Source, paths: list[Path], onto: Scan) -> list[Path]:
    """The pictures along z: by their DICOM files' names, or else in the order of those names."""
    files = [frame.path for frame in onto.series.frames] if onto.series else []
    named = {path.stem: path for path in paths}
    for stems in ([file.stem for file in files], [file.name for file in files]):
        if sorted(stems) == sorted(named) and len(named) == len(paths):
            return [named[stem] for stem in stems]
    numbers = _numbers(paths) or []
    if len(numbers) != len(paths) or len(set(np.diff(numbers).tolist())) > 1:
        raise source.error(
            f"holds pictures, from {paths[0].name} to {paths[-1].name}, that are not numbered in "
            "even steps, so their order is in doubt. Number them as the slices are."
        )
    if len(set(files)) > 1:
        by_name = sorted(files, key=_natural)
        if files not in (by_name, by_name[::-1]):
            raise source.error(
                f"holds numbered pictures, but the files of {source.onto_name} are not named in "
                f"the order of their slices, so which belongs to which is in doubt. {_NAME_THEM}"
            )
        return paths if files == by_name else paths[::-1]
    if onto.series:  # frames of one file, in the order in which it stores them
        return [paths[(frame.number or 1) - 1] for frame in onto.series.frames]
    return paths


def _stacked(source: Source, slices: list[Scan], grid: Grid) -> Scan:
    """Programs save each picture in whatever mode suits it, and an empty one says nothing."""
    marked = [one for one in slices if one.voxels.any()] or slices[:1]
    first, planes = marked[0], [one.voxels[:, 0] for one in slices]
    segments = tuple(sorted({s for one in marked for s in one.segments}, key=lambda s: s.value))
    kinds = {(len(one.voxels), one.white, bool(one.segments)) for one in marked}
    if len(kinds) > 1 or len({one.value for one in segments}) < len(segments):
        if any(one.segments or not np.isin(one.voxels, (0, one.white)).all() for one in marked):
            raise source.error("holds pictures of different modes or palettes. Save them alike.")
        planes = [255 * np.sign(plane[:3].max(axis=0)[None]).astype("u1") for plane in planes]
        first = replace(first, voxels=planes[0][:, None], white=255)
    voxels = np.zeros((len(first.voxels), *grid.shape), first.voxels.dtype)
    for z, plane in enumerate(planes):
        voxels[:, z] = plane if plane.any() else 0
    lossy = any(one.lossy for one in slices)
    stack = replace(first, voxels=voxels, grid=grid, ndim=3, segments=segments, lossy=lossy)
    return replace(stack, placed=False, has_spacing=False, dots_per_inch=None, as_viewed=None)
