"""Scans whose image is their label, and a model that reads the label off them."""

import numpy as np
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from segloader import Case, PatchSpec

OBLIQUE = Rotation.from_euler("xyz", [12, -20, 8], degrees=True).as_matrix()


def random_label(shape=(7, 10, 13), seed=0, classes=3):
    return np.random.default_rng(seed).integers(0, classes, shape).astype(np.uint8)


def write_case(folder, name, label, *, image=None, ending=".nii.gz", direction=None, spacing=None):
    paths = []
    for kind, array in (("images", label if image is None else image), ("labels", label)):
        volume = sitk.GetImageFromArray(array)
        if ending not in (".png", ".tif", ".jpg"):
            volume.SetSpacing(spacing or (0.7, 1.3, 2.5)[: array.ndim])
            volume.SetOrigin((-31.5, 12.25, 100.0)[: array.ndim])
        if direction is not None:
            volume.SetDirection(np.ravel(direction).tolist())
        (folder / kind).mkdir(exist_ok=True)
        paths.append(
            folder / kind / (name + (ending if kind == "images" else ending.replace("jpg", "png")))
        )
        sitk.WriteImage(volume, paths[-1])
    return Case(name, *paths)


def plain_spec(shape=(4, 6, 5), classes=3, **options):
    return PatchSpec(shape, classes, normalize=None, **options)


def oracle(images, classes=3):
    return np.eye(classes, dtype=np.float32)[np.rint(images[..., 0]).astype(int)]


def voxels(image):
    return sitk.GetArrayFromImage(image if isinstance(image, sitk.Image) else sitk.ReadImage(image))


def assert_same_image(actual, expected):
    actual, expected = (
        i if isinstance(i, sitk.Image) else sitk.ReadImage(i) for i in (actual, expected)
    )
    np.testing.assert_array_equal(voxels(actual), voxels(expected))
    for part in ("GetSpacing", "GetOrigin", "GetDirection"):
        np.testing.assert_allclose(getattr(actual, part)(), getattr(expected, part)(), atol=1e-5)


def names(folder):
    """Without the folder's hidden record."""
    return sorted(path.name for path in folder.glob("[!.]*"))


def measured(scores):
    """The part of `predict`'s table that the files alone give too."""
    return scores.drop(columns="confidence")
