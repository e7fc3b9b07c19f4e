"""The reference engine: plain SimpleITK, on the part of the scan that a patch reads."""

from typing import Any

import numpy as np
import SimpleITK as sitk

from segloader.engines.base import SPLINE_MARGIN, Engine, Labels
from segloader.images.resampling import fit_for_spline
from segloader.sampling.plan import VoxelMap
from segloader.spec.normalisers import Curve

_NUDGE = 1e-9  # voxels: rounding must not turn a half, which goes up, into a little less


class SitkEngine(Engine):
    def resample(
        self,
        mapping: VoxelMap,
        source: np.ndarray,
        curve: Curve,
        cubic: bool,
        out: np.ndarray,
        labels: Labels | None,
    ) -> None:
        box = mapping.box(out.shape, source.shape, SPLINE_MARGIN if cubic else 1)
        mapping = mapping.within(box)
        resampler = sitk.ResampleImageFilter()
        resampler.SetNumberOfThreads(1)
        resampler.SetSize(out.shape[::-1])
        resampler.SetTransform(_transform(mapping, out.shape))

        def resampled(part: np.ndarray, interpolator: int = sitk.sitkNearestNeighbor) -> np.ndarray:
            image = sitk.GetImageFromArray(part)
            image = fit_for_spline(image) if interpolator == sitk.sitkBSpline else image
            resampler.SetInterpolator(interpolator)
            return sitk.GetArrayFromImage(resampler.Execute(image))

        values = curve(source[*box])
        if mapping.keeps_voxels_whole():
            out[...] = resampled(values)
        elif cubic:
            out[...] = resampled(values, sitk.sitkBSpline) * resampled(np.ones_like(values))
        else:
            out[...] = resampled(values, sitk.sitkLinear)
        if labels is not None:
            codes = labels.codes[*box]
            classes = codes if labels.table is None else labels.table[codes]
            labels.out[...] = resampled(classes)


def _transform(mapping: VoxelMap, shape: tuple[int, ...]) -> Any:
    """Both images have unit spacing and origin 0, so points are voxel indices, in (x, y, z)."""
    linear, offset = mapping.affine[:, :3], mapping.affine[:, 3] + _NUDGE
    if not mapping.fields:
        return sitk.AffineTransform(linear[::-1, ::-1].ravel().tolist(), offset[::-1].tolist())
    voxels = np.indices(shape)
    moves = np.einsum("ij,j...->i...", linear - np.eye(3), voxels) + offset[:, None, None, None]
    moves += mapping.displacement(*map(np.arange, shape))
    field = sitk.GetImageFromArray(np.moveaxis(moves[::-1], 0, -1), isVector=True)
    return sitk.DisplacementFieldTransform(field)
