"""One cache entry: a safetensors file whose metadata describes the case.

An entry is written once and never changed. Its header has a checksum of its own, and one of the
arrays. The file is *sealed* by giving it a modification time that the header records. While size
and time match, nothing has written to it, so its voxels need not be read to be trusted.
"""

import ctypes
import json
import math
import mmap
import os
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from segloader._core.files import Claim, stamp
from segloader._core.urls import for_each
from segloader.cache.bricks import Bricks, DamagedBrick, brick_counts
from segloader.decoding.labels.locations import Searched, location_type, stored
from segloader.decoding.summary import Summary, Voxels

VERSION = 4
_BLANK = b"0" * 32
_NONE = np.empty(0, np.uint8)  # the image in the entry of a case that is read in place
_PREFIX = 128  # bytes at the start, which include the header's checksum
_READ = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
_Layout = list[tuple[str, np.dtype, tuple[int, ...]]]


class BadEntry(Exception):
    """The file is not a whole, unchanged entry of this version."""


class OtherVersion(BadEntry):
    """The file has another format."""

    def __init__(self, version: int) -> None:
        super().__init__(f"it has format {version}, and this segloader reads format {VERSION}")
        self.is_newer = version > VERSION


@dataclass(frozen=True)
class Record:
    """What decoding a case found.

    `sources` has the stamp of each file that was read. `location_counts` has a count for each label
    value, or none if the label is searched instead. `checksum` covers all arrays, uncompressed.
    `brick_words` has the length of a compressed image, and of its label.
    """

    summary: Summary
    warnings: list[str]
    sources: dict[str, str]
    decode_seconds: float
    location_counts: list[int]
    checksum: str
    brick_words: Mapping[str, int] = field(default_factory=dict)

    def changed_source(self, known: Mapping[str, str] = {}) -> str | None:
        """A file that has changed or gone since. `known` are stamps that were just taken."""
        if others := [path for path in self.sources if path not in known]:
            known = {**known, **dict(zip(others, for_each(stamp, others, others), strict=True))}
        return next((path for path, seen in self.sources.items() if known[path] != seen), None)


@dataclass(frozen=True, slots=True)
class Entry:
    """A record, and where its arrays lie. Only an entry in a `RunFile` has an `offset`."""

    record: Record
    path: str
    size: int
    seal: int
    prefix: bytes
    start: int
    offset: int | None = None

    def is_sealed(self, status: os.stat_result) -> bool:
        if self.offset is not None:
            return status.st_size >= self.offset + self.size
        return status.st_size == self.size and status.st_mtime_ns == self.seal

    def touch(self, used: int | None = None) -> None:
        """Seal the file, and mark it as just used, or as used at that time."""
        try:  # noqa: SIM105 (suppress would cost as much as the call)
            os.utime(self.path, ns=(used or time.time_ns(), self.seal))
        except OSError:
            pass

    def map(self) -> Voxels:
        """The arrays, if the file is still this very entry."""
        return self.open()[0]

    def open(
        self,
        *,
        copy: bool = False,
        verify: bool = False,
        restore: Callable[[], Voxels] | None = None,
    ) -> tuple[Voxels, int]:
        """The arrays, mapped or as a `copy`, and the file's inode. Raises BadEntry or OSError.

        If a brick is later found damaged, `restore` gives the voxels that are read instead.
        """
        descriptor = os.open(self.path, _READ)
        try:
            status = os.fstat(descriptor)
            if not (sealed := self.is_sealed(status)) and status.st_size != self.size:
                raise BadEntry(f"it has {status.st_size:,} bytes, not {self.size:,}")
            if self.offset:
                os.lseek(descriptor, self.offset, os.SEEK_SET)
            head = os.read(descriptor, self.size if copy else _PREFIX)  # a map would keep the GIL
            data = head if copy else map_file(descriptor, self.size, self.offset or 0)
        finally:
            os.close(descriptor)
        if len(data) != self.size or head[:_PREFIX] != self.prefix:
            raise BadEntry("it was replaced")
        arrays: dict[str, Any] = {}
        at = self.start
        for name, dtype, shape in _layout(self.record):
            arrays[name] = array = np.ndarray(shape, dtype, data, at)
            at += array.nbytes
        for name, dtype, shape in _volumes(self.record.summary) if self.record.brick_words else ():
            own = restore and partial(_restored, restore, name)
            arrays[name] = Bricks(
                shape, dtype, arrays[f"{name}_starts"], arrays[f"{name}_words"], own
            )
        voxels = Voxels(
            arrays.get("image", _NONE), arrays.get("label"), _locations(self.record, arrays)
        )
        if (verify or not sealed) and checksum_of(voxels) != self.record.checksum:
            raise BadEntry("its voxels fail their checksum")
        if not sealed:  # it was only copied
            self.touch()
        return voxels, status.st_ino


def _restored(restore: Callable[[], Voxels], name: str) -> Any:
    return getattr(restore(), name)


def named_arrays(voxels: Voxels) -> dict[str, np.ndarray]:
    """Image and label as an entry holds them."""
    arrays: dict[str, np.ndarray] = {}
    for name, volume in (("image", voxels.image), ("label", voxels.label)):
        if isinstance(volume, Bricks):
            arrays |= {f"{name}_starts": volume.starts, f"{name}_words": volume.words}
        elif isinstance(volume, np.ndarray):
            arrays[name] = volume
    return arrays


def brick_words(voxels: Voxels) -> dict[str, int]:
    volumes = {"image": voxels.image, "label": voxels.label}
    return {name: len(one.words) for name, one in volumes.items() if isinstance(one, Bricks)}


def record_of(
    summary: Summary, voxels: Voxels, warnings: list[str], sources: dict[str, str], checksum: str
) -> Record:
    """A record whose `decode_seconds` are yet to be set."""
    return Record(summary, warnings, sources, 0, list(map(len, stored(voxels.locations))), checksum)


def checksum_of(voxels: Voxels, hasher: xxhash.xxh3_128 | None = None) -> str:
    """`hasher`, if given, has already seen the image."""
    arrays = [*([] if hasher else [voxels.image]), voxels.label, *stored(voxels.locations)]
    hasher = hasher or xxhash.xxh3_128()
    try:
        for array in arrays:
            for piece in array.layers() if isinstance(array, Bricks) else [array]:
                if isinstance(piece, np.ndarray):
                    hasher.update(piece.data)
    except DamagedBrick:
        raise BadEntry("a brick of its voxels fails its checksum") from None
    return hasher.hexdigest()


def plan_entry(path: str, record: Record, like: Entry | None = None) -> tuple[Entry, bytes]:
    """An entry that is yet to be written, and its header, which is padded to that of `like`."""
    seal = (int(time.time()) // 2 * 2 - 4) * 10**9  # in the past, and fit for any file system
    metadata = {
        "format": "segloader-cache",
        "version": str(VERSION),
        "header_checksum": _BLANK.decode(),
        "name": os.path.basename(path),
        "seal": str(seal),
        "record": json.dumps({**vars(record), "summary": record.summary.to_json()}),
    }
    fields: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, dtype, shape in _layout(record):
        offsets = [end, end := end + math.prod(shape) * dtype.itemsize]
        kind = f"{dtype.kind.upper()}{8 * dtype.itemsize}"
        fields[name] = {"dtype": kind, "shape": shape, "data_offsets": offsets}
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    text = text.ljust(like.start - 8 if like else 0)
    text = text.replace(_BLANK, xxhash.xxh3_128_hexdigest(text).encode(), 1)
    header = len(text).to_bytes(8, "little") + text
    return Entry(record, path, len(header) + end, seal, header[:_PREFIX], len(header)), header


def write_arrays(
    file: BinaryIO, record: Record, voxels: Voxels, write_image: Callable[[], object] | None = None
) -> None:
    """Write what follows the header, straight from the arrays and without the GIL."""
    for name, _, _ in _layout(record):
        if name == "image" and write_image:
            write_image()
        elif name == "locations":
            file.writelines(array.data for array in voxels.locations.values())
        else:
            file.write(named_arrays(voxels)[name].data)


def read_entry(path: str) -> Entry:
    """Read an entry's header; its voxels too only if the seal is broken."""
    with open(path, "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        lead = file.read(8)
        length = int.from_bytes(lead, "little")
        if not 0 < length <= min(status.st_size - 8, 100_000_000):
            raise BadEntry("it ends inside its header")
        text = file.read(length)
    try:
        fields = json.loads(text)
        metadata = fields.pop("__metadata__")
        version, checksum = int(metadata["version"]), metadata["header_checksum"].encode()
        if version != VERSION:
            raise OtherVersion(version)
        if xxhash.xxh3_128_hexdigest(text.replace(checksum, _BLANK, 1)).encode() != checksum:
            raise BadEntry("its header fails its checksum")
        if metadata["name"] != os.path.basename(path):
            raise BadEntry("it was made for another case")
        saved = json.loads(metadata["record"])
        record = Record(**{**saved, "summary": Summary.from_json(saved["summary"])})
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise BadEntry("its header is damaged") from None
    size = 8 + length + max((one["data_offsets"][1] for one in fields.values()), default=0)
    entry = Entry(record, path, size, int(metadata["seal"]), (lead + text)[:_PREFIX], 8 + length)
    if not entry.is_sealed(status):
        entry.map()
    return entry


def _layout(record: Record) -> _Layout:
    """The arrays in file order. With the widest type first, each is aligned without padding."""
    summary, size = record.summary, math.prod(record.summary.grid.shape)
    arrays: _Layout = []
    if counts := record.location_counts:
        arrays.append(("locations", location_type(size), (sum(counts),)))
    for name, dtype, shape in _volumes(summary):
        if words := record.brick_words.get(name):
            count = math.prod(brick_counts(shape, dtype)) + 1
            arrays.append((f"{name}_starts", np.dtype(np.int64), (count,)))
            arrays.append((f"{name}_words", np.dtype(np.int32), (words,)))
        else:
            arrays.append((name, dtype, shape))
    return sorted(arrays, key=lambda array: -array[1].itemsize)


def _volumes(summary: Summary) -> _Layout:
    shape, codes = summary.grid.shape, np.dtype("u2" if summary.label_is_indexed else "u1")
    both = [("image", summary.dtype, (summary.channels, *shape)), ("label", codes, shape)]
    return [] if summary.in_place else both[: 1 + bool(summary.label_values)]


def _locations(record: Record, arrays: dict[str, np.ndarray]) -> Mapping[int, np.ndarray]:
    values = record.summary.label_values
    if values and not record.location_counts:
        return Searched(arrays["label"], values)
    locations, offset = {}, 0
    for value, count in zip(values, record.location_counts, strict=True):
        locations[value] = arrays["locations"][offset : offset + count]
        offset += count
    return locations


class RunFile:
    """Entries that end with the run, one after another in a file that worker processes can map.

    On Linux the file has no name, so the system frees it even if the process is killed. Elsewhere
    it lies in a `Claim`. A copy in another process starts a file of its own.
    """

    def __init__(self, folder: Path) -> None:
        self.entries: dict[str, Entry] = {}
        self._folder, self._lock, self._pid = folder, threading.Lock(), 0

    def __reduce__(self) -> tuple[Any, ...]:
        return RunFile, (self._folder,)

    def add(self, planned: Entry, write: Callable[[BinaryIO], Entry]) -> Entry:
        with self._lock:
            if self._pid != os.getpid():
                self._path, self._end, self._pid = self._create(), 0, os.getpid()
            offset = self._end
            self._end += planned.size + -planned.size % mmap.ALLOCATIONGRANULARITY
        with open(self._path, "r+b") as file:
            file.seek(offset)
            entry = replace(write(file), path=self._path, offset=offset)
        self.entries[os.path.basename(planned.path)] = entry
        return entry

    def _create(self) -> str:
        if os.path.isdir(descriptors := f"/proc/{os.getpid()}/fd"):
            file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            weakref.finalize(self, file.close)
            return f"{descriptors}/{file.fileno()}"
        self._claim = Claim(self._folder)
        (path := self._claim.folder / "run").touch(0o600)
        return str(path)


def map_file(descriptor: int, size: int, offset: int = 0) -> np.ndarray:
    """Bytes of a file, which stay mapped for as long as any view of them lives.

    Before version 3.13, Python's own mmap holds a descriptor, and a process may have only 1,024.
    """
    if os.name != "posix":
        mapped = mmap.mmap(descriptor, size, access=mmap.ACCESS_READ, offset=offset)
        return np.frombuffer(mapped, np.uint8)
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, offset)
    if address == ctypes.c_void_p(-1).value:
        raise MemoryError(f"cannot map {size:,} bytes: {os.strerror(ctypes.get_errno())}")
    return np.asarray(_Pages(address, size))


class _Pages:
    def __init__(self, address: int, size: int) -> None:
        self._unmap, self._span = _libc.munmap, (address, size)
        data = address, True  # read-only
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": data}

    def __del__(self) -> None:
        self._unmap(*self._span)


if os.name == "posix":
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_void_p
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    _libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
