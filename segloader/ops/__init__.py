"""A 3D grid sampler and SciPy's filters, for torch and TensorFlow tensors on the CPU or CUDA.

Needs torch, the extra `segloader[torch]`. TensorFlow is imported only for its own tensors.
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from segloader._lazy import lazy_attributes

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        "segloader.ops needs torch. Install the extra segloader[torch].", name="torch"
    )

from segloader.ops.bridge import to_tensorflow, to_torch
from segloader.ops.gaussian import gaussian_filter
from segloader.ops.morphology import binary_dilation, binary_erosion
from segloader.ops.sampler import grid_sample_3d
from segloader.ops.spline import spline_filter

if TYPE_CHECKING:
    from segloader.ops.layer import GridSample3D

__all__ = [
    "GridSample3D",
    "binary_dilation",
    "binary_erosion",
    "gaussian_filter",
    "grid_sample_3d",
    "spline_filter",
    "to_tensorflow",
    "to_torch",
]
__getattr__ = lazy_attributes(__name__, {"GridSample3D": "layer"})


def __dir__() -> list[str]:
    return __all__
