"""Score predictions against labels: Dice, surface distances and lesions, for each class."""

import argparse
import sys
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from segloader._core.checks import Finding, counted, headline, listing, warn
from segloader._core.files import user_path, writable
from segloader._core.tables import write_csv
from segloader.cases.case import CaseList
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
    _arguments.add_data_arguments(parser)


@_arguments.plain_warnings()
def run(args: argparse.Namespace) -> int:
    from segloader.inference.scores.pairing import labels_in  # slow, and not for --help
    from segloader.inference.scores.summary import summary, summary_text

    listed = labels_in(args.labels, args.images, args.label, any_format=bool(args.reader))
    for warning in listed.warnings:
        warn(warning)
    spec, scores, problems = _scored(args, listed)
    total = len(listed.cases) + len(listed.bad_rows)
    if len(scores):
        # First, as whoever reads the summary may not wait for its end.
        if args.output:
            write_csv(scores, args.output)
        if args.summary:
            write_csv(summary(scores, spec), args.summary)
        print(f"Scored {len(scores):,} of {counted(total, 'case')}.\n")
        print(summary_text(scores, spec), flush=True)
    if problems:
        text = with_flags(listing(problems, None, most=None))
        if not args.spec and ("label_map" in text or "num_classes" in text):
            text += "\nlabel_map and num_classes are a spec's. Save one, and pass it with --spec."
        verdict = "cannot be scored" + ", and the figures leave them out" * bool(len(scores))
        print(f"\n{headline(total - len(scores), total, None, verdict)}\n{text}", file=sys.stderr)
    return 1 if problems else 0


def _scored(
    args: argparse.Namespace, listed: CaseList
) -> tuple[PatchSpec, "pd.DataFrame", list[Finding]]:
    """The spec, the table of the cases that can be scored, and what is wrong with the others."""
    from segloader.inference.scores.pairing import found_spec, predictions_for, without_gaps
    from segloader.inference.scores.reading import read_truth
    from segloader.inference.scores.scoring import score_cases

    names, spec = _arguments.class_names_from(args), args.spec and _arguments.spec_in(args.spec)
    paths, missing = predictions_for(listed.cases, args.predictions, any_format=bool(args.reader))
    _check_outputs(args, listed)
    cases = [case for case in listed.cases if case.id in paths]
    given = _arguments.reading_from(args)
    decoding = DecodeOptions(None, None, given.resample, given.max_voxels, given.reader)
    spec = spec or found_spec(cases, paths, decoding, names)
    decoding = replace(replace(decoding, **decoding_of(spec)), smoothing=None)
    scores, problems = score_cases(
        cases,
        spec,
        decoding,
        lambda case: (read_truth(case, path := paths[case.id], decoding, spec.channel_names), path),
        tolerance=None if args.quick else args.tolerance,
        labelled=args.labelled,
        progress=sys.stderr.isatty(),
        preprocess=given.preprocess,
    )
    if not args.spec and not names and len(scores):
        scores = without_gaps(scores, spec)
    return spec, scores, [*listed.bad_rows, *missing, *problems]


def _check_outputs(args: argparse.Namespace, listed: CaseList) -> None:
    """Fail now, and not after all is scored."""
    outputs = [path for path in (args.output, args.summary) if path]
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise DataError(f"{args.output} cannot hold both tables. Give --summary another name.")
    for path in outputs:
        _arguments.check_output(path, listed.cases, [args.labels, args.predictions, args.spec])
        if ending_of(path.name) or path.suffix.lower() == ".json":
            raise DataError(f"{path} would be a table. End its name with .csv.")
        writable(path)
