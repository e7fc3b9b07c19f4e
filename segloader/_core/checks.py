"""Checks of users' arguments, whose errors name the argument."""

import math
import numbers
import operator
from collections.abc import Collection
from typing import Any


def whole(name: str, value: Any, least: int | None = 1) -> int:
    """`value` as an int, which must be at least `least`."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or (least is not None and number < least):
        bound = "" if least is None else f" of at least {least}"
        raise ValueError(f"{name} must be a whole number{bound}, not {value!r}")
    return number


def real(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, positive: bool = False
) -> float:
    """`value` as a finite float from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}")
    number = float(value)
    if positive and number <= 0:
        raise ValueError(f"{name} must be above 0, not {value!r}")
    if not low <= number <= high:
        bounds = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise ValueError(f"{name} must be {bounds}, not {value!r}")
    return number


def entries(name: str, value: Any) -> tuple[Any, ...]:
    """The entries of a list, tuple or array."""
    if not isinstance(value, str | bytes):
        try:
            return tuple(value)
        except TypeError:
            pass
    raise ValueError(f"{name} must be a list or tuple, not {value!r}")


def one_of(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
