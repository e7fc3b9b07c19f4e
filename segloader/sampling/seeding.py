"""Random generators that are pure functions of a seed and a position in the stream."""

from functools import lru_cache
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

from segloader._core.columns import truncated

_BITS = 2**64 - 1
_STRIDE, _BRANCHING = 0x9E3779B97F4A7C15, 0xD1342543DE82EF95


def _mixed(state: Any) -> Any:
    """SplitMix64's output (Steele, Lea and Flood, 2014), for an int or a column of uint64."""
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _BITS
    state = (state ^ state >> 27) * 0x94D049BB133111EB & _BITS
    return state ^ state >> 31


class Uniforms:
    """A counter-based generator for one patch, or for a column of patches at once.

    A draw is a hash of the seed, the patch's number, the branch and a count. So each step has a
    branch of its own, whose draws do not depend on what other steps drew.
    """

    __slots__ = ("_branch", "_counter", "_state")

    def __init__(self, state: Any, branch: int = 0) -> None:
        self._state, self._branch, self._counter = state, branch, branch

    @classmethod
    def of(cls, seed: int, purpose: bytes, number: Any) -> "Uniforms":
        """`number` is an int, or a column of uint64."""
        return cls(_mixed(number * _STRIDE + _key(seed, purpose) & _BITS))

    def random(self) -> Any:
        """From 0 up to, not including, 1."""
        self._counter = counter = self._counter + _STRIDE & _BITS
        return (_mixed(self._state + counter & _BITS) >> 11) * 2.0**-53

    def branch(self, number: int) -> "Uniforms":
        return Uniforms(self._state, _branch(self._branch, number))

    def row(self, row: int) -> "Uniforms":
        """The generator of one of a column's patches, as it stands."""
        single = Uniforms(self._state.item(row), self._branch)
        single._counter = self._counter
        return single


@lru_cache(1024)
def _branch(parent: int, number: int) -> int:
    return (parent + number + 1) * _BRANCHING & _BITS


@lru_cache(64)
def _key(seed: int, purpose: bytes) -> int:
    return int.from_bytes(blake2b(b"%d %b" % (seed, purpose), digest_size=8).digest())


Random = np.random.Generator | Uniforms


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


def below(count: Any, rng: Random) -> Any:
    """A whole number from 0 to `count - 1`, for a tenth of the cost of `rng.integers`."""
    return truncated(rng.random() * count)


def new_seed(rng: Random) -> Any:
    return below(2**53, rng)
