"""Mirroring, and keeping the patient's left and right apart."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from segloader._core.checks import entries, whole
from segloader._core.columns import is_column, where
from segloader.augment.spatial import ImageStep, QuarterTurn, Rotate
from segloader.augment.step import OneOf, flattened, letters
from segloader.sampling.plan import PatchPlan, stretched, swapping
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.sides import left_right_axis, sided_classes


@dataclass(frozen=True, repr=False, kw_only=True)
class Flip(ImageStep):
    """Mirror each of `axes` with probability ½.

    Args:
        axes: The letters of the axes to mirror.
        swap: Pairs of classes, such as the left and right kidney, that change places when
            `swap_axis` is mirrored. If the spec's class names tell left from right, mirroring
            those needs it. `swap=()` says that the classes may keep their numbers, as the heart's
            ventricles may, which differ in shape. Among other pairs, `(3, 3)` says so of class 3.
        swap_axis: By default the patient's left and right: x, or whichever axis the spec's
            orientation makes it. With `swap`, `axes="x"` then means that axis too.
        p: The probability that the step acts.

    Examples:
        >>> sl.augment.Flip(axes="x", swap=[(1, 2)])
        Flip(axes='x', swap=((1, 2),))
    """

    axes: str = "zyx"
    swap: Sequence[tuple[int, int]] | None = None
    swap_axis: str | None = None
    p: float = 1.0

    _checks: ClassVar = {"axes": letters}
    _takes_columns = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.swap is None:
            return
        listed = (entries("a pair in Flip's swap", p) for p in entries("Flip's swap", self.swap))
        pairs = tuple(tuple(whole("a class in Flip's swap", n) for n in pair) for pair in listed)
        classes = [number for pair in pairs for number in set(pair)]
        if any(len(pair) != 2 for pair in pairs) or len(set(classes)) < len(classes):
            raise ValueError(f"Flip's swap must be pairs with no class twice, not {self.swap!r}")
        if pairs and (axis := self.swap_axis or "x") not in tuple(self.axes):
            raise ValueError(f"Flip's swap_axis {axis!r} is none of its axes {self.axes!r}")
        self.__dict__["swap"] = pairs

    def draw(self, rng: np.random.Generator) -> Any:
        """The axes to mirror, as a string."""
        mirrored = {axis: rng.random() < 0.5 for axis in self.axes}
        if is_column(mirrored[self.axes[0]]):
            return mirrored
        return "".join([axis for axis in self.axes if mirrored[axis]])

    def apply(self, plan: PatchPlan, axes: Any) -> PatchPlan:
        mirrored = axes if isinstance(axes, dict) else dict.fromkeys(axes, True)
        plan = stretched(plan, *[where(mirrored.get(axis), -1.0, 1.0) for axis in "zyx"])
        if self.swap and (axis := self.swap_axis or "x") in axes and axis in "zyx"[-plan.ndim :]:
            return swapping(plan, self.swap, mirrored[axis])
        return plan


def oriented(flip: Flip, spec: PatchSpec) -> Flip:
    """The step as it acts in the spec's orientation."""
    if not flip.swap or flip.swap_axis is not None:
        return flip
    axis, turned = left_right_axis(spec.orientation), copy.copy(flip)
    turned.__dict__.update(swap_axis=axis, axes=axis if flip.axes == "x" else flip.axes)
    return turned


def check_sides(steps: Sequence[Any], spec: PatchSpec) -> None:
    """Refuse oriented image steps that would show a class of the left side on the right."""
    axis, present = left_right_axis(spec.orientation), set("zyx"[-spec.ndim :])
    sided = sided_classes(spec)
    for flip in (step for step in flattened(steps) if isinstance(step, Flip) and step.swap != ()):
        mirrored = set(flip.axes) & present
        across = flip.swap_axis if flip.swap and flip.swap_axis else axis
        swapped = {number for pair in flip.swap or () for number in pair}
        if max(swapped, default=0) >= spec.num_classes:
            raise ValueError(f"{flip!r} names a class past num_classes, {spec.num_classes}")
        if across == "x" != axis and (sided or not spec.class_names):
            raise ValueError(
                f"{flip!r} swaps classes when x is mirrored, but in the orientation "
                f"{spec.orientation} left and right lie along {axis}. Leave out swap_axis to "
                "follow them, or give class_names if the classes are not left and right."
            )
        sideways = axis if spec.orientation else across
        stay = [name for n, name in sided.items() if n not in swapped or across != sideways]
        if sideways in mirrored and (stay or not (swapped or "x" in mirrored)):
            reason = f"the class {stay[0]!r} names a side" if stay else "it seems to spare them"
            raise ValueError(
                f"{flip!r} mirrors left and right, which lie along {axis} in the orientation "
                f"{spec.orientation}, but {reason}. Leave out {axis}, or exchange the classes "
                "with swap=[(left, right)]. To mirror them as they are, pass swap=(), or pair a "
                "class with itself."
            )
        if (swapped or sided) and mirrored - {across} and across in present:
            for about in ("z" if spec.ndim == 2 else "zyx").replace(across, ""):
                if sum(_widest_turn(step, about) for step in steps) >= 90:
                    raise ValueError(
                        f"{flip!r} and the turns about {about} together mirror left and right "
                        "without exchanging their classes. Turn by less than 90° in all, or mirror "
                        "left and right alone, with Flip(axes='x', swap=[(left, right)])."
                    )


def _widest_turn(step: Any, about: str) -> float:
    """The most degrees by which a step can turn about that axis."""
    if isinstance(step, OneOf):
        return max(_widest_turn(choice, about) for choice in step.steps)
    if isinstance(step, Rotate):
        return np.abs(step._amounts(step.degrees)["zyx".index(about)] or 0).max()
    return 180 if isinstance(step, QuarterTurn) and about not in step.axes else 0
