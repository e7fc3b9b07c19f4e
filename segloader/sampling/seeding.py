"""Random generators that are pure functions of a seed and a position in the stream."""

from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence


class _Key(ISpawnableSeedSequence):
    """Seeds a generator from a hash, several times quicker than `SeedSequence` does."""

    def __init__(self, text: bytes) -> None:
        self._text, self._children = text, 0

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return np.frombuffer(blake2b(self._text).digest(), dtype, n_words)

    def spawn(self, n_children: int) -> list[Any]:
        first, self._children = self._children, self._children + n_children
        return [_Key(b"%b/%d" % (self._text, n)) for n in range(first, self._children)]


def generator(seed: int, purpose: bytes, number: int = 0) -> np.random.Generator:
    """An independent generator for every seed, purpose and number."""
    return np.random.Generator(np.random.PCG64(_Key(b"%d %b %d" % (seed, purpose, number))))  # type: ignore[arg-type]


def below(count: int, rng: np.random.Generator) -> int:
    """A whole number from 0 to `count - 1`, for a tenth of the cost of `rng.integers`."""
    return int(rng.random() * count)


def new_seed(rng: np.random.Generator) -> int:
    return below(2**53, rng)
