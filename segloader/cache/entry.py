"""One cache entry: a safetensors file whose metadata describes the case."""

import contextlib
import ctypes
import json
import math
import mmap
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import xxhash

from segloader._core.files import drafted_privately
from segloader.decoding.labels.locations import Searched, location_type, stored
from segloader.decoding.statistics import Summary, Voxels
from segloader.errors import DataError

FORMAT = "segloader-cache"
VERSION = 3  # it is part of every key, so only `cache verify` reads earlier ones
_TYPES = {
    "uint8": "U8",
    "uint16": "U16",
    "uint32": "U32",
    "int16": "I16",
    "int64": "I64",
    "float32": "F32",
}
_BYTE, _WORD = np.dtype(np.uint8), np.dtype(np.uint16)
_BLANK = "0" * 32
_PREFIX = 128  # bytes at the start, which include the header's checksum


class BadEntry(Exception):
    """The file is not a whole, unchanged entry."""


class NewerEntry(DataError):
    """The file is in a later format than this version knows."""


@dataclass(frozen=True)
class Record:
    """What a decode found. `checksum` covers all arrays. For `generation`, see `Rerun`.

    `location_counts` has one for each label value, or none if the label is searched instead.
    """

    summary: Summary
    doubts: list[str]
    companions: dict[str, str]
    decode_seconds: float
    location_counts: list[int]
    checksum: str
    generation: str = ""


@dataclass(frozen=True, slots=True)
class Entry:
    """A record, and the file in which its arrays lie."""

    record: Record
    path: str
    size: int
    seal: int
    prefix: bytes
    start: int
    version: int

    def is_sealed(self, status: os.stat_result) -> bool:
        return status.st_size == self.size and status.st_mtime_ns == self.seal

    def touch(self) -> None:
        """Seal the file, and mark it as just used."""
        with contextlib.suppress(OSError):
            os.utime(self.path, ns=(time.time_ns(), self.seal))

    def map(self, *, copy: bool = False) -> Voxels:
        """The arrays, if the file is still this very entry. With `copy` they are read at once."""
        descriptor = open_to_read(self.path)
        try:
            status = os.fstat(descriptor)
            if status.st_size != self.size:
                raise BadEntry(f"it has {status.st_size:,} bytes, not {self.size:,}")
            head = os.read(descriptor, self.size if copy else _PREFIX)  # a map would keep the GIL
            data = head if copy else map_file(descriptor, self.size)
        finally:
            os.close(descriptor)
        if len(data) != self.size or head[:_PREFIX] != self.prefix:
            raise BadEntry("it was replaced")
        arrays, offset = {}, self.start
        for name, dtype, shape in _layout(self.record, self.version):
            arrays[name] = array = np.ndarray(shape, dtype, data, offset)
            offset += array.nbytes
        voxels = Voxels(arrays["image"], arrays.get("label"), _locations(self.record, arrays))
        if not self.is_sealed(status):  # copied, or written to
            self.verify(voxels)
            self.touch()
        return voxels

    def verify(self, voxels: Voxels) -> None:
        if checksum_of(voxels) != self.record.checksum:
            raise BadEntry("its voxels fail their checksum")


def location_counts(voxels: Voxels) -> list[int]:
    return list(map(len, stored(voxels.locations)))


def checksum_of(voxels: Voxels, hasher: xxhash.xxh3_128 | None = None) -> str:
    """`hasher`, if given, has already seen the image."""
    hasher = hasher or xxhash.xxh3_128(voxels.image.data)
    if voxels.label is not None:
        for array in (voxels.label, *stored(voxels.locations)):
            hasher.update(array.data)
    return hasher.hexdigest()


def plan_entry(path: str, record: Record, like: Entry | None = None) -> tuple[Entry, bytes]:
    """The entry that `write_entry` will make, and its header, with the seal and size of `like`."""
    seal = (int(time.time()) // 2 * 2 - 4) * 10**9  # in the past, and fit for any file system
    seal = like.seal if like else seal
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "header_checksum": _BLANK,
        "name": os.path.basename(path),
        "seal": str(seal),
        "record": json.dumps({**vars(record), "summary": record.summary.to_json()}),
    }
    fields: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, dtype, shape in _layout(record, VERSION):
        offsets = [end, end := end + math.prod(shape) * dtype.itemsize]
        fields[name] = {"dtype": _TYPES[dtype.name], "shape": shape, "data_offsets": offsets}
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    text = text.ljust(like.start - 8 if like else 0)
    text = text.replace(_BLANK.encode(), xxhash.xxh3_128_hexdigest(text).encode(), 1)
    header = len(text).to_bytes(8, "little") + text
    start = len(header)
    return Entry(record, path, start + end, seal, header[:_PREFIX], start, VERSION), header


def write_entry(
    entry: Entry, header: bytes, voxels: Voxels, before_renaming: Callable[[], None]
) -> None:
    """Write straight from the arrays, without the GIL."""
    with drafted(entry) as file:
        file.write(header)
        write_arrays(file, entry, voxels, lambda: file.write(voxels.image.data))
        file.flush()
        before_renaming()


def write_arrays(
    file: BinaryIO, entry: Entry, voxels: Voxels, write_image: Callable[[], object]
) -> None:
    for name, _, _ in _layout(entry.record, entry.version):
        if name == "image":
            write_image()
        elif name == "locations":
            file.writelines(array.data for array in voxels.locations.values())
        elif voxels.label is not None:
            file.write(voxels.label.data)


def drafted(entry: Entry) -> contextlib.AbstractContextManager[BinaryIO]:
    """A file under another name, which is sealed and renamed if all goes well."""
    return drafted_privately(entry.path, entry.seal)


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
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise BadEntry("its header is damaged") from None
    if metadata.get("format") == FORMAT and version > VERSION:
        raise NewerEntry(
            f"{path} is a cache entry of format {version}, and this segloader reads format "
            f"{VERSION}. Upgrade segloader, or run `segloader cache clear`."
        )
    if xxhash.xxh3_128_hexdigest(text.replace(checksum, _BLANK.encode(), 1)).encode() != checksum:
        raise BadEntry("its header fails its checksum")
    if version < 1 or metadata["name"] != os.path.basename(path):
        raise BadEntry("it was made for another case or version")
    try:
        saved = json.loads(metadata["record"])
        record = Record(**{**saved, "summary": Summary.from_json(saved["summary"])})
    except (ValueError, KeyError, TypeError):
        raise BadEntry("its header does not describe a case") from None
    size = 8 + length + max(tensor["data_offsets"][1] for tensor in fields.values())
    prefix = (lead + text)[:_PREFIX]
    entry = Entry(record, path, size, int(metadata["seal"]), prefix, 8 + length, version)
    if not entry.is_sealed(status):
        entry.map()
    return entry


def _layout(record: Record, version: int) -> list[tuple[str, np.dtype, tuple[int, ...]]]:
    """The arrays in file order. With the widest type first, each is aligned without padding."""
    summary, shape = record.summary, record.summary.grid.shape
    arrays: list[tuple[str, np.dtype, tuple[int, ...]]] = []
    if record.location_counts:
        dtype = location_type(math.prod(shape)) if version >= 3 else np.dtype(np.int64)
        arrays.append(("locations", dtype, (sum(record.location_counts),)))
    arrays.append(("image", summary.dtype, (summary.channels, *shape)))
    if summary.label_values:
        arrays.append(("label", _WORD if summary.label_is_indexed else _BYTE, shape))
    return sorted(arrays, key=lambda array: -array[1].itemsize)


def _locations(record: Record, arrays: dict[str, np.ndarray]) -> Mapping[int, np.ndarray]:
    values = record.summary.label_values
    if values and not record.location_counts:
        return Searched(arrays["label"], values)
    locations, offset = {}, 0
    for value, count in zip(values, record.location_counts, strict=True):
        locations[value] = arrays["locations"][offset : offset + count]
        offset += count
    return locations


_libc: Any = None
if os.name == "posix":
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_void_p
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    _libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

_FAILED = ctypes.c_void_p(-1).value
_READ = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_UNNOTED = getattr(os, "O_NOATIME", 0)


def open_to_read(path: str) -> int:
    """A descriptor. A new access time would cost a write, and look like a change to `Watch`."""
    try:
        return os.open(path, _READ | _UNNOTED)
    except PermissionError:  # only its owner may ask for that
        return os.open(path, _READ)


def map_file(descriptor: int, size: int) -> np.ndarray:
    """The file's bytes. They stay mapped for as long as any view of them lives.

    Python's own mmap keeps a descriptor open, before version 3.13 without choice.
    """
    if _libc is None:
        return np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ), np.uint8)
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == _FAILED:
        raise MemoryError(f"cannot map {size:,} bytes: {os.strerror(ctypes.get_errno())}")
    return np.asarray(_Pages(address, size))


class _Pages:
    def __init__(self, address: int, size: int) -> None:
        self._unmap, self._span = _libc.munmap, (address, size)
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, True),
        }

    def __del__(self) -> None:
        self._unmap(*self._span)
