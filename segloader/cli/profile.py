"""Time every stage of the three loaders on a list, and write profiles for snakeviz."""

import argparse
from pathlib import Path

from segloader._core.paths import user_path
from segloader.cli._arguments import (
    add_loader_arguments,
    at_least,
    cases_of,
    reading_of,
    recipe_of,
    spec_of,
)
from segloader.errors import DataError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_loader_arguments(parser)
    add, number = parser.add_argument, at_least(1)
    add("-o", "--output", type=user_path, default="profiles", help="a folder (default: profiles)")
    add("--batch-size", type=number, default=2, metavar="N", help="default: %(default)s")
    add("--batches", type=number, default=32, metavar="N", help="per run (default: %(default)s)")
    add("--threads", type=number, default=1, metavar="N", help="read_threads (default: 1)")
    add("--engine", default="numba", help="numba (the default), sitk, torch, cuda or cuda:N")


def run(args: argparse.Namespace) -> int:
    from segloader.engines import make_engine
    from segloader.loaders import TestLoader, TrainLoader, ValidationLoader
    from segloader.loaders.base import Loader
    from segloader.profiling.report import report

    try:
        make_engine(args.engine)
    except (ImportError, RuntimeError, ValueError) as error:
        raise DataError(str(error)) from None
    cases = cases_of(args)
    specs = [spec_of(args, cases)]
    if specs[0].ndim == 3 and not (args.spec or args.shape):
        specs.append(spec_of(args, cases, ndim=2))
    options = {"engine": args.engine, **reading_of(args)}
    samples = max(8, args.batch_size)  # a whole batch, even from a single case
    loaders: list[Loader] = []
    for spec in specs:
        recipe = recipe_of(args, spec)
        loaders += [
            TrainLoader(cases, spec, augment=recipe, samples_per_volume=samples, **options),
            ValidationLoader(cases, spec, samples_per_volume=samples, **options),
            TestLoader(cases, spec, **options),
        ]
    inputs = [Path(args.list), *filter(None, [args.spec])]
    report(loaders, args.output, args.batch_size, args.threads, args.batches, inputs)
    return 0
