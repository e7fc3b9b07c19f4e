"""Predict scans with a model's folder, and score those that have labels."""

import argparse
import os

from segloader._core.files import exists, user_path
from segloader.cli import _arguments
from segloader.cli._arguments import at_least, named_function, shard
from segloader.decoding.names import plain
from segloader.decoding.preprocess import name_of
from segloader.errors import DataError
from segloader.images.large import hdf5_file

_FORMATS = ("nifti", "seg.nrrd", "ome.zarr", "dicom-seg", "rtstruct")
_LISTED = 5
_PASSED_ON = (
    *("format", "shard", "probabilities", "skip_existing", "overwrite", "allow_unusual"),
    *("batch_size", "images", "label", "resample", "missing_channels", "postprocess"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=user_path, metavar="MODEL", help="the model's folder")
    kinds = "a file, a DICOM series, a folder or a CSV list; or several files, such as channels"
    add("scans", type=user_path, nargs="+", metavar="SCANS", help=kinds)
    add("output", type=user_path, metavar="OUT", help="the folder for the predictions")
    add("--format", choices=_FORMATS, help="what to write (default: each scan's own format)")
    share = "every Nth scan, from I on, and a part of each large array"
    add("--shard", type=shard, default=(0, 1), metavar="I/N", help=share)
    add("--no-postprocess", dest="postprocess", action="store_false", help="remove no parts")
    add("--probabilities", action="store_true", help="also write each class's probability")
    add("--skip-existing", action="store_true", help="keep this model's predictions in OUT")
    add("--overwrite", action="store_true", help="replace other files, and another model's")
    add("--allow-unusual", action="store_true", help="predict scans unlike the training's too")
    add("--batch-size", type=at_least(1), default=2, metavar="N", help="windows per call")
    layer = "a layer that the model needs, as file.py:name; repeatable"
    add("--custom-object", action="append", type=named_function, metavar="LAYER", help=layer)
    _arguments.add_data_arguments(parser)


@_arguments.plain_warnings()
def run(args: argparse.Namespace) -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # its notes would bury the warnings
    if lost := [path for path in args.scans if not exists(hdf5_file(path) or path)][:1]:
        raise DataError(f"{lost[0]} does not exist. Check the path.")
    if args.output.is_file():  # as when OUT is forgotten after several files
        raise DataError(f"{args.output} is a file. End the command with a folder for predictions.")

    from segloader.inference.scores.summary import summary_text
    from segloader.workflow.new_scans.predicting import SkippedScans
    from segloader.workflow.segmenter import Segmenter

    max_voxels = _arguments.reading_from(args).max_voxels
    own = {name_of(one): one for one in args.custom_object or ()}
    model = Segmenter.load(
        args.model, preprocess=args.preprocess, reader=args.reader, custom_objects=own
    )
    classes = [plain(name) for name in model.spec.class_names or ()][1:]
    if args.structures and list(map(plain, args.structures)) != classes:
        raise DataError(
            f"{args.model} decides the classes, which are {', '.join(classes) or 'numbers'}. Leave "
            "out --structures. To score labels with other names, give it to `segloader score`."
        )
    options, skipped = {name: getattr(args, name) for name in _PASSED_ON}, None
    try:
        scores = model.predict(args.scans, args.output, max_voxels=max_voxels, **options)
    except SkippedScans as error:
        scores, skipped = error.scores, error
    if len(scores):
        print(summary_text(scores, model.spec), end="\n\n")
        if len(least := scores["confidence"].dropna().nsmallest(_LISTED)) > 1:
            print("The least certain predictions, by their confidence, are to be checked first:")
            print(*(f"  {value:.2f}  {name}" for name, value in least.items()), "", sep="\n")
        count = f"{len(scores):,} prediction{'s are' if len(scores) != 1 else ' is'}"
        print(f"{count} in {args.output}, with the table scores.csv", flush=True)
    elif not skipped:
        print(f"This shard's part is in {args.output}. The last shard to end completes it.")
    if skipped:
        raise skipped
    return 0
