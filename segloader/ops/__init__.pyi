from .bridge import to_tensorflow as to_tensorflow
from .bridge import to_torch as to_torch
from .filters.linear import gaussian_filter as gaussian_filter
from .filters.linear import spline_filter as spline_filter
from .filters.morphology import binary_dilation as binary_dilation
from .filters.morphology import binary_erosion as binary_erosion
from .layer import GridSample3D as GridSample3D
from .sampling import grid_sample_3d as grid_sample_3d
