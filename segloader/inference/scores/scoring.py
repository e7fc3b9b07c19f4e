"""Score predictions against their cases' labels, on the label files' own grids."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from segloader._core.checks import Finding, real, warn
from segloader._core.files import StrPath, user_path
from segloader.cache.store import Store
from segloader.cases.case import Case, is_an_input, label_files
from segloader.cases.reading import Cases
from segloader.decoding.alignment import beside, carried, fitted
from segloader.decoding.consistency import disagreements, unlisted
from segloader.decoding.options import DecodeOptions
from segloader.decoding.preprocess import Preprocess
from segloader.errors import DataError
from segloader.images.grid import Grid
from segloader.images.resampling import onto_grid
from segloader.images.scan import MAX_VOXELS, Reader, Scan, Source
from segloader.inference.prediction_files import find_prediction
from segloader.inference.scores import large, metrics, reading
from segloader.inference.scores.metrics import MEASURES, Units, structure_name
from segloader.inference.scores.reading import Truth
from segloader.spec.classes import class_values, classes_of, labelled_classes, looked_up
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import anchors, decoding_of, listed_for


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
    labelled: str | None = None,
    within: str | None = None,
) -> pd.DataFrame:
    """Score a folder of label files named `<id>.<ending>`, as `TestLoader.predict` scores its own.

    Args:
        cases: A CSV path, DataFrame or list of cases.
        spec: Gives the classes, `label_map`, `ignore_label` and `regions`; or just the number of
            classes, with the background.
        folder: The predictions, which hold the label files' values and lie on their scans' grids,
            in any axis order.
        tolerance: The surface Dice's, in millimetres. None leaves out the slow measures, which are
            those of surfaces and lesions.
        reader: As for a loader. It reads the scans and labels, and not the formats that we write.
        resample: Accept labels and predictions that lie on another grid than the scan. The
            prediction is then put on the label's grid, by nearest voxel.
        max_voxels: Refuse a file that claims more voxels than this.
        progress: Whether to show a progress bar.
        labelled: As for a loader. A case's scores are NaN for the classes that it lacks.
        within: A column of masks. Only the voxels inside each case's mask are scored.

    Returns:
        The table that `TestLoader.predict` gives, without `confidence`.

    Raises:
        DataError: One for all the cases with a file that is missing, damaged or off its grid.

    Example:
        >>> scores = sl.inference.score_folder("test.csv", 3, "labels", tolerance=None)
        >>> scores["dice_1"].tolist()
        [1.0, 1.0]
    """
    spec = spec if isinstance(spec, PatchSpec) else PatchSpec((1, 1, 1), spec)
    folder = user_path(folder)
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder. Pass the folder that holds the predictions.")
    listed = listed_for(spec, cases, "zero")
    decoding: dict[str, Any] = decoding_of(spec) | {"smoothing": None}
    options = DecodeOptions(None, None, resample, max_voxels, reader, **decoding)
    if not listed.cases and not listed.bad_rows:
        raise DataError("there are no cases. Pass at least one.")
    problems = listed.bad_rows + [(listed.cases[i].id, p) for i, p in listed.duplicates().items()]

    def read(case: Case) -> tuple[Truth, Path]:
        truth = reading.truth_on_scan(case, options)
        return truth, find_prediction(truth.case, folder)

    how: Any = {"tolerance": tolerance, "labelled": labelled, "within": within}
    scores, faults = score_cases(listed.cases, spec, options, read, progress=progress, **how)
    if problems := problems + faults:
        raise listed.error(problems)
    return scores


def score_cases(
    cases: Sequence[Case],
    spec: PatchSpec,
    options: DecodeOptions,
    read: Callable[[Case], tuple[Truth, Path]],
    *,
    tolerance: float | None,
    labelled: str | None,
    progress: bool,
    within: str | None = None,
    preprocess: Preprocess = None,
) -> tuple[pd.DataFrame, list[Finding]]:
    """The table of the cases that can be scored, and what is wrong with the others.

    `read` gives a case's label, and the path of its prediction. With `preprocess`, the label is
    the one that a loader makes.
    """
    scorer = Scorer(spec, tolerance, has_masks=bool(within))
    known = labelled_classes(spec, cases, labelled)
    rows, problems, own = {}, [], []
    seen: dict[int, Any] = {}  # of a case's summary, comparing needs only the segments
    bar = tqdm(cases, "Scoring", unit="case", delay=1, disable=not progress)
    for index, case in enumerate(bar):
        try:
            truth, path = read(case)
            if is_an_input(path, (), label_files(case)):
                own.append((case.id, f"{path} is its label, and no prediction. Predict that case."))
            seen[index] = truth._replace(label=None, in_files=None)
            has = None if known is None else known[index]
            if truth.in_files and within:
                raise DataError(f"{path} is a large array, which cannot be scored within a mask.")
            if truth.in_files and not preprocess:
                rows[case.id] = scorer.score_large(path, truth, options, has, progress)
                continue
            ours = scorer.read(path, truth, options)
            if preprocess:
                loaded = replace(options, preprocess=preprocess, orientation=spec.orientation)
                store = Store(listed_for(spec, [case], "zero"), cache=False, **vars(loaded))
                theirs = scorer.truth(store, 0, anchors(store)[0])
            else:
                theirs = truth.label and scorer.classes(truth.label, label_files(case)[0])
            if within:
                mask = reading.read_mask(case, within, truth, options)
                ours = _masked(ours, mask, 0)
                theirs = theirs and _masked(theirs, mask, spec.num_classes)
            rows[case.id] = scorer.score(ours, truth._replace(label=theirs), has, path)
        except DataError as error:
            problems.append((case.id, str(error)))
    if len(own) < len(cases):  # among true predictions, a label would flatter the scores
        problems += own
        rows = {name: row for name, row in rows.items() if name not in dict(own)}
    for about, text, is_error in (*disagreements(cases, seen), *unlisted(seen)):
        if is_error and about is not None:
            problems.append((cases[about].id, text))
            rows.pop(cases[about].id, None)
        else:
            warn(text)
    return metrics.score_table(rows), problems


class Scorer:
    """Reads labels and predictions as class numbers under a spec, and compares them.

    With `has_masks` or an `ignore_label`, a label's number after the last class means unknown.
    """

    def __init__(self, spec: PatchSpec, tolerance: float | None, has_masks: bool = False) -> None:
        self._ignores = has_masks or spec.ignore_label is not None
        self._spec, self._classes = spec, classes_of(spec)
        self._predicted = {value: number for number, value in enumerate(class_values(spec))}
        self._tolerance = None if tolerance is None else real("tolerance", tolerance, 0)
        structures: list[tuple[int, ...]] = [(number,) for number in range(1, spec.num_classes)]
        structures += [tuple(sorted(region)) for region in spec.regions or ()]
        self._structures = list(dict.fromkeys(structures))

    def score(
        self,
        ours: Scan,
        truth: Truth,
        labelled: np.ndarray | None,
        name: object = "the prediction",
        counts: np.ndarray | None = None,
    ) -> dict[str, float]:
        """Both hold classes. All that is measured against a class that is not `labelled` is NaN."""
        if truth.label is None or truth.label.grid == ours.grid:
            scores = self._score(ours, truth.label, truth.units, counts)
        else:  # the predicted volumes are those on the prediction's own grid
            scores = self._score(*reading.on_one_grid(ours, truth.label, name), truth.units)
            scores |= self._score(ours, None, truth.units)
        for each in self._structures:
            if labelled is not None and not labelled[list(each)].all():
                keys = {f"{m}_{structure_name(each)}" for m in MEASURES if m != "volume"}
                scores |= dict.fromkeys(keys & scores.keys(), math.nan)
        return scores

    def score_large(
        self,
        path: Path,
        truth: Truth,
        options: DecodeOptions,
        labelled: np.ndarray | None,
        progress: bool,
    ) -> dict[str, float]:
        """The overlaps and volumes of a prediction file, for a `truth` that stays in its files."""
        assert truth.in_files is not None
        ours, theirs, counts = large.tallied(path, truth.case, truth.in_files, options, progress)
        if theirs and self._tolerance is not None:
            warn("Large arrays get no surface distances or lesion counts, which need them whole.")
        truth = truth._replace(label=theirs and self.classes(theirs, label_files(truth.case)[0]))
        return self.score(self.predicted(ours, path), truth, labelled, path, counts)

    def _score(
        self, prediction: Scan, truth: Scan | None, units: Units, counts: np.ndarray | None = None
    ) -> dict[str, float]:
        true = None if truth is None else truth.voxels[0]
        ignores = true is not None and self._ignores
        return metrics.score_arrays(
            prediction.voxels[0],
            true,
            prediction.grid.spacing,
            self._structures,
            tolerance=self._tolerance if counts is None else None,
            ignored=np.asarray(true == self._classes.count) if ignores else None,
            units=units,
            direction=prediction.grid.direction,
            counts=counts,
        )

    def classes(self, label: Scan, path: Path, known: Mapping[int, int] | None = None) -> Scan:
        """The class numbers of a file's values: the `known` ones, and else the spec's."""
        values, known = label.voxels[0], known or {}
        present = _values(values)
        numbers = [known.get(value, self._classes.of(value)) for value in present.tolist()]
        if None in numbers:
            raise DataError(
                f"{path} holds the value {present[numbers.index(None)]}, which is none of the "
                f"{self._classes.count} classes. Correct num_classes or label_map."
            )
        table = np.array(numbers, self._classes.dtype)
        if np.array_equal(table, present):
            return label.holding(label.voxels.astype(table.dtype, copy=False))
        planes = [table[np.searchsorted(present, plane)] for plane in values]
        return label.holding(np.stack(planes)[None])

    def read(self, path: Path, truth: Truth, options: DecodeOptions) -> Scan:
        """A prediction file's classes: on the scan's grid, or with `resample` on its own."""
        return self.predicted(reading.read_prediction(path, truth, self._spec, options), path)

    def predicted(self, values: Scan, path: Path) -> Scan:
        """The classes that a prediction file's values stand for."""
        return self.classes(values, path, self._predicted)

    def truth(self, store: Store, index: int, anchor: Grid) -> Scan | None:
        """A case's true classes: on its scan file's grid, or on the label's own if that differs.

        `anchor` is where the file's voxels lie in the space of the cached label.
        """
        case, summary, label = store.cases[index], store.summaries[index], store.open(index).label
        if label is None:
            return None
        grid, path = summary.file_grid, label_files(case)[0]
        if summary.in_place and (whole := reading.truth_in_place(case, store.options)):
            return whole.label and self.classes(whole.label, path)
        own = reading.own_label(case, store.options, grid, summary.file_ndim)
        if own is not None and not store.options.preprocess:
            return self.classes(own, path)
        cached = Scan(label[...][None], summary.grid)
        cached = beside(cached, Source(path), replace(cached, grid=anchor))
        if cached.grid == anchor:
            true = looked_up(np.ascontiguousarray(cached.voxels[0]), self._classes.table(summary))
            if own is None:
                return Scan(true[None], grid)
            onto = replace(own, grid=grid)
            source = Source(path, is_label=True)
            given = fitted(own, source, onto, case.images[0], resample=True, quiet=True).voxels[0]
            became = {value: pd.unique(true[given == value]) for value in _values(given).tolist()}
            if all(len(numbers) == 1 for numbers in became.values()):  # it only renumbered
                return self.classes(own, path, {value: int(n[0]) for value, n in became.items()})
        if own is None:  # preprocess cropped or resampled it, so the file's label is needed
            in_file = store.as_in_file(index).label
            assert in_file is not None
            own = Scan(in_file[None], grid)
        moved = replace(own, grid=carried(own.grid, grid, anchor))
        made = looked_up(label[...], self._classes.table(summary))
        if self._was_renumbered(onto_grid(moved, summary.grid, label=True), made):
            raise DataError(
                f"{path} has other values than preprocess makes of it. As its grid changes too, "
                "scores need the file's own label: renumber it with label_map or ignore_label "
                "instead."
            )
        return self.classes(own, path)

    def _was_renumbered(self, given: np.ndarray | None, made: np.ndarray) -> bool:
        """Whether a file's value became another class, beyond what resampling does at edges."""
        if given is None:
            return False
        both = (given[0] != 0) & (made != 0)
        values, classes = given[0][both], made[both]
        became = ((value, classes[values == value]) for value in pd.unique(values).tolist())
        return any((own != self._classes.of(v)).sum() > 0.9 * len(own) + 2 for v, own in became)


def _masked(classes: Scan, mask: Scan, outside: int) -> Scan:
    inside = mask.voxels if mask.grid == classes.grid else onto_grid(mask, classes.grid, label=True)
    value = np.array(outside, np.min_scalar_type(outside))
    return classes.holding(np.where(False if inside is None else inside, classes.voxels, value))


def _values(label: np.ndarray) -> np.ndarray:
    return np.unique(np.concatenate([pd.unique(plane.ravel()) for plane in label]))
