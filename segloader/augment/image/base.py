"""The base of spatial steps."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from segloader.augment.step import Range, Step, name_of
from segloader.sampling.plan import PatchPlan


class ImageStep(Step, ABC):
    """A spatial step, which moves image and label together by changing the patch's plan.

    Subclass it with `draw` and `apply`. An attribute `p` is the probability that it acts.
    """

    @abstractmethod
    def draw(self, rng: np.random.Generator) -> Any:
        """Draw the step's parameters, with no other source of randomness than `rng`."""

    @abstractmethod
    def apply(self, plan: PatchPlan, parameters: Any, /) -> PatchPlan:
        """The changed plan, made with `plan.transformed` or `plan.shifted`."""


@dataclass(frozen=True, repr=False, kw_only=True)
class PerAxis(ImageStep):
    """A step with one amount for all axes, which `z`, `y` and `x` override."""

    z: Range | None = None
    y: Range | None = None
    x: Range | None = None
    p: float = 1.0

    def _check_amounts(
        self, main: str, low: float = -np.inf, high: float = np.inf, *, positive: bool = False
    ) -> None:
        super().__post_init__()
        names = (main, "z", "y", "x")
        if all(getattr(self, name) is None for name in names):
            raise ValueError(f"{name_of(self)} needs its {main}, or one of z, y and x")
        for name in names:
            if getattr(self, name) is not None:
                self._check_range(name, low, high, positive=positive)

    def _amounts(self, main: Range | None) -> list[Range | None]:
        return [main if own is None else own for own in (self.z, self.y, self.x)]

    def _need_in_2d(self, ndim: int, *amounts: Range | None) -> None:
        if ndim == 2 and all(amount is None for amount in amounts):
            raise ValueError(f"{self!r} acts out of the plane alone, so not on 2D patches")
