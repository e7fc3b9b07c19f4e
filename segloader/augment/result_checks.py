"""Checks of what a user's own step returns."""

from typing import Any

import numpy as np


def checked_pair(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"it must return (image, label), not {type(result).__name__}")
    return result[0], result[1]


def checked_image(image: Any) -> np.ndarray:
    """As float32."""
    with np.errstate(over="ignore"):
        values = np.asarray(image, np.float32)
    if not np.isfinite(values).all():
        raise ValueError("it returned an image with NaN or infinite values")
    return values


def check_classes(label: np.ndarray, highest: int) -> None:
    fractional = label.dtype.kind == "f" and (label != np.rint(label)).any()
    if fractional or label.min() < 0 or label.max() > highest:
        raise ValueError(
            f"its label must hold whole numbers from 0 to {highest}, but has {label.dtype} values "
            f"from {label.min()} to {label.max()}"
        )
