"""The headers of a long list's entries in one file, which is far quicker to read than theirs.

An index is only a copy. Each entry in it is used only if the case's files have their old stamps,
and the entry's own file is still sealed. Any other case is looked up as if there were no index.
"""

import contextlib
import io
import os
import pickle
import shutil
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from segloader._core.files import drafted, stamp
from segloader._core.process import collector_paused
from segloader.cache.entry import Entry, Record
from segloader.decoding.names import LabelSegment
from segloader.decoding.summary import Summary
from segloader.images.grid import Grid

LONG_LIST = 500  # cases
_FOLDER = "segloader-lists"
_KEPT = 32  # the latest indexes
_LATELY = 3600  # seconds within which a use is not marked again, as that is a write to the disk
_DIGEST = 16  # bytes
_SHARED = {"grid", "file_grid", "label_values", "modalities", "units"}  # equal ones are stored once
_CLASSES = {(c.__module__, c.__name__): c for c in (Record, Summary, Grid, LabelSegment, np.dtype)}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """No other code can be named, so a file in a shared cache cannot run any."""
        return _CLASSES[module, name]


@collector_paused()
def read_index(cache: Path, name: str) -> dict[int, Entry]:
    """The entries that are still sound, by their case's number. They are marked as used."""
    try:
        data = (cache / _FOLDER / name).read_bytes()
        if data[:_DIGEST] != xxhash.xxh3_128_digest(name.encode() + data[_DIGEST:]):
            return {}
        rows = _Unpickler(io.BytesIO(data[_DIGEST:])).load()
    except (OSError, KeyError):
        return {}
    return {number: entry for number, row in rows.items() if _is_current(entry := Entry(*row))}


def _is_current(entry: Entry) -> bool:
    for path, seen in entry.record.sources.items():
        if stamp(path) != seen:
            return False
    try:
        status = os.stat(entry.path)
    except OSError:
        return False
    if (is_sealed := entry.is_sealed(status)) and status.st_atime < time.time() - _LATELY:
        entry.touch()
    return is_sealed


def write_index(cache: Path, name: str, entries: Mapping[int, Entry]) -> None:
    """If it cannot be written, the next start reads the entries' own headers."""
    rows, seen = {}, dict[object, Any]()
    for number, e in entries.items():
        summary = e.record.summary
        shared = {k: seen.setdefault(v, v) for k, v in vars(summary).items() if k in _SHARED}
        record = replace(e.record, summary=replace(summary, **shared))
        rows[number] = record, e.path, e.size, e.seal, e.prefix, e.start
    data, folder = pickle.dumps(rows, protocol=5), cache / _FOLDER
    with contextlib.suppress(OSError):
        with drafted(folder / name) as draft:
            draft.touch(0o600)  # it holds file paths
            draft.write_bytes(xxhash.xxh3_128_digest(name.encode() + data) + data)
        for old in sorted(folder.glob("*.index"), key=os.path.getmtime)[:-_KEPT]:
            old.unlink()


def remove_indexes(cache: Path) -> None:
    """So that nothing is left of a case whose entry is removed."""
    shutil.rmtree(cache / _FOLDER, ignore_errors=True)
