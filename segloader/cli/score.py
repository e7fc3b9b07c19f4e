"""Score predictions against labels: Dice, surface distances and lesions, for each class."""

import argparse
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from segloader._core.checks import Finding, counted, headline, listing, warn
from segloader._core.files import user_path, writable
from segloader._core.tables import write_csv
from segloader.cases.case import Case, CaseList
from segloader.cases.splits import patients_of
from segloader.cli import _arguments, with_flags
from segloader.decoding.options import DecodeOptions
from segloader.errors import DataError
from segloader.images.formats import ending_of
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import decoding_of

if TYPE_CHECKING:
    import pandas as pd


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    kinds = "a CSV list, a data set's folder, a folder of label files, or one file"
    add("labels", type=user_path, metavar="LABELS", help=kinds)
    add("predictions", type=user_path, metavar="PREDICTIONS", help="their folder, or one file")
    add("--spec", type=user_path, metavar="PATH", help="a saved spec, or a model's folder")
    add("-o", "--output", type=user_path, metavar="CSV", help="write a row for each case")
    add("--summary", type=user_path, metavar="CSV", help="write a row for each class and measure")
    length = partial(_arguments.positive, or_zero=True)
    add("--tolerance", type=length, default=1.0, metavar="MM", help="the NSD's (default: 1)")
    add("--quick", action="store_true", help="leave out surface distances and lesions")
    add("--labelled", metavar="COLUMN", help="the column that lists each label's classes")
    add("--within", metavar="COLUMN", help="a column of masks, outside which nothing counts")
    add("--against", type=user_path, metavar="OTHER", help="other predictions to compare with")
    add("--patient", metavar="COLUMN", help="for --against: the column that says whose a case is")
    _arguments.add_data_arguments(parser)


@_arguments.plain_warnings()
def run(args: argparse.Namespace) -> int:
    from segloader.inference.scores.comparison import comparison_text, paired  # slow for --help
    from segloader.inference.scores.pairing import labels_in
    from segloader.inference.scores.summary import summary, summary_text

    listed = labels_in(args.labels, args.images, args.label, any_format=bool(args.reader))
    for warning in listed.warnings:
        warn(warning)
    patients, told = patients_of(listed.cases, args.patient) if args.against else (None, "")
    spec, (scores, *others), problems = _scored(args, listed)
    total = len(listed.cases) + len(listed.bad_rows)
    if len(scores):
        table, figures = scores, paired(scores, others[0], spec, patients) if others else None
        for other in others:
            change = (scores - other).add_prefix("difference_")
            table = table.join([other.add_prefix("other_"), change])
        # First, as whoever reads the summary may not wait for its end.
        if args.output:
            write_csv(table, args.output)
        if args.summary:
            write_csv(summary(scores, spec) if figures is None else figures, args.summary)
        print(f"Scored {len(scores):,} of {counted(total, 'case')}.\n")
        print(summary_text(scores, spec), flush=True)
        if figures is not None:
            print(f"\nAgainst {args.against}, {told.replace('told', 'with patients told', 1)}:\n")
            print(comparison_text(figures), flush=True)
    if problems:
        text = with_flags(listing(problems, None, most=None))
        if not args.spec and ("label_map" in text or "num_classes" in text):
            text += "\nlabel_map and num_classes are a spec's. Save one, and pass it with --spec."
        verdict = "cannot be scored" + ", and the figures leave them out" * bool(len(scores))
        print(f"\n{headline(total - len(scores), total, None, verdict)}\n{text}", file=sys.stderr)
    return 1 if problems else 0


def _scored(
    args: argparse.Namespace, listed: CaseList
) -> tuple[PatchSpec, list["pd.DataFrame"], list[Finding]]:
    """The spec, each folder's table of the cases that can be scored in all, and others' faults."""
    import pandas as pd

    from segloader.inference.scores.pairing import found_spec, predictions_for, without_gaps
    from segloader.inference.scores.reading import Truth, read_truth
    from segloader.inference.scores.scoring import score_cases

    names, spec = _arguments.class_names_from(args), args.spec and _arguments.spec_in(args.spec)
    places = filter(None, [args.predictions, args.against])
    found = [predictions_for(listed.cases, one, any_format=bool(args.reader)) for one in places]
    _check_outputs(args, listed)
    cases = [case for case in listed.cases if all(case.id in paths for paths, _ in found)]
    given = _arguments.reading_from(args)
    decoding = DecodeOptions(None, None, given.resample, given.max_voxels, given.reader)
    spec = spec or found_spec(cases, [paths for paths, _ in found], decoding, names)
    decoding = replace(replace(decoding, **decoding_of(spec)), smoothing=None)

    def read(paths: dict[str, Path], case: Case) -> tuple[Truth, Path]:
        return read_truth(case, path := paths[case.id], decoding, spec.channel_names), path

    tables, problems = [], [*listed.bad_rows]
    for paths, missing in found:
        scores, faults = score_cases(
            cases,
            spec,
            decoding,
            partial(read, paths),
            tolerance=None if args.quick else args.tolerance,
            labelled=args.labelled,
            progress=sys.stderr.isatty(),
            within=args.within,
            preprocess=given.preprocess,
        )
        cases = [case for case in cases if case.id in scores.index]
        tables.append(scores)
        problems += [*missing, *faults]
    columns = (joined := pd.concat(tables)).columns
    if not args.spec and not names and cases:
        columns = without_gaps(joined, spec).columns
    return spec, [table.reindex(tables[-1].index, columns=columns) for table in tables], problems


def _check_outputs(args: argparse.Namespace, listed: CaseList) -> None:
    """Fail now, and not after all is scored."""
    outputs = [path for path in (args.output, args.summary) if path]
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise DataError(f"{args.output} cannot hold both tables. Give --summary another name.")
    for path in outputs:
        _arguments.check_output(
            path, listed.cases, [args.labels, args.predictions, args.against, args.spec]
        )
        if ending_of(path.name) or path.suffix.lower() == ".json":
            raise DataError(f"{path} would be a table. End its name with .csv.")
        writable(path)
