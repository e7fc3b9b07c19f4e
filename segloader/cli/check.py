"""Find every problem in lists of cases, and describe the data."""

from __future__ import annotations

import argparse
import os
import statistics
from collections import Counter
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from segloader._core.checks import counted
from segloader._core.files import user_path
from segloader._core.tables import write_csv
from segloader.cases.case import details_of, is_an_input, label_files
from segloader.cli._arguments import (
    add_data_arguments,
    at_least,
    list_from,
    reading_from,
    spec_from,
)
from segloader.errors import DataError

if TYPE_CHECKING:
    from segloader.cases.case import CaseList
    from segloader.cli._check_findings import Row
    from segloader.spec.patch_spec import PatchSpec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, either = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("lists", nargs="+", metavar="LIST", help="CSV files, folders or dataset.json")
    either("--num-classes", type=at_least(1), metavar="N", help="label values must lie below N")
    either("--spec", type=user_path, metavar="JSON", help="read the cases as this saved spec does")
    add("-o", "--output", type=user_path, metavar="CSV", help="write a row for each case")
    add("--write-list", type=user_path, metavar="CSV", help="write the list found in a folder")
    add_data_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from segloader._core.checks import listing
    from segloader.cache.eviction import cache_folder
    from segloader.cli._check_findings import audit
    from segloader.decoding.options import DecodeOptions
    from segloader.spec.classes import Classes, classes_of
    from segloader.spec.stores import case_problem, decoding_of, listed_for

    if args.write_list and (len(args.lists) > 1 or not user_path(args.lists[0]).is_dir()):
        raise DataError("--write-list writes what is found in a folder. Pass a single folder.")
    lists, errors = [], 0
    for name in {os.path.realpath(name): name for name in args.lists}.values():
        try:
            lists.append(list_from(args, name))
        except DataError as error:
            print(f"Error: {error}\n")
            errors += 1
    if args.write_list and lists:
        _write_list(lists[0], args.write_list)
    cases = (case for listed in lists for case in (*listed.cases, *listed.drafts))
    others = filter(None, [*args.lists, *(one.name for one in lists), args.spec, args.write_list])
    if args.output and is_an_input(args.output, cases, others):
        raise DataError(f"{args.output} is one of the inputs. Write the table elsewhere.")

    spec = spec_from(args)
    check = Classes(args.num_classes, None, None).problem if args.num_classes else None
    reading = reading_from(args).for_store()
    cache = cache_folder() if reading.pop("cache") else None
    if spec:
        check = partial(case_problem, spec, classes_of(spec))
        lists = [listed_for(spec, listed) for listed in lists]
        reading |= {"orientation": spec.orientation, **decoding_of(spec)}
    options = DecodeOptions(**reading)
    rows = audit(lists, options, cache, check, spec)
    unwritten = None
    if args.output:  # first, as whoever reads the report may not wait for its end
        try:
            _write(rows, args.output)
        except OSError as error:
            unwritten = DataError(f"{args.output} cannot be written ({error.strerror}).")
    for listed in lists:
        own = [row for row in rows if row.listed is listed]
        print(f"{listed.name}: {counted(len(own), 'case')}")
        if listed.cases:
            print(listed.files_text())
        for doubt in listed.doubts:
            print(f"Warning: {doubt}")
        for kind in ("errors", "warnings", "outliers"):
            if findings := [(row.id, text) for row in own for text in getattr(row, kind)]:
                print(f"{kind.capitalize()}\n{listing(findings, listed.folder, most=None)}")
        is_sound = not any(row.errors for row in own) and any(map(label_files, listed.cases))
        if listed.advice and not is_sound:
            print(listed.advice)
        print()
    _describe([row for row in rows if row.summary], options.orientation, spec)
    errors += sum(len(row.errors) for row in rows)
    warnings = sum(len(row.warnings) for row in rows) + sum(len(one.doubts) for one in lists)
    outliers = sum(bool(row.outliers) for row in rows)
    print(*map(counted, (errors, warnings, outliers), ("error", "warning", "outlier")), sep=", ")
    if unwritten:
        raise unwritten
    return 1 if errors else 0


def _write_list(listed: CaseList, path: Path) -> None:
    from segloader.cases.tables.csv_file import write_list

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
    from segloader.cli._check_findings import channel_names, region_names, value_names

    if not rows:
        return
    channels, classes = channel_names(rows, spec), value_names(rows, spec)
    titles = {f"share_{value}": name for value, name in classes.items()}
    for kind in ("minimum", "maximum", "mean", "std"):
        titles |= {f"{kind}_{channel}": name for channel, name in channels.items()}
    order = orientation or "the files'"
    print(f"Voxels and mm in {order} order, intensities by channel, shares by label value")
    print(f"  {'':14}{'lowest':>12}{'median':>12}{'highest':>12}{'cases':>8}")
    for name in _measures(rows):
        values = [row.measures[name] for row in rows if name in row.measures]
        is_share = name.startswith("share")
        values = [value for value in values if value] if is_share else values
        figures = min(values), statistics.median(values), max(values)
        cells = [f"{100 * n:.3g}%" if is_share else f"{n:.5g}" for n in figures]
        line = f"  {name:14}{''.join(f'{cell:>12}' for cell in cells)}{len(values):>8}"
        print(f"{line}  {titles.get(name, '')}".rstrip())
    if regions := region_names(rows):
        print(f"  {'regions':14}{', '.join(regions)}")
    for title, kinds in (
        ("stored as", Counter(row.orientation or "2D" for row in rows)),
        ("voxel type", Counter(row.summary.dtype.name for row in rows if row.summary)),
    ):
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
