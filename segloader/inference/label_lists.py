"""Finding labels that may have no scans beside them, and the prediction for each."""

import contextlib
import json
import re
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from segloader._core.checks import Finding, warn
from segloader.cases.case import Case, Details, files_of, label_files
from segloader.cases.case_list import CaseList
from segloader.cases.declared import declared_in
from segloader.cases.file_names import key_of
from segloader.cases.folder_contents import contents_of, name_of
from segloader.cases.folder_layouts import Search
from segloader.cases.pairing import Found, some
from segloader.cases.reading import case_list
from segloader.errors import DataError
from segloader.images.formats import ending_of
from segloader.inference import prediction_files

_LABEL_COLUMNS = ("label", "labels", "label_path", "mask", "mask_path", "seg", "segmentation", "gt")
_PREDICTED = re.compile(r"^pred(iction)?s?[\s_.-]+|[\s_.-]+pred(icted|iction)?s?$", re.IGNORECASE)


def labels_in(path: Path, column: str | None = None) -> CaseList:
    """The labelled cases of a list, a data set, a folder of label files, or one such file.

    A case that is known to have no scan has its label in the image's place.
    """
    if not path.exists():
        raise DataError(f"{path} does not exist. Correct the path of the labels.")
    if path.is_file() and ending_of(path.name):
        listed = CaseList(str(path), path.absolute().parent, [Case(name_of(path), path, path)])
    elif path.is_file() or (path / "dataset.json").exists():
        listed = _from_list(path, column)
    else:
        listed = _from_folder(path)
    for index, text in sorted(listed.duplicates().items(), reverse=True):
        listed.bad_rows.append((listed.cases.pop(index).id, text))
    unlabelled = [case.id for case in listed.cases if not label_files(case)]
    listed.cases = [case for case in listed.cases if label_files(case)]
    if not listed.cases and listed.bad_rows:
        raise listed.error(listed.bad_rows)
    if not listed.cases:
        raise DataError(f"{path} has no labels. Pass label files, or a list with a label column.")
    if unlabelled:
        listed.doubts.append(f"{path} has no label for {some(unlabelled)}, so no score.")
    return listed


def predictions_for(cases: list[Case], place: Path) -> tuple[dict[str, Path], list[Finding]]:
    """Each case's prediction by its id, and a finding for each case that has none.

    A prediction is called `<id>`. Failing that, endings such as `_seg` and `_pred` are overlooked.
    """
    if not place.exists():
        raise DataError(f"{place} does not exist. Correct the path of the predictions.")
    if not place.is_dir():
        if len(cases) > 1:
            raise DataError(
                f"{place} is one file, but there are {len(cases):,} labels. Pass the folder of "
                "the predictions, or that one's label."
            )
        return {case.id: place for case in cases}, []
    found: dict[str, Path] = {}
    for case in cases:
        with contextlib.suppress(DataError):
            path = prediction_files.find(case, place)
            if not any(_same(path, scan) for scan in _scans(case)):
                found[case.id] = path
    held = contents_of(place)
    taken = {*found.values(), place / "probabilities"}
    inputs = {file.resolve() for case in cases for file in files_of(case)}
    spare = defaultdict(list)
    for path in (*held.files, *held.drawn, *held.folders):
        if path not in taken and path.resolve() not in inputs:
            spare[_key(name_of(path))].append(path)
    problems, keys = [], Counter(_key(case.id) for case in cases)
    for case in cases:
        paths = spare.pop(key, []) if keys[key := _key(case.id)] == 1 else []
        is_own = case.id in found and any(_same(found[case.id], p) for p in label_files(case))
        if case.id in found and not (is_own and paths):
            if is_own:
                warn(f"{place} holds the labels, which are scored against themselves.")
        elif len(paths) == 1:
            found[case.id] = paths[0]
        elif paths:
            found.pop(case.id, None)
            problems.append((case.id, f"{some(paths)} could each be its prediction. Keep one."))
        else:
            usual = prediction_files.label_path(case, place)
            problems.append((case.id, f"{usual} is missing, in any format. Predict that case."))
    if left := [path.name for paths in spare.values() for path in paths if not path.is_dir()]:
        warn(f"{place} also holds {some(left)}, with no label of that name.")
    return found, problems


def _key(name: str) -> str:
    return key_of(_PREDICTED.sub("", name)).removesuffix("_0000")


def _scans(case: Case) -> list[Path]:
    return [path for path in case.images if path not in label_files(case)]


def _same(path: Path, other: Path) -> bool:
    return other.exists() and path.samefile(other)


def _from_list(path: Path, column: str | None) -> CaseList:
    try:
        return case_list(path, label=column, missing_channels="zero")
    except DataError as error:
        described = path / "dataset.json" if path.is_dir() else path
        if described.suffix.lower() == ".json":
            with contextlib.suppress(ValueError, OSError):
                return _from_labels_alone(described)
        for name in [column] if column else _LABEL_COLUMNS:  # a list with no image column
            with contextlib.suppress(DataError):
                return case_list(path, images=name, label=name)
        raise error from None


def _from_labels_alone(path: Path) -> CaseList:
    """An nnU-Net data set that came without its `imagesTr`."""
    described, folder = json.loads(path.read_bytes()), path.parent / "labelsTr"
    if not isinstance(described, dict) or not folder.is_dir():
        raise ValueError(path)
    listed = _from_folder(folder)
    details = Details(declared=declared_in(described, listed))
    listed.cases = [replace(case, _details=details) for case in listed.cases]
    return listed


def _from_folder(path: Path) -> CaseList:
    """Where names tell labels from scans, it is a data set. Else all that it holds are labels."""
    folder = path.absolute()
    listed, found = CaseList(str(path), folder), Search(folder).cases(folder)
    if not any(one.label for one in found):
        held = contents_of(folder)
        found = [Found(name_of(label), label=label) for label in held.files or held.folders]
    for one in sorted(found, key=lambda one: one.name):
        if one.problem:
            listed.bad_rows.append((one.name or one.path.name, one.problem))
        else:
            listed.cases.append(Case(one.name or folder.name, one.path, one.label))
    return listed
