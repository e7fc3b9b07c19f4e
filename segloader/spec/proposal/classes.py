"""Choosing a spec's classes and their names from a data set's labels and its dataset.json."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from segloader._core.checks import entries, warn
from segloader.cache.store import Store
from segloader.cases.case import Case, Declared, label_title
from segloader.decoding.comparison import disagreements
from segloader.decoding.labels.names import BLACK, LabelSegment, background_name, distinct, plain
from segloader.errors import DataError
from segloader.images.formats import READ, ending_of
from segloader.spec.classes import Classes

Chosen = tuple[dict[str, Any], list[str]]
"""Arguments of `PatchSpec` that were not given, and the reasons for them."""


def proposed_classes(store: Store, given: Mapping[str, Any], declared: Declared) -> Chosen:
    """`store` was read without names, so that its segments have the files' own numbers."""
    label_map = given.get("label_map")
    if label_map is not None and not isinstance(label_map, Mapping):
        raise ValueError(f"label_map must be a dict, such as {{255: 1}}, not {label_map!r}")
    found = [one for summary in store.summaries for one in summary.segments]
    keys = [*(label_map or ())]
    if found and (given.get("class_names") or not all(isinstance(key, int) for key in keys)):
        count = len(entries("class_names", given.get("class_names") or ()))
        count = count or max([*(label_map or {}).values(), 1]) + 1
        return ({} if "num_classes" in given else {"num_classes": count}), []
    is_free = not {"num_classes", "label_map", "class_names"} & given.keys()
    remarks = list(disagreements(store.cases, dict(enumerate(store.summaries))))
    unresolved = any(summary.unresolved for summary in store.summaries)
    is_mixed = unresolved or any(remark.is_error for remark in remarks)
    if is_free and any(one.name for one in found):
        all_named = all(summary.segments for summary in store.summaries)
        if all_named and (is_mixed or not all(map(_has_lasting_numbers, store.cases))):
            return _by_name(store, found, given)
    elif is_free and is_mixed:
        return _by_colour(store, given)
    chosen, reasons = _by_value(store, given, declared)
    if "class_names" not in given and not remarks and not unresolved:
        arguments = {**given, **chosen}
        names = _names(found, declared, arguments)
        chosen |= {"class_names": names} if names else {}
    return chosen, reasons


def _has_lasting_numbers(case: Case) -> bool:
    """A label map's numbers were chosen; those of masks and DICOM's segments are mere places."""
    ending = case.label and ending_of(case.label.name)
    return bool(ending) and "nrrd" in READ[str(ending)].name.lower()


def _by_name(store: Store, found: list[LabelSegment], given: Mapping[str, Any]) -> Chosen:
    hidden = {
        one.name
        for summary in store.summaries
        for one in summary.segments
        if not one.is_empty and one.number not in summary.label_values
    }
    # The later class wins, so upper layers come later, and so does a mask that another would hide.
    ordered = sorted(found, key=lambda one: (one.name in hidden, one.layer, one.number or 0))
    drawn = {plain(str(one.name)) for one in found if not one.is_empty}
    names = distinct([str(one.name) for one in ordered if plain(str(one.name)) in drawn])
    if given.get("ignore_label") is not None:
        names = tuple(name for name in names if plain(name) != "ignore")
    chosen = {"num_classes": len(names) + 1, "class_names": (background_name(names), *names)}
    return chosen, [f"classes: the labels name {len(names)} segment{'s' * (len(names) != 1)}"]


def _by_colour(store: Store, given: Mapping[str, Any]) -> Chosen:
    keys: set[Any] = set()
    for summary in store.summaries:
        colours = [
            one.colour for one in summary.segments if one.number != given.get("ignore_label", "")
        ]
        # A grey goes by its value, since a mask that holds only greys is read as a grey picture.
        keys |= {c[0] if len(set(c)) == 1 else c for c in colours if c and c != BLACK}
        keys |= set(() if summary.segments else summary.label_values)
    keys -= {0, given.get("ignore_label")}
    ordered = sorted(keys, key=lambda key: key if isinstance(key, tuple) else (key,) * 3)
    label_map = {key: number for number, key in enumerate(ordered, 1)}
    if not any(isinstance(key, tuple) for key in keys):  # so that palettes go by colour
        label_map = {(key,) * 3: number for key, number in label_map.items()}
    chosen = {"num_classes": len(keys) + 1, "label_map": label_map}
    return chosen, [
        f"classes: the masks hold {len(keys)} colour{'s' * (len(keys) != 1)} beside black"
    ]


def _by_value(store: Store, given: Mapping[str, Any], declared: Declared) -> Chosen:
    chosen: dict[str, Any] = {}
    reasons, label_map, ignore = [], given.get("label_map"), declared.ignore_label
    count = given.get("num_classes") or len(entries("class_names", given.get("class_names") or ()))
    is_a_class = ignore in (label_map or ()) or (not label_map and 0 <= (ignore or 0) < count)
    if ignore is not None and "ignore_label" not in given and not is_a_class:
        chosen["ignore_label"] = ignore
        reasons.append(f"ignore_label: dataset.json names {ignore} for unlabelled voxels")
    if None not in (ignore, given.get("ignore_label")) and given["ignore_label"] != ignore:
        warn(f"dataset.json says that {ignore} is the ignore label, but with yours it is a class.")
    if "num_classes" in given:
        return chosen, reasons
    present = {value for summary in store.summaries for value in summary.label_values}
    ignore = {**given, **chosen}.get("ignore_label")
    if not present - {0, ignore}:
        raise DataError(
            f"{label_title(store.cases[0])} and the other labels hold only background, so there "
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
        chosen["num_classes"], why = (
            count or highest + 1,
            f"with your label_map, the highest class is {highest}",
        )
    elif list(numbered) == list(numbered.values()) or (values[0] > 0 and values[-1] < count):
        chosen["num_classes"], why = (
            count or len(values) + 1,
            f"the labels hold the values 0 to {values[-1]}",
        )
        numbered = {value: value for value in values}
    else:
        chosen |= {"num_classes": count or len(values) + 1, "label_map": numbered}
        why = "the labels' values have gaps, so label_map numbers them"
    reasons.append(f"classes: {why}")
    if takes_regions:
        chosen["regions"] = [
            [numbered[v] for v in region if v in numbered] for _, region in declared.regions
        ]
        reasons.append(f"regions: dataset.json names {', '.join(n for n, _ in declared.regions)}")
    return chosen, reasons


def _names(
    found: list[LabelSegment], declared: Declared, arguments: Mapping[str, Any]
) -> Sequence[str] | None:
    """A name for each class, if going by those names gives every segment the class that it has."""
    segments = [(one.number, one.name) for one in found if one.name and not one.is_empty]
    if not (pairs := segments or declared.labels):
        return None
    classes = Classes(
        arguments["num_classes"], arguments.get("label_map"), arguments.get("ignore_label")
    )
    names: dict[int | None, list[str]] = defaultdict(list)
    for value, name in pairs:
        names[classes.of(value or 0)].append(str(name))
    if segments and not names.keys() <= set(range(1, classes.count)):
        return None
    each = [distinct(names[number]) or (f"class {number}",) for number in range(1, classes.count)]
    if segments and any(len(own) > 1 for own in each):
        return None
    listed = tuple(" + ".join(own) for own in each)
    if len(distinct(list(listed))) < len(listed) or not all(map(plain, listed)):
        return None
    return background_name(listed), *listed
