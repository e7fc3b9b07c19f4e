"""What the commands share: their options for data, and how they show warnings."""

import argparse
import contextlib
import math
import os
import runpy
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module, util
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from segloader._core.files import StrPath, user_path
from segloader._core.urls import is_url
from segloader.augment import Augmentation, nnunet
from segloader.cases.case import Case, CaseList, is_an_input
from segloader.cases.reading import case_list
from segloader.cli import with_flags
from segloader.decoding.names import background_name, plain
from segloader.decoding.preprocess import steps_of
from segloader.errors import DataError, DataWarning
from segloader.images.scan import MAX_VOXELS
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import Reading


def at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
        return int(text)

    return parse


def positive(text: str, *, or_zero: bool = False) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (number := float(text)) < math.inf or (or_zero and number == 0):
            return number
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0{', or 0' * or_zero}")


def shard(text: str) -> tuple[int, int]:
    rank, _, count = text.partition("/")
    if not (rank.isdecimal() and count.isdecimal() and int(rank) < int(count)):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 0 to N-1, such as 0/4")
    return int(rank), int(count)


def named_function(text: str) -> Callable[..., Any]:
    """The function or class that `module:name` or `file.py:name` stands for. It is imported."""
    place, _, name = text.rpartition(":")
    if not place or not all(part.isidentifier() for part in name.split(".")):
        raise argparse.ArgumentTypeError(f"{text!r} is not module:function or file.py:function")
    if is_url(place):
        raise argparse.ArgumentTypeError("code is never run from a URL. Download the file first.")
    file = user_path(place).absolute() if place.endswith(".py") else None
    if file and not file.is_file():
        raise argparse.ArgumentTypeError(f"there is no file {place}")
    if (folder := str(file.parent if file else Path.cwd())) not in sys.path:
        sys.path.append(folder)  # last, so that no file there takes the place of a library
    try:
        found: Any = _module_in(file) if file else import_module(place)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise argparse.ArgumentTypeError(f"{place} cannot be imported ({cause})") from None
    for part in name.split("."):
        found = getattr(found, part, None)
    if not callable(found):
        raise argparse.ArgumentTypeError(f"{place} has no function {name}")
    return found


def _module_in(file: Path) -> object:
    """Imported if its name leads to it. Else it is run, and workers get its functions by value."""
    found = "." not in file.stem and util.find_spec(file.stem)
    if found and os.path.realpath(found.origin or "") == os.path.realpath(file):
        return import_module(file.stem)
    return SimpleNamespace(**runpy.run_path(str(file), run_name=f"{file.stem}_"))


def add_data_arguments(parser: argparse.ArgumentParser, *, cache_optional: bool = True) -> None:
    """The options that say which files are read and how."""
    about = "A PATTERN is a path with fields, such as {id}/ct.nii.gz. A FUNCTION is file.py:name."
    add = parser.add_argument_group("data", about).add_argument
    many: dict[str, Any] = {"action": "extend", "nargs": "+"}
    pattern: dict[str, Any] = {"metavar": "[NAME=]PATTERN"}
    function: dict[str, Any] = {"type": named_function, "metavar": "FUNCTION"}
    add("--images", help="each channel's pattern, column or name", **many, **pattern)
    add("--image", help="one of those; repeatable", action="append", dest="images", **pattern)
    add("--label", help="its column or pattern, or each class's", action="append", **pattern)
    add("--structures", "--names", help="the classes 1, 2 and so on", metavar="NAME", **many)
    add("--reader", help="reads a file, as a loader's", **function)
    add("--preprocess", help="as a loader's; repeatable", action="append", **function)
    add("--resample", help="allow channels and labels on another grid", action="store_true")
    add("--missing-channels", help="allow cases that lack some images", choices=["zero"])
    add("--max-voxels", help="raise the limit on a file's voxels", type=at_least(1), metavar="N")
    if cache_optional:
        add("--no-cache", help="read every file, and leave the cache alone", action="store_true")


def list_from(args: argparse.Namespace, path: str, *, unlabelled: bool = False) -> CaseList:
    """The cases of a list or folder, as the data options select them."""
    options = {name: getattr(args, name) for name in ("images", "label", "missing_channels")}
    return case_list(path, unlabelled=unlabelled, **options)


def reading_from(args: argparse.Namespace) -> Reading:
    """The data options as a loader's arguments."""
    cache, preprocess = not getattr(args, "no_cache", False), getattr(args, "preprocess", None)
    try:
        steps_of(preprocess)
    except TypeError as error:
        raise DataError(f"--{error}") from None
    limit = args.max_voxels or MAX_VOXELS
    return Reading(cache, args.reader, preprocess, args.resample, limit, args.missing_channels)


def class_names_from(args: argparse.Namespace) -> tuple[str, ...] | None:
    """The background's name and those of `--structures`, if that is given."""
    if not (names := tuple(args.structures or ())):
        return None
    if args.spec:
        raise DataError("--spec names the classes already, so leave out --structures.")
    if len(set(map(plain, names)) - {""}) < len(names):
        raise DataError("a name is empty or is repeated. Correct --structures.")
    return background_name(names), *names


def spec_from(args: argparse.Namespace) -> PatchSpec | None:
    """The spec of `--spec`, or one that has only the classes of `--structures`."""
    if names := class_names_from(args):
        return PatchSpec((1, 1, 1), len(names), class_names=names)
    return spec_in(args.spec) if args.spec else None


def add_loader_arguments(parser: argparse.ArgumentParser) -> None:
    add, either = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("list", metavar="LIST", help="a CSV file, a folder or a dataset.json")
    either("--spec", type=user_path, metavar="JSON", help="a saved spec (default: propose one)")
    either("--shape", type=at_least(1), nargs="+", metavar="N", help="the patch: Z Y X, or Y X")
    add_data_arguments(parser)
    add("--no-augment", action="store_true", help="leave out nnU-Net's augmentation")


def spec_in(path: Path) -> PatchSpec:
    if path.is_dir() and not (path := path / "spec.json").exists():
        raise DataError(f"{path.parent} has no spec.json. Pass a model's folder, or a saved spec.")
    return PatchSpec.load(path)


def check_shape(args: argparse.Namespace) -> None:
    if args.shape and len(args.shape) not in (2, 3):
        raise DataError(f"--shape takes Z Y X or Y X, not {' '.join(map(str, args.shape))}.")


def spec_of(args: argparse.Namespace, cases: CaseList, ndim: int = 3) -> PatchSpec:
    """The spec of `--spec` or a proposed one, fitted to the cases."""
    check_shape(args)
    given: dict[str, Any] = {"shape": tuple(args.shape or ())}
    given["class_names"] = class_names_from(args)
    options = reading_from(args)._asdict() | {name: one for name, one in given.items() if one}
    if args.spec:
        return spec_in(args.spec).fit(cases, **options)
    return PatchSpec.from_cases(cases, ndim=ndim, **options)


def recipe_of(args: argparse.Namespace, spec: PatchSpec) -> Augmentation | None:
    return None if args.no_augment else nnunet(spec)


def check_output(path: Path, cases: Iterable[Case], others: Iterable[StrPath | None] = ()) -> None:
    if is_an_input(path, cases, filter(None, others)):
        raise DataError(f"{path} is one of the inputs. Write elsewhere.")


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Print each warning once, without the file and line that gave it."""
    shown: set[str] = set()

    def show(message: Any, *_: Any, **__: Any) -> None:
        if (text := str(message)) not in shown:
            shown.add(text)
            print(f"warning: {with_flags(text)}", file=sys.stderr)

    with warnings.catch_warnings(action="always", category=DataWarning):
        warnings.showwarning = show
        yield
