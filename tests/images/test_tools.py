"""write_image and resample."""

import os

import numpy as np
import pytest
import SimpleITK as sitk

from segloader import PatchSpec
from segloader.io import Case, read_image, resample, write_image
from tests.files import OBLIQUE, as_image, assert_same, classes, noise


@pytest.mark.parametrize("ending", [".nii.gz", ".nii", ".mha", ".mhd", ".nrrd", ".nhdr"])
def test_written_images_read_back(tmp_path, ending):
    image, path = as_image(noise(), direction=OBLIQUE), tmp_path / "new" / f"ü 1.2{ending}"
    write_image(image, path)
    assert_same(sitk.ReadImage(path), image)
    assert len(os.listdir(path.parent)) == 1 + (ending in (".mhd", ".nhdr"))
    write_image(image, loud := tmp_path / f"X{ending.upper()}")
    assert_same(read_image(loud), image)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    write_image(as_image(noise()), path := tmp_path / "x.nii.gz")
    monkeypatch.setattr(sitk, "WriteImage", lambda image, name, *_: os.mknod(name))
    with pytest.raises(OSError, match="disk may be full"):
        write_image(as_image(classes()), path)
    assert_same(read_image(path), as_image(noise()))
    assert os.listdir(tmp_path) == ["x.nii.gz"]


def test_writing_pictures(tmp_path):
    write_image(as_image(classes((1, 7, 9))), tmp_path / "x.png")
    read = sitk.GetArrayFromImage(read_image(tmp_path / "x.png"))
    np.testing.assert_array_equal(read, classes((7, 9)))
    for name in ("x.png", "x.bmp"):
        with pytest.raises(ValueError, match=name):
            write_image(as_image(classes()), tmp_path / name)


def test_resampling_keeps_the_extent_and_a_cubic():
    def field(image):
        index = np.indices(image.GetSize()).reshape(3, -1).T
        points = [image.TransformIndexToPhysicalPoint(i) for i in index.tolist()]
        return (((points - centre) @ (0.1, 0.05, 0.02)) ** 3).reshape(image.GetSize()).T

    blank = as_image(np.zeros((22, 24, 26)), direction=OBLIQUE)
    centre = np.array(blank.TransformIndexToPhysicalPoint((13, 12, 11)))
    result = resample(as_image(field(blank), direction=OBLIQUE), (3, 1.1, 0.5))
    assert result.GetSize() == (36, 20, 15)
    for end in (0, 1):
        ours, theirs = (
            image.TransformContinuousIndexToPhysicalPoint([n * end - 0.5 for n in image.GetSize()])
            for image in (result, blank)
        )
        assert ours == pytest.approx(theirs)
    inner = np.s_[6:-6, 7:-7, 11:-11]
    np.testing.assert_allclose(
        sitk.GetArrayFromImage(result)[inner], field(result)[inner], atol=1e-5
    )


def test_resampling_labels_and_channels():
    label = sitk.GetArrayFromImage(resample(as_image(classes(), (1, 1, 3)), label=True))
    np.testing.assert_array_equal(label, classes().repeat(3, 0), strict=True)
    parts = [as_image(noise((7, 9), seed=n)) for n in range(2)]
    assert_same(resample(sitk.Compose(parts), 0.5), sitk.Compose([resample(p, 0.5) for p in parts]))
    for spacing in (0, (1, 1, 1), np.nan):
        with pytest.raises(ValueError, match="spacing"):
            resample(parts[0], spacing)


def test_a_tilde_is_the_home_folder_or_else_a_plain_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    image, spec = as_image(noise()), PatchSpec((4, 4), 2)
    for folder in ("~", "~no one"):
        write_image(image, f"{folder}/a.nii")
        spec.save(f"{folder}/spec.json")
        assert_same(read_image(f"{folder}/a.nii"), image)
        assert Case("a", f"{folder}/a.nii").images[0].exists()
        assert PatchSpec.load(f"{folder}/spec.json") == spec
    assert sorted(os.listdir()) == ["home", "~no one"]


def test_arrays_are_no_images(tmp_path):
    for function, argument in ((write_image, tmp_path / "a.nii"), (resample, 1)):
        with pytest.raises(TypeError, match=r"takes a SimpleITK image.*not ndarray"):
            function(noise(), argument)
