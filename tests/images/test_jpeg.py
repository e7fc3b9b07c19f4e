"""A JPEG that its decoder would pad with grey is refused, wherever it is stored."""

import io
import struct

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from segloader import DataError
from segloader.images.reading import read_scan
from segloader.images.scan import Source
from tests.files import noise, write_series

END = b"\xff\xd9"
KINDS = {
    "baseline": {},
    "optimised": {"optimize": True},
    "progressive": {"progressive": True},
    "restarts": {"restart_marker_rows": 1},
    "progressive restarts": {"progressive": True, "restart_marker_rows": 1},
}
PICTURES = {
    "grey": noise((48, 64), np.uint8),
    "colour": noise((48, 64, 3), np.uint8),
    "black": np.zeros((48, 64), np.uint8),
}


def encoded(pixels, **how):
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", **how)
    return file.getvalue()


def taller(data, rows):
    start = next(at for m in b"\xc0\xc1\xc2\xc3" if (at := data.find(bytes([255, m, 0]))) > 0)
    return data[: start + 5] + struct.pack(">H", rows) + data[start + 7 :]


def pixels_of(path):
    return np.moveaxis(read_scan(Source(path)).voxels[:, 0], 0, -1).squeeze()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("picture", PICTURES)
def test_a_file_is_read_whole_or_refused(tmp_path, kind, picture):
    data, path = encoded(PICTURES[picture], **KINDS[kind]), tmp_path / "x.jpg"
    for whole in (data, data + b"a trailer \xff\xda", data[:-2] + bytes(5) + END):
        path.write_bytes(whole)
        np.testing.assert_array_equal(pixels_of(path), Image.open(io.BytesIO(data)))
    scan = data.index(b"\xff\xda")
    cuts = [*range(scan + 15, len(data) - 4, 29), data.rindex(b"\xff\xda")]
    if picture == "black":  # its last scan adds nothing, so the loss of part of it does no harm
        cuts = cuts[-1:]
    zeroed = [data[:-200].ljust(len(data), b"\0")] * (picture != "black")
    for damaged in [taller(data, 64), taller(data, 8000), *zeroed, *(data[:n] + END for n in cuts)]:
        path.write_bytes(damaged)
        with pytest.raises(DataError, match=r"x\.jpg is damaged"):
            pixels_of(path)


def test_a_lost_restart_interval_is_refused(tmp_path):
    data = encoded(PICTURES["grey"], restart_marker_rows=1)
    first, second = data.index(b"\xff\xd1"), data.index(b"\xff\xd2")
    for start in (first, second - 20):
        (path := tmp_path / "x.jpg").write_bytes(data[:start] + data[second:])
        with pytest.raises(DataError, match="too short"):
            pixels_of(path)


@pytest.mark.parametrize("tile", [None, (16, 16)])
def test_inside_tiff(tmp_path, tile):
    tifffile.imwrite(path := tmp_path / "x.tif", PICTURES["colour"], compression="jpeg", tile=tile)
    np.testing.assert_array_equal(pixels_of(path), tifffile.imread(path))
    assert read_scan(Source(path)).lossy
    with tifffile.TiffFile(path) as tiff:
        end = tiff.pages.first.dataoffsets[-1] + tiff.pages.first.databytecounts[-1]
    data = path.read_bytes()
    path.write_bytes(data[: end - 40] + END + data[end - 38 :])
    with pytest.raises(DataError, match="too short"):
        pixels_of(path)


DEEP = noise((48, 64), np.uint16) * 9
CODECS = {
    uid.JPEGBaseline8Bit: lambda a: imagecodecs.jpeg8_encode((a >> 4).astype(np.uint8)),
    uid.JPEGExtended12Bit: imagecodecs.jpeg8_encode,
    uid.JPEGLosslessSV1: lambda a: imagecodecs.jpeg8_encode(a, lossless=True, bitspersample=16),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEG2000Lossless: lambda a: imagecodecs.jpeg2k_encode(a, codecformat="J2K"),
}


@pytest.mark.parametrize("syntax", CODECS, ids=lambda syntax: syntax.keyword)
def test_inside_dicom(tmp_path, syntax):
    (path,) = write_series(tmp_path, DEEP[None])
    header, data = pydicom.dcmread(path), bytes(CODECS[syntax](DEEP))
    header.file_meta.TransferSyntaxUID = syntax

    def read(data):
        header.add_new("PixelData", "OB", encapsulate([data]))
        header.save_as(path)
        return pixels_of(path)

    assert read(data).shape == DEEP.shape
    if "Lossless" in syntax.keyword:
        np.testing.assert_array_equal(read(data), DEEP)
    half = bytes(CODECS[syntax](DEEP[:24]))
    short = [half, data[: len(data) * 3 // 4], data[: len(data) * 3 // 4] + END]
    for damaged in short + ([taller(half, 48)] if syntax in uid.JPEGTransferSyntaxes else []):
        with pytest.raises(DataError, match="damaged"):
            read(damaged)
