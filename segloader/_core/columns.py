"""Arithmetic on one patch's number, or on a *column*: an array with a number for each of many.

Code that plans a patch is written once, with these in place of branches. It gives the same bits for
both, as long as it avoids `sum`, which rounds plain floats differently, and `math`.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray


def is_column(value: Any) -> bool:
    return type(value) is ndarray


def where(condition: Any, value: Any, otherwise: Any) -> Any:
    if type(condition) is ndarray:
        return value if value is otherwise else np.where(condition, value, otherwise)
    return value if condition else otherwise


def larger(a: Any, b: Any) -> Any:
    return np.maximum(a, b) if type(a) is ndarray or type(b) is ndarray else b if b > a else a


def smaller(a: Any, b: Any) -> Any:
    return np.minimum(a, b) if type(a) is ndarray or type(b) is ndarray else b if b < a else a


def truncated(value: Any) -> Any:
    """As `int`."""
    return value.astype(np.int64) if type(value) is ndarray else int(value)


def rounded(value: Any) -> Any:
    """As `round`, but a column keeps its type."""
    return np.rint(value) if type(value) is ndarray else round(value)


def greatest(value: Any) -> Any:
    """Over all patches."""
    return value.max().item() if type(value) is ndarray else value


def through(function: np.ufunc, value: Any) -> Any:
    return function(value) if type(value) is ndarray else float(function(value))


def columns_of(rows: Iterable[Sequence[Any]], index: ndarray) -> list[Any]:
    """Each column of the rows, taken at `index`. One that never varies is just its value."""
    return [
        values[0] if values.count(values[0]) == len(values) else np.array(values)[index]
        for values in zip(*rows, strict=True)
    ]
