"""Mirroring, and keeping the patient's left and right apart."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from segloader._core.checks import entries, whole
from segloader.augment.spatial import ImageStep, QuarterTurn, Rotate
from segloader.sampling.plan import PatchPlan, stretched, swapping
from segloader.spec.patch_spec import PatchSpec

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_SIDE = re.compile(r"^(left|right)|((?<!c)left|(?<![bp])right)$")  # not cleft, bright or upright
_SHORT_SIDES = {"l": "r", "lt": "rt", "lh": "rh", "li": "re", "links": "rechts", "sin": "dex"}


@dataclass(frozen=True, repr=False, kw_only=True)
class Flip(ImageStep):
    """Mirror each of `axes` with probability ½.

    Args:
        axes: The letters of the axes to mirror.
        swap: Pairs of classes, such as the left and right kidney, that change places when
            `swap_axis` is mirrored. If the spec's class names tell left from right, mirroring
            those needs it. `swap=()` says that the classes may keep their numbers, as the heart's
            ventricles may, which differ in shape.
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

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_axes()
        if self.swap is None:
            return
        pairs = tuple(
            tuple(
                whole("a class in Flip's swap", n) for n in entries("a pair in Flip's swap", pair)
            )
            for pair in entries("Flip's swap", self.swap)
        )
        classes = {number for pair in pairs for number in pair}
        if any(len(pair) != 2 for pair in pairs) or len(classes) != 2 * len(pairs):
            raise ValueError(f"Flip's swap must be pairs with no class twice, not {self.swap!r}")
        if pairs and (axis := self.swap_axis or "x") not in tuple(self.axes):
            raise ValueError(f"Flip's swap_axis {axis!r} is none of its axes {self.axes!r}")
        self.__dict__["swap"] = pairs

    def draw(self, rng: np.random.Generator) -> str:
        """The axes to mirror."""
        return "".join([axis for axis in self.axes if rng.random() < 0.5])

    def apply(self, plan: PatchPlan, axes: str) -> PatchPlan:
        plan = stretched(plan, 1 - 2 * ("z" in axes), 1 - 2 * ("y" in axes), 1 - 2 * ("x" in axes))
        if self.swap and (axis := self.swap_axis or "x") in axes and axis in "zyx"[-plan.ndim :]:
            return swapping(plan, self.swap)
        return plan


def left_right_axis(orientation: str | None) -> str:
    """The letter of the axis that runs between the patient's left and right."""
    return next(a for a, to in zip("xyz", orientation or "LPS", strict=True) if to in "LR")


def sided_classes(spec: PatchSpec) -> list[str]:
    """The class names that say left or right, or that pair up as `Parotid_L` and `Parotid_R` do."""
    words = {name: [w.lower() for w in _WORDS.findall(name)] for name in spec.class_names or ()}
    sided = {name for name, parts in words.items() if any(map(_SIDE.search, parts))}
    for left, parts in words.items():
        for short, other in _SHORT_SIDES.items():
            if short in parts:
                twin = [other if word == short else word for word in parts]
                sided.update(*([left, name] for name in words if words[name] == twin))
    return [name for name in words if name in sided]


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
    for flip in (step for step in steps if isinstance(step, Flip) and step.swap != ()):
        mirrored = set(flip.axes) & present
        across = flip.swap_axis if flip.swap and flip.swap_axis else axis
        if flip.swap and max(map(max, flip.swap)) >= spec.num_classes:
            raise ValueError(f"{flip!r} names a class past num_classes, {spec.num_classes}")
        if not flip.swap and axis in mirrored and (sided or "x" not in mirrored):
            reason = f"the class {sided[0]!r} names a side" if sided else "it seems to spare them"
            raise ValueError(
                f"{flip!r} mirrors left and right, which lie along {axis} in the orientation "
                f"{spec.orientation}, but {reason}. Leave out {axis}, or exchange the classes "
                "with swap=[(left, right)]. To mirror them as they are, pass swap=()."
            )
        if flip.swap and across == "x" != axis and (sided or not spec.class_names):
            raise ValueError(
                f"{flip!r} swaps classes when x is mirrored, but in the orientation "
                f"{spec.orientation} left and right lie along {axis}. Leave out swap_axis to "
                "follow them, or give class_names if the classes are not left and right."
            )
        if (flip.swap or sided) and mirrored - {across} and across in present:
            turns = [step for step in steps if _can_reverse(step, across, spec.ndim)]
            if turns:
                raise ValueError(
                    f"{turns[0]!r} and {flip!r} together mirror left and right without exchanging "
                    "their classes. Turn by less than 90°, or mirror left and right alone, with "
                    "Flip(axes='x', swap=[(left, right)])."
                )


def _can_reverse(step: Any, axis: str, ndim: int) -> bool:
    """Whether the step can turn that axis by a right angle or more."""
    if isinstance(step, QuarterTurn):
        return axis in step.axes
    if not isinstance(step, Rotate):
        return False
    angles = zip("z" if ndim == 2 else "zyx", step._amounts(step.degrees), strict=False)
    return any(about != axis and np.abs(most or 0).max() >= 90 for about, most in angles)
