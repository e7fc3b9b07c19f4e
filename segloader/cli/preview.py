"""Draw a list's patches with their labels, and histograms of intensities and classes."""

import argparse

from segloader._core.files import user_path, writable
from segloader.cases.case import is_an_input
from segloader.cli._arguments import (
    add_loader_arguments,
    at_least,
    list_from,
    reading_from,
    recipe_of,
    spec_of,
)
from segloader.errors import DataError
from segloader.loaders.train import TrainLoader
from segloader.profiling.report.charts import preview


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_loader_arguments(parser)
    add = parser.add_argument
    add("-o", "--output", type=user_path, default="preview.png", help="default: %(default)s")
    add("--count", type=at_least(1), default=12, metavar="N", help="patches (default: %(default)s)")
    add("--start", type=at_least(0), default=0, metavar="N", help="the first patch's number")
    add("--channel", type=at_least(0), default=0, metavar="N", help="the channel to show")
    add("--axis", choices="zyx", default="z", help="the axis to cut across (default: z)")


def run(args: argparse.Namespace) -> int:

    if args.output.suffix.lower() not in (".png", ".jpg", ".jpeg", ".pdf", ".svg"):
        raise DataError(f"{args.output} must end in .png, .jpg, .pdf or .svg.")
    cases = list_from(args, args.list)
    spec = spec_of(args, cases)
    loader = TrainLoader(cases, spec, augment=recipe_of(args, spec), **reading_from(args)._asdict())
    if is_an_input(args.output, loader.cases):
        raise DataError(f"{args.output} is one of the inputs. Write the picture elsewhere.")
    try:
        figure = preview(
            loader, count=args.count, start=args.start, channel=args.channel, axis=args.axis
        )
    except ValueError as error:  # a channel or an axis that these patches lack
        raise DataError(f"{args.list}: {error}") from None
    figure.savefig(writable(args.output), dpi=150)
    print(f"Wrote {args.output}")
    return 0
