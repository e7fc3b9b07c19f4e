"""Reading a block of voxels, raw or compressed, and verifying it on the way."""

import bz2
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from isal import igzip, isal_zlib

from segloader.errors import DataError
from segloader.images.scan import Source

GZIP = b"\x1f\x8b"
_CHUNK = 1 << 20
_PIECE = 1 << 18  # read at a time, so that the checks find it still in the CPU's cache
_BEST_RATIO = {"gzip": 1032, "zlib": 1032}  # what deflate cannot exceed
_SURPLUS = 64 << 20


def _surplus_limit(need: int) -> int:
    """The most bytes that are unpacked before or after `need` bytes of voxels."""
    return max(_SURPLUS, need)


def _overlong(source: Source, need: int, subject: str = "") -> DataError:
    return source.error(
        f"{subject}unpacks to over {_surplus_limit(need) >> 20:,} MiB more than its voxels take, "
        "which is the limit. Check the size and voxel type in its header, or export it again."
    )


def read_voxels(
    source: Source,
    path: Path,
    count: int,
    dtype: np.dtype,
    *,
    start: int = 0,
    skip: int = 0,
    encoding: str = "raw",
    exact: bool = True,
    footer: bool = False,
    sink: Callable[[np.ndarray], None] | None = None,
    piece: int = _PIECE,
) -> np.ndarray:
    """Read `count` voxels, as a flat array in native byte order.

    The data starts at byte `start` of the file, and the voxels `skip` bytes into the decoded
    data; at its end if `skip` is -1. Data after the voxels is refused; with `exact`, even padding.
    With `footer`, it is expected.

    With `sink`, compressed voxels are not kept: it gets each `piece` bytes in turn, as stored
    and before the checksum is known.
    """
    need = count * dtype.itemsize
    subject = "" if path == source.path else f"keeps its voxels in {path}, which "

    def short(have: int) -> DataError:
        share = max(have - max(skip, 0), 0) * 100 // need
        return source.error(f"{subject}ends after {share}% of its voxels. Copy the file again.")

    def measure(stream: Any, expected: int) -> tuple[int, bool]:
        length, whole = _measure(stream, expected + _surplus_limit(need))
        if length > expected + _surplus_limit(need):
            raise _overlong(source, need, subject)
        return length, whole

    def measure_all() -> tuple[int, bool]:
        return measure(decoded(file, start, encoding, to_the_byte=True), max(skip, 0) + need)

    with open(path, "rb") as file:
        held = os.fstat(file.fileno()).st_size - start
        try:
            if encoding != "raw":
                if need > held * _BEST_RATIO.get(encoding, need):
                    raise source.error(
                        f"{subject}is too short for the {count:,} voxels that its header "
                        "claims. Copy the file again."
                    )
                source.check_size(count)
                if skip > _surplus_limit(need):
                    raise _overlong(source, need, subject)
                if skip >= 0 and _is_plausible(file, encoding, skip + need, held):
                    held = skip + need
                else:  # find out first, with no memory taken
                    held, whole = measure_all()
                    if not whole and held >= max(skip, 0) + need:
                        raise EOFError
            if held < max(skip, 0) + need:
                raise short(held)
            source.check_size(count)
            stream = decoded(file, start, encoding)
            stream.seek(held - need if skip < 0 else skip, os.SEEK_CUR)
            data = np.empty(piece, np.uint8) if sink else source.allocate(need)
            finite = dtype == np.float32 and not sink
            for first in range(0, need, piece):
                part, filled = data[0 if sink else first :][: min(piece, need - first)], 0
                while filled < part.size:
                    if not (got := stream.readinto(part[filled:].data)):
                        raise short(max(skip, 0) + first + filled)
                    filled += got
                finite = finite and bool(np.isfinite(part.view(dtype)).all())
                if sink:
                    sink(part.view(dtype))
            extra = held - skip - need if skip >= 0 else 0
            if encoding != "raw":
                extra, whole = measure(stream, 0)  # the checksum is at the very end
                if not whole:
                    raise EOFError
        except EOFError:
            have = measure_all()[0]
            if have < max(skip, 0) + need:
                raise short(have) from None
            raise source.error(
                f"{subject}ends before its checksum: it is truncated or damaged. "
                "Copy the file again."
            ) from None
        except (OSError, isal_zlib.error) as error:  # type: ignore[misc]
            if getattr(error, "errno", None):
                raise
            raise source.error(
                f"{subject}is damaged: its compressed data or checksum is wrong ({error}). "
                "Copy the file again."
            ) from None
    extra = 0 if footer else extra
    if extra and encoding == "raw" and _has_windows_line_ends(data, extra):
        raise source.error(
            f"{subject}was copied as text, which put a carriage return before every line feed "
            "among its voxels. Copy it again in binary mode; in Git, mark it as binary."
        )
    is_padding = extra < 4096 and (skip + need + extra) % 512 == 0  # up to a whole block
    if extra > 2 and (exact or not is_padding):  # more than a line end
        raise source.error(
            f"{subject}holds {extra:,} bytes more than its header describes, so the size or voxel "
            "type there may be wrong. If they are right, pass reader=SimpleITK.ReadImage."
        )
    voxels = data.view(dtype)
    if not dtype.isnative:
        voxels = voxels.byteswap(inplace=True).view(dtype.newbyteorder("="))
    source.finite = voxels if finite else None
    return voxels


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


def unpacks_to(path: Path, start: int, encoding: str, size: int) -> bool:
    """Whether the compressed data from byte `start` on is whole, and gives `size` bytes."""
    with open(path, "rb") as file:
        try:
            return _measure(decoded(file, start, encoding, to_the_byte=True), size) == (size, True)
        except isal_zlib.error:  # type: ignore[misc]
            return False


def _has_windows_line_ends(data: np.ndarray, extra: int) -> bool:
    """Whether every line feed follows a carriage return, in a file that grew by as many bytes."""
    count = 0
    for start in range(0, data.size - 1, _CHUNK):
        part = data[start : start + _CHUNK + 1]
        before = part[:-1][part[1:] == 10]
        if (before != 13).any():
            return False
        count += before.size
    return 0 < count <= extra


def _is_plausible(file: BinaryIO, encoding: str, length: int, held: int) -> bool:
    """Whether there is good reason to think that the data decodes to `length` bytes."""
    if encoding != "gzip":
        return length <= max(16 * held, 16 * _CHUNK)
    file.seek(-4, os.SEEK_END)
    return (int.from_bytes(file.read(4), "little") - length) % 2**32 < 1 << 16  # room for a footer


def _measure(stream: Any, most: int) -> tuple[int, bool]:
    """The bytes left in a stream, counted to just past `most`, and whether nothing was amiss."""
    length = 0
    try:
        while length <= most and (chunk := stream.read1(_CHUNK)):
            length += len(chunk)
    except EOFError:
        return length, False
    return length, True


def decoded(file: BinaryIO, start: int, encoding: str, *, to_the_byte: bool = False) -> Any:
    """The data from byte `start` on, where `encoding` is "raw", "gzip", "zlib" or "bzip2".

    isal's gzip reader is the faster, but drops what it has inflated if the file ends early.
    `to_the_byte` asks for one that does not.
    """
    file.seek(start)
    if encoding == "gzip":
        return _Inflated(file, gzip=True) if to_the_byte else _fast_gzip(file)
    if encoding == "bzip2":
        return bz2.BZ2File(file)
    return _Inflated(file, gzip=False) if encoding == "zlib" else file


def _fast_gzip(file: BinaryIO) -> Any:
    """IGzipFile's inner reader inflates straight into an array, where IGzipFile would copy.

    Its name is private to isal, so the public class stands in if it goes or changes.
    """
    try:
        return io.BufferedReader(isal_zlib._GzipReader(file, _CHUNK // 4))
    except (AttributeError, TypeError):
        return igzip.IGzipFile(fileobj=file, mode="rb")


class _Inflated(io.BufferedIOBase):
    """A zlib stream, or a series of gzip members, as a file that is read forwards."""

    def __init__(self, file: BinaryIO, *, gzip: bool) -> None:
        self._file, self._gzip = file, gzip
        self._inflater = isal_zlib.decompressobj(31 if gzip else 15)

    def read1(self, size: int = _CHUNK, /) -> bytes:
        while size:
            if not self._inflater.eof:
                data = self._inflater.unconsumed_tail or self._file.read(_CHUNK // 4)
            elif self._gzip and (data := self._next_member()):
                self._inflater = isal_zlib.decompressobj(31)
            else:
                break
            if chunk := self._inflater.decompress(data, min(size, _CHUNK)):
                return chunk
            if not data and not self._inflater.eof:
                raise EOFError
        return b""

    def _next_member(self) -> bytes:
        data = self._inflater.unused_data.lstrip(b"\0")
        while not data and (more := self._file.read(_CHUNK // 4)):
            data = more.lstrip(b"\0")
        return data

    def readinto(self, buffer: Any, /) -> int:
        chunk = self.read1(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)

    def seek(self, offset: int, whence: int = os.SEEK_CUR, /) -> int:
        while chunk := self.read1(offset):
            offset -= len(chunk)
        return 0
