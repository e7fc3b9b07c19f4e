"""NumPy's and FreeSurfer's files."""

import os
import zipfile

import nibabel as nib
import numpy as np
import pytest

from segloader import DataError
from segloader.io import Case, load_case, read_image
from tests.files import OBLIQUE, assert_same, classes, flip_bit, noise, save


@pytest.mark.parametrize("ending", [".mgh", ".mgz"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32, np.float32])
def test_mgh_equals_the_same_scan_as_nifti(tmp_path, ending, dtype):
    array = noise((9, 7, 5, 2), dtype)
    affine = nib.affines.from_matvec(OBLIQUE * (-0.7, 0.9, 2), (4, 5, 6))
    nib.MGHImage(array, affine).to_filename(path := tmp_path / f"x{ending}")
    nib.Nifti1Image(array, affine).to_filename(tmp_path / "x.nii")
    assert_same(read_image(path), read_image(tmp_path / "x.nii"))
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(DataError, match="ends"):
        read_image(path)


def store(path, array):
    np.save(path, array) if path.suffix == ".npy" else np.savez_compressed(path, array)
    return path


@pytest.mark.parametrize("ending", [".npy", ".npz"])
@pytest.mark.parametrize(
    ("shape", "read"),
    [
        ((7, 9), (1, 7, 9, 1)),
        ((5, 7, 9), (5, 7, 9, 1)),
        ((20, 30, 3), (1, 20, 30, 3)),
        ((5, 7, 9, 2), (5, 7, 9, 2)),
    ],
)
def test_axes_are_z_y_x_and_channels(tmp_path, ending, shape, read):
    array = noise(shape)
    for stored in (array, np.asfortranarray(array), array.astype(">f8"), array.astype("f2")):
        volume = load_case(Case("a", store(tmp_path / f"x{ending}", stored)))
        np.testing.assert_array_equal(volume.image, array.reshape(read))
        assert volume.spacing == (1, 1, 1)


@pytest.mark.parametrize("ending", [".npy", ".npz"])
def test_nothing_is_unpickled(tmp_path, ending):
    class Trace:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(DataError, match="never loaded"):
        read_image(store(tmp_path / f"x{ending}", np.array([[Trace()]])))
    assert not (tmp_path / "ran").exists()


def test_channels_first_is_refused_and_the_advice_works(tmp_path):
    array = noise((2, 5, 7, 9))
    with pytest.raises(DataError, match=r"np.moveaxis\(array, 0, -1\)"):
        read_image(store(tmp_path / "x.npy", array))
    assert read_image(store(tmp_path / "x.npy", np.moveaxis(array, 0, -1))).GetSize() == (9, 7, 5)


def test_an_archive_gives_its_arrays_by_name(tmp_path):
    np.savez(path := tmp_path / "x.npz", label=classes() > 0, image=noise(), spacing=[3, 1, 2])
    volume = load_case(Case("a", path, path))
    np.testing.assert_array_equal(volume.image[..., 0], noise())
    np.testing.assert_array_equal(volume.label, classes() > 0)
    assert volume.spacing == (3, 1, 2)
    with pytest.raises(DataError, match="max_voxels"):
        read_image(path, max_voxels=100)
    flip_bit(path, 1000)
    with pytest.raises(DataError, match="CRC"):
        read_image(path)
    np.savez(path, a=noise(), b=classes())
    with pytest.raises(DataError, match=r"several arrays \(a, b\)"):
        read_image(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("IM1.dcm", "")
    with pytest.raises(DataError, match="Unpack it"):
        read_image(path)


def test_a_label_that_would_fit_its_scan_transposed_is_refused(tmp_path):
    image, label = save(noise((6, 5, 6)), tmp_path / "x.nii"), tmp_path / "y.npy"
    with pytest.raises(DataError, match="either axis order"):
        load_case(Case("a", image, store(label, classes((6, 5, 6)))))


@pytest.mark.parametrize(("spacing", "cause"), [([1, 0, 1], "positive"), ([1, 1, 3], "reversed")])
def test_a_spacing_that_cannot_be_right_is_refused(tmp_path, spacing, cause):
    np.savez(path := tmp_path / "x.npz", image=noise((5, 9, 9)), spacing=spacing)
    with pytest.raises(DataError, match=cause):
        read_image(path)
