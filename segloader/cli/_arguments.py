"""What the commands share: their options for data, and how they show warnings."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from importlib import import_module, util
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from segloader._core.files import user_path
from segloader.errors import DataError, DataWarning

if TYPE_CHECKING:
    from segloader.augment import Augmentation
    from segloader.cases.case import CaseList
    from segloader.spec.patch_spec import PatchSpec
    from segloader.spec.stores import Reading


def at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
        return int(text)

    return parse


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
    is_file = place.endswith(".py")
    if is_file and not user_path(place).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {place}")
    try:
        module = _module_in(user_path(place).absolute()) if is_file else _module_called(place)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise argparse.ArgumentTypeError(f"{place} cannot be imported ({cause})") from None
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if not callable(found):
        raise argparse.ArgumentTypeError(f"{place} has no function {name}")
    return found


def _module_called(name: str) -> ModuleType:
    _search_last(os.getcwd())  # as `python -m segloader` would, and the installed command does not
    return import_module(name)


def _module_in(file: Path) -> ModuleType:
    """Imported by its name where that leads to it, so that worker processes find it too."""
    _search_last(str(file.parent))
    name = file.stem
    while True:
        if name in sys.modules:
            origin = getattr(sys.modules[name], "__file__", None)
        elif name.isidentifier() and (found := util.find_spec(name)):
            origin = found.origin
        else:
            break
        if origin and os.path.exists(origin) and file.samefile(origin):
            return import_module(name)
        name += "_"
    spec = util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    import cloudpickle

    cloudpickle.register_pickle_by_value(module)  # no other process can import it by that name
    return module


def _search_last(folder: str) -> None:
    """Last, so that no file there takes the place of a library."""
    if folder not in sys.path:
        sys.path.append(folder)


def add_data_arguments(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    """The options that say which files are read and how, except the flags in `without`."""
    group = parser.add_argument_group(
        "data",
        "A PATTERN is a path with fields, such as {id}/ct.nii.gz. A FUNCTION is file.py:name.",
    )

    def add(*flags: str, help: str, **options: Any) -> None:
        if flags[0] not in without:
            group.add_argument(*flags, help=help, **options)

    many: dict[str, Any] = {"action": "extend", "nargs": "+"}
    pattern: dict[str, Any] = {"metavar": "[NAME=]PATTERN"}
    function: dict[str, Any] = {"type": named_function, "metavar": "FUNCTION"}
    add("--images", help="each channel's pattern, column or name", **many, **pattern)
    add("--image", help="one of those; repeatable", action="append", dest="images", **pattern)
    add(
        "--label", help="its pattern or column; or each class's pattern", action="append", **pattern
    )
    add("--structures", "--names", help="the classes 1, 2 and so on", metavar="NAME", **many)
    add("--reader", help="reads a file, as a loader's", **function)
    add("--preprocess", help="as a loader's; repeatable", action="append", **function)
    add("--resample", help="allow channels and labels on another grid", action="store_true")
    add("--missing-channels", help="allow cases that lack some images", choices=["zero"])
    add("--max-voxels", help="raise the limit on a file's voxels", type=at_least(1), metavar="N")
    add("--no-cache", help="read every file, and leave the cache alone", action="store_true")


def list_from(args: argparse.Namespace, path: str, *, unlabelled: bool = False) -> CaseList:
    """The cases of a list or folder, as the data options select them."""
    from segloader.cases.reading import case_list

    options = {name: getattr(args, name) for name in ("images", "label", "missing_channels")}
    return case_list(path, unlabelled=unlabelled, **options)


def reading_from(args: argparse.Namespace) -> Reading:
    """The data options as a loader's arguments."""
    from segloader.decoding.preprocess import steps_of
    from segloader.images.scan import MAX_VOXELS
    from segloader.spec.stores import Reading

    cache, preprocess = not getattr(args, "no_cache", False), getattr(args, "preprocess", None)
    try:
        steps_of(preprocess)
    except TypeError as error:
        raise DataError(f"--{error}") from None
    limit = args.max_voxels or MAX_VOXELS
    return Reading(cache, args.reader, preprocess, args.resample, limit, args.missing_channels)


def class_names_from(args: argparse.Namespace) -> tuple[str, ...] | None:
    """The background's name and those of `--structures`, if that is given."""
    from segloader.decoding.labels.names import background_name, plain

    if not (names := tuple(args.structures or ())):
        return None
    if args.spec:
        raise DataError("--spec names the classes already, so leave out --structures.")
    if len(set(map(plain, names)) - {""}) < len(names):
        raise DataError("a name is empty or is repeated. Correct --structures.")
    return background_name(names), *names


def spec_from(args: argparse.Namespace) -> PatchSpec | None:
    """The spec of `--spec`, or one that has only the classes of `--structures`."""
    from segloader.spec.patch_spec import PatchSpec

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
    from segloader.spec.patch_spec import PatchSpec

    if path.is_dir() and not (path := path / "spec.json").exists():
        raise DataError(f"{path.parent} has no spec.json. Pass a model's folder, or a saved spec.")
    return PatchSpec.load(path)


def check_shape(args: argparse.Namespace) -> None:
    if args.shape and len(args.shape) not in (2, 3):
        raise DataError(f"--shape takes Z Y X or Y X, not {' '.join(map(str, args.shape))}.")


def spec_of(args: argparse.Namespace, cases: CaseList, ndim: int = 3) -> PatchSpec:
    """The spec of `--spec` or a proposed one, fitted to the cases."""
    from segloader.spec.patch_spec import PatchSpec

    check_shape(args)
    given: dict[str, Any] = {
        "shape": args.shape and tuple(args.shape),
        "class_names": class_names_from(args),
    }
    options = reading_from(args)._asdict() | {name: one for name, one in given.items() if one}
    if args.spec:
        return spec_in(args.spec).fit(cases, **options)
    return PatchSpec.from_cases(cases, ndim=ndim, **options)


def recipe_of(args: argparse.Namespace, spec: PatchSpec) -> Augmentation | None:
    from segloader.augment import nnunet

    return None if args.no_augment else nnunet(spec)


@contextlib.contextmanager
def file_errors(output: Path) -> Iterator[None]:
    """Turn an OSError into a DataError that names its file, or else the command's output."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise DataError(f"{error.filename or output}: {error.strerror or error}") from None


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Print each warning once, without the file and line that gave it."""
    shown: set[str] = set()

    def show(message: Any, *_: Any, **__: Any) -> None:
        if (text := str(message)) not in shown:
            shown.add(text)
            print(f"warning: {text}", file=sys.stderr)

    with warnings.catch_warnings(action="always", category=DataWarning):
        warnings.showwarning = show
        yield
