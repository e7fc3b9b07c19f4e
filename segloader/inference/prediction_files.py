"""The names of prediction files, and writing them on their scans' grids."""

import math
import os
import re
import tempfile
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from segloader.cases.case import Case, files_of, is_by_reader
from segloader.errors import DataError
from segloader.images.detached import voxel_files
from segloader.images.formats import DETACHED, NIFTI_GZ, nifti, prediction_ending
from segloader.images.grid import Grid
from segloader.images.writing import write_image

WINDOWS = os.name == "nt"
_UNSAFE = re.compile(r'^\.|[/\\:*?"<>|\x00-\x1f]')
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\.|$)", re.IGNORECASE)  # no file on Windows
# A header takes % for a pattern and LIST or LOCAL for a keyword, and drops what leads a name.
_NOT_IN_A_HEADER = re.compile(r"%|^(\s|=|LIST|LOCAL)", re.IGNORECASE)


def stem(case: Case) -> str:
    """The id as a file name: a leading dot, slashes and the like become %2E, %2F and so on."""
    name = _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", case.id)
    return f"%{ord(name[0]):02X}{name[1:]}" if WINDOWS and _DEVICE.match(name) else name


def label_path(case: Case, folder: Path) -> Path:
    """`<id>` with the ending that the list of formats gives for the case's first image."""
    scan = case.images[0]
    ending = NIFTI_GZ if is_by_reader(case) or scan.is_dir() else prediction_ending(scan.name)
    if _NOT_IN_A_HEADER.search(stem(case)):
        ending = DETACHED.get(ending, ending)
    return folder / (stem(case) + ending)


def probabilities_path(case: Case, folder: Path) -> Path:
    return folder / "probabilities" / f"{stem(case)}.nii.gz"


def check_destinations(cases: Sequence[Case], folder: Path, probabilities: bool) -> None:
    """Refuse a folder in which a prediction would replace an input, or another prediction."""
    listed = [path for case in cases for path in files_of(case)]
    inputs = {_identity(file): file for path in listed for file in (path, *voxel_files(path))}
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
            path.suffix in DETACHED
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


def _identity(path: Path) -> tuple[int, int | str] | None:
    """What two names of one file share, through links and whatever the letters' case."""
    try:
        status = os.stat(real := os.path.realpath(path))
    except OSError:
        return None
    return status.st_dev, status.st_ino or os.path.normcase(real)  # some drives number no files


def _write_nifti(voxels: np.ndarray, case: Case, grid: Grid, path: Path) -> None:
    nifti.write_array(voxels, grid, path, like=None if is_by_reader(case) else case.images[0])
