"""Compressed data as a stream that is read forwards."""

import bz2
import io
import os
from typing import Any, BinaryIO

from isal import igzip, isal_zlib

_CHUNK = 1 << 20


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
