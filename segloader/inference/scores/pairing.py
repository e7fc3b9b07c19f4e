"""For `segloader score`: find the labels, the prediction for each, and their classes."""

import contextlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import pandas as pd
from tqdm import tqdm

from segloader._core.checks import Finding, some, warn
from segloader.cases.case import (
    Case,
    CaseList,
    Declared,
    Details,
    details_of,
    files_of,
    is_an_input,
    label_files,
    with_details,
)
from segloader.cases.folders.bids import tree_of
from segloader.cases.folders.contents import contents_of, is_side_file, key_of, name_of
from segloader.cases.folders.guess import matches_in
from segloader.cases.folders.patterns import Texts, has_patterns
from segloader.cases.reading import case_list
from segloader.cases.tables.dataset_json import declared_in
from segloader.decoding.labels.reading import read_label
from segloader.decoding.labels.values import BINARY, SOFT, values_in
from segloader.decoding.names import LabelSegment, plain
from segloader.decoding.options import DecodeOptions
from segloader.errors import DataError
from segloader.images.formats import ending_of
from segloader.images.large import hdf5_file, is_container
from segloader.images.scan import Scan
from segloader.inference.prediction_files import RECORD, find_prediction, label_path
from segloader.inference.scores.large import tallied
from segloader.inference.scores.reading import for_prediction, read_truth
from segloader.spec.classes import classes_of
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.proposal.classes import proposed_classes

_LABEL_COLUMNS = ("label", "labels", "label_path", "mask", "mask_path", "seg", "segmentation", "gt")
_PREDICTED = re.compile(r"^pred(iction)?s?[\s_.-]+|[\s_.-]+pred(icted|iction)?s?$", re.IGNORECASE)


def labels_in(path: Path, images: Texts, label: Texts, *, any_format: bool) -> CaseList:
    """The labelled cases of a list, a data set, a folder of label files, or one such file.

    A case that is known to have no scan has its label in the image's place. `any_format` says
    that there is a reader, for files that are not read otherwise.
    """
    if not (hdf5_file(path) or path).exists():
        raise DataError(f"{path} does not exist. Correct the path of the labels.")
    if has_patterns(images, label):
        own = [text.rpartition("=")[2] for text in label or ()][:1]
        options: Any = {"images": images or own, "label": label, "missing_channels": "zero"}
        listed = case_list(path, unlabelled=True, **options)
    elif is_container(path) or (
        path.is_file() and (ending_of(path.name) or (any_format and not is_side_file(path)))
    ):
        listed = CaseList(str(path), path.absolute().parent, [Case(name_of(path), path, path)])
    elif path.is_file() or (path / "dataset.json").exists():
        listed = _from_list(path, images, label)
    else:
        listed = _from_folder(path, any_format)
    for index, text in sorted(listed.duplicates().items(), reverse=True):
        listed.bad_rows.append((listed.cases.pop(index).id, text))
    unlabelled = [case.id for case in listed.cases if not label_files(case)]
    listed.cases = [case for case in listed.cases if label_files(case)]
    if not listed.cases:
        none = DataError(f"{path} has no labels. Pass label files, or a list with a label column.")
        raise listed.error(listed.bad_rows) if listed.bad_rows else none
    if unlabelled:
        listed.warnings.append(f"{path} has no label for {some(unlabelled)}, so no score.")
    return listed


def predictions_for(
    cases: list[Case], place: Path, *, any_format: bool
) -> tuple[dict[str, Path], list[Finding]]:
    """Each case's prediction by its id, and a finding for each case that has none.

    A prediction is called `<id>`. Failing that, endings such as `_seg` and `_pred` are overlooked.
    """
    if not (hdf5_file(place) or place).exists():
        raise DataError(f"{place} does not exist. Correct the path of the predictions.")
    if not place.is_dir() or (is_container(place) and not (place / RECORD).exists()):
        if len(cases) > 1:
            raise DataError(
                f"{place} is one file, but there are {len(cases):,} labels. Pass the folder of "
                "the predictions, or that one's label."
            )
        return {case.id: place for case in cases}, []
    found: dict[str, Path] = {}
    for case in cases:
        with contextlib.suppress(DataError):
            scans = set(case.images) - set(label_files(case))
            if not is_an_input(path := find_prediction(case, place), (), scans):
                found[case.id] = path
    held = contents_of(place)
    taken = {*found.values(), place / "probabilities"}
    inputs = {file.resolve() for case in cases for file in files_of(case)}
    spare = defaultdict(list)
    # Names keep the endings that only a user's reader knows.
    kept = {f.suffix for f in (*inputs, *held.unread) if f.is_file() and not ending_of(f.name)}

    def key_for(name: str) -> str:
        name = Path(name).stem if Path(name).suffix in kept - {""} else name
        return key_of(_PREDICTED.sub("", name)).removesuffix("_0000")

    for path in (*held.files, *held.drawn, *held.folders, *held.unread * any_format):
        if path not in taken and path.resolve() not in inputs:
            spare[key_for(name_of(path))].append(path)
    problems, keys = [], Counter(key_for(case.id) for case in cases)
    for case in cases:
        paths = spare.pop(key, []) if keys[key := key_for(case.id)] == 1 else []
        is_own = case.id in found and is_an_input(found[case.id], (), label_files(case))
        if case.id in found and not (is_own and paths):
            continue
        if len(paths) == 1:
            found[case.id] = paths[0]
        elif paths:
            found.pop(case.id, None)
            problems.append((case.id, f"{some(paths)} could each be its prediction. Keep one."))
        else:
            usual = label_path(case, place)
            problems.append((case.id, f"{usual} is missing, in any format. Predict that case."))
    if left := [path.name for paths in spare.values() for path in paths if not path.is_dir()]:
        warn(f"{place} also holds {some(left)}, with no label of that name.")
    if found and inputs >= {path.resolve() for path in found.values()}:
        warn(f"{place} holds the labels, which are scored against themselves.")
    return found, problems


def _from_list(path: Path, images: Texts, label: Texts) -> CaseList:
    try:
        return case_list(path, images=images, label=label, missing_channels="zero")
    except DataError as error:
        described = path / "dataset.json" if path.is_dir() else path
        if described.suffix.lower() == ".json" and (described.parent / "labelsTr").is_dir():
            with contextlib.suppress(ValueError, OSError):  # nnU-Net's, without its imagesTr
                if isinstance(content := json.loads(described.read_bytes()), dict):
                    listed = _from_folder(described.parent / "labelsTr")
                    details = Details(declared=declared_in(content, listed))
                    return replace(listed, cases=[with_details(c, details) for c in listed.cases])
        for name in label or _LABEL_COLUMNS:  # a list with no image column
            with contextlib.suppress(DataError):
                return case_list(path, images=name, label=name)
        raise error from None


def _from_folder(path: Path, any_format: bool = False) -> CaseList:
    """Where names tell labels from scans, it is a data set. Else all that it holds are labels."""
    listed = CaseList(str(path), folder := path.absolute())
    found, _ = matches_in(tree_of(folder, any_format=any_format))
    if not any(one.labels for one in found):
        held = contents_of(folder)
        labels = [*held.files, *held.unread * any_format] or held.folders
        listed.cases = [Case(name_of(label), label, label) for label in labels]
        return listed
    for one in found:
        if one.problem:
            listed.bad_rows.append((one.name, one.problem))
        else:
            listed.cases.append(Case(one.name, one.first.path, one.label))
    return listed


_MOST_VALUES = 200  # in one file; more are taken for intensities
_HIGHEST = 4095  # value that is still its own class number


@dataclass(frozen=True)
class _Survey:
    """As much of a file's `Summary` as decides the classes."""

    label_values: tuple[int, ...]
    segments: tuple[LabelSegment, ...] = ()
    unresolved: str | None = None
    shades: str = ""


def found_spec(
    cases: Sequence[Case],
    predictions: Sequence[Mapping[str, Path]],
    options: DecodeOptions,
    names: Sequence[str] | None,
) -> PatchSpec:
    """A spec with the classes that the files have; `names` are theirs, if given.

    Values keep their numbers where they can. Files that cannot be read are passed over.
    """
    surveys = [_surveyed(cases, one, replace(options, surveying=True)) for one in predictions]
    (read, labels, _), predicted = surveys[0], [one for *_, own in surveys for one in own]
    declared = (read and details_of(read[0]).declared) or Declared()
    given: dict[str, Any] = {"class_names": names} if names else {}
    count = len(names) if names else 2

    def proposed(*further: int) -> dict[str, Any]:
        first = replace(labels[0], label_values=(*labels[0].label_values, *further))
        return given | proposed_classes(read, cast(Any, [first, *labels[1:]]), given, declared)[0]

    theirs, ours = (
        {value for one in side for value in one.label_values} - {0, declared.ignore_label}
        for side in (labels, predicted)
    )
    shades = {one.shades for one in (*labels, *predicted)}
    if not read:
        chosen: dict[str, Any] = {"num_classes": count}
    elif (chosen := proposed(*[1] * (not theirs))).get("binary_masks"):
        pass
    elif count == 2 and ours - {1} and shades <= {BINARY, SOFT}:
        chosen |= {"num_classes": 2, "label_map": {255: 1}, "binary_masks": True}
    elif _goes_by_name(read, labels, chosen):
        nameless = [one for one in predicted if any(one.label_values) and not one.segments]
        if chosen["num_classes"] > 2 and nameless and not names:
            raise _ambiguity(chosen)
    elif len(theirs) < 2 and len(ours) < 2 and {255} <= theirs | ours <= {1, 255}:
        chosen["label_map"] = {1: 1, 255: 1}
    elif not names:
        known = theirs | ({value for value, _ in declared.labels} - {0, declared.ignore_label})
        values = known if declared.labels else known | ours
        if min(values, default=1) > 0 and max(values, default=1) <= _HIGHEST:
            values = set(range(1, max(values, default=1) + 1))
        chosen = proposed(*values)
        if chosen.get("label_map"):
            pairs = (f"{value} is class {n}" for value, n in chosen["label_map"].items())
            warn(f"The files' values are numbered anew: {some(pairs, 20)}.")
        if not declared.labels and (stray := sorted(ours - known)):
            warn(f"The predictions hold {some(stray, 8)}, which no label does.")
    try:
        return PatchSpec((1, 1, 1), **chosen)
    except ValueError as error:
        raise DataError(f"these classes cannot be used: {error}. Correct --names.") from None


def without_gaps(scores: pd.DataFrame, spec: PatchSpec) -> pd.DataFrame:
    """Without the nameless numbers that no file has: the values 1 and 5 are two classes."""
    gaps = {
        str(n)
        for n in range(1, spec.num_classes)
        if classes_of(spec).name(n) == f"class {n}"
        and not (scores.filter([f"volume_{n}", f"label_volume_{n}"]) > 0).any(axis=None)
    }
    kept = scores[[name for name in scores if name.rpartition("_")[2] not in gaps]]
    return scores if kept.filter(like="volume").empty else kept


def _surveyed(
    cases: Sequence[Case], predictions: Mapping[str, Path], options: DecodeOptions
) -> tuple[list[Case], list[_Survey], list[_Survey]]:
    """The cases whose labels can be read, those labels, and such predictions as can be read."""
    read, labels, predicted = [], [], []
    for case in tqdm(cases, "Finding classes", unit="case", delay=1, leave=False, disable=None):
        path = predictions[case.id]
        try:
            truth, pairs = read_truth(case, path, options), None
            if truth.in_files:
                pairs, label, _ = tallied(path, truth.case, truth.in_files, options, progress=False)
                truth = truth._replace(label=label)
        except DataError:
            continue
        assert truth.label is not None
        values = tuple(values_in(truth.label.voxels))
        if len(values) > _MOST_VALUES and not truth.segments and not truth.shades:
            raise DataError(
                f"{case.label} holds {len(values):,} values, so it looks like a scan. Pass the "
                "labels; or if it is one, give its classes with --spec."
            )
        read.append(case)
        labels.append(_Survey(values, truth.segments, truth.unresolved, truth.shades))
        if pairs:
            predicted.append(_Survey(tuple(values_in(pairs.voxels)[:_MOST_VALUES])))
            continue
        onto = Scan(truth.label.voxels[:, :0], truth.grid, truth.ndim)
        file = Case(case.id, case.images, path)
        with contextlib.suppress(DataError):
            own = read_label(file, for_prediction(path, options), onto, case.id, fit=False)
            if len(values := tuple(values_in(own.scan.voxels))) <= _MOST_VALUES or own.shades:
                predicted.append(_Survey(values, own.found, None, own.shades))
    return read, labels, predicted


def _goes_by_name(cases: list[Case], labels: list[_Survey], chosen: Mapping[str, Any]) -> bool:
    """Whether names or colours decide the classes, and the labels' own numbers mean nothing."""
    if any(isinstance(key, tuple) for key in chosen.get("label_map") or ()):
        return True
    names = [plain(name) for name in chosen.get("class_names") or ()]
    return any(
        # A label map's numbers were chosen, while those of masks and in DICOM are mere places.
        not str(case.label).lower().endswith((".nrrd", ".nhdr"))
        or (plain(one.name) in names and names.index(plain(one.name)) != one.number)
        for case, label in zip(cases, labels, strict=True)
        for one in label.segments
        if one.name and not one.is_empty
    )


def _ambiguity(chosen: Mapping[str, Any]) -> DataError:
    if names := chosen.get("class_names"):
        return DataError(
            f"the labels name their segments ({some(names[1:], 8)}), but the predictions only "
            "number theirs. Pass the model's folder or spec with --spec, or the names of 1, 2 and "
            "so on with --names."
        )
    return DataError(
        "the labels have colours, but the predictions have numbers. Pass the model's folder with "
        "--spec, or a spec whose label_map gives each colour its number."
    )
