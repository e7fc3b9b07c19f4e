"""What `segloader check` finds out about lists of cases."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import xxhash

from segloader._core.checks import counted, some
from segloader.cache.fill import Fetcher
from segloader.cache.store import Check, check_cases
from segloader.cases.case import (
    Case,
    CaseList,
    Declared,
    details_of,
    label_files,
    label_title,
    series_of,
    with_details,
)
from segloader.decoding.decode import decode
from segloader.decoding.labels.names import distinct, plain
from segloader.decoding.options import DecodeOptions
from segloader.decoding.statistics import Summary
from segloader.errors import DataError
from segloader.images.geometry import orientation_of
from segloader.spec.classes import classes_of
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.proposal.classes import proposed_classes
from segloader.spec.stores import list_problems

_MOST_CLASSES = 256  # more than these get no columns of their own
_MOST_NAMES = 3  # shown for one number
_SIGMAS = 3.5


@dataclass
class Row:
    """One row of a list. `case` is None if the row is bad, and `summary` if its files are."""

    listed: CaseList
    id: str
    case: Case | None = None
    summary: Summary | None = None
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    outliers: list[str] = field(default_factory=list)
    measures: dict[str, float] = field(default_factory=dict)

    @property
    def orientation(self) -> str:
        known = self.summary is not None and self.summary.file_ndim == 3
        return orientation_of(self.summary.file_grid) if self.summary and known else ""


def audit(
    lists: list[CaseList],
    options: DecodeOptions,
    cache: Path | None,
    check: Check | None,
    spec: PatchSpec | None = None,
) -> list[Row]:
    """Check every case, measure it, and compare it with the others of all the lists."""

    rows = []
    for listed in lists:
        found = check_cases(
            listed,
            Fetcher(listed.cases, cache, options, ()),
            require_labels=any(map(label_files, listed.cases)),
            check=check,
            keep=cache is not None,
        )
        rows += [Row(listed, name, errors=[text]) for name, text in listed.bad_rows]
        summaries = {index: record.summary for index, record in found.records.items()}
        for index, text in list_problems(spec, listed.cases, summaries).items() if spec else ():
            found.add(index, text)
        if not (spec or check or found.errors()):
            listed.doubts += _proposal_problems(listed.cases, summaries)
        for index, case in enumerate(listed.cases):
            row = Row(listed, case.id, case)
            row.errors = "\n".join(found.problems.get(index, ())).splitlines()
            if record := found.records.get(index):
                row.summary, row.warnings = record.summary, found.doubts_of(index)
            rows.append(row)
    _compare_channels(rows)
    _measure(rows)
    _mark_outliers([row for row in rows if row.measures])
    _mark_copies(rows, replace(options, orientation="LPS"))
    return rows


def _proposal_problems(cases: list[Case], summaries: dict[int, Summary]) -> list[str]:
    """Why `from_cases`, and so `train`, would find no classes in these sound cases."""
    try:
        if cases and all(map(label_files, cases)):
            labels = [summaries[index] for index in range(len(cases))]
            proposed_classes(cases, labels, {}, details_of(cases[0]).declared or Declared())
    except DataError as error:
        return [f"train needs a spec for this list, since {error}"]
    return []


def _compare_channels(rows: list[Row]) -> None:
    """A model takes channels by position, so lists that are used together must agree."""
    found = {
        id(row.listed): (row.listed, row.summary.channels, details_of(row.case).channels)
        for row in rows
        if row.case and row.summary
    }
    if not found:
        return
    (first, expected, usual), *others = found.values()
    for listed, count, names in others:
        ours, theirs = list(map(plain, usual)), list(map(plain, names))
        if count != expected:
            listed.doubts.append(
                f"{listed.name} has {counted(count, 'channel')}, but {first.name} has "
                f"{expected}. One model cannot take both."
            )
        elif any(ours.index(name) != theirs.index(name) for name in set(ours) & set(theirs)):
            listed.doubts.append(
                f"{listed.name} has the channels {some(names, 8)}, but "
                f"{first.name} has {some(usual, 8)}. Put the columns in the "
                "same order, or give the spec channel_names."
            )


def _measure(rows: list[Row]) -> None:
    summaries = [row.summary for row in rows if row.summary]
    few = [s.label_values for s in summaries if len(s.label_values) <= _MOST_CLASSES]
    values = sorted({value for found in few for value in found})
    for row in rows:
        if (summary := row.summary) is None:
            continue
        for name, triple in (("size", summary.grid.shape), ("spacing", summary.grid.spacing)):
            row.measures |= {f"{name}_{axis}": n for axis, n in zip("zyx", triple, strict=True)}
        for channel in range(summary.channels):
            for name in ("minimum", "maximum", "mean", "std"):
                row.measures[f"{name}_{channel}"] = getattr(summary, name)[channel]
        counts = dict(zip(summary.label_values, summary.label_counts, strict=True))
        if len(counts) > _MOST_CLASSES and row.case:
            row.warnings.append(
                f"{label_title(row.case)} holds {len(counts):,} different values, so it looks like "
                "intensities rather than classes."
            )
        elif total := sum(counts.values()):
            row.measures |= {f"share_{value}": counts.get(value, 0) / total for value in values}


def _mark_outliers(rows: list[Row]) -> None:
    """Far from the median by the spread of the others, and by enough to matter."""
    for name in dict.fromkeys(name for row in rows for name in row.measures):
        kind, _, which = name.partition("_")
        having = [row for row in rows if name in row.measures]
        if kind in ("minimum", "maximum") or name == "share_0" or len(having) < 4:
            continue
        values = np.array([row.measures[name] for row in having], np.float64)
        if kind == "mean":
            typical = np.median([row.measures[f"std_{which}"] for row in having])
            odd = _far(values, float(typical))
        else:  # these are compared by their ratios
            positive = values > 0
            odd = ~positive & (positive.mean() >= 0.9)
            if positive.sum() >= 4:
                factor = {"size": 1.5, "spacing": 1.5, "std": 2, "share": 3}[kind]
                odd[positive] = _far(np.log(values[positive]), np.log(factor))
        for index in np.flatnonzero(odd):
            text = f"{name} is {values[index]:.4g} (median {np.median(values):.4g})"
            having[index].outliers.append(text)


def _far(values: np.ndarray, least: float) -> np.ndarray:
    distances = np.abs(values - np.median(values))
    return distances > max(_SIGMAS * 1.4826 * float(np.median(distances)), least)


def _mark_copies(rows: list[Row], options: DecodeOptions) -> None:
    """The same voxels are an error in two lists, where they leak, and a warning in one."""
    alike = defaultdict(list)
    for row in rows:
        if summary := row.summary:
            for c in np.flatnonzero(summary.std):
                key = summary.minimum[c], summary.maximum[c], np.float32(summary.std[c])
                alike[tuple(sorted(summary.grid.shape)), key].append((row, c))
    for candidates in alike.values():
        if len({id(row) for row, _ in candidates}) < 2:
            continue
        earlier: dict[str, list[Row]] = defaultdict(list)
        for row, digest in _digests(candidates, options):
            if others := [other for other in earlier[digest] if other is not row]:
                other = next((o for o in others if o.listed is not row.listed), others[0])
                if other.listed is row.listed:
                    notes, text = row.warnings, f"is the same scan as {other.id}."
                else:
                    notes = row.errors
                    text = (
                        f"is the same scan as {other.id} in {other.listed.name}. "
                        "Keep it in one list only."
                    )
                if text not in notes:
                    notes.append(text)
            earlier[digest].append(row)


def _digests(
    candidates: list[tuple[Row, np.intp]], options: DecodeOptions
) -> Iterator[tuple[Row, str]]:
    """Of the voxels' values in LPS, whatever the file's format, type and axis order."""
    known: dict[object, str] = {}
    for row, channel in candidates:
        if row.case is not None:
            series = tuple(series_of(row.case, n) for n in range(len(row.case.images)))
            if (key := (row.case.images, series, channel)) not in known:
                scan = with_details(
                    replace(row.case, label=None), replace(details_of(row.case), masks=())
                )
                voxels = decode(scan, options).image[channel]
                digest = xxhash.xxh3_128_hexdigest((voxels + np.float32(0)).data)
                known[key] = f"{voxels.shape}{digest}"
            yield row, known[key]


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
    names = {number: distinct(list(dict.fromkeys(found[number]))) for number in sorted(found)}
    return {
        number: some(own, _MOST_NAMES).replace(" and ", " or ") for number, own in names.items()
    }
