"""The options of built-in steps that nnU-Net's trainer needs."""

import numpy as np
import pytest
from scipy import stats

from segloader import augment as a
from segloader.sampling.plan import plan_on
from segloader.spec.lattice import Lattice


def test_a_balanced_gamma_is_uniform_on_each_side_of_one():
    step, rng = a.Gamma((0.7, 1.5), balanced=True), np.random.default_rng(0)
    drawn = [step.draw(rng, (4, 4)) for _ in range(3000)]
    assert stats.kstest(drawn, lambda x: np.interp(x, [0.7, 1, 1.5], [0, 0.5, 1])).pvalue > 0.01


@pytest.mark.parametrize("gamma", [0.8, (1, 2), (0.5, 0.9)])
def test_a_balanced_gamma_needs_both_sides(gamma):
    with pytest.raises(ValueError, match="from below 1 to above it"):
        a.Gamma(gamma, balanced=True)


def test_channels_share_the_level_of_noise_but_not_the_noise():
    image, label = np.zeros((100, 100, 3), np.float32), np.zeros((100, 100), np.uint8)
    same, apart = (
        a.GaussianNoise((0, 1), same_sigma=shared)(image, label, np.random.default_rng(0))[0]
        for shared in (True, False)
    )
    np.testing.assert_allclose(same.std(axis=(0, 1)), apart[..., 0].std(), rtol=0.03)
    assert np.ptp(apart.std(axis=(0, 1))) > 0.1
    assert abs(np.corrcoef(same[..., 0].ravel(), same[..., 1].ravel())[0, 1]) < 0.05


@pytest.mark.parametrize("shape", [(4, 4), (4, 4, 4)])
@pytest.mark.parametrize(("kind", "drawn"), [(a.Rotate, (20, -35, 50)), (a.Scale, (0.7, 1.2, 2))])
def test_inverse_undoes_a_step(kind, drawn, shape):
    plan = plan_on(Lattice((9, 9, 9), (1, 1, 1), (1, 1, 1)), "case", (0, 0, 0), shape)
    there = kind(1).apply(plan, drawn)
    back = kind(1, inverse=True).apply(there, drawn)
    assert not np.allclose(there.matrix, plan.matrix)
    np.testing.assert_allclose(back.matrix, plan.matrix, atol=1e-12)
