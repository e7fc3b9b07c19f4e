"""The counter-based generator, and the distributions that steps draw from it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from segloader import augment as a
from segloader.sampling.seeding import Uniforms
from tests.scans import noise_case, raw_spec, train_loader

LEVEL = 1e-3


def test_the_generator_is_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    rng = Uniforms(1234567)
    assert [rng.random() for _ in published] == [(bits >> 11) / 2**53 for bits in published]


@given(seed=st.integers(), first=st.integers(0, 2**62), branch=st.integers(0, 99))
def test_a_column_holds_each_patchs_own_draws(seed, first, branch):
    numbers = range(first, first + 4)
    together = Uniforms.of(seed, b"patch", np.array(numbers, np.uint64)).branch(branch)
    alone = [Uniforms.of(seed, b"patch", number).branch(branch) for number in numbers]
    assert together.random().tolist() == [rng.random() for rng in alone]
    assert together.row(2).random() == alone[2].random()


def test_neighbouring_seeds_numbers_branches_and_counts_are_independent():
    count, columns = 20_000, []
    for seed, first in [(0, 0), (0, 1), (1, 0)]:
        rng = Uniforms.of(seed, b"patch", np.arange(first, first + count, dtype=np.uint64))
        branches = [rng.branch(i).branch(j) for i in range(3) for j in range(3)]
        columns += [one.random() for one in (rng, rng.branch(1), *branches) for _ in range(2)]
    assert min(stats.kstest(column, "uniform").pvalue for column in columns) > LEVEL / len(columns)
    assert np.abs(np.corrcoef(columns) - np.eye(len(columns))).max() < 5 / count**0.5


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    case = noise_case(tmp_path_factory.mktemp("draws"), shape=(8, 10, 12), channels=2)
    image = [a.Rotate(30, x=(5, 10)), a.Scale((0.7, 1.4), z=(1, 2)), a.QuarterTurn(), a.Flip()]
    array = [a.Gamma((0.5, 3), balanced=True), a.GaussianNoise((0, 2), p_channel=0.3)]
    loader = train_loader(case, raw_spec((4, 4, 4)), image, array, foreground_fraction=0)
    return [loader.plan(number) for number in range(2000)]


def test_amounts_follow_their_closed_forms(plans):
    angles, factors = (np.array([p.image_steps[n].parameters for p in plans]).T for n in (0, 1))
    gammas = np.array([[gamma for _, gamma in p.array_steps[0].parameters] for p in plans]).T
    shares = [
        *((angles[:2] + 30) / 60),
        (angles[2] - 5) / 5,
        factors[0] - 1,
        (factors[1] - 0.7) / 0.7,
        *np.interp(gammas, [0.5, 1, 3], [0, 0.5, 1]),
    ]
    assert (factors[1] == factors[2]).all()
    assert min(stats.kstest(share, "uniform").pvalue for share in shares) > LEVEL
    assert np.abs(np.corrcoef(shares) - np.eye(len(shares))).max() < 0.1


def test_choices_and_positions_are_as_likely_as_documented(plans):
    def counts(values):
        return np.unique(values, return_counts=True)[1]

    turns, flips = (counts([p.image_steps[n].parameters for p in plans]) for n in (2, 3))
    corners = [counts(along) for along in np.transpose([p.centre for p in plans])]
    assert list(map(len, [turns, flips, *corners])) == [4, 8, 5, 7, 9]
    assert min(stats.chisquare(found).pvalue for found in (turns, flips, *corners)) > LEVEL
    noisy = counts([sum(2**n for n, _ in p.array_steps[1].parameters) for p in plans])
    assert stats.chisquare(noisy, np.array([49, 21, 21, 9]) * len(plans) / 100).pvalue > LEVEL


def test_a_quarter_turn_back_is_three_forward(plans):
    back, forward = (a.QuarterTurn().apply(plans[0], turns) for turns in (-1, 3))
    assert back.matrix == forward.matrix
