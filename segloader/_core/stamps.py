"""Telling, without reading it, whether a file has changed."""

import os
import stat
import time

import xxhash

from segloader._core.paths import StrPath

MISSING = "missing"


def stamp(path: StrPath) -> str:
    """Text that changes with a file, or with any file directly in a folder."""
    return _look(path)[0]


def settled_stamp(path: StrPath) -> str:
    """The stamp, once the clock has moved on far enough for any later write to change it."""
    text, changed = _look(path)
    tick = 2.0 if changed % 10**9 == 0 else 0.02  # some file systems keep whole seconds
    age = time.time() - changed / 1e9
    if -tick < age < tick:
        time.sleep(tick - age)
        return stamp(path)
    return text


def _look(path: StrPath) -> tuple[str, int]:
    try:
        status = os.stat(path)
        if not stat.S_ISDIR(status.st_mode):
            return _describe(status), status.st_ctime_ns
        with os.scandir(path) as entries:
            files = {entry.name: entry.stat() for entry in entries if entry.is_file()}
    except (OSError, ValueError):
        return MISSING, 0
    listing = ascii([(name, _describe(files[name])) for name in sorted(files)])
    changed = max((status.st_ctime_ns for status in files.values()), default=0)
    return xxhash.xxh3_128_hexdigest(listing.encode()), changed


def _describe(status: os.stat_result) -> str:
    # Copying tools restore the modification time, but none can restore the change time.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
