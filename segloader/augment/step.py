"""What all steps share: a probability, ranges, printing as written, and `OneOf`."""

import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, MISSING, dataclass, fields, is_dataclass
from itertools import accumulate, pairwise
from typing import Any, ClassVar

import numpy as np

from segloader._core.checks import entries, real, whole
from segloader.sampling.seeding import Random, Uniforms, below, generator, new_seed

Range = float | tuple[float, float]
"""A fixed value, or the ends of a uniform range."""


def uniform(value: Range, rng: np.random.Generator) -> float:
    """The number itself, or a uniform draw from the range `(low, high)`."""
    return amount(value, rng) if isinstance(value, (tuple, list)) else value


def amount(value: Range, rng: Random) -> Any:
    """The same as a float, or as a column of them."""
    if isinstance(value, (tuple, list)):
        return float(value[0]) + float(value[1] - value[0]) * rng.random()
    return float(value)


def count(value: int | tuple[int, int], rng: np.random.Generator) -> int:
    """A fixed count, or one from a range with both its ends."""
    return value[0] + below(value[1] - value[0] + 1, rng) if isinstance(value, tuple) else value


def happens(p: float, rng: Random) -> Any:
    return True if p >= 1 else rng.random() < float(p)


def name_of(step: Any) -> str:
    """What errors and the profiler call a step."""
    step = getattr(step, "func", step)  # a functools.partial
    return getattr(step, "__name__", type(step).__name__)


def axis_numbers(axes: str, ndim: int) -> list[int]:
    """Where the named axes lie in a patch's shape. A 2D patch has no z."""
    return [number for number, axis in enumerate("zyx"[-ndim:]) if axis in axes]


Check = Callable[[str, Any], Any]
"""Takes what to call an argument, and its value. Returns the value to keep."""


def ranged(low: float = -math.inf, high: float = math.inf, *, positive: bool = False) -> Check:
    """The check of a `Range`, which turns a list into a tuple."""

    def check(what: str, value: Any) -> Any:
        is_pair = isinstance(value, tuple | list) and len(value) == 2
        if not (is_pair or isinstance(value, numbers.Real)):
            raise ValueError(f"{what} must be a number or a range (low, high), not {value!r}")
        ends = [real(what, end, low, high, positive=positive) for end in _ends(value)]
        if ends[0] > ends[-1]:
            raise ValueError(f"{what} must be a range (low, high), not {value!r}")
        return tuple(value) if is_pair else value

    return check


def counts(what: str, value: Any) -> Any:
    """The check of a count, or a range of counts."""
    for end in _ends(value := ranged()(what, value)):
        whole(what, end)
    return value


def _ends(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple | list) else [value]


def letters(what: str, axes: Any) -> str:
    """The check of a step's axes."""
    if not isinstance(axes, str) or not axes or len(set(axes) & set("zyx")) != len(axes):
        raise ValueError(f"{what} must be some of the letters z, y and x, each once, not {axes!r}")
    return axes


class Step:
    p: float = 1.0

    _checks: ClassVar[dict[str, Check]] = {}  # by the name of the field

    def __post_init__(self) -> None:
        real(f"{name_of(self)}'s p", self.p, 0, 1)
        for name, check in self._checks.items():
            self.__dict__[name] = check(f"{name_of(self)}'s {name}", getattr(self, name))

    def __repr__(self) -> str:
        if not is_dataclass(self):
            return f"{name_of(self)}()"
        given = [
            f for f in fields(self) if f.default is MISSING or getattr(self, f.name) != f.default
        ]
        given.sort(key=lambda f: (bool(f.kw_only), f.name in ("p", "p_channel", "channels")))
        words = (f"{f.name}=" * bool(f.kw_only) + repr(getattr(self, f.name)) for f in given)
        return f"{name_of(self)}({', '.join(words)})"

    def _check_fits(self, ndim: int) -> None:
        """Raise a ValueError if the step cannot act on patches with this many axes."""
        if ndim == 2 and getattr(self, "axes", None) == "z":
            raise ValueError(f"{self!r} acts along z, but 2D patches have only y and x")


def takes_columns(step: Any) -> bool:
    """Whether a step's draw and its work hold for a column of patches. No subclass inherits that.

    Such a step calls only `rng.random()`, always equally often, and never branches on the result.
    """
    return "_takes_columns" in vars(type(step))


def generator_for(step: Any, rng: Uniforms) -> Any:
    """What the step's `draw` gets."""
    return rng if takes_columns(step) else generator(new_seed(rng), b"draw")


def step_failure(step: Any, case: str, error: BaseException) -> RuntimeError:
    """An error that still says what happened after tf.data has reduced it to text."""
    return RuntimeError(
        f"the step {name_of(step)} failed on case {case}: {type(error).__name__}: {error}"
    )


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


def acting(
    steps: Sequence[Any], rng: Uniforms, picked: Sequence[Any] = ()
) -> Iterator[tuple[Any, Any, Uniforms]]:
    """The steps that act, each with where it does and its generator. A function always acts."""
    for place, step in enumerate(steps):
        own = rng.branch(place)
        acts = happens(step.p, own) if isinstance(step, Step) else True
        if (acts := acts & picked[place] if picked else acts) is False:
            continue
        if not isinstance(step, OneOf):
            yield step, acts, own
            continue
        totals = [0.0, *accumulate(map(float, step.weights or [1] * len(step.steps)))]
        mark = own.random() * totals[-1]
        choices = [acts & (low <= mark) & (mark < high) for low, high in pairwise(totals)]
        yield from acting(step.steps, own, choices)


def flattened(steps: Sequence[Any]) -> Iterator[Any]:
    """Every step that could act."""
    for step in steps:
        yield from flattened(step.steps) if isinstance(step, OneOf) else [step]
