"""Writing a case's classes in the format that the user asked for."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from segloader._core.checks import refusal, warn_of_cases
from segloader.cache.store import Store
from segloader.cases.case import Case
from segloader.images.formats.nrrd import write_segmentation
from segloader.inference.itk_placing import is_dicom, like_of, nifti_lies_off
from segloader.inference.model_outputs import class_values, looked_up, value_table
from segloader.inference.prediction_files import ENDINGS, label_path, write_label
from segloader.inference.scored_files import first_image
from segloader.spec.patch_spec import PatchSpec, segments_of

_DICOM = ("dicom-seg", "rtstruct")


class PredictionWriter:
    """Writes the store's cases in `format`, or with None each in its scan's own."""

    def __init__(self, store: Store, spec: PatchSpec, format: str | None) -> None:
        if format not in (None, *ENDINGS):
            choices = ", ".join(map(repr, ENDINGS))
            raise ValueError(f"format must be None or one of {choices}, not {format!r}")
        self._store, self._format = store, format
        values = class_values(spec)
        if format in ("seg.nrrd", *_DICOM) and (values[0] or min(values) < 0):
            values = list(range(len(values)))  # segments are positive, on a background of 0
        self._table = value_table(values)
        self._segments = [
            replace(segment, value=value)
            for segment, value in zip(segments_of(spec), values[1:], strict=True)
        ]

    def path(self, case: Case, folder: Path) -> Path:
        return label_path(case, folder, self._format, self._table.dtype.name)

    def check_scans(self) -> None:
        """Refuse the scans that cannot have the format, and warn of those that it suits badly."""
        store, problems, doubts = self._store, [], []
        for case, summary in zip(store.cases, store.summaries, strict=True):
            cause = None
            if self._format in _DICOM and not is_dicom(case):
                cause = 'was not read as DICOM. List its series, or pass format="seg.nrrd".'
            elif self._format == "rtstruct" and summary.file_ndim == 2:
                cause = 'has no position in the patient. Pass format="dicom-seg".'
            elif self._format == "nifti" and nifti_lies_off(case, summary.file_grid):
                doubt = (
                    f"{case.images[0]} is sheared or not in millimetres, so ITK will not lay a "
                    "NIfTI prediction on it, though its positions are right. Leave out format."
                )
                doubts.append((case.id, doubt))
            if cause:
                problems.append((case.id, f"{case.images[0]} {cause}"))
        if problems:
            raise refusal(
                problems, len(store.cases), verdict=f"cannot be written as {self._format}"
            )
        if doubts:
            warn_of_cases(doubts, len(store.cases))

    def write(self, classes: np.ndarray, number: int, folder: Path) -> None:
        """Write the (z, y, x) classes of case `number`, which lie on its file's grid."""
        case, summary = self._store.cases[number], self._store.summaries[number]
        values, path = looked_up(classes, self._table), self.path(case, folder)
        if self._format in _DICOM:
            from segloader.images.formats.dicom.writing import write_rtstruct, write_seg

            write = write_seg if self._format == "dicom-seg" else write_rtstruct
            write(values, first_image(case, self._store.recipe), self._segments, path)
        elif self._format == "seg.nrrd":
            write_segmentation(values, summary.file_grid, self._segments, path, like_of(case))
        else:
            write_label(values, case, summary.file_grid, summary.file_ndim, path)
