"""Which case each patch of the stream comes from, when some are to be drawn more often."""

from collections.abc import Sequence

import numpy as np

from segloader.sampling.order import CASES_IN_USE, Order
from segloader.sampling.seeding import generator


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

    def case(self, number: int) -> int:
        epoch, place = divmod(number, len(self))
        cases = self._epochs.get(epoch)
        if cases is None:
            if len(self._epochs) >= 4:
                self._epochs = {}
            cases = self._epochs[epoch] = self._epoch(epoch)
        return int(cases[place])

    def _epoch(self, epoch: int) -> np.ndarray:
        rng = generator(self._seed, b"weighted epoch", epoch)
        order = rng.permutation(np.flatnonzero(self._shares))
        marks = (np.arange(len(self)) + rng.random()) / len(self)
        places = np.searchsorted(np.cumsum(self._shares[order])[:-1], marks, side="right")
        groups = places * -(-len(order) // CASES_IN_USE) // len(order)
        return order[places[np.lexsort((rng.random(len(self)), groups))]]
