"""Score predictions against their cases' labels, on the files' own grids."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from tqdm import tqdm

from segloader._core.checks import real
from segloader._core.paths import StrPath, user_path
from segloader.cache.store import Store
from segloader.cases.case import Case, as_read
from segloader.cases.reading import Cases, case_list
from segloader.decoding.alignment import fitted
from segloader.decoding.decode import decode
from segloader.decoding.labels import whole_numbers
from segloader.decoding.recipe import Recipe
from segloader.errors import DataError
from segloader.images.formats import PREDICTED
from segloader.images.grid import Grid
from segloader.images.reading import read_scan
from segloader.images.scan import MAX_VOXELS, Reader, Scan, Source
from segloader.inference import prediction_files
from segloader.inference.metrics import score_arrays, score_table
from segloader.inference.model_outputs import looked_up
from segloader.spec.classes import classes_of
from segloader.spec.patch_spec import PatchSpec


def score_folder(
    cases: Cases,
    spec: PatchSpec | int,
    folder: StrPath,
    *,
    tolerance: float | None = 1.0,
    reader: Reader | None = None,
    resample: bool = False,
    max_voxels: int = MAX_VOXELS,
    progress: bool = True,
) -> pd.DataFrame:
    """Score a folder of label files named `<id>.<ending>`, as `TestLoader.predict` scores its own.

    Args:
        cases: A CSV path, DataFrame or list of cases.
        spec: Gives the classes, `label_map`, `ignore_label` and `regions`; or just the number of
            classes, with the background.
        folder: The predictions, which hold the label files' values and lie on their scans' grids,
            in any axis order.
        tolerance: The surface Dice's, in millimetres. None leaves out both surface measures.
        reader: As for a loader. It reads the scans and labels, and not the predictions.
        resample: Put labels and predictions from another grid onto the scan's, by nearest voxel.
        max_voxels: Refuse a file that claims more voxels than this.
        progress: Whether to show a progress bar.

    Returns:
        A row for each case, with the index `id`. For each class k above 0 the columns are `dice_k`,
        `hd95_k` (mm), `nsd_k` (surface Dice), `volume_k` and `label_volume_k` (ml).

    Raises:
        DataError: One for all the cases with a file that is missing, damaged or off its grid.
    """
    scorer = Scorer(spec if isinstance(spec, PatchSpec) else PatchSpec((1, 1, 1), spec), tolerance)
    folder = user_path(folder)
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder. Pass the folder that holds the predictions.")
    listed, recipe = case_list(cases), Recipe(None, None, resample, max_voxels, reader)
    if not listed.cases and not listed.bad_rows:
        raise DataError("there are no cases. Pass at least one.")
    problems = listed.bad_rows + [(listed.cases[i].id, p) for i, p in listed.duplicates().items()]
    rows = {}
    for case in tqdm(listed.cases, "Scoring", unit="case", delay=1, disable=not progress):
        try:
            decoded = decode(case, recipe)
            path = _find(as_read(case, by_reader=decoded.by_reader), folder)
            prediction = scorer.read(path, case, decoded.file_grid, decoded.file_ndim, recipe)
            truth = None if decoded.label is None else scorer.classes(decoded.label, case.label)
            rows[case.id] = scorer.score(prediction, truth, decoded.file_grid)
        except DataError as error:
            problems.append((case.id, str(error)))
    if problems:
        raise listed.error(problems)
    return score_table(rows)


class Scorer:
    """Reads labels and predictions as class numbers under a spec, and compares them."""

    def __init__(self, spec: PatchSpec, tolerance: float | None) -> None:
        self._classes = classes_of(spec)
        self._ignores = spec.ignore_label is not None
        self._tolerance = None if tolerance is None else real("tolerance", tolerance, 0)
        structures: list[tuple[int, ...]] = [(number,) for number in range(1, spec.num_classes)]
        structures += [tuple(sorted(region)) for region in spec.regions or ()]
        self._structures = list(dict.fromkeys(structures))

    def score(
        self, prediction: np.ndarray, truth: np.ndarray | None, grid: Grid
    ) -> dict[str, float]:
        ignored = truth == self._classes.count if self._ignores and truth is not None else None
        return score_arrays(
            prediction,
            truth,
            grid.spacing,
            self._structures,
            tolerance=self._tolerance,
            ignored=ignored,
        )

    def classes(self, values: np.ndarray, path: Path | None) -> np.ndarray:
        """The class numbers of a file's values."""
        present = _values(values)
        numbers = [self._classes.of(value) for value in present.tolist()]
        if None in numbers:
            raise DataError(
                f"{path} holds the value {present[numbers.index(None)]}, which is none of the "
                f"{self._classes.count} classes. Correct num_classes or label_map."
            )
        table = np.array(numbers, self._classes.dtype)
        if np.array_equal(table, present):
            return values.astype(table.dtype, copy=False)
        return np.stack([table[np.searchsorted(present, plane)] for plane in values])

    def read(self, path: Path, case: Case, grid: Grid, ndim: int, recipe: Recipe) -> np.ndarray:
        """A prediction file's classes on the scan's grid."""
        source = Source(path, recipe.max_voxels, is_label=True)
        scan = whole_numbers(read_scan(source), source)
        onto = replace(scan, grid=grid, ndim=ndim, placed=True)
        scan = fitted(scan, source, onto, case.images[0], resample=recipe.resample)
        return self.classes(scan.voxels[0], path)

    def truth(self, store: Store, index: int) -> np.ndarray | None:
        """A case's true classes on its file's grid."""
        case, summary, label = store.cases[index], store.summaries[index], store.open(index).label
        if label is None:
            return None
        cached = Scan(label[None], summary.grid)
        try:
            onto = replace(cached, grid=summary.file_grid)
            label = fitted(cached, Source(case.images[0]), onto, "", resample=False).voxels[0]
        except DataError:  # preprocess cropped or resampled it, so the file's own label is needed
            label = store.as_in_file(index).label
            if label is None:
                return None
            present = _values(label).tolist()
            made = set(summary.label_values) - {0, *present}  # 0 may be padding
            if made or any(self._classes.of(value) is None for value in present):
                raise DataError(
                    f"{case.label} has other values than preprocess makes of it. As that also "
                    "changes the grid, scores need the file's own label: renumber it with "
                    "label_map or ignore_label instead."
                ) from None
            return self.classes(label, case.label)
        return looked_up(np.ascontiguousarray(label), self._classes.table(summary))


def _values(label: np.ndarray) -> np.ndarray:
    return np.unique(np.concatenate([pd.unique(plane.ravel()) for plane in label]))


def _find(case: Case, folder: Path) -> Path:
    usual = prediction_files.label_path(case, folder)
    others = [folder / (prediction_files.stem(case) + ending) for ending in PREDICTED]
    if found := next((path for path in (usual, *others) if path.exists()), None):
        return found
    raise DataError(f"{usual} does not exist, in any format. Predict it, or take it off the list.")
