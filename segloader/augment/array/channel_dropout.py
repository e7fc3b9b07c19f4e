from dataclasses import dataclass
from typing import Any

import numpy as np

from segloader.augment.array.base import BuiltInStep, Draws, Shape
from segloader.augment.array.operations import Operations
from segloader.sampling.seeding import below


@dataclass(frozen=True, repr=False, kw_only=True)
class ChannelDropout(BuiltInStep):
    """Set each channel to 0 with probability `p_channel`, as if missing. One always stays."""

    p_channel: float = 0.5

    def _draw_channels(self, rng: np.random.Generator, shape: Shape, channels: int) -> Draws:
        dropped = list(super()._draw_channels(rng, shape, channels))
        if len(dropped) == channels:
            del dropped[below(channels, rng)]
        return tuple(dropped)

    def draw(self, rng: np.random.Generator, shape: Shape) -> None:
        return None

    def _run(self, x: Any, parameters: None, backend: Operations) -> None:
        backend.clear(x)
