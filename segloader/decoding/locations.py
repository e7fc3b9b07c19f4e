"""The sampled places of a label's values, in as little room as they need."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from segloader.decoding.census import _kept, _spread

SEARCHED = 2**14
"""Up to this many voxels, a label is searched when needed. Its places would outweigh it."""


def location_type(voxels: int) -> np.dtype:
    """The narrowest type that holds a flat index into a label of that size."""
    return np.dtype(np.uint16 if voxels <= 2**16 else np.uint32 if voxels <= 2**32 else np.int64)


class Searched(Mapping[int, np.ndarray]):
    """The very places that a census gives, found when first asked for. See `Voxels` for `label`."""

    __slots__ = ("_found", "_label", "_values")

    def __init__(self, label: np.ndarray, values: Sequence[int]) -> None:
        self._label, self._values = label, values
        self._found: dict[int, np.ndarray] = {}

    def __getitem__(self, value: int) -> np.ndarray:
        if (places := self._found.get(value)) is None:
            places = self._found[value] = self._search(value)
        return places

    def _search(self, value: int) -> np.ndarray:
        label, values = self._label, self._values
        if value not in values:
            raise KeyError(value)
        stored = value if label.itemsize == 1 else values.index(value)
        places = (label.ravel() == stored).nonzero()[0]
        if len(places) > (most := _kept(len(values))):
            places = places[_spread(len(places), most)]
        places = places.astype(location_type(label.size))
        places.flags.writeable = False
        return places

    def __reduce__(self) -> tuple[Any, ...]:
        return Searched, (self._label, self._values)

    def __iter__(self) -> Iterator[int]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def as_kept(label: np.ndarray, found: dict[int, np.ndarray]) -> Mapping[int, np.ndarray]:
    """A census's places as `Voxels` holds them."""
    if label.size <= SEARCHED:
        return Searched(label, tuple(found))
    return {value: places.astype(location_type(label.size)) for value, places in found.items()}


def stored(locations: Mapping[int, np.ndarray]) -> list[np.ndarray]:
    """The arrays that take room."""
    return [] if isinstance(locations, Searched) else list(locations.values())
