"""Score predictions against labels: Dice, surface distances and lesions, for each class."""

from __future__ import annotations

import argparse
import math
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from segloader._core.files import user_path
from segloader._core.tables import write_csv
from segloader.cli import with_flags
from segloader.cli._arguments import (
    add_data_arguments,
    class_names_from,
    file_errors,
    plain_warnings,
    reading_from,
    spec_in,
)
from segloader.errors import DataError

if TYPE_CHECKING:
    import pandas as pd

    from segloader._core.checks import Finding
    from segloader.cases.case import CaseList
    from segloader.spec.patch_spec import PatchSpec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    kinds = "a CSV list, a data set's folder, a folder of label files, or one file"
    add("labels", type=user_path, metavar="LABELS", help=kinds)
    add("predictions", type=user_path, metavar="PREDICTIONS", help="their folder, or one file")
    add("--spec", type=user_path, metavar="PATH", help="a saved spec, or a model's folder")
    add("-o", "--output", type=user_path, metavar="CSV", help="write a row for each case")
    add("--summary", type=user_path, metavar="CSV", help="write a row for each class and measure")
    add("--tolerance", type=_length, default=1.0, metavar="MM", help="the NSD's (default: 1)")
    add("--quick", action="store_true", help="leave out surface distances and lesions")
    add("--labelled", metavar="COLUMN", help="the column that lists each label's classes")
    add_data_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from segloader._core.checks import headline, listing, warn
    from segloader.inference.scores.pairing import labels_in
    from segloader.inference.scores.summary import summary, summary_text

    with plain_warnings():
        listed = labels_in(args.labels, args.images, args.label, any_format=bool(args.reader))
        for doubt in listed.doubts:
            warn(doubt)
        spec, scores, problems = _scored(args, listed)
    total = len(listed.cases) + len(listed.bad_rows)
    if len(scores):
        # First, as whoever reads the summary may not wait for its end.
        for path, table in [(args.output, scores), (args.summary, summary(scores, spec))]:
            if path:
                with file_errors(path):
                    write_csv(table, path)
        print(f"Scored {len(scores):,} of {total:,} case{'s' * (total != 1)}.\n")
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
) -> tuple[PatchSpec, pd.DataFrame, list[Finding]]:
    """The spec, the table of the cases that can be scored, and what is wrong with the others."""
    from segloader.decoding.options import DecodeOptions
    from segloader.inference.scores.pairing import found_spec, predictions_for, without_gaps
    from segloader.inference.scores.reading import read_truth
    from segloader.inference.scores.scoring import score_cases
    from segloader.spec.stores import decoding_of

    names, spec = class_names_from(args), spec_in(args.spec) if args.spec else None
    paths, missing = predictions_for(listed.cases, args.predictions, any_format=bool(args.reader))
    _check_outputs(args, listed)
    cases = [case for case in listed.cases if case.id in paths]
    given = reading_from(args)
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
    from segloader._core.files import writable
    from segloader.cases.case import is_an_input
    from segloader.images.formats import ending_of

    outputs = [path for path in (args.output, args.summary) if path]
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise DataError(f"{args.output} cannot hold both tables. Give --summary another name.")
    others = [path for path in (args.labels, args.predictions, args.spec) if path]
    for path in outputs:
        if is_an_input(path, listed.cases, others):
            raise DataError(f"{path} is one of the inputs. Write the table elsewhere.")
        if ending_of(path.name) or path.suffix.lower() == ".json":
            raise DataError(f"{path} would be a table. End its name with .csv.")
        writable(path)


def _length(text: str) -> float:
    try:
        if 0 <= (length := float(text)) < math.inf:
            return length
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of millimetres, such as 1.5")
