from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from segloader._kernels.taps import Taps, unchanged
from segloader.augment.array.base import BuiltInStep, Shape
from segloader.augment.array.operations import Operations
from segloader.augment.step import Range, uniform


@dataclass(frozen=True, repr=False)
class LowResolution(BuiltInStep):
    """A coarser scan: shrink `axes` by `factor`, by nearest voxel, then enlarge linearly."""

    factor: Range
    _: KW_ONLY
    axes: str = "zyx"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_range("factor", high=1, positive=True)
        self._check_axes()

    def draw(self, rng: np.random.Generator, shape: Shape) -> tuple[float, ...]:
        factor, present = uniform(self.factor, rng), "zyx"[-len(shape) :]
        return tuple(factor if a in self.axes and a in present else 1.0 for a in "zyx")

    def _run(self, x: Any, factors: tuple[float, ...], backend: Operations) -> None:
        x[...] = backend.mix(x, *map(_down_and_up, x.shape, factors))


def _down_and_up(size: int, factor: float) -> Taps:
    small = max(round(size * factor), 1)
    if small == size:
        return unchanged(size)
    kept = (2 * np.arange(small) + 1) * size // (2 * small)
    position = np.clip((np.arange(size) + 0.5) * small / size - 0.5, 0, small - 1)
    low = position.astype(np.int64)
    share = position - low
    return kept[np.array([low, np.minimum(low + 1, small - 1)])], np.array([1 - share, share])
