"""Where a volume's voxels lie in space."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import SimpleITK as sitk

Triple = tuple[float, float, float]
IDENTITY = ((1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0))


@dataclass(frozen=True, init=False)
class Grid:
    """A 3D voxel grid. Index axes and world axes are both ordered (z, y, x).

    The world is ITK's: x grows towards the patient's left, y the back and z the head.

    Attributes:
        shape: Voxels along each axis. A 2D image has z of size 1.
        spacing: Millimetres between voxel centres.
        origin: The first voxel's centre, in millimetres.
        direction: Three rows; column j is the unit vector along which index j grows.
    """

    shape: tuple[int, int, int]
    spacing: Triple
    origin: Triple
    direction: tuple[Triple, Triple, Triple]

    def __init__(
        self,
        shape: Any,
        spacing: Any = (1.0, 1.0, 1.0),
        origin: Any = (0.0, 0.0, 0.0),
        direction: Any = IDENTITY,
    ) -> None:
        if not len(shape) == len(spacing) == len(origin) == 3:
            raise ValueError("a grid's shape, spacing and origin have three entries each")
        rows = np.asarray(direction, np.float64).reshape(3, 3).tolist()
        object.__setattr__(self, "shape", tuple(map(int, shape)))
        object.__setattr__(self, "spacing", tuple(map(float, spacing)))
        object.__setattr__(self, "origin", tuple(map(float, origin)))
        object.__setattr__(self, "direction", tuple(map(tuple, rows)))

    @property
    def affine(self) -> np.ndarray:
        """The 4×4 map from a voxel index (z, y, x, 1) to its position (z, y, x, 1) in mm."""
        affine = np.eye(4)
        affine[:3, :3] = np.multiply(self.direction, self.spacing)
        affine[:3, 3] = self.origin
        return affine

    @property
    def affine_xyz(self) -> np.ndarray:
        """As `affine`, with both in the order (x, y, z, 1) that file headers have."""
        return self.affine[np.ix_([2, 1, 0, 3], [2, 1, 0, 3])]

    @classmethod
    def of(cls, image: sitk.Image | sitk.ImageFileReader) -> Grid:
        """The grid of a SimpleITK image; of its first three axes if it has more."""
        full = len(image.GetSize())
        n = min(full, 3)
        direction = np.eye(3)
        direction[:n, :n] = np.reshape(image.GetDirection(), (full, full))[:n, :n]
        return cls(
            (*image.GetSize(), 1)[2::-1],
            (*image.GetSpacing(), 1.0)[2::-1],
            (*image.GetOrigin(), 0.0)[2::-1],
            direction[::-1, ::-1],
        )

    def to_image(self, array: np.ndarray, ndim: int = 3) -> sitk.Image:
        """Copy a (z, y, x) or (z, y, x, c) array into a SimpleITK image on this grid."""
        import SimpleITK as sitk

        if array.ndim not in (3, 4) or array.shape[:3] != self.shape:
            raise ValueError(f"an array of shape {array.shape} does not fit a grid of {self.shape}")
        if ndim != 3 and (ndim != 2 or self.shape[0] != 1):
            raise ValueError(f"a grid of {self.shape} cannot give an image with ndim={ndim}")
        if array.shape[3:] == (1,):
            array = array[..., 0]
        dtype = np.uint8 if array.dtype == bool else array.dtype.newbyteorder("=")
        voxels = np.ascontiguousarray(array if ndim == 3 else array[0], dtype)
        image = sitk.GetImageFromArray(voxels, isVector=array.ndim == 4)
        image.SetSpacing(self.spacing[::-1][:ndim])
        image.SetOrigin(self.origin[::-1][:ndim])
        image.SetDirection(np.array(self.direction)[::-1, ::-1][:ndim, :ndim].ravel().tolist())
        return image
