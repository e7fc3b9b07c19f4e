"""Changed copies of a recipe: with a name for each step, or without one of them."""

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from segloader.augment.augmentation import Augmentation
from segloader.augment.running import margin_of
from segloader.augment.step import OneOf, Step, flattened, name_of


class _Renamed:
    """A user's function, which can be given another name."""

    def __init__(self, function: Any) -> None:
        self._function = function

    @property
    def margin(self) -> int:
        return margin_of(self._function)

    def __call__(self, *patch: Any) -> Any:
        return self._function(*patch)


def distinctly_named(recipe: Augmentation) -> Augmentation:
    """The same steps, with those that share a name as "Gamma", "Gamma #2" and so on."""
    seen: Counter[str] = Counter()

    def named(step: Any) -> Any:
        name = name_of(step)
        seen[name] += 1
        if seen[name] == 1:
            return step
        twin = copy.copy(step) if isinstance(step, Step) else _Renamed(step)
        object.__setattr__(twin, "__name__", f"{name} #{seen[name]}")
        return twin

    def walk(step: Any) -> Any:
        if isinstance(step, OneOf):
            return replace(step, steps=[walk(choice) for choice in step.steps])
        return named(step)

    return _mapped(recipe, walk)


def step_names(steps: Any) -> list[str]:
    return [name_of(step) for step in flattened(steps)]


def without(recipe: Augmentation, name: str) -> Augmentation:
    """The recipe with that step struck out. In a `OneOf`, the others take its turns."""

    def walk(step: Any) -> Any:
        if not isinstance(step, OneOf):
            return None if name_of(step) == name else step
        pairs = zip(map(walk, step.steps), step.weights or [1] * len(step.steps), strict=True)
        kept = [(choice, weight) for choice, weight in pairs if choice is not None and weight]
        if not kept:
            return None
        return replace(step, steps=[c for c, _ in kept], weights=[w for _, w in kept])

    return _mapped(recipe, walk)


def _mapped(recipe: Augmentation, change: Callable[[Any], Any]) -> Augmentation:
    image = [step for step in map(change, recipe.image) if step is not None]
    array = [step for step in map(change, recipe.array) if step is not None]
    return replace(recipe, image=image, array=array)
