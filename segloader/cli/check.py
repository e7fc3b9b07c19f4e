"""Find every problem in lists of cases, and describe the data."""

import argparse
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import xxhash

from segloader._core.checks import counted, listing, some
from segloader._core.files import real, user_path, writable
from segloader._core.tables import write_csv
from segloader.cache.eviction import cache_folder
from segloader.cache.fill import Fetcher
from segloader.cache.store import Check, check_cases
from segloader.cases.case import Case, CaseList, Declared, details_of, label_files, label_title
from segloader.cases.tables.csv_file import write_list
from segloader.cli import _arguments, with_flags
from segloader.cli._arguments import at_least
from segloader.decoding.decode import decode
from segloader.decoding.names import distinct, plain
from segloader.decoding.options import DecodeOptions
from segloader.decoding.summary import Summary
from segloader.errors import DataError
from segloader.images.geometry import orientation_of
from segloader.spec.classes import Classes, classes_of
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.proposal.classes import proposed_classes
from segloader.spec.stores import case_problem, decoding_of, list_problems, listed_for

_MOST_CLASSES = 256  # more than these get no columns of their own
_INTENSITIES = ("minimum", "maximum", "mean", "std")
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, either = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("lists", nargs="+", metavar="LIST", help="CSV files, folders or dataset.json")
    either("--num-classes", type=at_least(1), metavar="N", help="label values must lie below N")
    either("--spec", type=user_path, metavar="JSON", help="read the cases as this saved spec does")
    add("-o", "--output", type=user_path, metavar="CSV", help="write a row for each case")
    add("--write-list", type=user_path, metavar="CSV", help="write the list found in a folder")
    _arguments.add_data_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.write_list and (len(args.lists) > 1 or not user_path(args.lists[0]).is_dir()):
        raise DataError("--write-list writes what is found in a folder. Pass a single folder.")
    lists, errors = [], 0
    for name in {real(user_path(name)): name for name in args.lists}.values():
        try:
            lists.append(_arguments.list_from(args, name))
        except DataError as error:
            print(f"Error: {with_flags(error)}\n")
            errors += 1
    if args.write_list and lists:
        _write_list(lists[0], args.write_list)
    if args.output:
        cases = (case for listed in lists for case in (*listed.cases, *listed.drafts))
        others = [*args.lists, *(one.name for one in lists), args.spec, args.write_list]
        _arguments.check_output(args.output, cases, others)

    spec = _arguments.spec_from(args)
    check = Classes(args.num_classes, None, None).problem if args.num_classes else None
    reading = _arguments.reading_from(args).for_store()
    cache = cache_folder() if reading.pop("cache") else None
    if spec:
        check = partial(case_problem, spec, classes_of(spec))
        lists = [listed_for(spec, listed) for listed in lists]
        reading |= {"orientation": spec.orientation, **decoding_of(spec)}
    options = DecodeOptions(**reading)
    rows = [row for listed in lists for row in _checked(listed, options, cache, check, spec)]
    sound = [row for row in rows if row.summary]
    _compare_channels(sound)
    _measure(sound)
    _mark_outliers(sound)
    _mark_copies(sound, replace(options, orientation="LPS"))
    if args.output:  # first, as whoever reads the report may not wait for its end
        _write(rows, writable(args.output))
    for listed in lists:
        own = [row for row in rows if row.listed is listed]
        print(f"{listed.name}: {counted(len(own), 'case')}")
        if listed.cases:
            print(listed.files_text())
        for warning in listed.warnings:
            print(f"Warning: {with_flags(warning)}")
        for kind in ("errors", "warnings", "outliers"):
            if findings := [(row.id, text) for row in own for text in getattr(row, kind)]:
                print(f"{kind.capitalize()}\n{with_flags(listing(findings, listed.folder, None))}")
        is_sound = not any(row.errors for row in own) and any(map(label_files, listed.cases))
        if listed.advice and not is_sound:
            print(with_flags(listed.advice))
        print()
    if sound:
        _describe(sound, options.orientation, spec)
    errors += sum(len(row.errors) for row in rows)
    warnings = sum(len(row.warnings) for row in rows) + sum(len(one.warnings) for one in lists)
    outliers = sum(bool(row.outliers) for row in rows)
    print(*map(counted, (errors, warnings, outliers), ("error", "warning", "outlier")), sep=", ")
    return 1 if errors else 0


def _write_list(listed: CaseList, path: Path) -> None:
    cases = sorted(listed.cases + listed.drafts, key=lambda case: case.id)
    write_list(cases if listed.drafts else listed.cases, path)
    print(f"Wrote {counted(len(cases), 'case')} to {path}.")
    if listed.bad_rows:
        print("Complete or remove its rows for the cases with errors below.")
    if any(details_of(case).declared for case in cases):
        print("It does not hold the class names, regions and ignore label of dataset.json.")
    print()


def _measures(rows: list[Row]) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in row.measures)
    return sorted(names, key=lambda name: name.startswith("share"))


def _describe(rows: list[Row], orientation: str | None, spec: PatchSpec | None) -> None:
    titles = _titles(rows, spec)
    order = orientation or "the files'"
    print(f"Voxels and mm in {order} order, intensities by channel, shares by label value")
    print(f"  {'':14}{'lowest':>12}{'median':>12}{'highest':>12}{'cases':>8}")
    for name in _measures(rows):
        values = [row.measures[name] for row in rows if name in row.measures]
        is_share = name.startswith("share")
        values = [value for value in values if value] if is_share else values
        figures = min(values), np.median(values), max(values)
        cells = [f"{100 * n:.3g}%" if is_share else f"{n:.5g}" for n in figures]
        line = f"  {name:14}{''.join(f'{cell:>12}' for cell in cells)}{len(values):>8}"
        print(f"{line}  {titles.get(name, '')}".rstrip())
    declared = [one for row in rows if row.case and (one := details_of(row.case).declared)]
    if regions := dict(region for one in declared for region in one.regions):
        texts = (f"{name} ({'+'.join(map(str, values))})" for name, values in regions.items())
        print(f"  {'regions':14}{', '.join(texts)}")
    stored = Counter(row.orientation or "2D" for row in rows)
    types = Counter(row.summary.dtype.name for row in rows if row.summary)
    for title, kinds in (("stored as", stored), ("voxel type", types)):
        print(f"  {title:14}{', '.join(f'{kind} ({n})' for kind, n in kinds.most_common())}")
    print()


def _write(rows: list[Row], path: Path) -> None:
    import pandas as pd

    names = _measures(rows)
    texts = ["list", "id", "image", "label", "errors", "warnings", "outliers", "stored_as", "type"]
    lines = [
        [
            row.listed.name or "",
            row.id,
            " | ".join(map(str, row.case.images)) if row.case else "",
            " | ".join(map(str, label_files(row.case))) if row.case else "",
            *(" | ".join(notes) for notes in (row.errors, row.warnings, row.outliers)),
            row.orientation,
            row.summary.dtype.name if row.summary else "",
            *(row.measures.get(name) for name in names),
        ]
        for row in rows
    ]
    write_csv(pd.DataFrame(lines, columns=texts + names, dtype=object), path, index=False)


def _checked(
    listed: CaseList,
    options: DecodeOptions,
    cache: Path | None,
    check: Check | None,
    spec: PatchSpec | None,
) -> list[Row]:
    """A list's rows, with all that a loader would refuse or warn of."""
    cases, is_labelled = listed.cases, any(map(label_files, listed.cases))
    fetcher = Fetcher(cases, cache, options, ())
    found = check_cases(listed, fetcher, require_labels=is_labelled, check=check, keep=bool(cache))
    summaries = {index: found.records[index].summary for index in sorted(found.records)}
    if spec:
        for index, text in list_problems(spec, cases, summaries).items():
            found.add(index, text)
    elif is_labelled and not check and not found.errors():
        declared = details_of(cases[0]).declared or Declared()
        try:
            proposed_classes(cases, list(summaries.values()), {}, declared)
        except DataError as error:
            listed.warnings.append(f"train needs a spec for this list, since {error}")
    rows = [Row(listed, name, errors=[text]) for name, text in listed.bad_rows]
    for index, case in enumerate(cases):
        errors = "\n".join(found.problems.get(index, ())).splitlines()
        warnings = found.warnings_of(index) if index in summaries else []
        rows.append(Row(listed, case.id, case, summaries.get(index), errors, warnings))
    return rows


def _compare_channels(rows: list[Row]) -> None:
    """A model takes channels by position, so lists that are used together must agree."""
    found = {
        id(row.listed): (row.listed, row.summary.channels, details_of(row.case).channels)
        for row in rows
        if row.case and row.summary
    }
    for (first, expected, usual), (listed, count, names) in pairwise(found.values()):
        ours, theirs = list(map(plain, usual)), list(map(plain, names))
        if count != expected:
            cause = f"has {counted(count, 'channel')}, but {first.name} has {expected}"
            listed.warnings.append(f"{listed.name} {cause}. One model cannot take both.")
        elif any(ours.index(name) != theirs.index(name) for name in set(ours) & set(theirs)):
            listed.warnings.append(
                f"{listed.name} has the channels {some(names, 8)}, but {first.name} has "
                f"{some(usual, 8)}. Order the columns alike, or give the spec channel_names."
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
        for channel, name in product(range(summary.channels), _INTENSITIES):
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
    for name in _measures(rows):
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
    alike = defaultdict(list)  # only channels that agree in their statistics are read again
    for row in rows:
        if row.case and (summary := row.summary):
            for c in np.flatnonzero(summary.std):
                key = summary.minimum[c], summary.maximum[c], np.float32(summary.std[c])
                alike[tuple(sorted(summary.grid.shape)), key].append((row, row.case, c))
    first: dict[tuple[object, ...], Row] = {}
    for row, case, channel in (one for group in alike.values() if group[1:] for one in group):
        scan = replace(case, label=None, _details=replace(details_of(case), masks=()))
        if row.summary and row.summary.in_place:  # too large to compare, so its sample decides
            voxels = np.array(row.summary.mean[channel : channel + 1])
        else:
            voxels = decode(scan, options).image[channel] + np.float32(0)  # whatever its type
        other = first.setdefault((voxels.shape, xxhash.xxh3_128_digest(voxels.data)), row)
        notes, text = row.warnings, f"is the same scan as {other.id}"
        if other.listed is not row.listed:
            notes, text = row.errors, f"{text} in {other.listed.name}. Keep it in one list only"
        if other is not row and f"{text}." not in notes:
            notes.append(f"{text}.")


def _titles(rows: list[Row], spec: PatchSpec | None) -> dict[str, str]:
    """What each measure's channel or label value is called. Several names are all shown."""
    found: dict[str, list[str]] = defaultdict(list)
    classes = classes_of(spec) if spec else None
    for case, summary in ((row.case, row.summary) for row in rows if row.case and row.summary):
        declared = details_of(case).declared or Declared()
        choices = details_of(case).channels, declared.modalities, spec.channel_names if spec else ()
        channels = next((one for one in choices if one and len(one) == summary.channels), ())
        for (channel, name), kind in product(enumerate(channels), _INTENSITIES):
            found[f"{kind}_{channel}"].append(name)
        named: list[tuple[int | None, str]] = [*declared.labels, (declared.ignore_label, "ignore")]
        named += [(s.number, s.name) for s in summary.segments if s.name and not s.is_empty]
        if classes and classes.naming().names:  # a value then stands for the spec's class
            numbers = {value: classes.of(value) for value in summary.label_values}
            every = [*map(classes.name, range(classes.count)), "ignore"]
            named = [(value, every[n]) for value, n in numbers.items() if n is not None]
        for value, name in named:
            found[f"share_{value}"].append(name)
    return {key: some(distinct(own)).replace(" and ", " or ") for key, own in found.items()}
