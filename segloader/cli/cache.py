"""Show, fill, verify or clear the cache of decoded cases."""

import argparse
import ast
import contextlib
import os
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from segloader import normalize
from segloader._core.checks import counted
from segloader._core.files import user_path
from segloader.cache import eviction
from segloader.cache.entry import BadEntry, OtherVersion, read_entry
from segloader.cache.eviction import format_size, names_in_use, own_files, remove, size_limit
from segloader.cache.keys import version_of
from segloader.cache.store import Store
from segloader.cli._arguments import (
    add_data_arguments,
    list_from,
    plain_warnings,
    reading_from,
    shard,
    spec_from,
)
from segloader.errors import DataError
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import open_store

if TYPE_CHECKING:
    from segloader.loaders.targets import Map

_ACTIONS = """show its size (the default), test every entry's checksum and remove the damaged ones,
remove all entries that no running loader uses, or decode a list's cases into it"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = ["show", "verify", "clear", "fill"]
    parser.add_argument("action", nargs="?", default="show", choices=actions, help=_ACTIONS)
    parser.add_argument("list", nargs="?", metavar="LIST", help="what to fill it with, after fill")
    parser.add_argument("--folder", help="the cache (default: SEGLOADER_CACHE, or the user's)")
    add = parser.add_argument_group("fill", "Give these as the loaders have them.").add_argument
    add("--spec", type=user_path, metavar="JSON", help="the saved spec (default: a plain one)")
    add("--shard", type=shard, metavar="I/N", help="only every Nth case, from number I (0 to N-1)")
    compress = "store them compressed, or not (default: if the whole list is large)"
    add("--compress", action=argparse.BooleanOptionalAction, help=compress)
    add("--roi", metavar="COLUMN", help="the column of masks that the loaders' roi names")
    maps = "a Map's column, and any normaliser, as in 'dose:Quantiles(0, 0.99)'; repeatable"
    add("--map", action="append", type=_map, metavar="COLUMN[:NORMALISER]", help=maps)
    add_data_arguments(parser, cache_optional=False)


def _map(text: str) -> "Map":
    from segloader.loaders.targets import Map

    column, _, source = text.partition(":")
    try:
        match ast.parse(source.strip() or "None", mode="eval").body:
            case ast.Constant(None):
                return Map(column)
            case ast.Call(ast.Name(name), values, named) if name in normalize.__all__:
                options = {str(each.arg): ast.literal_eval(each.value) for each in named}
                made = getattr(normalize, name)(*map(ast.literal_eval, values), **options)
                return Map(column, normalize=made)
        cause = "write it as in Python, such as Mask() or Quantiles(0, 0.99)"
    except (SyntaxError, TypeError, ValueError) as error:
        cause = str(error)
    raise argparse.ArgumentTypeError(f"{source!r} is no normaliser of segloader.normalize: {cause}")


def run(args: argparse.Namespace) -> int:
    folder = eviction.cache_folder(args.folder or True)
    if args.action == "fill":
        return _fill(folder, args)
    if any(given for name, given in vars(args).items() if name not in ("run", "action", "folder")):
        raise DataError(f"`cache {args.action}` works on the whole cache, and takes only --folder.")
    action = {"show": _show, "verify": _verify, "clear": _clear}[args.action]
    try:
        return action(folder, own_files(folder))
    except OSError as error:
        raise DataError(f"{error.filename}: {error.strerror}. Check the cache's folder.") from None


@plain_warnings()
def _fill(folder: Path, args: argparse.Namespace) -> int:
    if args.list is None:
        raise DataError("say what to fill the cache with, as in `segloader cache fill train.csv`.")
    (rank, count), spec = args.shard or (0, 1), spec_from(args)
    reading = reading_from(args)._replace(cache=folder)
    storing = {"require_labels": False, "compress": args.compress, "shards": count}
    if None in map(version_of, filter(None, [args.reader, *(args.preprocess or ())])):
        raise DataError("only a function with a `version` attribute has its results kept. Add one.")
    listed = list_from(args, args.list, unlabelled=True)
    total = len(listed.cases)
    own = replace(listed, cases=listed.cases[rank::count])
    if rank:  # the first shard reports what is wrong with the list itself
        own.bad_rows, own.warnings = [], []
    if own.cases or not rank:
        if spec:
            store = open_store(spec, own, reading, **storing)
        else:
            store = Store(own, **storing, **reading.for_store())
        stores = [store, *_side_stores(store, spec, args)]
        if any(len(each.paths()) < len(each.cases) for each in stores):  # a loader could go on
            raise DataError(f"not all cases could be kept in {folder}. See the warning above.")
        if count > 1:
            _check_room(folder, stores, total)
    print(f"{len(own.cases):,} of {total:,} cases are in {folder}")
    return 0


def _side_stores(scans: Store, spec: PatchSpec | None, args: argparse.Namespace) -> list[Store]:
    """The files of `roi` and of each `Map`, stored as a loader stores them."""
    from segloader.loaders.side_files import map_files, side_files

    found = [side_files(scans, args.roi, as_label=True, surveying=True)] if args.roi else []
    for target in args.map or ():
        own = replace(spec or PatchSpec((1, 1), 2), normalize=target.normalize)
        found.append(map_files(scans, target.column, own))
    return [files.store for files in found]


def _check_room(folder: Path, stores: list[Store], total: int) -> None:
    """Each shard may fit, and yet push the others' entries out."""
    entries = {path for store in stores for path in store.paths().values()}
    needed = sum(map(os.path.getsize, entries)) / len(stores[0].cases) * total
    limit = size_limit(folder, sum(status.st_size for status in own_files(folder).values()))
    if needed > limit:
        raise DataError(
            f"judging by this shard, all {total:,} cases need {format_size(needed)}, but the cache "
            f"in {folder} has a limit of {format_size(limit)}. Raise SEGLOADER_CACHE_LIMIT."
        )


def _show(folder: Path, files: dict[str, os.stat_result]) -> int:
    used = sum(status.st_size for status in files.values())
    print(f"folder      {folder}")
    print(f"entries     {len(files):,}")
    if in_use := names_in_use(folder) & files.keys():
        print(f"in use      {len(in_use):,}")
    print(f"size        {format_size(used)}")
    print(f"limit       {format_size(size_limit(folder, used))}")
    if days := [date.fromtimestamp(status.st_atime) for status in files.values()]:
        print(f"last used   {days[0]} to {days[-1]}")
    return 0


def _verify(folder: Path, files: dict[str, os.stat_result]) -> int:
    sound, damaged = 0, {}
    for name in tqdm(files, "Verifying", leave=False, unit="entry", delay=1):
        try:
            (entry := read_entry(str(folder / name))).open(verify=True)
            entry.touch(files[name].st_atime_ns)  # being verified is not being used
            sound += 1
        except FileNotFoundError:
            continue
        except (OtherVersion, PermissionError) as error:
            tqdm.write(f"skipped {name}: {error}")
        except BadEntry as error:
            damaged[name] = str(error)
    in_use = names_in_use(folder)
    for name, cause in damaged.items():  # by now no traceback holds its map
        if name not in in_use and remove(folder / name):
            print(f"removed {name}: {cause}")
        else:
            with contextlib.suppress(OSError):
                os.utime(folder / name)  # with its seal broken, the next check replaces it
            print(f"{name} is in use, but {cause}. Restart the program that uses it.")
    if outdated := eviction.remove_outdated(folder):
        print(f"removed {outdated:,} of an older format, or whose files have changed or gone")
    print(f"{sound:,} sound, {len(damaged):,} damaged")
    return 1 if damaged else 0


def _clear(folder: Path, files: dict[str, os.stat_result]) -> int:
    in_use = names_in_use(folder) & files.keys()
    sizes = [files[name].st_size for name in files.keys() - in_use if remove(folder / name)]
    size = format_size(sum(sizes))
    print(f"removed {counted(len(sizes), 'file')} ({size}) from {folder}")
    if in_use:
        print(
            f"kept {len(in_use):,} that a running program uses. End it and clear again. One that "
            "was killed on another machine counts for one more hour."
        )
    if stuck := len(files) - len(in_use) - len(sizes):
        raise DataError(f"{stuck:,} in {folder} cannot be removed. Check who owns or uses them.")
    return 0
