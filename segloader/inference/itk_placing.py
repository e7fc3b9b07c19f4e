"""Giving a NIfTI file the geometry with which ITK, too, lays it on its scan."""

import tempfile
from pathlib import Path

import numpy as np
from nibabel.nifti1 import Nifti1Image

from segloader.cases.case import Case, is_by_reader
from segloader.errors import DataError
from segloader.images.formats import nifti
from segloader.images.formats.dicom.files import is_dicom_file
from segloader.images.formats.nrrd import header_if_nrrd, millimetres
from segloader.images.grid import Grid
from segloader.images.scan import Source


def like_of(case: Case) -> Path | None:
    """The file whose header states the case's grid."""
    return None if is_by_reader(case) else case.images[0]


def is_dicom(case: Case) -> bool:
    return (path := like_of(case)) is not None and (path.is_dir() or is_dicom_file(path))


def write_nifti(voxels: np.ndarray, case: Case, grid: Grid, path: Path) -> None:
    """Write (x, y, ...) voxels on the grid of the case's first image."""
    if not (_is_sheared(grid) and is_dicom(case)):
        return nifti.write_array(voxels, grid, path, like=like_of(case))
    with tempfile.TemporaryDirectory() as folder:
        _tilted(grid).to_filename(like := Path(folder, "geometry.nii"))
        return nifti.write_array(voxels, grid, path, like=like)


def nifti_lies_off(case: Case, grid: Grid) -> bool:
    """Whether ITK shows the scan where no true NIfTI can be: sheared, or with its units ignored."""
    path = like_of(case)
    if path is not None and (header := header_if_nrrd(path)) is not None:
        units = [*header.get("space units", ()), *header.get("units", ())]
        if any(_is_another_length(unit) for unit in units):
            return True
    return _is_sheared(grid) and not is_dicom(case) and not _is_nifti(path)


def _tilted(grid: Grid) -> Nifti1Image:
    """A file with the geometry of a series from a tilted gantry.

    The sform has the slices' true positions. ITK takes no shear from NIfTI, and falls back on the
    qform; that stacks the slices along their normal, as ITK does when it reads the series.
    """
    order = [2, 1, 0, 3]
    true = np.diag([-1.0, -1.0, 1.0, 1.0]) @ grid.affine[order][:, order]
    square, normal = true.copy(), np.cross(true[:3, 0], true[:3, 1])
    square[:3, 2] = normal / np.linalg.norm(normal) * grid.spacing[0]
    image = Nifti1Image(np.zeros((1, 1, 1), np.uint8), None)
    image.header.set_qform(square, "scanner")
    image.header.set_sform(true, "scanner")
    image.header.set_xyzt_units("mm")
    return image


def _is_sheared(grid: Grid) -> bool:
    direction = np.array(grid.direction)
    return not np.allclose(direction.T @ direction, np.eye(3), rtol=0, atol=1e-4)


def _is_another_length(unit: str) -> bool:
    try:
        return millimetres(Source(Path()), unit) != 1
    except DataError:  # that of an axis of time or channels
        return False


def _is_nifti(path: Path | None) -> bool:
    try:
        return path is not None and nifti.read_header(Source(path)) is not None
    except DataError:
        return False
