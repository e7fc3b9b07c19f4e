"""Score predictions against labels: Dice, surface distances and lesions, for each class."""

from __future__ import annotations

import argparse
import io
import math
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from segloader._core.files import user_path
from segloader._core.tables import write_csv
from segloader.cli._arguments import at_least, spec_in
from segloader.errors import DataError, DataWarning

if TYPE_CHECKING:
    import pandas as pd

    from segloader._core.checks import Finding
    from segloader.cases.case import CaseList
    from segloader.spec.patch_spec import PatchSpec

_FLAGS = {"resample=True": "--resample", "raise max_voxels": "raise --max-voxels"}
_MOST_WARNINGS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, either = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    kinds = "a CSV list, a data set's folder, a folder of label files, or one file"
    add("labels", type=user_path, metavar="LABELS", help=kinds)
    add("predictions", type=user_path, metavar="PREDICTIONS", help="their folder, or one file")
    either("--spec", type=user_path, metavar="PATH", help="a saved spec, or a model's folder")
    either("--names", nargs="+", metavar="NAME", help="the names of the classes 1, 2 and so on")
    add("-o", "--output", type=user_path, metavar="CSV", help="write a row for each case")
    add("--summary", type=user_path, metavar="CSV", help="write a row for each class and measure")
    add("--tolerance", type=_length, default=1.0, metavar="MM", help="the NSD's (default: 1)")
    add("--quick", action="store_true", help="leave out surface distances and lesions")
    add("--label", metavar="COLUMN", help="the label column")
    add("--labelled", metavar="COLUMN", help="the column that lists each label's classes")
    add("--resample", action="store_true", help="allow predictions on another grid")
    add("--max-voxels", type=at_least(1), metavar="N", help="raise the limit on a file's voxels")


def run(args: argparse.Namespace) -> int:
    from segloader._core.checks import headline, listing
    from segloader.inference.scores.pairing import labels_in
    from segloader.inference.scores.summary import summary, summary_text

    if isinstance(sys.stdout, io.TextIOWrapper):  # names need not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings(record=True, action="always", category=DataWarning) as heard:
        listed = labels_in(args.labels, args.label)
        spec, scores, problems = _scored(args, listed)
    doubts = [*dict.fromkeys([*listed.doubts, *(str(one.message) for one in heard or ())])]
    for doubt in doubts[:_MOST_WARNINGS]:
        print(f"Warning: {doubt}", file=sys.stderr)
    if len(doubts) > _MOST_WARNINGS:
        print(f"and {len(doubts) - _MOST_WARNINGS:,} more warnings", file=sys.stderr)
    total = len(listed.cases) + len(listed.bad_rows)
    if len(scores):
        if args.output:  # first, as whoever reads the summary may not wait for its end
            _write(scores, args.output)
        if args.summary:
            _write(summary(scores, spec), args.summary)
        print(f"Scored {len(scores):,} of {total:,} case{'s' * (total != 1)}.\n")
        print(summary_text(scores, spec), flush=True)
    if problems:
        text = listing(problems, None, most=None)
        for argument, flag in _FLAGS.items():
            text = text.replace(argument, flag)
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
    from segloader.images.scan import MAX_VOXELS
    from segloader.inference.scores.pairing import found_spec, predictions_for
    from segloader.inference.scores.reading import read_truth
    from segloader.inference.scores.scoring import score_cases
    from segloader.spec.stores import decoding_of

    spec = spec_in(args.spec) if args.spec else None
    paths, missing = predictions_for(listed.cases, args.predictions)
    _check_outputs(args, listed)
    cases = [case for case in listed.cases if case.id in paths]
    decoding = DecodeOptions(None, None, args.resample, args.max_voxels or MAX_VOXELS)
    spec = spec or found_spec(cases, paths, decoding, args.names or ())
    decoding = replace(replace(decoding, **decoding_of(spec)), smoothing=None)
    scores, problems = score_cases(
        cases,
        spec,
        decoding,
        lambda case: (read_truth(case, paths[case.id], decoding), paths[case.id]),
        tolerance=None if args.quick else args.tolerance,
        labelled=args.labelled,
        progress=sys.stderr.isatty(),
    )
    if not args.spec and not args.names and len(scores):
        scores = _without_gaps(scores, spec)
    return spec, scores, [*listed.bad_rows, *missing, *problems]


def _without_gaps(scores: pd.DataFrame, spec: PatchSpec) -> pd.DataFrame:
    """Without the nameless numbers that no file has: the values 1 and 5 are two classes."""
    from segloader.spec.classes import classes_of

    name = classes_of(spec).name
    gaps = {
        str(n)
        for n in range(1, spec.num_classes)
        if name(n) == f"class {n}"
        and not (scores.filter([f"volume_{n}", f"label_volume_{n}"]) > 0).any(axis=None)
    }
    return scores[[c for c in scores if c.rpartition("_")[2] not in gaps] or scores.columns]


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


def _write(table: pd.DataFrame, path: Path) -> None:
    try:
        write_csv(table, path)
    except OSError as error:
        raise DataError(f"{path} cannot be written ({error.strerror}).") from None


def _length(text: str) -> float:
    try:
        if 0 <= (length := float(text)) < math.inf:
            return length
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of millimetres, such as 1.5")
