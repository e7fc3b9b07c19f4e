"""Say whether a GPU would wait for a list's patches, and where the time goes."""

import argparse
import io
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from segloader._core.files import downloading, user_path
from segloader.cli import _arguments
from segloader.cli._arguments import at_least, positive
from segloader.engines import make_engine
from segloader.errors import DataError
from segloader.loaders.base import Loader
from segloader.loaders.test import TestLoader
from segloader.loaders.train import TrainLoader, ValidationLoader
from segloader.profiling.report import baseline
from segloader.profiling.report.command import ProfileOptions, report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_loader_arguments(parser)
    add, number = parser.add_argument, at_least(1)
    add("-o", "--output", type=user_path, default="profiles", help="a folder (default: profiles)")
    add("--batch-size", type=number, default=2, metavar="N", help="default: %(default)s")
    add("--batches", type=number, default=32, metavar="N", help="per run (default: %(default)s)")
    add("--threads", type=number, default=1, metavar="N", help="read_threads (default: 1)")
    add("--engine", default="numba", help="numba (the default), sitk, torch, cuda or cuda:N")
    add("--step-ms", type=positive, metavar="MS", help="how long your GPU takes for a step")
    add("--seconds", type=positive, default=1.0, metavar="S", help="per trial (default: 1)")
    add("--cold", action="store_true", help="read every case from disk, not from memory (Linux)")
    add("--baseline", type=user_path, metavar="FOLDER", help="exit with 1 if slower than that run")
    add("--model", type=user_path, metavar="FILE", help="a .keras model, to time prediction too")
    add("--verbose", action="store_true", help="print all tables, and the top functions")


@_arguments.plain_warnings()
def run(args: argparse.Namespace) -> int:
    try:
        make_engine(args.engine)
    except (ImportError, RuntimeError, ValueError) as error:
        raise DataError(str(error)) from None
    if args.cold and args.no_cache:
        raise DataError("--cold reads the cache from disk, so it cannot go with --no-cache.")
    if args.baseline:
        baseline.load(args.baseline)  # before the cache is filled
    cases = _arguments.list_from(args, args.list)
    with redirect_stdout(reasons := io.StringIO()):  # the verdict comes first
        specs = [_arguments.spec_of(args, cases)]
        if specs[0].ndim == 3 and not (args.spec or args.shape):
            specs.append(_arguments.spec_of(args, cases, ndim=2))
    options = {"engine": args.engine, **_arguments.reading_from(args)._asdict()}
    samples = max(8, args.batch_size)  # a whole batch, even from a single case
    loaders: list[Loader] = []
    for spec in specs:
        recipe = _arguments.recipe_of(args, spec)
        loaders += [
            TrainLoader(cases, spec, augment=recipe, samples_per_volume=samples, **options),
            ValidationLoader(cases, spec, samples_per_volume=samples, **options),
            TestLoader(cases, spec, **options),
        ]
    request = ProfileOptions(
        folder=args.output,
        batch_size=args.batch_size,
        read_threads=args.threads,
        batches=args.batches,
        step_seconds=(args.step_ms or 0) / 1e3,
        seconds=args.seconds,
        cold=args.cold,
        baseline=args.baseline,
        model=_model(args.model, loaders[0].image_shape) if args.model else None,
        verbose=args.verbose,
        title=f"Profile of {user_path(args.list)}",
        inputs=[user_path(args.list), *filter(None, [args.spec])],
    )
    status = report(loaders, request)
    if args.verbose and reasons.getvalue():
        print(f"\nThe proposed specs\n{reasons.getvalue()}", end="")
    return status


@downloading()
def _model(path: Path, shape: tuple[int, ...]) -> Any:
    import keras

    try:
        model = keras.saving.load_model(Path(path), compile=False)
    except (OSError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise DataError(f"{path} cannot be loaded as a Keras model. {cause}") from None
    try:
        model(np.zeros((1, *shape), np.float32))
    except Exception:  # each backend has errors of its own
        cause = f"does not take patches of {shape}"
        raise DataError(f"{path} {cause}. Pass the --spec that it was trained with.") from None
    return model
