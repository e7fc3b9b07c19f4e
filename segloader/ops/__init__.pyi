from .bridge import to_tensorflow as to_tensorflow
from .bridge import to_torch as to_torch
from .gaussian import gaussian_filter as gaussian_filter
from .layer import GridSample3D as GridSample3D
from .morphology import binary_dilation as binary_dilation
from .morphology import binary_erosion as binary_erosion
from .sampler import grid_sample_3d as grid_sample_3d
from .spline import spline_filter as spline_filter
