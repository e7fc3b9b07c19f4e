"""Choosing a spec's classes and their names from a data set's labels and its dataset.json."""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from segloader._core.checks import counted, entries
from segloader.cases.case import Case, Declared, label_title
from segloader.decoding.consistency import disagreements
from segloader.decoding.labels.values import BINARY, BLURRED, SOFT
from segloader.decoding.names import (
    BLACK,
    LabelSegment,
    background_name,
    distinct,
    is_similar,
    is_variant,
    plain,
)
from segloader.decoding.summary import Summary
from segloader.errors import DataError
from segloader.images.formats import READ, ending_of
from segloader.spec.classes import Classes

Chosen = tuple[dict[str, Any], list[str]]
"""Arguments of `PatchSpec` that were not given, and the reasons for them."""


def proposed_classes(
    cases: Sequence[Case], labels: Sequence[Summary], given: Mapping[str, Any], declared: Declared
) -> Chosen:
    """The labels were read without names, so their segments have the files' own numbers.

    Of each summary, only `label_values`, `segments`, `unresolved` and `shades` are used.
    """
    label_map = given.get("label_map")
    if label_map is not None and not isinstance(label_map, Mapping):
        raise ValueError(f"label_map must be a dict, such as {{255: 1}}, not {label_map!r}")
    if binary := _as_binary(cases, labels, given, declared):
        return binary
    found = [one for label in labels for one in label.segments]
    keys = [*(label_map or ())]
    if found and (given.get("class_names") or not all(isinstance(key, int) for key in keys)):
        count = len(entries("class_names", given.get("class_names") or ()))
        count = count or max([*(label_map or {}).values(), 1]) + 1
        return ({} if "num_classes" in given else {"num_classes": count}), []
    is_free = not {"num_classes", "label_map", "class_names"} & given.keys()
    by_case, unresolved = dict(enumerate(labels)), any(label.unresolved for label in labels)
    is_mixed = unresolved or any(disagreements(cases, by_case, traded_only=True))
    if is_free and any(one.name for one in found):
        all_named = all(label.segments or not any(label.label_values) for label in labels)
        if all_named and (is_mixed or not all(map(_has_lasting_numbers, cases))):
            _check_names(cases, labels)
            return _by_name(found, given)
    elif is_free and is_mixed:
        return _by_colour(labels, given)
    chosen, reasons = _by_value(cases, labels, given, declared)
    is_settled = not unresolved and not any(disagreements(cases, by_case))
    if "class_names" not in given and is_settled:
        names = _names(found, declared, {**given, **chosen})
        if names and not (found and any(holds_id(name, case) for case in cases for name in names)):
            chosen["class_names"] = names
    return chosen, reasons


def holds_id(name: str, case: Case) -> bool:
    """Whether a name would carry the case's id into a model's folder."""
    pattern = re.escape(case.id) if len(case.id) > 4 else rf"\b{re.escape(case.id)}\b"
    found = re.search(pattern.replace("_", " "), name.replace("_", " "), re.IGNORECASE)
    return len(case.id) > 2 and found is not None


def _as_binary(
    cases: Sequence[Case], labels: Sequence[Summary], given: Mapping[str, Any], declared: Declared
) -> Chosen | None:
    """Black-and-white masks are one class, however each was saved."""
    count = given.get("num_classes") or len(entries("class_names", given.get("class_names") or ()))
    if given.get("binary_masks"):
        return {"num_classes": 2, "label_map": {255: 1}}, []
    if count > 2 or given.get("label_map") or declared.labels or given.get("ignore_label"):
        return None
    drawn = {tuple(sorted({*label.label_values} - {0})) for label in labels} - {()}
    has_segments = any(label.segments for label in labels)
    is_binary = "binary_masks" not in given and all(one.shades in (BINARY, SOFT) for one in labels)
    if is_binary and drawn and (has_segments or drawn != {(1,)}):  # 0 and 1 are classes already
        chosen = {"num_classes": 2, "label_map": {255: 1}, "binary_masks": True}
        return chosen, ["classes: the masks are black and white, so they are cut at half"]
    for case, label in zip(cases, labels, strict=True):
        if label.shades in (SOFT, BLURRED) and not count:
            raise DataError(
                f"{label_title(case)} has smoothed edges, and the masks are not all black and "
                "white, so its greys cannot be told from classes. Resize masks by nearest pixel; "
                "or if each grey is a class, pass num_classes."
            )
    if drawn == {(1,), (255,)} and not has_segments:
        chosen = {"num_classes": 2, "label_map": {1: 1, 255: 1}}
        return chosen, ["classes: each mask holds either 1 or 255, which are taken for one class"]
    return None


def _check_names(cases: Sequence[Case], labels: Sequence[Summary]) -> None:
    """Refuse names that hold an id, or that may be two spellings of one class."""
    users: dict[str, set[int]] = defaultdict(set)
    named_by: dict[str, set[int]] = defaultdict(set)  # with those where the segment is empty
    spelt = {}
    for index, label in enumerate(labels):
        for segment in label.segments:
            named_by[key := plain(str(segment.name))].add(index)
            if not segment.is_empty:
                users[key].add(index)
                spelt[key] = segment.name or ""
    for key, own in users.items():
        case = cases[min(own)]
        if len(own) == 1 and holds_id(spelt[key], case):
            raise DataError(
                f"{label_title(case)} has a segment {spelt[key]}, whose name holds the case's id. "
                "Give the segments of a class one name in all cases."
            )
    for (one, own), (other, theirs) in itertools.permutations(users.items(), 2):
        # Names of one case each may differ by a patient's number, as P017_liver and P018_liver.
        is_numbered = len(own) == len(theirs) == 1 and re.search(r"\d{3}", one)
        is_near = is_variant if named_by[one] & named_by[other] else is_similar
        if not own & theirs and is_near(one, re.sub(r"\d", "", other) if is_numbered else other):
            raise DataError(
                f"{label_title(cases[min(own)])} has a segment {spelt[one]}, and case "
                f"{cases[min(theirs)].id} has {spelt[other]}. If they are one class, rename one, "
                "or give both that class in label_map. If they are two, list both in class_names."
            )


def _has_lasting_numbers(case: Case) -> bool:
    """A label map's numbers were chosen; those of masks and DICOM's segments are mere places."""
    ending = case.label and ending_of(case.label.name)
    return bool(ending) and "nrrd" in READ[str(ending)].name.lower()


def _by_name(found: list[LabelSegment], given: Mapping[str, Any]) -> Chosen:
    ordered = sorted(found, key=lambda one: (one.layer, one.number or 0))
    drawn = {plain(str(one.name)) for one in found if not one.is_empty}
    names = distinct([str(one.name) for one in ordered if plain(str(one.name)) in drawn])
    if given.get("ignore_label") is not None:
        names = tuple(name for name in names if plain(name) != "ignore")
    chosen = {"num_classes": len(names) + 1, "class_names": (background_name(names), *names)}
    return chosen, [f"classes: the labels name {counted(len(names), 'segment')}"]


def _by_colour(labels: Sequence[Summary], given: Mapping[str, Any]) -> Chosen:
    keys, ignore = set[Any](), given.get("ignore_label")
    for summary in labels:
        colours = [one.colour for one in summary.segments if ignore is None or one.number != ignore]
        # A grey goes by its value, since a mask that holds only greys is read as a grey picture.
        keys |= {c[0] if len(set(c)) == 1 else c for c in colours if c and c != BLACK}
        keys |= set(() if summary.segments else summary.label_values)
    keys -= {0, ignore}
    ordered = sorted(keys, key=lambda key: key if isinstance(key, tuple) else (key,) * 3)
    label_map = {key: number for number, key in enumerate(ordered, 1)}
    if not any(isinstance(key, tuple) for key in keys):  # so that palettes go by colour
        label_map = {(key,) * 3: number for key, number in label_map.items()}
    chosen = {"num_classes": len(keys) + 1, "label_map": label_map}
    return chosen, [f"classes: the masks hold {counted(len(keys), 'colour')} beside black"]


def _by_value(
    cases: Sequence[Case], labels: Sequence[Summary], given: Mapping[str, Any], declared: Declared
) -> Chosen:
    chosen: dict[str, Any] = {}
    reasons, label_map, ignore = [], given.get("label_map"), declared.ignore_label
    count = given.get("num_classes") or len(entries("class_names", given.get("class_names") or ()))
    is_a_class = ignore in (label_map or ()) or (not label_map and 0 <= (ignore or 0) < count)
    if ignore is not None and "ignore_label" not in given and not is_a_class:
        chosen["ignore_label"] = ignore
        reasons.append(f"ignore_label: dataset.json names {ignore} for unlabelled voxels")
    if ignore is not None and given.get("ignore_label") not in (None, ignore) and not is_a_class:
        raise DataError(
            f"dataset.json says that {ignore} is the ignore label, but with yours it would be a "
            "class. Leave out ignore_label, or give that value a class in label_map."
        )
    if "num_classes" in given:
        return chosen, reasons
    present = {value for summary in labels for value in summary.label_values}
    ignore = {**given, **chosen}.get("ignore_label")
    if not present - {0, ignore}:
        raise DataError(
            f"{label_title(cases[0])} and the other labels hold only background, so there "
            "are no classes to propose. Check the label column."
        )
    takes_regions = bool(declared.regions) and not {"regions", "labels", "label_map"} & given.keys()
    if takes_regions:
        present |= {value for _, region in declared.regions for value in region}
    values = sorted(present - {0, ignore})
    numbered = {value: number for number, value in enumerate(values, 1)}
    if label_map is not None:
        mapped = (label_map.get(value, label_map.get((value,) * 3, value)) for value in values)
        highest = max(*label_map.values(), *mapped, 1)
        chosen["num_classes"] = count or highest + 1
        why = f"with your label_map, the highest class is {highest}"
    elif list(numbered) == list(numbered.values()) or (values[0] > 0 and values[-1] < count):
        chosen["num_classes"] = count or len(values) + 1
        why = f"the labels hold the values 0 to {values[-1]}"
        numbered = {value: value for value in values}
    else:
        chosen |= {"num_classes": count or len(values) + 1, "label_map": numbered}
        why = "the labels' values have gaps, so label_map numbers them"
    reasons.append(f"classes: {why}")
    if takes_regions:
        names, regions = zip(*declared.regions, strict=True)
        chosen["regions"] = [[numbered[v] for v in region if v in numbered] for region in regions]
        reasons.append(f"regions: dataset.json names {', '.join(names)}")
    return chosen, reasons


def _names(found: list[LabelSegment], declared: Declared, spec: Mapping[str, Any]) -> Sequence[str]:
    """A name for each class, if going by those names gives every segment the class that it has."""
    segments = [(one.number, one.name) for one in found if one.name and not one.is_empty]
    if not (pairs := segments or declared.labels):
        return ()
    classes = Classes(spec["num_classes"], spec.get("label_map"), spec.get("ignore_label"))
    names: dict[int | None, list[str]] = defaultdict(list)
    for value, name in pairs:
        names[classes.of(value or 0)].append(str(name))
    each = [distinct(names.pop(n, [])) or (f"class {n}",) for n in range(1, classes.count)]
    if segments and (names or any(len(own) > 1 for own in each)):  # no class, or two names for one
        return ()
    listed = tuple(" + ".join(own) for own in each)
    is_usable = len(distinct(list(listed))) == len(listed) and all(map(plain, listed))
    return (background_name(listed), *listed) if is_usable else ()
