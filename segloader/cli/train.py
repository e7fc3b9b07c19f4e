"""Train a U-Net on labelled scans, and write a model folder, scores and a report."""

import argparse
import os
import sys
from functools import partial
from typing import Any

from segloader._core.files import user_path
from segloader.cli import _arguments
from segloader.cli._arguments import at_least, named_function, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help="a folder, a CSV list or a dataset.json")
    output = "the model's folder; scores, the report and the state go to MODEL_training"
    add("-o", "--output", type=user_path, required=True, metavar="MODEL", help=output)
    add("--folds", type=at_least(2), metavar="K", help="train K models, and score every case")
    length = parser.add_mutually_exclusive_group().add_argument
    length("--minutes", type=positive, metavar="M", help="train this long, over all folds")
    steps = "train this many steps, over all folds (default: 5,000 a fold, or 50,000 if large)"
    length("--steps", type=at_least(1), metavar="N", help=steps)
    add("--seed", type=at_least(0), metavar="N", help="of the folds, patches and first weights")
    add("--patient", metavar="COLUMN", help="the column that says whose scan a case is")
    add("--size", choices=("small", "large"), help="of the U-Net (default: large on a GPU)")
    add("--batch-size", type=at_least(1), metavar="N", help="patches a step, over all GPUs")
    add("--learning-rate", type=positive, metavar="RATE", help="at its peak")
    add("--init", type=user_path, metavar="OTHER_MODEL", help="start from this model's folder")

    own = parser.add_argument_group("your own pieces", "FUNCTION is file.py:name or module:name.")
    either = own.add_mutually_exclusive_group().add_argument
    either("--spec", type=user_path, metavar="JSON", help="a saved spec (default: propose one)")
    either("--shape", type=at_least(1), nargs="+", metavar="N", help="the patch: Z Y X, or Y X")
    function: dict[str, Any] = {"type": named_function, "metavar": "FUNCTION"}
    own.add_argument("--model", help="(spec, channels) -> keras.Model", **function)
    own.add_argument("--augment", help="(spec) -> Augmentation", **function)
    own.add_argument("--loss", help="(labels, output) -> loss", **function)

    _arguments.add_data_arguments(parser)
    add("--labelled", metavar="COLUMN", help="the column that lists each label's classes")


@_arguments.plain_warnings()
def run(args: argparse.Namespace) -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # its notes would bury the warnings
    try:
        _train(args)
    except KeyboardInterrupt:
        print("\nStopped. The same command goes on from the last saved step.", file=sys.stderr)
        raise
    return 0


def _train(args: argparse.Namespace) -> None:
    _arguments.check_shape(args)
    _arguments.class_names_from(args)  # which checks them
    # What needs no TensorFlow is read first, so that its faults show at once.
    spec = args.spec and _arguments.spec_in(args.spec)
    listed, reading = _arguments.list_from(args, args.data), _arguments.reading_from(args)

    import keras

    from segloader.inference.scores.summary import summary_text
    from segloader.workflow.study import TrainingOptions, train

    given = {name: getattr(args, name) for name in TrainingOptions.__annotations__}
    given |= {"spec": spec, "log": partial(print, flush=True), **reading._asdict()}
    keras.utils.set_random_seed((args.seed or 0) % 2**32)  # for users' code that has no seed
    result = train(listed, args.output, **given)
    whose = "held-out" if result.held_out else "training"
    print(f"\nScores of the {whose} cases:\n{summary_text(result.scores, result.segmenter.spec)}\n")
    print(f"The model is in {args.output}. It holds no scan, id or path, so hand it on.")
    print(f"The scores, the predictions and report.html are in {result.folder}.")
