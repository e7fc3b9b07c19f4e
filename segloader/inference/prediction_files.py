"""The names of prediction files, and writing them on their scans' grids."""

import math
import os
import re
import tempfile
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from segloader._core.checks import warn
from segloader.cases.case import Case, files_of, is_by_reader, label_files
from segloader.errors import DataError
from segloader.images.formats import DETACHED, NIFTI_GZ, PREDICTED, nrrd, prediction_ending, tiff
from segloader.images.formats.nrrd import write_nrrd
from segloader.images.grid import Grid
from segloader.images.reading import voxel_files
from segloader.images.writing import write_image
from segloader.inference.itk_placing import like_of, nifti_lies_off, write_nifti

WINDOWS = os.name == "nt"
_UNSAFE = re.compile(r'^\.|[/\\:*?"<>|\x00-\x1f]')
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\.|$)", re.IGNORECASE)  # no file on Windows
# A header takes % for a pattern and LIST or LOCAL for a keyword, and drops what leads a name.
# Bytes that are not UTF-8 cannot be passed to ITK.
_NOT_IN_A_HEADER = re.compile(r"[%\ud800-\udfff]|^(\s|=|LIST|LOCAL)", re.IGNORECASE)
_HELD = {
    ".png": ("uint8", "uint16"),
    **dict.fromkeys((".tif", ".tiff"), ("uint8", "uint16", "int16")),
}
ENDINGS = {
    "nifti": NIFTI_GZ,
    "seg.nrrd": ".seg.nrrd",
    "dicom-seg": ".seg.dcm",
    "rtstruct": ".rtstruct.dcm",
}
"""For each `format` that a user can ask for."""


def stem(case: Case) -> str:
    """The id as a file name: a leading dot, slashes and the like become %2E, %2F and so on."""
    name = _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", case.id)
    return f"%{ord(name[0]):02X}{name[1:]}" if WINDOWS and _DEVICE.match(name) else name


def label_path(case: Case, folder: Path, format: str | None = None, dtype: str = "uint8") -> Path:
    """`<id>` with the ending of `format`, or else that for the first image, if it holds `dtype`."""
    if format is not None:
        return folder / (stem(case) + ENDINGS[format])
    scan = case.images[0]
    ending = NIFTI_GZ if is_by_reader(case) or scan.is_dir() else prediction_ending(scan.name)
    if dtype not in _HELD.get(ending, (dtype,)):
        ending = NIFTI_GZ
    if _NOT_IN_A_HEADER.search(stem(case)):
        ending = DETACHED.get(ending, ending)
    return folder / (stem(case) + ending)


def find(case: Case, folder: Path) -> Path:
    """A case's prediction, in any format. Its own scan is none, and its label the last resort."""
    usual = label_path(case, folder)
    others = (folder / (stem(case) + ending) for ending in (*PREDICTED, *ENDINGS.values()))
    scans, labels = ({*map(_identity, paths)} for paths in (case.images, label_files(case)))
    found = [path for path in dict.fromkeys([usual, *others]) if path.exists()]
    for inputs in (labels, scans):
        found = [path for path in found if _identity(path) not in inputs] or found
    if not found:
        raise DataError(
            f"{usual} does not exist, in any format. Predict it, or take it off the list."
        )
    if len(found) > 1:
        warn(
            f"{case.id} has several predictions. {found[0]} is scored, and not "
            f"{', '.join(path.name for path in found[1:])}. Give each format a folder of its own."
        )
    return found[0]


def probabilities_path(case: Case, folder: Path, ending: str = NIFTI_GZ) -> Path:
    return folder / "probabilities" / (stem(case) + ending)


def check_destinations(
    cases: Sequence[Case], paths: Sequence[Path], folder: Path, probabilities: bool
) -> None:
    """Refuse a folder in which a prediction would replace an input, or another prediction."""
    listed = [path for case in cases for path in files_of(case)]
    inputs = {_identity(file): file for path in listed for file in (path, *voxel_files(path))}
    inputs.pop(None, None)
    advice = "Choose another output folder."
    for written in [folder, *[folder / "probabilities"] * probabilities]:
        if _identity(written) in inputs:
            raise DataError(f"{written} is itself an input. {advice}")
    taken: dict[str, str] = {}
    for case, path in zip(cases, paths, strict=True):
        scores = [probabilities_path(case, folder, ending) for ending in (NIFTI_GZ, ".nrrd")]
        for target in [path, *scores * probabilities]:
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
        write_nifti(values.T if ndim == 3 else values[0].T, case, grid, path)
    elif path.suffix in (".nrrd", ".nhdr"):
        nrrd.write_array(values, grid, path, like_of(case), ndim=ndim)
    elif path.suffix in (".tif", ".tiff"):
        tiff.write_array(values, grid, path, like_of(case), ndim=ndim)
    else:
        write_image(grid.to_image(values, ndim), path)


def array_on_disk(folder: Path, shape: tuple[int, ...]) -> np.ndarray:
    """Float32 zeros, (z, y, x, channels), in a nameless file, as they may not fit in memory."""
    with tempfile.TemporaryFile(dir=folder) as file:
        if hasattr(os, "posix_fallocate"):  # or a full disk would kill the process with SIGBUS
            os.posix_fallocate(file.fileno(), 0, 4 * math.prod(shape))
        planes = np.memmap(file, np.float32, "w+", shape=(shape[-1], *shape[:-1]))
    return np.moveaxis(np.asarray(planes), 0, -1)


def write_probabilities(
    probabilities: np.ndarray, case: Case, grid: Grid, ndim: int, folder: Path
) -> None:
    """Write (z, y, x, channels) as 4D NIfTI, and as NRRD too if only that lies right in ITK."""
    if nifti_lies_off(case, grid):
        path = probabilities_path(case, folder, ".nrrd")
        write_nrrd(np.moveaxis(probabilities, -1, 0), grid, path, like_of(case), ndim=ndim)
    write_nifti(probabilities.transpose(2, 1, 0, 3), case, grid, probabilities_path(case, folder))


def _identity(path: Path) -> tuple[int, int | str] | None:
    """What two names of one file share, through links and whatever the letters' case."""
    try:
        status = os.stat(real := os.path.realpath(path))
    except OSError:
        return None
    return status.st_dev, status.st_ino or os.path.normcase(real)  # some drives number no files
