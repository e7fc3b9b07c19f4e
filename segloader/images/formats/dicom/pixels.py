"""Decoding a DICOM file's frames one at a time, and turning stored values into true ones."""

import struct
import zlib
from functools import partial
from itertools import pairwise

import imagecodecs
import numpy as np
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames
from pydicom.pixels import apply_color_lut, apply_modality_lut, convert_color_space
from pydicom.pixels.utils import expand_ybr422, get_j2k_parameters

from segloader.images.formats.dicom.files import FrameTags, items, text, value, whole
from segloader.images.formats.picture import jpeg_layout, whole_jpeg
from segloader.images.scan import DamageError, parsing

PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")

_DEFLATED_FRAMES = "1.2.840.10008.1.2.8.1"
_UNCOMPRESSED_FRAMES = "1.2.840.10008.1.2.1.98"
_LOSSY_JPEG = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
_WRONG_SIZE = "a compressed frame has the wrong size or depth"


class _UnknownCompressionError(DamageError):
    @property
    def cause(self) -> str:
        return f"is compressed in a way that is not read ({self}). Export it uncompressed."


def pixel_layout(header: Dataset) -> tuple[int, int, int]:
    """The rows, columns and samples of a frame, once its pixel type is seen to be possible."""
    bits = whole(header, "BitsAllocated")
    if bits not in (1, 8, 16, 32, 64) or not 0 < whole(header, "BitsStored", bits) <= bits:
        raise DamageError(f"it claims {text(header, 'BitsStored')} of {bits} bits a pixel")
    shape = whole(header, "Rows"), whole(header, "Columns"), whole(header, "SamplesPerPixel", 1)
    if shape[2] not in (1, 3) or whole(header, "PixelRepresentation", 0) not in (0, 1):
        raise DamageError("its pixel type is impossible")
    if min(shape) < 1:
        raise DamageError("it has no rows or no columns")
    return shape


class Pixels:
    """The frames of a file that was read whole. All at once, a SEG's can fill many gigabytes."""

    def __init__(self, header: Dataset) -> None:
        self.shape, self.count = pixel_layout(header), whole(header, "NumberOfFrames", 1) or 1
        self._header, self._bits = header, whole(header, "BitsAllocated")
        self._colours = text(header, "PhotometricInterpretation")
        self._syntax = uid.UID(text(header.file_meta, "TransferSyntaxUID"), 0)
        name = next((name for name in PIXELS if name in header), PIXELS[0])
        if not isinstance(data := value(header, name), bytes):
            raise DamageError
        kind = "ui"[whole(header, "PixelRepresentation", 0)] if name == PIXELS[0] else "f"
        with parsing():
            self._dtype = np.dtype(f"{kind}{-(-self._bits // 8)}")
        self._size = self.shape[0] * self.shape[1] * self.shape[2]
        self._data, self._packets = data, []
        if header[name].is_undefined_length:
            with parsing():
                self._packets = list(generate_frames(data, number_of_frames=self.count))
            if len(self._packets) != self.count:
                raise DamageError(f"it holds {len(self._packets):,} frames, not {self.count:,}")
            return
        if not header.original_encoding[1] and (self._bits > 8 or header[name].VR == "OW"):
            width = max(self._dtype.itemsize, 2)
            self._data = np.frombuffer(data, f"u{width}", len(data) // width).byteswap().tobytes()
        if self._colours == "YBR_FULL_422" and len(data) < self.count * self._size:
            with parsing():
                self._data = expand_ybr422(self._data, self._bits)
        self._stride = self._size * self._bits  # in bits
        expected, padded = -(-self.count * self._stride // 8), self.count * -(-self._stride // 8)
        if len(self._data) > expected + expected % 2 and len(self._data) - padded in (0, 1):
            self._stride += -self._stride % 8  # against the standard, each frame starts a byte
        elif not expected <= len(self._data) <= expected + 2:
            raise DamageError(f"it holds {len(self._data):,} bytes of pixels, not {expected:,}")

    def stored(self, index: int) -> np.ndarray:
        """A frame's stored values (y, x, samples), with colours as RGB."""
        with parsing():
            if self._packets:
                frame = self._decoded(self._packets[index])
            else:
                frame = self._plain(self._data, index * self._stride)
            if self._colours.startswith("YBR_FULL") and self._syntax not in _LOSSY_JPEG:
                frame = convert_color_space(frame, "YBR_FULL", "RGB")
        return frame

    def values(self, index: int, tags: FrameTags) -> np.ndarray:
        """A frame's true values: by its palette, table or rescaling, and with white highest."""
        frame, group = self.stored(index), "PixelValueTransformationSequence"
        if self._colours == "PALETTE COLOR":
            with parsing():
                colours = apply_color_lut(frame[..., 0], self._header)
            narrow = frame.itemsize < colours.itemsize  # 8-bit indices give 8-bit colours
            return (colours >> 8).astype(np.uint8) if narrow else colours
        bits = whole(self._header, "BitsStored", self._bits)
        holder = tags.holder(group, "ModalityLUTSequence")
        if tables := items(holder, "ModalityLUTSequence"):
            with parsing():
                frame = apply_modality_lut(frame.astype(np.int64), holder)
                bits = min(tables[0].LUTDescriptor[2], 8 * frame.itemsize)
        if self._colours == "MONOCHROME1" and frame.dtype.kind != "f":
            frame = ~frame & (2**bits - 1) if frame.dtype.kind == "u" else ~frame
        if tables:
            return frame
        slope = tags.number(group, "RescaleSlope", "DoseGridScaling", default=1.0)
        return _rescaled(frame, slope, tags.number(group, "RescaleIntercept"))

    def _plain(self, data: bytes, first_bit: int = 0) -> np.ndarray:
        start, skip = divmod(first_bit, 8)
        if self._bits == 1:
            packed = np.frombuffer(data, np.uint8, -(-(skip + self._size) // 8), start)
            return np.unpackbits(packed, bitorder="little")[skip:][: self._size].reshape(self.shape)
        flat = self._without_spare_bits(np.frombuffer(data, self._dtype, self._size, start))
        if self.shape[2] > 1 and whole(self._header, "PlanarConfiguration", 0):
            flat = flat.reshape(self.shape[2], -1).T
        return flat.reshape(self.shape)

    def _without_spare_bits(self, frame: np.ndarray) -> np.ndarray:
        """The bits round the stored ones may hold anything. A signed value is extended."""
        frame, width = frame.astype(self._dtype, copy=False), 8 * self._dtype.itemsize
        if self._dtype.kind == "f" or (bits := whole(self._header, "BitsStored", width)) == width:
            return frame
        top = whole(self._header, "HighBit", bits - 1) + 1
        return frame << (width - (top if bits <= top <= width else bits)) >> (width - bits)

    def _decoded(self, packet: bytes) -> np.ndarray:
        if self._syntax == _UNCOMPRESSED_FRAMES:
            return self._plain(packet)
        if self._syntax == _DEFLATED_FRAMES:
            return self._plain(zlib.decompressobj(-15).decompress(packet, 8 * self._size))
        if self._syntax == uid.RLELossless:
            return self._run_lengths(packet)
        if self._syntax in uid.JPEG2000TransferSyntaxes:
            return self._jpeg_2000(packet)
        if self._syntax not in (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes):
            raise _UnknownCompressionError(self._syntax.name)
        _, depth, *shape = jpeg_layout(packet)
        if tuple(shape) != self.shape or depth > max(self._bits, 8):
            raise DamageError(_WRONG_SIZE)
        if self._syntax in uid.JPEGLSTransferSyntaxes:
            frame = imagecodecs.jpegls_decode(packet)
            if frame.shape == (3, *self.shape[:2]) != self.shape:  # a plane for each colour
                frame = np.moveaxis(frame, 0, -1)
        else:
            # DICOM's header says whether the colours were transformed, unless JPEG's own does.
            is_marked = packet[4:10] in (b"\0\x10JFIF", b"\0\x0eAdob")
            is_rgb = self._colours == "RGB" and not is_marked
            as_stored = is_rgb or self._syntax not in _LOSSY_JPEG
            space = "RGB" if as_stored and self.shape[2] == 3 else None
            decode = partial(imagecodecs.jpeg8_decode, colorspace=space, outcolorspace=space)
            frame = whole_jpeg(packet, decode)
        return self._without_spare_bits(frame.reshape(self.shape))

    def _jpeg_2000(self, packet: bytes) -> np.ndarray:
        size_marker = packet.index(b"\xffO\xffQ")
        right, bottom, left, top = struct.unpack_from(">4I", packet, size_marker + 8)
        if (bottom - top, right - left) != self.shape[:2]:
            raise DamageError(_WRONG_SIZE)
        frame = imagecodecs.jpeg2k_decode(packet).reshape(self.shape)
        if frame.dtype.kind == "u" and self._dtype.kind == "i":  # signed, but coded as unsigned
            spare = 8 * frame.itemsize - int(get_j2k_parameters(packet).get("precision", 16))
            frame = frame.view(f"i{frame.itemsize}") << spare >> spare
        return frame

    def _run_lengths(self, packet: bytes) -> np.ndarray:
        """Each byte of a pixel, the highest first, has a PackBits stream of its own."""
        count, *starts = struct.unpack("<16I", packet[:64])
        if count != self.shape[2] * self._dtype.itemsize:
            raise DamageError("a compressed frame does not fit its pixel type")
        bounds, size = pairwise([*starts[:count], len(packet)]), self.shape[0] * self.shape[1]
        streams = [bytes(imagecodecs.packbits_decode(packet[a:b])) for a, b in bounds]
        if self._bits == 1 and len(streams[0]) < size:  # eight pixels to a byte, and not one
            return self._plain(streams[0])
        planes = np.stack([np.frombuffer(stream, np.uint8, size) for stream in streams], -1)
        frame = planes.view(self._dtype.newbyteorder(">")).reshape(self.shape)
        return self._without_spare_bits(frame)


def _rescaled(stored: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    if slope == 0:
        raise DamageError("its rescale slope is 0")
    if (slope, intercept) == (1, 0):
        return stored
    fits = abs(slope) * 256.0**stored.itemsize + abs(intercept) < 2**31
    if stored.dtype.kind != "f" and slope.is_integer() and intercept.is_integer() and fits:
        return stored.astype(np.int32) * int(slope) + int(intercept)
    return stored.astype(np.float64) * slope + intercept
