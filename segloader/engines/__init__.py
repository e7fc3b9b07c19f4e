"""Engines turn a plan into arrays. All give the same patches, to rounding."""

import re
from importlib.util import find_spec

from segloader.engines.base import Engine

__all__: list[str] = []


def make_engine(name: str, gpu_memory: float | None = None) -> Engine:
    if name == "numba":
        from segloader.engines.numba_engine import NumbaEngine

        return NumbaEngine()
    if name == "sitk":
        from segloader.engines.sitk_engine import SitkEngine

        return SitkEngine()
    if not isinstance(name, str) or not re.fullmatch(r"torch|cuda(:\d+)?", name):
        raise ValueError(
            f"engine must be 'numba', 'sitk', 'torch', 'cuda' or 'cuda:N', not {name!r}"
        )
    if find_spec("torch") is None:
        raise ImportError(f"engine={name!r} needs torch: install segloader's torch extra")
    from segloader.engines.torch_engine import TorchEngine

    return TorchEngine("cpu" if name == "torch" else name, gpu_memory)
