"""The numba engine's samplers. `Engine` says what they must give at the edges.

A patch whose axes lie along the scan's takes a sampler of `aligned` for each channel, and `nearest`
for its label. Any other takes `warp`, which goes sheet by sheet and has `blend` mix the voxels.

A *curve* is five numbers: a `Curve`'s shift, scale, low and high, and the value that stands in for
a 0. Indices within a vector are int32, so a scan has fewer than 2³¹ voxels.
"""
