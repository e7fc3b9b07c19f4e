import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from segloader import DataError
from segloader.images.formats.dicom import files as dicom_files
from segloader.io import read_image


def test_a_deflated_file_is_measured_before_it_is_inflated(tmp_path, monkeypatch):
    pixels = np.arange(4096, dtype=np.int16).reshape(64, 64)
    sitk.WriteImage(sitk.GetImageFromArray(pixels), path := tmp_path / "a.dcm")
    header = pydicom.dcmread(path)
    header.file_meta.TransferSyntaxUID = pydicom.uid.DeflatedExplicitVRLittleEndian
    header.save_as(path)
    with dicom_files.open_dicom(path) as file:
        np.testing.assert_array_equal(pydicom.dcmread(file).pixel_array, pixels)
    monkeypatch.setattr(dicom_files, "_HEADER", 0)
    with pytest.raises(DataError, match=r"a.dcm unpacks to more than 100 voxels"):
        read_image(path, max_voxels=100)
