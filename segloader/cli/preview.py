"""Draw a list's patches with their labels, and histograms of intensities and classes."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from segloader.errors import DataError

if TYPE_CHECKING:
    from segloader.augment import Augmentation
    from segloader.sampling import PatchSpec


def at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
        return int(text)

    return parse


def add_loader_arguments(parser: argparse.ArgumentParser) -> None:
    """The arguments that `segloader profile` takes too."""
    add, either = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("list", metavar="LIST", help="a CSV file or dataset.json")
    either("--spec", type=Path, metavar="JSON", help="a saved PatchSpec (default: propose one)")
    either("--shape", type=at_least(1), nargs="+", metavar="N", help="the patch: Z Y X, or Y X")
    add("--image", action="append", metavar="COLUMN", help="an image column; repeat for more")
    add("--label", metavar="COLUMN", help="the label column")
    add("--resample", action="store_true", help="allow channels and labels on another grid")
    add("--no-augment", action="store_true", help="leave out nnU-Net's augmentation")


def cases_of(args: argparse.Namespace) -> Any:
    from segloader.io import read_cases

    if args.shape and len(args.shape) not in (2, 3):
        raise DataError(f"--shape takes Z Y X or Y X, not {' '.join(map(str, args.shape))}.")
    chosen = args.image or args.label
    return read_cases(args.list, images=args.image, label=args.label) if chosen else args.list


def spec_of(args: argparse.Namespace, cases: Any, ndim: int = 3) -> PatchSpec:
    from segloader.sampling import PatchSpec

    if args.spec:
        return PatchSpec.load(args.spec).fit(cases, resample=args.resample)
    given: dict[str, Any] = {"shape": tuple(args.shape)} if args.shape else {}
    return PatchSpec.from_cases(cases, ndim=ndim, resample=args.resample, **given)


def recipe_of(args: argparse.Namespace, spec: PatchSpec) -> Augmentation | None:
    from segloader.augment import nnunet

    return None if args.no_augment else nnunet(spec)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_loader_arguments(parser)
    add = parser.add_argument
    add("-o", "--output", type=Path, default=Path("preview.png"), help="default: %(default)s")
    add("--count", type=at_least(1), default=12, metavar="N", help="patches (default: %(default)s)")
    add("--start", type=at_least(0), default=0, metavar="N", help="the first patch's number")
    add("--channel", type=at_least(0), default=0, metavar="N", help="the channel to show")
    add("--axis", choices="zyx", default="z", help="the axis to cut across (default: z)")


def run(args: argparse.Namespace) -> int:
    from segloader.loaders import TrainLoader
    from segloader.profiling.plots import preview
    from segloader.profiling.support import extra, writable

    try:
        extra("matplotlib", "segloader preview")
    except ImportError as error:
        raise DataError(f"{error}.") from None
    if args.output.suffix.lower() not in (".png", ".jpg", ".jpeg", ".pdf", ".svg"):
        raise DataError(f"{args.output} must end in .png, .jpg, .pdf or .svg.")
    cases = cases_of(args)
    spec = spec_of(args, cases)
    loader = TrainLoader(cases, spec, augment=recipe_of(args, spec), resample=args.resample)
    inputs = (path for case in loader.cases for path in (*case.images, case.label) if path)
    if args.output.exists() and any(map(args.output.samefile, inputs)):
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
