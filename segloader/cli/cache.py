"""Show, verify or clear the cache of decoded cases."""

import argparse
import contextlib
import os
import time
from pathlib import Path

from segloader.errors import DataError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        default="show",
        choices=["show", "verify", "clear"],
        help="show its size (the default), test every entry's checksum and remove the damaged "
        "ones, or remove all entries that no running loader uses",
    )
    parser.add_argument("--folder", help="the cache (default: SEGLOADER_CACHE, or the user's)")


def run(args: argparse.Namespace) -> int:
    from segloader.cache.folder import cache_folder, own_files

    folder = cache_folder(args.folder or True)
    action = {"show": _show, "verify": _verify, "clear": _clear}[args.action]
    try:
        return action(folder, own_files(folder))
    except OSError as error:
        raise DataError(f"{error.filename}: {error.strerror}. Check the cache's folder.") from None


def _show(folder: Path, files: dict[str, os.stat_result]) -> int:
    from segloader.cache.folder import format_size, size_limit
    from segloader.cache.leases import names_in_use

    used = sum(status.st_size for status in files.values())
    entries = [status for name, status in files.items() if not name.endswith(".part")]
    print(f"folder      {folder}")
    print(f"entries     {len(entries):,}")
    if in_use := names_in_use(folder, tidy=False) & files.keys():
        print(f"in use      {len(in_use):,}")
    if len(files) > len(entries):
        print(f"unfinished  {len(files) - len(entries):,}")
    print(f"size        {format_size(used)}")
    print(f"limit       {format_size(size_limit(folder, used))}")
    if entries:
        days = [time.strftime("%Y-%m-%d", time.localtime(entries[i].st_atime)) for i in (0, -1)]
        print(f"last used   {days[0]} to {days[1]}")
    return 0


def _verify(folder: Path, files: dict[str, os.stat_result]) -> int:
    from tqdm import tqdm

    from segloader.cache.entry_file import BadEntry, NewerEntry, read_entry
    from segloader.cache.leases import names_in_use

    sound = skipped = 0
    damaged: dict[str, str] = {}
    names = [name for name in files if not name.endswith(".part")]
    for name in tqdm(names, "Verifying", leave=False, unit="entry", delay=1):
        try:
            entry = read_entry(str(folder / name))
            entry.verify(entry.map())
            with contextlib.suppress(OSError):  # being verified is not being used
                os.utime(entry.path, ns=(files[name].st_atime_ns, entry.seal))
            sound += 1
        except FileNotFoundError:
            continue
        except (NewerEntry, PermissionError) as error:
            tqdm.write(f"skipped: {error}")
            skipped += 1
        except BadEntry as error:
            damaged[name] = str(error)
    in_use = names_in_use(folder)
    for name, cause in damaged.items():  # by now no traceback holds its map
        if name not in in_use and _remove(folder / name):
            print(f"removed {name}: {cause}")
        else:
            with contextlib.suppress(OSError):
                os.utime(folder / name)  # with its seal broken, a loader tests it before a patch
            print(f"in use, so left for its loader to replace, {name}: {cause}")
    print(f"{sound:,} sound, {len(damaged):,} damaged" + f", {skipped:,} skipped" * bool(skipped))
    return 1 if damaged else 0


def _clear(folder: Path, files: dict[str, os.stat_result]) -> int:
    from segloader.cache.folder import entry_of_draft, format_size
    from segloader.cache.leases import names_in_use

    in_use = names_in_use(folder)
    sizes = [
        status.st_size
        for name, status in files.items()
        if (entry_of_draft(name) or name) not in in_use and _remove(folder / name)
    ]
    size = format_size(sum(sizes))
    print(f"removed {len(sizes):,} file{'s' * (len(sizes) != 1)} ({size}) from {folder}")
    if len(sizes) < len(files):
        print(
            f"kept {len(files) - len(sizes):,} that a running program uses. End it and clear "
            "again. One that was killed on another machine counts for ten more minutes."
        )
    return 0


def _remove(path: Path) -> bool:
    try:
        path.unlink(missing_ok=True)
    except PermissionError:
        if os.name != "nt":
            raise
        return False  # Windows keeps a file that is mapped
    return True
