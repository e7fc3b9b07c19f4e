"""Arguments that several commands take."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from segloader._core.paths import user_path
from segloader.errors import DataError

if TYPE_CHECKING:
    from segloader.augment import Augmentation
    from segloader.spec.patch_spec import PatchSpec


def at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
        return int(text)

    return parse


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--image",
        action="append",
        metavar="COLUMN",
        help="an image column or channel; repeat for more",
    )
    add("--label", metavar="COLUMN", help="the label column")
    add("--resample", action="store_true", help="allow channels and labels on another grid")
    add("--max-voxels", type=at_least(1), metavar="N", help="raise the limit on a file's voxels")
    add("--no-cache", action="store_true", help="read every file, and leave the cache alone")


def reading_of(args: argparse.Namespace) -> dict[str, Any]:
    """As a loader's keyword arguments."""
    from segloader.images.scan import MAX_VOXELS

    limit = args.max_voxels or MAX_VOXELS
    return {"resample": args.resample, "max_voxels": limit, "cache": not args.no_cache}


def add_loader_arguments(parser: argparse.ArgumentParser) -> None:
    add, either = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("list", metavar="LIST", help="a CSV file, a folder or a dataset.json")
    either("--spec", type=user_path, metavar="JSON", help="a saved spec (default: propose one)")
    either("--shape", type=at_least(1), nargs="+", metavar="N", help="the patch: Z Y X, or Y X")
    add_reading_arguments(parser)
    add("--no-augment", action="store_true", help="leave out nnU-Net's augmentation")


def cases_of(args: argparse.Namespace) -> Any:
    from segloader.cases.reading import read_cases

    if args.shape and len(args.shape) not in (2, 3):
        raise DataError(f"--shape takes Z Y X or Y X, not {' '.join(map(str, args.shape))}.")
    chosen = args.image or args.label
    return read_cases(args.list, images=args.image, label=args.label) if chosen else args.list


def spec_of(args: argparse.Namespace, cases: Any, ndim: int = 3) -> PatchSpec:
    from segloader.spec.patch_spec import PatchSpec

    if args.spec:
        return PatchSpec.load(args.spec).fit(cases, **reading_of(args))
    given: dict[str, Any] = {"shape": tuple(args.shape)} if args.shape else {}
    return PatchSpec.from_cases(cases, ndim=ndim, **reading_of(args), **given)


def recipe_of(args: argparse.Namespace, spec: PatchSpec) -> Augmentation | None:
    from segloader.augment import nnunet

    return None if args.no_augment else nnunet(spec)
