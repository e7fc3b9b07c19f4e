"""Kernels that fetch cached voxels: from disk, and out of bricks."""
