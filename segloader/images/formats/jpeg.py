"""Checking that a JPEG stream holds all its pixels, whether in a file, a TIFF or DICOM.

Where the data runs out, libjpeg fills the rest with grey, and neither Pillow nor imagecodecs
reports it. So the stream is decoded a second time, with filler after each run of data. A whole
stream never reaches the filler, and gives the same pixels.
"""

import itertools
import re
import struct
from collections.abc import Callable

import numpy as np

from segloader.images.scan import DamageError

_MARKER = re.compile(rb"(?<!\xff)\xff++[^\0]")
_FILLER = bytes(range(0x21, 0xE1, 3))
_RESTARTS, _SCAN, _END = range(0xD0, 0xD8), 0xDA, 0xD9
_HUFFMAN, _PROGRESSIVE = range(0xC0, 0xC4), 0xC2
_FRAMES = (*_HUFFMAN, 0xC9, 0xCA, 0xCB, 0xF7)  # then arithmetic coding, and JPEG-LS
_SHORT = "its JPEG data is too short for the pixels that its header claims"


def layout(data: bytes) -> tuple[int, ...]:
    """The frame marker, bits, rows, columns and samples that a JPEG or JPEG-LS stream declares."""
    at = 2
    while (found := _MARKER.search(data, at)) and (at := found.end()) + 8 <= len(data):
        length, *rest = struct.unpack_from(">HBHHB", data, at)
        if data[at - 1] in _FRAMES:
            return data[at - 1], *rest
        at += length
    raise DamageError("its JPEG data has no header")


def decoded_whole(data: bytes, decode: Callable[[bytes], np.ndarray]) -> np.ndarray:
    """The pixels that `decode` gives, if the data holds every one of them."""
    kind, _, rows, columns, samples = layout(data)
    if kind not in _HUFFMAN:  # arithmetic coding may end early, and JPEG-LS checks itself
        return decode(data)
    if rows * columns > 64 * 8 * len(data):  # a block of 64 pixels takes at least a bit
        raise DamageError(_SHORT)
    filled = _with_filler(data, samples, progressive=kind == _PROGRESSIVE)
    pixels = decode(data)
    if not np.array_equal(pixels, decode(filled)):
        raise DamageError(_SHORT)
    return pixels


def _with_filler(data: bytes, samples: int, *, progressive: bool) -> bytes:
    """The stream with filler wherever a decoder could run out. No scan or restart may be lost."""
    parts, done, at = [], 0, 2
    complete: set[tuple[int, int]] = set()  # the components' coefficients that have all their bits
    while (found := _MARKER.search(data, at)) and (marker := found[0][-1]) != _END:
        at = found.end() + int.from_bytes(data[found.end() : found.end() + 2])
        if marker != _SCAN or len(header := data[found.end() + 3 : at]) < 5:
            continue
        first, last, shift = header[-3:] if progressive else (0, 63, 0)
        if not shift & 15:
            complete.update(itertools.product(header[:-3:2], range(first, last + 1)))
        for restart in itertools.cycle(_RESTARTS):
            found = _MARKER.search(data, at)
            # A download that broke off may leave zeros in place of the rest.
            end = found.start() if found else len(data.rstrip(b"\0\xff"))
            parts += [data[done:end], _FILLER]
            done = at = end
            if not found or found[0][-1] not in _RESTARTS:
                parts += [bytes([0xFF, restart]), _FILLER]
                break
            if found[0][-1] != restart:
                raise DamageError(_SHORT)
            at = found.end()
    if len(complete) < 64 * samples:
        raise DamageError(_SHORT)
    return b"".join([*parts, data[done:]])
