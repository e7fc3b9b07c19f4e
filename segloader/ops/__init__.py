"""A 3D grid sampler and SciPy's filters, for torch and TensorFlow tensors on the CPU or CUDA.

Needs torch, the extra `segloader[torch]`. TensorFlow is imported only for its own tensors.
"""

from importlib.util import find_spec

import lazy_loader

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        "segloader.ops needs torch. Install the extra segloader[torch].", name="torch"
    )

from segloader.ops.sampling import torch_op as torch_op  # registers the op with torch

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
