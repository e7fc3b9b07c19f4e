"""The numba engine's kernels. `Engine` says what they must give at the edges.

Arguments that the samplers share: `affine` is a `VoxelMap`'s. `bend` and `bend_weights`, or
None, hold its fields: the displacement of patch voxel (z, y, x) is the sum over j of
`bend_weights[y, j] * bend[z, j, :, x]`. `extent` is the part of `source` that is the volume.
Indices are int32, so `source` has fewer than 2³¹ voxels. `curve` is a `Curve`'s shift, scale,
low and high, and the value that stands in for a 0. `codes`, `table` and `out_label` are
`Labels`; empty `codes` mean that there are none.
"""
