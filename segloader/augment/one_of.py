"""A choice among steps."""

from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from segloader._core.checks import entries, real
from segloader.augment.step import Step, name_of


@dataclass(frozen=True, repr=False)
class OneOf(Step):
    """Pick one of `steps`, in proportion to `weights` if given. Its own `p` then still applies.

    The steps are all image steps or all array steps, like the list that the `OneOf` stands in.
    """

    steps: Sequence[Any]
    _: KW_ONLY
    weights: Sequence[float] | None = None
    p: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if callable(self):
            raise ValueError(
                f"{name_of(self)} has a __call__, which is never used: a OneOf only picks"
            )
        self.__dict__["steps"] = entries("OneOf's steps", self.steps)
        if not self.steps:
            raise ValueError("OneOf needs at least one step")
        if self.weights is not None:
            weights = entries("OneOf's weights", self.weights)
            if len(weights) != len(self.steps) or not sum(real("a weight", w, 0) for w in weights):
                raise ValueError(f"OneOf needs a weight for each step, not all 0: {self.weights!r}")
            self.__dict__["weights"] = weights


def acting(steps: Sequence[Any], rng: np.random.Generator) -> Iterator[Any]:
    """The steps that act this time, each drawn as it is asked for. A function always acts."""
    for step in steps:
        while not (isinstance(step, Step) and step.p < 1 and rng.random() >= step.p):
            if not isinstance(step, OneOf):
                yield step
                break
            totals = list(accumulate(step.weights or [1.0] * len(step.steps)))
            step = step.steps[bisect(totals, rng.random() * totals[-1])]


def flattened(steps: Sequence[Any]) -> Iterator[Any]:
    """Every step that could act."""
    for step in steps:
        yield from flattened(step.steps) if isinstance(step, OneOf) else [step]
