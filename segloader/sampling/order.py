"""Which case each patch of the stream comes from, and whether it is a foreground patch."""

from fractions import Fraction
from typing import Any

import numpy as np

from segloader.sampling.seeding import generator

CASES_IN_USE = 16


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
        self._recent: dict[Any, np.ndarray] = {}

    def __len__(self) -> int:
        return self._cases * self._samples

    def is_foreground(self, number: int) -> bool:
        """True at even intervals, so that any run of patches has its share to within one."""
        return number * self._hits % self._period < self._hits

    def case(self, number: int) -> int:
        epoch, place = divmod(number, self._cases * self._samples)
        group = place // self._samples * self._groups // self._cases
        first, end = (-(-g * self._cases // self._groups) for g in (group, group + 1))
        turn, seat = divmod(place - first * self._samples, end - first)
        turn += (epoch * self._groups + group) * self._samples
        seats = self._shuffled(b"turn", turn, end - first)
        return int(self._shuffled(b"epoch", epoch, self._cases)[first + seats[seat]])

    def _shuffled(self, purpose: bytes, number: int, count: int) -> np.ndarray:
        order = self._recent.get((purpose, number))
        if order is None:
            if len(self._recent) >= 256:
                self._recent = {}
            order = generator(self._seed, purpose, number).permutation(count)
            self._recent[purpose, number] = order
        return order
