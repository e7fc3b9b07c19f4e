"""Reading a block of voxels, raw or compressed, and verifying it on the way."""

import bz2
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from isal import igzip, igzip_lib

from segloader.errors import DataError
from segloader.images.scan import DamageError, Source

GZIP = b"\x1f\x8b"
_PIECE = 1 << 18  # read at a time, so that the checks find it still in the CPU's cache
_SURPLUS = 64 << 20  # bytes that may be unpacked before or after the voxels, or as many as they are
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": partial(igzip_lib.IgzipDecompressor, igzip_lib.DECOMP_GZIP),
    "zlib": partial(igzip_lib.IgzipDecompressor, igzip_lib.DECOMP_ZLIB),
    "deflate": partial(igzip_lib.IgzipDecompressor, igzip_lib.DECOMP_DEFLATE),
    "bzip2": bz2.BZ2Decompressor,
}


class Unpacked:
    """The compressed data from byte `start` of a file on, read forwards.

    Unlike the libraries' file objects, it gives all that there is of data that was cut short.
    """

    def __init__(self, file: BinaryIO, start: int, encoding: str) -> None:
        self._file, self._encoding, self._codec = file, encoding, _DECOMPRESSORS[encoding]()
        file.seek(start)

    @property
    def is_whole(self) -> bool:
        """Whether the data's end has been reached, and has passed its checksum."""
        return self._codec.eof

    def read(self, size: int) -> bytes:
        """At most `size` bytes, and none only at the end."""
        while size:
            data, is_hungry = b"", not self._codec.eof and self._codec.needs_input
            if is_hungry:
                data = self._file.read(_PIECE)
            elif self._codec.eof:
                if self._encoding not in ("gzip", "bzip2") or not (data := self._next_member()):
                    break
                self._codec = _DECOMPRESSORS[self._encoding]()
            try:
                chunk = self._codec.decompress(data, min(size, _PIECE))
            except (OSError, igzip_lib.IsalError) as error:  # type: ignore[misc]
                raise DamageError(f"its compressed data or checksum is wrong: {error}") from None
            if chunk or (is_hungry and not data):
                return chunk
        return b""

    def _next_member(self) -> bytes:
        data = self._codec.unused_data.lstrip(b"\0")
        while not data and (more := self._file.read(_PIECE)):
            data = more.lstrip(b"\0")
        return data

    def readinto(self, buffer: memoryview) -> int:
        chunk = self.read(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)

    def skip(self, most: int) -> int:
        """Pass over up to `most` bytes, and return how many there were."""
        done = 0
        while chunk := self.read(most - done):
            done += len(chunk)
        return done


def gzipping(file: BinaryIO) -> Any:
    """A file object that compresses into `file` quickly, and gives the same bytes each time."""
    return igzip.IGzipFile("", "wb", 1, file, mtime=0)


def encoding_of(path: Path) -> str:
    """Whether a whole file is "gzip" or "raw". DICOM's first 128 bytes may be anything."""
    with path.open("rb") as file:
        head = file.read(132)
    return "gzip" if head.startswith(GZIP + b"\x08") and head[128:] != b"DICM" else "raw"


def head_of(path: Path, size: int) -> bytes:
    """A file's first `size` bytes, from inside it if it is gzipped; fewer if it ends before."""
    with path.open("rb") as file:
        stream, head = Unpacked(file, 0, "gzip") if encoding_of(path) == "gzip" else file, b""
        while more := stream.read(size - len(head)):
            head += more
    return head


def read_voxels(
    source: Source,
    path: Path,
    count: int,
    dtype: np.dtype,
    *,
    start: int = 0,
    skip: int = 0,
    encoding: str = "raw",
    footer: bool = False,
    sink: Callable[[np.ndarray], None] | None = None,
    piece: int = _PIECE,
) -> np.ndarray:
    """Read `count` voxels, as a flat array in native byte order.

    The data starts at byte `start` of the file, and the voxels `skip` bytes into the decoded
    data; at its end if `skip` is -1. Without `footer`, only padding may follow them.

    With `sink`, compressed voxels are not kept: it gets each `piece` bytes in turn, as stored
    and before the checksum is known.
    """
    need, is_raw = count * dtype.itemsize, encoding == "raw"
    surplus = max(_SURPLUS, need)

    def error(cause: str, way_out: str = "Copy the file again") -> DataError:
        subject = "" if path == source.path else f"keeps its voxels in {path}, which "
        return source.error(f"{subject}{cause}. {way_out}.")

    def short(have: int) -> DataError:
        return error(f"ends after {max(have, 0) * 100 // need}% of its voxels")

    def check_surplus(length: int) -> None:
        if length > surplus:
            cause = f"unpacks to over {surplus >> 20:,} MiB more than its voxels take, the limit"
            raise error(cause, "Check the size and voxel type in its header, or export it again")

    with open(path, "rb") as file, source.naming_damage():
        held = os.fstat(file.fileno()).st_size - start
        if not is_raw:
            source.check_size(count)
            check_surplus(skip)
            if skip >= 0 and _is_plausible(file, encoding, skip + need, held):
                held = skip + need
            else:  # find out first, with no memory taken
                held = Unpacked(file, start, encoding).skip(max(skip, 0) + need + surplus + 1)
                check_surplus(held - max(skip, 0) - need)
        skip = max(held - need, 0) if skip < 0 else skip
        if held < skip + need:
            raise short(held - skip)
        source.check_size(count)
        stream: Any = file if is_raw else Unpacked(file, start, encoding)
        file.seek(start + skip) if is_raw else stream.skip(skip)
        data = np.empty(piece, np.uint8) if sink else source.allocate(need)
        finite = dtype == np.float32 and not sink
        for first in range(0, need, piece):
            part, filled = data[0 if sink else first :][: min(piece, need - first)], 0
            while filled < part.size:
                if not (got := stream.readinto(part[filled:].data)):
                    raise short(first + filled)
                filled += got
            finite = finite and bool(np.isfinite(part.view(dtype)).all())
            if sink:
                sink(part.view(dtype))
        extra = held - skip - need
        if not is_raw:
            check_surplus(extra := stream.skip(surplus + 1))
            if not stream.is_whole:
                raise error("ends before its checksum: it is truncated or damaged")
    if extra and not footer:
        if is_raw and _has_windows_line_ends(data, extra):
            cause = "was copied as text, which put a carriage return before every line feed"
            raise error(cause, "Copy it again in binary mode; in Git, mark it as binary")
        is_padding = skip and extra < 4096 and (skip + need + extra) % 512 == 0  # to a whole block
        if extra > 2 and not is_padding:  # more than a line end
            raise error(
                f"holds {extra:,} bytes more than its header describes",
                "If the size and voxel type there are right, pass reader=SimpleITK.ReadImage",
            )
    voxels = data.view(dtype)
    if not dtype.isnative:
        voxels = voxels.byteswap(inplace=True).view(dtype.newbyteorder("="))
    source.finite = voxels if finite else None
    return voxels


def _is_plausible(file: BinaryIO, encoding: str, length: int, held: int) -> bool:
    """Whether there is good reason to think that `held` bytes of data decode to `length`."""
    if encoding != "gzip" or held < 4:
        return length <= max(16 * held, 16 << 20)
    file.seek(-4, os.SEEK_END)
    stated = int.from_bytes(file.read(4), "little")
    return (stated - length) % 2**32 < 1 << 16 and length <= 1032 * held  # deflate's best ratio


def _has_windows_line_ends(data: np.ndarray, extra: int) -> bool:
    """Whether every line feed follows a carriage return, in a file that grew by as many bytes."""
    before = data[:-1][data[1:] == 10]
    return 0 < before.size <= extra and bool((before == 13).all())


def rescaled(source: Source, voxels: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    """Flat stored values as true ones, a part at a time to spare memory."""
    if (slope, intercept) == (1, 0):
        return voxels
    source.finite = None
    scaled = np.empty(voxels.shape, np.float64 if source.is_label else np.float32)
    for start in range(0, voxels.size, 1 << 16):
        part = slice(start, start + (1 << 16))
        scaled[part] = voxels[part].astype(np.float64) * slope + intercept
    return scaled
