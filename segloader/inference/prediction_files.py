"""The names of prediction files, and writing them on their scans' grids."""

import math
import os
import re
import tempfile
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from isal import igzip

from segloader.cases.case import Case, files_of
from segloader.errors import DataError
from segloader.images.formats.nifti import read_header
from segloader.images.grid import Grid
from segloader.images.scan import Source
from segloader.images.writing import write_image

ENDINGS = (".nii.gz", ".nii", ".mha", ".mhd", ".nrrd", ".nhdr", ".png", ".tif", ".tiff")
_UNSAFE = re.compile(r'^\.|[/\\:*?"<>|\x00-\x1f]')
_ATTACHED = {".mhd": ".mha", ".nhdr": ".nrrd"}
# A header takes % for a pattern and LIST or LOCAL for a keyword, and drops what leads a name.
_NOT_IN_A_HEADER = re.compile(r"%|^(\s|=|LIST|LOCAL)", re.IGNORECASE)
_DATA_FILE = re.compile(
    rb"^\s*(?:ElementDataFile\s*=|data ?file:)(.*)$", re.MULTILINE | re.IGNORECASE
)
_GEOMETRY = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z"),
)


def stem(case: Case) -> str:
    """The id as a file name: a leading dot, slashes and the like become %2E, %2F and so on."""
    return _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", case.id)


def label_path(case: Case, folder: Path) -> Path:
    """`<id>` in the format of the case's first image; PNG for JPEG, and else NIfTI."""
    name = re.sub(r"\.jpe?g$", ".png", case.images[0].name.lower())
    ending = next((ending for ending in ENDINGS if name.endswith(ending)), ".nii.gz")
    if _NOT_IN_A_HEADER.search(stem(case)):
        ending = _ATTACHED.get(ending, ending)
    return folder / (stem(case) + (".nii.gz" if case.images[0].is_dir() else ending))


def probabilities_path(case: Case, folder: Path) -> Path:
    return folder / "probabilities" / f"{stem(case)}.nii.gz"


def check_destinations(cases: Sequence[Case], folder: Path, probabilities: bool) -> None:
    """Refuse a folder in which a prediction would replace an input, or another prediction."""
    listed = [path for case in cases for path in files_of(case)]
    inputs = {_identity(file): file for path in listed for file in (path, *_voxel_files(path))}
    inputs.pop(None, None)
    advice = "Choose another output folder."
    if _identity(folder) in inputs:
        raise DataError(f"{folder} is itself an input. {advice}")
    taken: dict[str, str] = {}
    for case in cases:
        path = label_path(case, folder)
        for target in [path, *[probabilities_path(case, folder)] * probabilities]:
            if source := inputs.get(_identity(target)):
                raise DataError(f"The prediction of {case.id} would overwrite {source}. {advice}")
        raw = path.with_suffix(".raw")
        if (
            path.suffix in _ATTACHED
            and raw.exists()
            and (not path.exists() or _identity(raw) in inputs)
        ):
            raise DataError(f"The prediction of {case.id} would overwrite {raw}. {advice}")
        if len(os.fsencode(stem(case))) > 240:
            raise DataError(f"The id {case.id} is too long for a file name. Shorten it.")
        name = unicodedata.normalize("NFC", stem(case)).casefold()
        if (other := taken.setdefault(name, case.id)) != case.id:
            raise DataError(
                f"The ids {other!r} and {case.id!r} give one file name, on some systems or on "
                "all. Change one of them."
            )


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DataError(
            f"{folder} cannot be made ({error.strerror}). Choose another output folder."
        ) from None


def write_label(values: np.ndarray, case: Case, grid: Grid, ndim: int, path: Path) -> None:
    """Write (z, y, x) values on the grid of the case's first image."""
    if path.name.endswith((".nii", ".nii.gz")):
        _write_nifti(values.T if ndim == 3 else values[0].T, case, grid, path)
    else:
        write_image(grid.to_image(values, ndim), path)


def array_on_disk(folder: Path, shape: tuple[int, ...]) -> np.ndarray:
    """Float32 zeros, (z, y, x, channels), in a nameless file, as they may not fit in memory."""
    with tempfile.TemporaryFile(dir=folder) as file:
        if hasattr(os, "posix_fallocate"):  # or a full disk would kill the process with SIGBUS
            os.posix_fallocate(file.fileno(), 0, 4 * math.prod(shape))
        planes = np.memmap(file, np.float32, "w+", shape=(shape[-1], *shape[:-1]))
    return np.moveaxis(np.asarray(planes), 0, -1)


def write_probabilities(probabilities: np.ndarray, case: Case, grid: Grid, path: Path) -> None:
    """Write (z, y, x, channels) as a 4D NIfTI file."""
    _write_nifti(probabilities.transpose(2, 1, 0, 3), case, grid, path)


def _voxel_files(path: Path) -> list[Path]:
    """The file that a detached header names for its voxels."""
    if path.suffix.lower() not in _ATTACHED or not path.is_file():
        return []
    with open(path, "rb") as file:
        found = _DATA_FILE.search(file.read(1 << 20))
    return [path.parent / os.fsdecode(found[1].strip())] if found else []


def _identity(path: Path) -> tuple[int, int] | None:
    """What two names of one file share, through links and whatever the letters' case."""
    try:
        status = os.stat(os.path.realpath(path))
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _write_nifti(voxels: np.ndarray, case: Case, grid: Grid, path: Path) -> None:
    """Write (x, y, ...) voxels. A NIfTI scan's own geometry fields are copied as they are.

    Programs differ in what they make of shear, odd units, or a qform and sform that disagree.
    With the same fields, each of them lays the prediction exactly on the scan.
    """
    scan = _nifti_header(case.images[0])
    wide = isinstance(scan, nibabel.Nifti2Header) or max(voxels.shape) >= 2**15
    image = (nibabel.Nifti2Image if wide else nibabel.Nifti1Image)(voxels, None, dtype=voxels.dtype)
    header: Any = image.header
    if scan is None:
        order = [2, 1, 0, 3]
        affine = np.diag([-1, -1, 1, 1]) @ grid.affine[order][:, order]
        header.set_qform(affine, "scanner")
        header.set_sform(affine, "scanner")
        header.set_xyzt_units("mm")
    else:
        for field in _GEOMETRY:
            header[field] = scan[field]
        header["pixdim"][:4] = scan["pixdim"][:4]
        header["xyzt_units"] = scan["xyzt_units"] & 7
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".writing-", dir=path.parent) as folder:
        with open(draft := Path(folder, "draft"), "wb") as file:
            if path.suffix == ".gz":
                with igzip.IGzipFile("", "wb", 1, file, mtime=0) as packed:
                    image.to_stream(packed)
            else:
                image.to_stream(file)
        os.replace(draft, path)


def _nifti_header(path: Path) -> Any:
    if path.is_dir():
        return None
    try:
        return read_header(Source(path))
    except DataError:  # another format
        return None
