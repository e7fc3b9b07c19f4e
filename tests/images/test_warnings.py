"""Headers that mislead, data without end, and whose fault an error is."""

import bz2
import gzip
import zlib

import nibabel as nib
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk

from segloader import DataError, DataWarning
from segloader.images.formats import nifti as our_nifti
from segloader.images.reading import read_scan
from segloader.images.scan import Source
from segloader.io import read_image
from tests.files import SHAPE, as_image, assert_same, nifti, noise, patch_header, save

UNIT = {"srow_x": [-1, 0, 0, 0], "srow_y": [0, -1, 0, 0], "srow_z": [0, 0, 1, 0], "sform_code": 2}


@pytest.mark.parametrize(("qform", "origin"), [(0, (0, 0, 0)), (1, (11, -20, 31))])
def test_a_unit_sform_gives_way_to_pixdim(tmp_path, qform, origin):
    like = patch_header(save(noise(), tmp_path / "x.nii"), **UNIT, qform_code=qform)
    assert_same(read_image(like), as_image(noise(), origin=origin))
    scan = read_scan(Source(like))
    our_nifti.write_array(scan.voxels[0].T, scan.grid, path := tmp_path / "y.nii", like=like)
    for read in (read_image, sitk.ReadImage):
        assert_same(read(path), read(like))
    np.testing.assert_array_equal(nib.load(path).affine, nib.load(like).affine)


def test_a_unit_sform_with_a_place_of_its_own_gives_a_warning(tmp_path):
    path = patch_header(save(noise(), tmp_path / "x.nii"), **UNIT | {"srow_z": [0, 0, 1, 7]})
    with pytest.warns(DataWarning, match="steps of 1"):
        assert_same(read_image(path), as_image(noise(), origin=(0, 0, 7)))


@pytest.mark.parametrize(
    ("count", "units", "step", "is_time"),
    [
        (4, 10, 1, False),  # the Decathlon
        (4, 10, 0, False),
        (3, 2, 2.5, False),
        (3, 10, 0.04, True),
        (3, 18, 40, True),
        (30, 0, 1, True),  # ACDC
        (30, 34, 5, False),  # a spectrum
    ],
)
def test_time_in_nifti(tmp_path, count, units, step, is_time):
    nifti(noise((count, *SHAPE))).to_filename(path := tmp_path / "x.nii")
    source = Source(patch_header(path, xyzt_units=units, pixdim=[1, 0.7, 0.9, 2, step, 1, 1, 1]))
    scan = read_scan(source)
    assert ["time series" in warning for warning in source.warnings] == [True] * is_time
    our_nifti.write_array(scan.voxels.T, scan.grid, path)  # as probabilities are written
    read_image(path)
    read_image(save(np.moveaxis(scan.voxels, 0, -1), path))  # as the warning advises


@pytest.mark.parametrize(
    ("fields", "is_time"),
    [
        ({"kinds": ["domain"] * 3 + ["time"]}, True),
        ({"kinds": ["domain"] * 3 + ["list"], "labels": ["", "", "", "time"]}, True),
        ({"kinds": ["domain"] * 3 + ["list"], "units": ["", "", "", "ms"]}, True),
        ({"kinds": ["domain"] * 3 + ["list"]}, False),
    ],
)
def test_time_in_nrrd(tmp_path, fields, is_time):
    header = {"space": "LPS", "space directions": np.vstack([np.eye(3), np.full(3, np.nan)])}
    nrrd.write(str(path := tmp_path / "x.nrrd"), noise((3, *SHAPE)).T, header | fields)
    read_scan(source := Source(path))
    assert ["time series" in warning for warning in source.warnings] == [True] * is_time


NRRD = b"NRRD0004\ntype: uchar\ndimension: 2\nsizes: 10 10\nencoding: %s\nbyte skip: %d\n\n"
MHA = b"NDims = 2\nDimSize = 10 10\nCompressedData = True\nElementType = MET_UCHAR\n"


@pytest.mark.parametrize("skip", [0, -1, 2**39])
@pytest.mark.parametrize("module", [bz2, gzip])
def test_compressed_data_without_end_is_refused(tmp_path, module, skip):
    head = NRRD % (b"gzip" if module is gzip else b"bzip2", skip)
    (tmp_path / "x.nrrd").write_bytes(head + module.compress(bytes(1 << 20)) * 2000)
    with pytest.raises(DataError, match=r"x\.nrrd unpacks to over 64 MiB more"):
        read_image(tmp_path / "x.nrrd")


def test_so_is_zlib(tmp_path):
    data = MHA + b"ElementDataFile = LOCAL\n" + zlib.compress(bytes(65 << 20), 1)
    (tmp_path / "x.mha").write_bytes(data)
    with pytest.raises(DataError, match="over 64 MiB more"):
        read_image(tmp_path / "x.mha")


@pytest.mark.parametrize("kind", [TypeError, AttributeError, NameError, RuntimeError, KeyError])
def test_a_fault_of_our_own_is_not_called_damage(tmp_path, monkeypatch, kind):
    def faulty(*_):
        raise kind("oops")

    monkeypatch.setattr(our_nifti, "placed", faulty)
    with pytest.raises(DataError if kind is KeyError else kind, match=r"x\.nii") as caught:
        read_image(save(noise(), tmp_path / "x.nii"))
    text = str(caught.value) + "".join(getattr(caught.value, "__notes__", ()))
    assert "report it" in text and "damaged" not in text


def test_a_gzipped_file_of_another_format_is_to_be_unpacked(tmp_path):
    data = save(noise(), tmp_path / "x.nrrd").read_bytes()
    (tmp_path / "x.nrrd.gz").write_bytes(gzip.compress(data))
    with pytest.raises(DataError, match=r"gzipped NRRD.*gunzip"):
        read_image(tmp_path / "x.nrrd.gz")
