"""The frames of a SEG, decoded one at a time."""

import struct
import tempfile
import zlib
from pathlib import Path

import numpy as np
from PIL import Image
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate, generate_frames

from segloader.images.formats.dicom.files import DamageError, parsing
from segloader.images.formats.dicom.label_header import damage_in, text, whole
from segloader.images.scan import Source

_DEFLATED_FRAMES = "1.2.840.10008.1.2.8.1"
_UNCOMPRESSED_FRAMES = "1.2.840.10008.1.2.1.98"
_JPEG_FRAMES = (0xC0, 0xC1, 0xC2, 0xC3, 0xF7)  # the markers of a picture's layout


def _jpeg_layout(packet: bytes) -> tuple[int, ...]:
    """The bits, rows, columns and samples that a JPEG or JPEG-LS stream declares."""
    at = 2
    while at + 10 <= len(packet) and packet[at] == 0xFF:
        marker, length, *layout = struct.unpack_from(">xBHBHHB", packet, at)
        if marker in _JPEG_FRAMES:
            return tuple(layout)
        at += 2 + length
    raise DamageError("a compressed frame has no header")


class Pixels:
    def __init__(self, source: Source, header: Dataset) -> None:
        self._source = source
        self.count = whole(header, "NumberOfFrames", 1)
        self.shape = whole(header, "Rows"), whole(header, "Columns")
        self._size, self._bits = self.shape[0] * self.shape[1], whole(header, "BitsAllocated")
        if self._bits not in (1, 8, 16) or whole(header, "SamplesPerPixel", 1) != 1:
            raise DamageError("its pixel type is impossible")
        if self.count < 1 or not self._size:
            raise DamageError("it has no frames, rows or columns")
        source.check_size(self._size)
        with parsing():  # not `value`, to which bytes that look like spaces are no value
            data = header.get("PixelData")
        if not isinstance(data, bytes):
            raise DamageError
        self._data, self._syntax = data, uid.UID(text(header.file_meta, "TransferSyntaxUID"))
        self._packets: list[bytes] = []
        self._stride = self._size * self._bits  # in bits
        if header["PixelData"].is_undefined_length:
            with parsing():
                self._packets = list(generate_frames(data, number_of_frames=self.count))
            if len(self._packets) != self.count:
                raise DamageError(f"it holds {len(self._packets)} frames, not {self.count}")
            return
        expected, padded = -(-self.count * self._stride // 8), self.count * -(-self._stride // 8)
        if len(self._data) > expected + expected % 2 and len(self._data) - padded in (0, 1):
            self._stride += -self._stride % 8  # against the standard, each frame starts a byte
        elif not expected <= len(self._data) <= expected + 2:
            raise DamageError(f"it holds {len(self._data):,} bytes of pixels, not {expected:,}")
        if self._syntax == uid.ExplicitVRBigEndian and header["PixelData"].VR == "OW":
            self._data = np.frombuffer(data, np.uint16, len(data) // 2).byteswap().tobytes()

    def frame(self, index: int) -> np.ndarray:
        if not self._packets:
            return self._plain(self._data, index * self._stride)
        with damage_in(self._source):
            return self._decoded(self._packets[index])

    def _plain(self, data: bytes, first_bit: int = 0) -> np.ndarray:
        start, skip = divmod(first_bit, 8)
        if 8 * len(data) < first_bit + self._size * self._bits:
            raise DamageError("a frame has too few pixels")
        if self._bits > 1:
            return np.frombuffer(data, f"<u{self._bits // 8}", self._size, start).reshape(
                self.shape
            )
        packed = np.frombuffer(data, np.uint8, -(-(skip + self._size) // 8), start)
        return np.unpackbits(packed, bitorder="little")[skip:][: self._size].reshape(self.shape)

    def _decoded(self, packet: bytes) -> np.ndarray:
        if self._syntax == _UNCOMPRESSED_FRAMES:
            return self._plain(packet)
        if self._syntax == _DEFLATED_FRAMES:
            with parsing():
                packet = zlib.decompressobj(-15).decompress(packet, 2 * self._size)
            return self._plain(packet)
        if self._syntax == uid.RLELossless:
            return self._run_lengths(packet)
        bits = max(self._bits, 8)  # decoders give a byte for each single bit
        if self._syntax in (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes):
            depth, *layout = _jpeg_layout(packet)
            if layout != [*self.shape, 1] or not 2 <= depth <= bits:  # which would crash ITK
                raise DamageError("a compressed frame has the wrong size or depth")
            return self._by_itk(self._alone(packet, 8 if depth <= 8 else 16)).reshape(self.shape)
        if self._syntax not in (uid.JPEG2000Lossless, uid.JPEG2000):
            raise self._undecodable()
        one = self._alone(packet, bits)
        with parsing():
            return one.pixel_array

    def _run_lengths(self, packet: bytes) -> np.ndarray:
        """Each byte of a pixel has a PackBits stream, which Pillow unpacks faster than pydicom."""
        count, *starts = struct.unpack("<3I", packet[:12].ljust(12, b"\0"))
        if count != -(-self._bits // 8):
            raise DamageError("a compressed frame does not fit its pixel type")

        def unpacked(stream: int, size: int) -> np.ndarray:
            data = packet[starts[stream] : starts[stream + 1] if stream + 1 < count else None]
            with parsing():
                return np.asarray(Image.frombytes("L", (size, 1), data, "packbits", "L"))

        if self._bits == 16:
            high, low = unpacked(0, self._size), unpacked(1, self._size)
            return (high.astype(np.uint16) << 8 | low).reshape(self.shape)
        try:
            return unpacked(0, self._size).reshape(self.shape)
        except DamageError:  # single bits are stored as a byte each, or eight to a byte
            if self._bits != 1:
                raise
            return self._plain(unpacked(0, -(-self._size // 8)).tobytes())

    def _alone(self, packet: bytes, bits: int) -> Dataset:
        """A compressed frame as a file of its own."""
        one = Dataset()
        one.file_meta = FileMetaDataset()
        one.file_meta.TransferSyntaxUID = self._syntax
        one.SOPClassUID, one.SOPInstanceUID = uid.SecondaryCaptureImageStorage, "2.25.1"
        one.Rows, one.Columns = self.shape
        one.BitsAllocated, one.BitsStored, one.HighBit = bits, bits, bits - 1
        one.SamplesPerPixel, one.PixelRepresentation = 1, 0
        one.PhotometricInterpretation = "MONOCHROME2"
        one.add_new("PixelData", "OB", encapsulate([packet]))
        return one

    def _by_itk(self, one: Dataset) -> np.ndarray:
        """pydicom needs a further package for JPEG-LS and lossless JPEG, and SimpleITK does not."""
        import SimpleITK as sitk

        from segloader.images.formats.itk_files import reader_of

        with tempfile.TemporaryDirectory() as folder:
            one.save_as(path := Path(folder, "frame.dcm"), enforce_file_format=True)
            try:
                with reader_of(path, "GDCMImageIO") as reader:
                    return sitk.GetArrayFromImage(reader.Execute())
            except RuntimeError as error:
                raise self._undecodable() from error

    def _undecodable(self) -> Exception:
        return self._source.error(
            f"is damaged, or compressed in a way that cannot be decoded ({self._syntax.name}). "
            "Export it again without compression."
        )
