"""Writing predictions on their scans' grids."""

import math
import os
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from nibabel.nifti1 import Nifti1Image

from segloader._core.checks import one_of, refusal, warn
from segloader._core.files import downloading, real
from segloader._core.urls import is_url
from segloader.cache.store import Store
from segloader.cases.case import Case, files_of, is_by_reader
from segloader.decoding.summary import Summary
from segloader.errors import DataError
from segloader.images.formats import DETACHED, nifti, nrrd, tiff
from segloader.images.formats.dicom.files import is_dicom_file
from segloader.images.grid import Grid
from segloader.images.large import is_container
from segloader.images.reading import voxel_files
from segloader.images.scan import MAX_VOXELS, Source
from segloader.images.writing import write_image
from segloader.inference.prediction_files import (
    ENDINGS,
    folded,
    label_path,
    probability_paths,
    stem,
)
from segloader.inference.scores.large import is_large, is_too_large
from segloader.inference.scores.reading import first_image
from segloader.spec.classes import class_values, looked_up, value_table
from segloader.spec.patch_spec import PatchSpec, segments_of

if TYPE_CHECKING:
    from segloader.inference.predict.ome_zarr import LabelPyramid

_DICOM, _ZARR = ("dicom-seg", "rtstruct"), "ome.zarr"


def write_label(values: np.ndarray, case: Case, grid: Grid, ndim: int, path: Path) -> None:
    """Write (z, y, x) values on the grid of the case's first image."""
    if path.name.endswith((".nii", ".nii.gz")):
        write_nifti(values.T if ndim == 3 else values[0].T, case, grid, path)
    elif path.suffix in (".nrrd", ".nhdr"):
        nrrd.write_array(values, grid, path, like_of(case), ndim=ndim)
    elif path.suffix in (".tif", ".tiff"):
        tiff.write_array(values, grid, path, like_of(case))
    else:
        write_image(grid.to_image(values, ndim), path)


def array_on_disk(folder: Path, shape: tuple[int, ...]) -> np.ndarray:
    """Float32 zeros, (z, y, x, channels), in a nameless file, as they may not fit in memory."""
    with tempfile.TemporaryFile(dir=folder) as file:
        if hasattr(os, "posix_fallocate"):  # or a full disk would kill the process with SIGBUS
            os.posix_fallocate(file.fileno(), 0, 4 * math.prod(shape))
        planes = np.memmap(file, np.float32, "w+", shape=(shape[-1], *shape[:-1]))
    return np.moveaxis(np.asarray(planes), 0, -1)


def file_identity(path: Path) -> tuple[int, int | str] | None:
    """What two names of one file share, through links and whatever the letters' case."""
    if is_url(path):
        return 0, str(path)
    try:
        status = os.stat(name := real(path))
    except OSError:
        return None
    return status.st_dev, status.st_ino or os.path.normcase(name)  # some drives number no files


def inputs_of(cases: Iterable[Case]) -> dict[object, Path]:
    """The cases' files by their `file_identity`, and any Zarr that one of them is a part of."""
    listed = [
        one for case in cases for path in files_of(case) for one in (path, *voxel_files(path))
    ]
    listed += [one for path in listed for one in real(path).parents if one.suffix == ".zarr"]
    return {identity: path for path in listed if (identity := file_identity(path))}


def must_stream(summary: Summary, store: Store) -> bool:
    """Whether a case's labels are too many to be held in memory."""
    return summary.in_place and is_too_large(summary.file_grid, store.options.max_voxels)


def like_of(case: Case) -> Path | None:
    """The file whose header states the case's grid, and may be copied."""
    return None if is_by_reader(case) or is_container(case.images[0]) else case.images[0]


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
    if (path := like_of(case)) is None:
        return _is_sheared(grid)
    header = nrrd.header_if_nrrd(path) or {}
    for unit in (*header.get("space units", ()), *header.get("units", ())):
        with suppress(DataError):  # the unit of an axis of time or channels
            if nrrd.millimetres(Source(path), unit) != 1:
                return True
    if not _is_sheared(grid) or is_dicom(case):
        return False
    with suppress(DataError):
        return nifti.read_header(Source(path)) is None
    return True


def _tilted(grid: Grid) -> Nifti1Image:
    """A file with the geometry of a series from a tilted gantry.

    The sform has the slices' true positions. ITK takes no shear from NIfTI, and falls back on the
    qform; that stacks the slices along their normal, as ITK does when it reads the series.
    """
    true = np.diag([-1.0, -1.0, 1.0, 1.0]) @ grid.affine_xyz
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


class PredictionWriter:
    """Writes cases in `format`, or with None each in its scan's own, and perhaps probabilities."""

    def __init__(
        self, spec: PatchSpec, format: str | None, probabilities: bool, max_voxels: int = MAX_VOXELS
    ) -> None:
        if format is not None:
            one_of("format", format, ENDINGS)
        self._format, self.probabilities = format, bool(probabilities)
        self._is_large = cache(partial(is_large, max_voxels=max_voxels))
        values = class_values(spec)
        if format in ("seg.nrrd", *_DICOM) and (values[0] or min(values) < 0):
            values = list(range(len(values)))  # segments are positive, on a background of 0
        self._table = value_table(values)
        self._segments = [
            replace(segment, value=value)
            for segment, value in zip(segments_of(spec), values[1:], strict=True)
        ]

    def streams(self, case: Case) -> bool:
        """Whether the case is written as OME-Zarr, block by block."""
        if self._format is not None:
            return self._format == _ZARR
        is_zarr = case.images[0].suffix.lower() == ".zarr" and not self.probabilities
        return is_zarr or self._is_large(case.images[0])

    def shared(self, cases: Sequence[Case], shards: int) -> set[int]:
        """The cases of which each shard takes a part: large ones, or all if they are too few."""
        streamed = (n for n, case in enumerate(cases) if shards > 1 and self.streams(case))
        return {n for n in streamed if len(cases) < shards or self._is_large(cases[n].images[0])}

    def pyramid(self, summary: Summary, path: Path, owner: str) -> "LabelPyramid":
        from segloader.inference.predict.ome_zarr import LabelPyramid

        return LabelPyramid(path, summary, self._table, self._segments, owner)

    def paths(self, case: Case, folder: Path) -> list[Path]:
        """The label file, and then the probabilities if they are wanted."""
        format = _ZARR if self.streams(case) else self._format
        label = label_path(case, folder, format, self._table.dtype.name)
        return [label, *probability_paths(case, folder)[: self.probabilities]]

    def check_inputs(self, cases: Sequence[Case], folder: Path) -> None:
        """Refuse a folder in which a prediction would replace an input, or another prediction."""
        inputs, advice = inputs_of(cases), "Choose another output folder."
        for written in [folder, *[folder / "probabilities"] * self.probabilities]:
            if file_identity(written) in inputs:
                raise DataError(f"{written} is itself an input. {advice}")
        taken: dict[str, str] = {}
        for case in cases:
            path, name = self.paths(case, folder)[0], case.id
            raw = [path.with_suffix(".raw")] * (path.suffix in DETACHED)
            for target in [path, *raw, *probability_paths(case, folder)]:
                if source := inputs.get(file_identity(target)):
                    raise DataError(f"The prediction of {name} would overwrite {source}. {advice}")
            if len(os.fsencode(stem(case))) > 240:
                raise DataError(f"The id {name} is too long for a file name. Shorten it.")
            if (other := taken.setdefault(folded(case), name)) != name:
                raise DataError(
                    f"The ids {other!r} and {name!r} give one file name, on some systems or on "
                    "all. Change one of them."
                )

    def check_scans(self, store: Store) -> None:
        """Refuse the scans that cannot have the format, and warn of those that it suits badly."""
        problems = []
        for case, summary in zip(store.cases, store.summaries, strict=True):
            scan = case.images[0]
            if must_stream(summary, store) and not self.streams(case):
                cause = f'{scan} is too large to be written whole. Pass format="ome.zarr".'
                problems.append((case.id, cause))
            elif self.streams(case) and not find_spec("zarr"):
                problems.append((case.id, "needs zarr. Run: pip install 'segloader[large]'"))
            elif self.probabilities and self.streams(case):
                cause = f"{scan} gives OME-Zarr, which holds only labels. Leave out probabilities."
                problems.append((case.id, cause))
            elif self._format in _DICOM and not is_dicom(case):
                cause = f'{scan} was not read as DICOM. List its series, or pass format="seg.nrrd".'
                problems.append((case.id, cause))
            elif self._format == "rtstruct" and summary.file_ndim == 2:
                cause = f'{scan} has no position in the patient. Pass format="dicom-seg".'
                problems.append((case.id, cause))
            elif self._format == "nifti" and nifti_lies_off(case, summary.file_grid):
                warn(
                    f"{scan} is sheared or not in millimetres, so ITK will not lay a NIfTI "
                    "prediction on it, though its positions are right. Leave out format."
                )
        if problems:
            verdict = f"cannot be written as {self._format or 'asked'}"
            raise refusal(problems, len(store.cases), verdict=verdict)

    @downloading()
    def write(
        self, store: Store, number: int, classes: np.ndarray, scores: np.ndarray | None, to: Path
    ) -> None:
        """Write a case's (z, y, x) classes, and its probabilities, which lie on its file's grid."""
        case, summary = store.cases[number], store.summaries[number]
        grid, ndim, like = summary.file_grid, summary.file_ndim, like_of(case)
        if self.probabilities and scores is not None:
            as_nifti, as_nrrd = probability_paths(case, to)
            if nifti_lies_off(case, grid):
                nrrd.write_array(np.moveaxis(scores, -1, 0), grid, as_nrrd, like, ndim=ndim)
            write_nifti(scores.transpose(2, 1, 0, 3), case, grid, as_nifti)
        values, path = looked_up(classes, self._table), self.paths(case, to)[0]
        if self._format in _DICOM:
            from segloader.images.formats.dicom.writing import write_rtstruct, write_seg

            write = write_seg if self._format == "dicom-seg" else write_rtstruct
            write(values, first_image(case, store.options), self._segments, path)
        elif self._format == "seg.nrrd":
            nrrd.write_segmentation(values, grid, self._segments, path, like)
        else:
            write_label(values, case, grid, ndim, path)
