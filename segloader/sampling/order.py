"""Which case each patch of the stream comes from, and whether it is a foreground patch."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from segloader.sampling.seeding import generator

CASES_IN_USE = 16
_TURNS = 64  # that are shuffled at once


class Order:
    """An epoch shuffles the cases and takes them in groups of at most `CASES_IN_USE`.

    A group gives one patch from each of its cases, `samples` times over, in a new order each
    time. So a batch mixes cases, while only a group's voxels need to be in memory.
    """

    def __init__(self, cases: int, samples: int, foreground_fraction: float, seed: int) -> None:
        self._cases, self._samples, self._seed = cases, samples, seed
        self._groups = -(-cases // CASES_IN_USE)
        share = Fraction(foreground_fraction).limit_denominator(10**6)
        self._hits, self._period = share.numerator, share.denominator
        self._recent: dict[tuple[int, int, int], np.ndarray] = {}
        self._shuffled = -1, np.empty(0, np.int64)

    def __len__(self) -> int:
        return self._cases * self._samples

    def is_foreground(self, number: Any) -> Any:
        """True at even intervals, so that any run of patches has its share to within one."""
        return number % self._period * self._hits % self._period < self._hits

    def case(self, number: int) -> int:
        cases, seat = self._run(number)
        return int(cases[seat])

    def cases(self, numbers: range) -> list[int]:
        """For consecutive numbers."""
        found: list[int] = []
        while missing := len(numbers) - len(found):
            cases, seat = self._run(numbers[len(found)])
            found += cases[seat : seat + missing].tolist()
        return found

    def _run(self, number: int) -> tuple[np.ndarray, int]:
        """The cases of a run of patches, and that patch's place in it."""
        epoch, place = divmod(number, self._cases * self._samples)
        group = place // self._samples * self._groups // self._cases
        first = self._first(group)
        size = self._first(group + 1) - first
        block, seat = divmod(place - first * self._samples, size * _TURNS)
        cases = self._recent.get((epoch, group, block))
        if cases is None:
            if len(self._recent) >= 64:
                self._recent = {}
            cases = self._recent[epoch, group, block] = self._block(epoch, group, block)
        return cases, seat

    def _first(self, group: int) -> int:
        return -(-group * self._cases // self._groups)

    def _block(self, epoch: int, group: int, block: int) -> np.ndarray:
        """The cases of a group's patches, for up to `_TURNS` turns."""
        shuffled = self._shuffled
        if shuffled[0] != epoch:
            order = generator(self._seed, b"epoch", epoch).permutation(self._cases)
            shuffled = self._shuffled = epoch, order
        members = shuffled[1][self._first(group) : self._first(group + 1)]
        turns = min(self._samples, _TURNS)
        rng = generator(self._seed, b"epoch %d group %d" % (epoch, group), block)
        return rng.permuted(np.tile(members, (turns, 1)), axis=1).ravel()


class WeightedOrder(Order):
    """An epoch is as long as without weights, and gives each case its share to within one patch.

    Cases still come in shuffled groups, so that few are in use at a time.
    """

    def __init__(
        self, weights: Sequence[float], samples: int, foreground_fraction: float, seed: int
    ) -> None:
        super().__init__(len(weights), samples, foreground_fraction, seed)
        self._shares = np.divide(weights, sum(weights))
        self._epochs: dict[int, np.ndarray] = {}

    def _run(self, number: int) -> tuple[np.ndarray, int]:
        epoch, place = divmod(number, len(self))
        cases = self._epochs.get(epoch)
        if cases is None:
            if len(self._epochs) >= 4:
                self._epochs = {}
            cases = self._epochs[epoch] = self._epoch(epoch)
        return cases, place

    def _epoch(self, epoch: int) -> np.ndarray:
        rng = generator(self._seed, b"weighted epoch", epoch)
        order = rng.permutation(np.flatnonzero(self._shares))
        marks = (np.arange(len(self)) + rng.random()) / len(self)
        places = np.searchsorted(np.cumsum(self._shares[order])[:-1], marks, side="right")
        groups = places * -(-len(order) // CASES_IN_USE) // len(order)
        return order[places[np.lexsort((rng.random(len(self)), groups))]]
