"""The names that `segloader check` shows for channels and label values."""

from collections import defaultdict

from segloader.cases.case import details_of
from segloader.cli._check_findings import Row
from segloader.decoding.labels.names import distinct
from segloader.spec.classes import classes_of
from segloader.spec.patch_spec import PatchSpec

_MOST_NAMES = 3  # for one number


def channel_names(rows: list[Row], spec: PatchSpec | None) -> dict[int, str]:
    """The lists' own names, or else the spec's. Several for one channel are all shown."""
    found = defaultdict(list)
    for row in rows:
        if row.case and row.summary:
            details = details_of(row.case)
            declared = details.declared.modalities if details.declared else ()
            choices = details.channels, declared, (spec and spec.channel_names) or ()
            names = next((one for one in choices if len(one) == row.summary.channels), ())
            for channel, name in enumerate(names):
                found[channel].append(name)
    return _joined(found)


def value_names(rows: list[Row], spec: PatchSpec | None) -> dict[int, str]:
    """What a label value is trained as under the spec, or else what the files call it."""
    found = defaultdict(list)
    for row in rows:
        if row.case and (declared := details_of(row.case).declared):
            for value, name in declared.labels:
                found[value].append(name)
            if declared.ignore_label is not None:
                found[declared.ignore_label].append("ignore")
        for one in row.summary.segments if row.summary else ():
            if one.name and one.number is not None and one.is_listed is None and not one.is_empty:
                found[one.number].append(one.name)
    if spec and (spec.class_names or any(isinstance(key, str) for key in spec.label_map or ())):
        classes = classes_of(spec)
        for value in {value for row in rows if row.summary for value in row.summary.label_values}:
            if (number := classes.of(value)) is not None:
                found[value] = ["ignore" if number == classes.count else classes.name(number)]
    return _joined(found)


def region_names(rows: list[Row]) -> list[str]:
    """As "masses (2+3)"."""
    declared = (details_of(row.case).declared for row in rows if row.case)
    regions = dict.fromkeys(region for one in declared if one for region in one.regions)
    return [f"{name} ({'+'.join(map(str, values))})" for name, values in regions]


def _joined(found: dict[int, list[str]]) -> dict[int, str]:
    joined = {}
    for number, spellings in sorted(found.items()):
        names = distinct(list(dict.fromkeys(spellings)))
        joined[number] = " or ".join(names[:_MOST_NAMES]) + " or others" * (
            len(names) > _MOST_NAMES
        )
    return joined
