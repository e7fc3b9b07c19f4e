"""Predict scans with a model's folder, and score those that have labels."""

import argparse
import os
from typing import Any

from segloader._core.files import user_path
from segloader.cli._arguments import at_least, file_errors, named_function, plain_warnings, shard
from segloader.errors import DataError

_FORMATS = ("nifti", "seg.nrrd", "dicom-seg", "rtstruct")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=user_path, metavar="MODEL", help="the model's folder")
    add(
        "scans",
        type=user_path,
        nargs="+",
        metavar="SCANS",
        help="a file, a DICOM series, a folder or a CSV list; or several files, such as channels",
    )
    add("out", type=user_path, metavar="OUT", help="the folder for the predictions")
    add("--format", choices=_FORMATS, help="what to write (default: each scan's own format)")
    add("--shard", type=shard, metavar="I/N", help="only every Nth scan, from number I (0 to N-1)")
    add("--probabilities", action="store_true", help="also write each class's probability")
    add("--skip-existing", action="store_true", help="keep this model's predictions in OUT")
    add("--overwrite", action="store_true", help="replace other files, and another model's")
    add("--allow-unusual", action="store_true", help="predict scans unlike the training's too")
    add(
        "--batch-size", type=at_least(1), default=2, metavar="N", help="windows a call (default: 2)"
    )
    add("--image", action="append", metavar="NAME", help="a column or channel; repeat for more")
    add("--label", metavar="COLUMN", help="the label column")
    add("--resample", action="store_true", help="allow channels and labels on another grid")
    add("--missing-channels", choices=["zero"], help="allow scans that lack some of their images")
    add("--max-voxels", type=at_least(1), metavar="N", help="raise the limit on a file's voxels")
    add = parser.add_argument_group(
        "code that a model needs", "Each is given as module:name or file.py:name, and is run."
    ).add_argument
    own: dict[str, Any] = {"type": named_function, "metavar": "FUNCTION"}
    add("--preprocess", action="append", help="as in training; repeat for more", **own)
    add("--reader", help="as in training", **own)
    own["metavar"] = "LAYER"
    add("--custom-object", action="append", help="a layer of its own; repeat for more", **own)


def run(args: argparse.Namespace) -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # its notes would bury the warnings
    if lost := [path for path in args.scans if not os.path.exists(path)][:1]:
        raise DataError(f"{lost[0]} does not exist. Check the path.")
    if args.out.is_file():  # as when OUT is forgotten after several files
        raise DataError(f"{args.out} is a file. End the command with a folder for the predictions.")
    with plain_warnings(), file_errors(args.out):
        return _predict(args)


def _predict(args: argparse.Namespace) -> int:
    from segloader.decoding.preprocess import name_of, steps_of
    from segloader.images.scan import MAX_VOXELS
    from segloader.inference.scores.summary import summary_text
    from segloader.workflow.predicting import SkippedScans
    from segloader.workflow.segmenter import Segmenter

    try:
        steps_of(args.preprocess)
    except TypeError as error:
        raise DataError(f"--{error}") from None
    own = {name_of(one): one for one in args.custom_object or ()}
    model = Segmenter.load(
        args.model, preprocess=args.preprocess, reader=args.reader, custom_objects=own
    )
    skipped = None
    try:
        scores = model.predict(
            args.scans,
            args.out,
            format=args.format,
            shard=args.shard or (0, 1),
            overwrite=args.overwrite,
            allow_unusual=args.allow_unusual,
            images=args.image,
            label=args.label,
            probabilities=args.probabilities,
            skip_existing=args.skip_existing,
            batch_size=args.batch_size,
            resample=args.resample,
            missing_channels=args.missing_channels,
            max_voxels=args.max_voxels or MAX_VOXELS,
        )
    except SkippedScans as error:
        scores, skipped = error.scores, error
    if len(scores):
        print(summary_text(scores, model.spec), end="\n\n")
        count = f"{len(scores):,} prediction{'s are' if len(scores) != 1 else ' is'}"
        print(f"{count} in {args.out}, with the table scores.csv", flush=True)
    if skipped:
        raise skipped
    return 0
