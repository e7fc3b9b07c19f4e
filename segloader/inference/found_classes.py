"""The classes of labels and predictions that come with no spec."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from tqdm import tqdm

from segloader._core.checks import warn
from segloader.cases.case import Case, Declared, details_of
from segloader.cases.pairing import some
from segloader.decoding.labels.names import LabelSegment, background_name, plain
from segloader.decoding.labels.reading import read_label
from segloader.decoding.labels.values import values_in
from segloader.decoding.options import DecodeOptions
from segloader.errors import DataError
from segloader.images.scan import Scan
from segloader.inference.lone_labels import read_truth
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.proposal.classes import proposed_classes

_MOST_VALUES = 200  # in one file; more are taken for intensities
_HIGHEST = 4095  # value that is still its own class number


@dataclass(frozen=True)
class _Survey:
    """As much of a file's `Summary` as decides the classes."""

    label_values: tuple[int, ...]
    segments: tuple[LabelSegment, ...] = ()
    unresolved: str | None = None


def found_spec(
    cases: Sequence[Case],
    predictions: Mapping[str, Path],
    recipe: DecodeOptions,
    names: Sequence[str] = (),
) -> PatchSpec:
    """A spec with the classes that the files have; `names` are those above the background.

    Values keep their numbers where they can. Files that cannot be read are passed over.
    """
    read, labels, predicted = _surveyed(cases, predictions, replace(recipe, surveying=True))
    declared = (read and details_of(read[0]).declared) or Declared()
    given: dict[str, Any] = {}
    if names:
        given["class_names"] = (background_name(tuple(names)), *names)

    def proposed(*further: int) -> dict[str, Any]:
        first = replace(labels[0], label_values=(*labels[0].label_values, *further))
        store = SimpleNamespace(cases=read, summaries=[first, *labels[1:]])
        return given | proposed_classes(cast(Any, store), given, declared)[0]

    theirs, ours = (
        {value for one in side for value in one.label_values} - {0, declared.ignore_label}
        for side in (labels, predicted)
    )
    if not read:
        chosen: dict[str, Any] = {"num_classes": max(len(names), 1) + 1}
    elif _goes_by_name(read, labels, chosen := proposed(*[1] * (not theirs))):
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


def _surveyed(
    cases: Sequence[Case], predictions: Mapping[str, Path], recipe: DecodeOptions
) -> tuple[list[Case], list[_Survey], list[_Survey]]:
    """The cases whose labels can be read, those labels, and such predictions as can be read."""
    read, labels, predicted = [], [], []
    for case in tqdm(cases, "Finding classes", unit="case", delay=1, leave=False, disable=None):
        path = predictions[case.id]
        try:
            truth = read_truth(case, path, recipe)
        except DataError:
            continue
        assert truth.label is not None
        values = tuple(values_in(truth.label.voxels))
        if len(values) > _MOST_VALUES and not truth.segments:
            raise DataError(
                f"{case.label} holds {len(values):,} values, so it looks like a scan. Pass the "
                "labels; or if it is one, give its classes with --spec."
            )
        read.append(case)
        labels.append(_Survey(values, truth.segments, truth.unresolved))
        onto = Scan(truth.label.voxels[:, :0], truth.grid, truth.ndim)
        with contextlib.suppress(DataError):
            own = read_label(Case(case.id, case.images, path), recipe, onto, case.id, fit=False)
            if len(values := tuple(values_in(own.scan.voxels))) <= _MOST_VALUES:
                predicted.append(_Survey(values, own.found))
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
