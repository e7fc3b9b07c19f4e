"""Merging masks, which may overlap, into one label."""

from collections import Counter

import numpy as np

from segloader.decoding.labels import smallest_type

_SLAB = 1 << 22  # voxels that are compared at a time
_MOST_NAMED = 5


class Canvas:
    """Paints masks over one another, and notes the overlaps that may be mistakes."""

    def __init__(self, shape: tuple[int, ...], values: list[int], background: int) -> None:
        dtype = smallest_type(min([background, *values]), max([background, *values]))
        self.voxels = np.full(shape, background, dtype) if background else np.zeros(shape, dtype)
        self._background = background
        self._names: dict[int, str] = {}
        self._sizes: Counter[int] = Counter()
        self._overlaps: list[str] = []

    def paint(self, layer: np.ndarray, own: int | None, value: int, name: str) -> set[int]:
        """Paint where `layer` is `own`, or with None where it is not 0.

        Returns the lowest and highest values found there, which for a true mask are one.
        """
        ends: set[int] = set()
        under: Counter[int] = Counter()
        step = max(_SLAB // layer[0].size, 1)
        for start in range(0, len(layer), step):
            part, target = layer[start : start + step], self.voxels[start : start + step]
            if not (part.max() if part.dtype.kind == "u" else part.any()):
                continue
            inside = part != 0 if own is None else part == own
            found, counts = np.unique(target[inside], return_counts=True)
            under.update(dict(zip(found.tolist(), counts.tolist(), strict=True)))
            target[inside] = value
            if len(found):
                ends |= {int(part[inside].min()), int(part[inside].max())}
        self._names.setdefault(value, name)
        others = [other for other in under if other not in (value, self._background)]
        for other in others:
            self._sizes[other] -= under[other]
            if not self._sizes[other]:
                self._overlaps.append(f"{name} hides all of {self._names[other]}")
            elif len(others) > 1 or under[self._background]:
                self._overlaps.append(
                    f"{name} takes {under[other]:,} voxels from {self._names[other]}"
                )
        self._sizes[value] += under.total() - under[value]
        return ends

    def doubt(self) -> str | None:
        """What to say of the overlaps in which the later mask does not lie inside the other."""
        if not self._overlaps:
            return None
        more = len(self._overlaps) - _MOST_NAMED
        listing = "; ".join(self._overlaps[:_MOST_NAMED]) + f"; and {more} more" * (more > 0)
        return (
            f"has masks that overlap, where the later class wins: {listing}. "
            "The spec's class_names set their order."
        )
