"""Kernels that map each voxel of a patch by its value: intensities, and colours."""
