"""Mirroring, and keeping the patient's left and right apart."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from segloader._core.checks import entries, whole
from segloader._core.messages import warn
from segloader.augment.spatial import ImageStep
from segloader.sampling.plan import PatchPlan, stretched, swapping


class _LeftRight(str):
    """The default `swap_axis`, which stands for whichever axis runs from right to left."""


_LEFT_RIGHT = _LeftRight("x")


@dataclass(frozen=True, repr=False, kw_only=True)
class Flip(ImageStep):
    """Mirror each of `axes` with probability ½.

    `swap` lists pairs of classes, such as the left and right kidney, that change places when
    `swap_axis` is mirrored. By default that is the patient's left and right: x, or whichever axis
    the spec's orientation makes it, and `axes="x"` then means that axis too. With turns past 90°,
    mirror it alone: after a half turn, another axis's flip gives the same picture without the swap.
    """

    axes: str = "zyx"
    swap: Sequence[tuple[int, int]] = ()
    swap_axis: str = _LEFT_RIGHT
    p: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_axes()
        pairs = tuple(
            tuple(
                whole("a class in Flip's swap", n) for n in entries("a pair in Flip's swap", pair)
            )
            for pair in entries("Flip's swap", self.swap)
        )
        classes = {number for pair in pairs for number in pair}
        if any(len(pair) != 2 for pair in pairs) or len(classes) != 2 * len(pairs):
            raise ValueError(f"Flip's swap must be pairs with no class twice, not {self.swap!r}")
        if pairs and self.swap_axis not in tuple(self.axes):
            raise ValueError(
                f"Flip's swap_axis {self.swap_axis!r} is none of its axes {self.axes!r}"
            )
        self.__dict__["swap"] = pairs

    def draw(self, rng: np.random.Generator) -> str:
        """The axes to mirror."""
        return "".join([axis for axis in self.axes if rng.random() < 0.5])

    def apply(self, plan: PatchPlan, axes: str) -> PatchPlan:
        plan = stretched(plan, 1 - 2 * ("z" in axes), 1 - 2 * ("y" in axes), 1 - 2 * ("x" in axes))
        if self.swap and self.swap_axis in axes and self.swap_axis in "zyx"[-plan.ndim :]:
            return swapping(plan, self.swap)
        return plan


def left_right_axis(orientation: str | None) -> str:
    return next(a for a, to in zip("xyz", orientation or "LPS", strict=True) if to in "LR")


def under(flip: Flip, orientation: str | None, ndim: int) -> Flip:
    """The step as it acts on patches in that orientation."""
    axis = left_right_axis(orientation)
    if not flip.swap:
        if axis in flip.axes and "x" not in flip.axes and axis in "zyx"[-ndim:]:
            warn(
                f"{flip!r} spares x, but in the orientation {orientation} the patient's left and "
                f"right lie along {axis}, which it mirrors. To spare those, leave out {axis}."
            )
        return flip
    if not isinstance(flip.swap_axis, _LeftRight):
        if flip.swap_axis == "x" != axis:
            warn(
                f"{flip!r} swaps classes when x is mirrored, but in the orientation {orientation} "
                f"left and right lie along {axis}. Leave out swap_axis to follow them."
            )
        return flip
    turned = copy.copy(flip)
    turned.__dict__.update(swap_axis=axis, axes=axis if flip.axes == "x" else flip.axes)
    return turned
