"""A small rectangle of a patch's slice, as `warp` hands it to the routines that blend voxels."""

from typing import NamedTuple

ROWS, COLUMNS = 16, 128
VOXELS = ROWS * COLUMNS


class Sheet(NamedTuple):
    """Only the vectors that touch the scan are listed."""

    corners: int  # int32: the index of each voxel's lowest neighbour
    shares: int  # float32: how far beyond that it lies along z, then y, then x, `VOXELS` apart
    places: int  # int64: where each vector goes in `out`
    count: int  # of voxels
    out: int
    width: int  # of a vector in `out`
    dz: int  # from a neighbour to the next
    dy: int
    curve: int
    ahead: int  # how many voxels on lie those that will be read next


OUTSIDE = -1.0
"""The share along z of a voxel that lies outside the scan."""
