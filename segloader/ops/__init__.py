"""A 3D grid sampler and SciPy's filters, for torch and TensorFlow tensors on the CPU or CUDA."""

from segloader.ops.sampler import grid_sample_3d

__all__ = ["grid_sample_3d"]
