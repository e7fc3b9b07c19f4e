"""Draw a list's patches with their labels, and histograms of intensities and classes."""

import argparse

from segloader._core.files import drafted, user_path, writable
from segloader.cli import _arguments
from segloader.cli._arguments import at_least
from segloader.errors import DataError
from segloader.loaders.train import TrainLoader
from segloader.profiling.report.charts import preview


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_loader_arguments(parser)
    add = parser.add_argument
    add("-o", "--output", type=user_path, default="preview.png", help="default: %(default)s")
    add("--count", type=at_least(1), default=12, metavar="N", help="patches (default: %(default)s)")
    add("--start", type=at_least(0), default=0, metavar="N", help="the first patch's number")
    add("--channel", type=at_least(0), default=0, metavar="N", help="the channel to show")
    add("--axis", choices="zyx", default="z", help="the axis to cut across (default: z)")


@_arguments.plain_warnings()
def run(args: argparse.Namespace) -> int:
    if args.output.suffix.lower() not in (".png", ".jpg", ".jpeg", ".pdf", ".svg"):
        raise DataError(f"{args.output} must end in .png, .jpg, .pdf or .svg.")
    cases = _arguments.list_from(args, args.list)
    spec, reading = _arguments.spec_of(args, cases), _arguments.reading_from(args)
    loader = TrainLoader(cases, spec, augment=_arguments.recipe_of(args, spec), **reading._asdict())
    _arguments.check_output(args.output, loader.cases)
    view = {name: getattr(args, name) for name in ("count", "start", "channel", "axis")}
    try:
        figure = preview(loader, **view)
    except ValueError as error:  # a channel or an axis that these patches lack
        raise DataError(f"{args.list}: {error}") from None
    with drafted(writable(args.output), f"draft{args.output.suffix}") as draft:
        figure.savefig(draft, dpi=150)
    print(f"Wrote {args.output}")
    return 0
