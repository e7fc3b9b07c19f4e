"""The loss and metric on cases that lack some classes, against NumPy."""

import numpy as np
import pytest

from segloader.training import Dice, DiceCrossEntropy

RNG = np.random.default_rng(0)
HAS = np.array([[1, 1, 0], [1, 0, 1], [1, 1, 1]], np.float32)
FULL = RNG.integers(0, 3, (3, 4, 5))
LABEL = FULL * np.take_along_axis(HAS, FULL.reshape(3, -1), 1).reshape(FULL.shape).astype(int)
WEIGHTS = HAS[:, None, None]
P = RNG.dirichlet([1] * 3, FULL.shape).astype(np.float32)


def test_the_loss_gives_the_background_to_any_class_that_is_not_labelled():
    true = np.eye(3)[LABEL]
    allowed = true + true[..., :1] * (1 - WEIGHTS)
    entropy = -np.log((allowed * P).sum(-1)).mean()
    dice = 2 * (true * P * WEIGHTS).sum((0, 1, 2)) / ((true + P) * WEIGHTS).sum((0, 1, 2))
    for labels in (LABEL, true):
        loss = DiceCrossEntropy()(labels, P, WEIGHTS)
        assert float(loss) == pytest.approx(entropy + 1 - dice[1:].mean(), abs=1e-4)


@pytest.mark.parametrize("regions", [None, [(1, 2), (2,)]])
def test_the_whole_truth_is_a_perfect_answer(regions):
    groups = regions or [(0,), (1,), (2,)]
    truth = np.stack([np.isin(FULL, group) for group in groups], -1).astype(np.float32)
    weights = np.broadcast_to(WEIGHTS, (*FULL.shape, 3))  # as with an ignore label
    loss, metric = DiceCrossEntropy(regions=regions), Dice(3, regions=regions)
    assert float(loss(LABEL, truth, weights)) < 1e-4 < 0.5 < float(loss(LABEL, truth))
    metric.update_state(LABEL, truth, weights)
    assert float(metric.result()["dice"]) == 1
