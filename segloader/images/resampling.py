"""Resampling whole images with SimpleITK."""

from collections.abc import Sequence

import numpy as np
import SimpleITK as sitk

from segloader.images.grid import Grid
from segloader.images.scan import Scan
from segloader.images.writing import check_is_image


def resample(
    image: sitk.Image, spacing: float | Sequence[float] | None = None, *, label: bool = False
) -> sitk.Image:
    """Resample a 2D or 3D image to another spacing.

    The result covers the same extent, to the voxels' outer edges. Its size is rounded, so its
    spacing is the nearest that fits a whole number of voxels.

    Args:
        image: The image, which may have several channels.
        spacing: Millimetres in (z, y, x) or (y, x) order, the reverse of SimpleITK's. One
            number gives isotropic voxels; None gives them at the image's finest spacing.
        label: Take the nearest voxel and keep the type. Otherwise a cubic B-spline is used,
            and integers become float32, because a spline overshoots.

    Examples:
        >>> import SimpleITK as sitk
        >>> from segloader.io import resample
        >>> resample(sitk.Image(8, 8, 4, sitk.sitkInt16), (0.5, 2, 2)).GetSize()
        (4, 4, 8)
    """
    check_is_image(image, "resample")
    ndim = image.GetDimension()
    if ndim > 3:
        raise ValueError("resample takes a 2D or 3D image; read_image gives a 4D file as one")
    wanted = np.array(min(image.GetSpacing()) if spacing is None else spacing, np.float64)
    if wanted.shape not in ((), (ndim,)) or not (np.isfinite(wanted) & (wanted > 0)).all():
        raise ValueError(f"spacing must be one positive number or {ndim} of them, not {spacing!r}")
    old = np.array(image.GetSize())
    size = np.maximum(np.floor(old * image.GetSpacing() / np.flip(wanted) + 0.5), 1)
    ratio = old / size
    pixel = image.GetPixelID()
    if not label and pixel not in (sitk.sitkFloat64, sitk.sitkVectorFloat64):
        several = "vector" in image.GetPixelIDTypeAsString()
        pixel = sitk.sitkVectorFloat32 if several else sitk.sitkFloat32
    return sitk.Resample(
        image if label else fit_for_spline(image),
        size.astype(int).tolist(),
        sitk.Transform(ndim, sitk.sitkIdentity),
        sitk.sitkNearestNeighbor if label else sitk.sitkBSpline,
        image.TransformContinuousIndexToPhysicalPoint(((ratio - 1) / 2).tolist()),
        (ratio * image.GetSpacing()).tolist(),
        image.GetDirection(),
        0.0,
        pixel,
    )


def fit_for_spline(image: sitk.Image) -> sitk.Image:
    """ITK's B-spline reads out of bounds on an axis of two voxels, so such an axis is doubled.

    The spline mirrors the image at its ends, which makes (a, b) and (a, b, a, b) the same to it.
    """
    if 2 not in image.GetSize():
        return image
    voxels = sitk.GetArrayFromImage(image)
    repeats = [1 + (size == 2) for size in image.GetSize()[::-1]]
    several = voxels.ndim > len(repeats)
    longer = sitk.GetImageFromArray(np.tile(voxels, repeats + [1] * several), isVector=several)
    longer.SetSpacing(image.GetSpacing())
    longer.SetOrigin(image.GetOrigin())
    longer.SetDirection(image.GetDirection())
    return longer


def onto_grid(scan: Scan, target: Grid, *, label: bool) -> np.ndarray | None:
    """The voxels (c, z, y, x) on another grid; None if all lie outside their own.

    Outside, a label is 0 and an image NaN.
    """
    reference = target.to_image(np.zeros(target.shape, np.uint8))

    def moved(channel: np.ndarray, *how: float) -> np.ndarray:
        image = sitk.Resample(scan.grid.to_image(channel), reference, sitk.Transform(), *how)
        return sitk.GetArrayFromImage(image)

    if not moved(np.ones(scan.grid.shape, np.uint8), sitk.sitkNearestNeighbor).any():
        return None
    how = (sitk.sitkNearestNeighbor,) if label else (sitk.sitkLinear, np.nan, sitk.sitkFloat32)
    return np.stack([moved(channel, *how) for channel in scan.voxels])
