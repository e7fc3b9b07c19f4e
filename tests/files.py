"""Makers of small image files, written by libraries other than the code under test."""

import nibabel as nib
import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom.dataset import Dataset, FileMetaDataset
from scipy.spatial.transform import Rotation

from segloader.io import Case

SHAPE = (5, 7, 9)
OBLIQUE = Rotation.from_euler("zyx", (17, -9, 5), degrees=True).as_matrix()


def noise(shape=SHAPE, dtype=np.int16, seed=0):
    return np.random.default_rng(seed).uniform(0, 250, shape).astype(dtype)


def classes(shape=SHAPE, seed=0):
    return np.random.default_rng(seed).integers(0, 3, shape).astype(np.uint8)


def as_image(array, spacing=(0.7, 0.9, 2.0), origin=(11.0, -20.0, 31.0), direction=None):
    """Geometry is in SimpleITK's (x, y, z) order."""
    image = sitk.GetImageFromArray(array)
    n = image.GetDimension()
    image.SetSpacing(spacing[:n])
    image.SetOrigin(origin[:n])
    image.SetDirection(np.ravel(np.eye(n) if direction is None else direction).tolist())
    return image


def save(image, path, compress=False, **geometry):
    if isinstance(image, np.ndarray):
        image = as_image(image, **geometry)
    sitk.WriteImage(image, str(path), compress)
    return path


def make_case(folder, name="a", seed=0, image=None, label=None, ending=".nii.gz", **geometry):
    image = noise(seed=seed) if image is None else image
    label = classes(image.shape[:3], seed) if label is None else label
    return Case(
        name,
        save(image, folder / f"{name}{ending}", **geometry),
        save(label, folder / f"{name}_label{ending}", **geometry),
    )


def write_list(path, cases):
    rows = [f"{case.id},{case.images[0].name},{case.label.name}\n" for case in cases]
    path.write_text("id,image,label\n" + "".join(rows))
    return path


def nifti(array, kind=nib.Nifti1Image, order="<"):
    """A nibabel image of a (..., z, y, x) array whose axes point to LPS."""
    header = kind.header_class(endianness=order)
    header.set_data_dtype(array.dtype)
    return kind(array.T, np.diag([-0.7, -0.9, 2.0, 1]), header)


def patch_header(path, **fields):
    data = path.read_bytes()
    header = nib.Nifti1Header(data[:348], check=False)
    for name, value in fields.items():
        header[name] = value
    path.write_bytes(header.binaryblock + data[348:])
    return path


def flip_bit(path, offset, bit=4):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1 << bit
    path.write_bytes(data)


def write_series(folder, stored, *, axes=None, step=(0, 0, 2.0), rle=False, edit=None):
    """Slices whose names and numbers mislead about their order. Returns their paths by z."""
    folder.mkdir(exist_ok=True)
    paths = []
    for z, name in enumerate(np.random.default_rng(1).permutation(len(stored))):
        one = Dataset()
        one.file_meta = FileMetaDataset()
        one.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
        one.SOPClassUID, one.Modality = pydicom.uid.CTImageStorage, "CT"
        one.set_pixel_data(stored[z], "MONOCHROME2", 16, generate_instance_uid=False)
        one.SOPInstanceUID, one.SeriesInstanceUID = f"1.2.3.{z + 1}", "1.2.3"
        one.InstanceNumber, one.SliceThickness, one.PixelSpacing = int(name), 5, [0.9, 0.7]
        one.ImageOrientationPatient = np.round(axes or (1, 0, 0, 0, 1, 0), 8).tolist()
        one.ImagePositionPatient = np.round(np.multiply(step, z) + (11, -20, 31), 6).tolist()  # noqa: RUF005
        one.RescaleSlope, one.RescaleIntercept = 1, 0
        if edit:
            edit(one, z)
        if rle:
            one.compress(pydicom.uid.RLELossless, generate_instance_uid=False)
        paths.append(folder / f"IM{name}")
        one.save_as(paths[-1], enforce_file_format=True)
    return paths


def assert_same(image, truth):
    np.testing.assert_array_equal(sitk.GetArrayFromImage(image), sitk.GetArrayFromImage(truth))
    for name in ("GetSpacing", "GetOrigin", "GetDirection"):
        np.testing.assert_allclose(getattr(image, name)(), getattr(truth, name)(), atol=1e-4)
