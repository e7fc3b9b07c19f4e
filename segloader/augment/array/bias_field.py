from dataclasses import dataclass
from typing import Any

import numpy as np

from segloader.augment.array.base import BuiltInStep, Shape, floor_of
from segloader.augment.array.operations import Operations
from segloader.augment.step import Range, uniform
from segloader.sampling.field import Field


@dataclass(frozen=True, repr=False)
class BiasField(BuiltInStep):
    """The slow shading of an MR coil: a smooth gain between exp(−`strength`) and exp(`strength`).

    The signal is measured from 0, or from the patch's minimum if that is lower.
    """

    strength: Range

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_range("strength", 0, 10)

    def draw(self, rng: np.random.Generator, shape: Shape) -> Field:
        """The gain's logarithm: a B-spline with two spans along each axis."""
        interval = tuple(size / 2 for size in shape)
        return Field.random(rng, 1, shape, interval, uniform(self.strength, rng))

    def _run(self, x: Any, field: Field, backend: Operations) -> None:
        control = field.control[0]
        taps = [field.taps(axis, np.arange(n)) for axis, n in enumerate(x.shape[-control.ndim :])]
        if control.ndim == 2:  # neighbouring slices share the field
            control = control[None]
            taps.insert(0, (np.zeros((1, len(x)), np.int64), np.ones((1, len(x)))))
        backend.amplify(x, floor_of(x, backend), backend.mix(backend.like(x, control), *taps))
