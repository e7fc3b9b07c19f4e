"""Users' own ArrayStep, `channels`, and subclasses of built-in steps."""

from dataclasses import dataclass

import numpy as np
import pytest

from segloader import augment as a
from tests.scans import noise_case, raw_spec, train_loader

STEPS = [
    "BiasField(0.5, {})",
    "Blur(1, {})",
    "Brightness(2, {})",
    "ChannelDropout(p_channel=1, {})",
    "Contrast(0.5, {})",
    "CutOut(0.5, {})",
    "Gamma(2, {})",
    "GaussianNoise(1, {})",
    "Ghosting(0.5, {})",
    "LowResolution(0.5, {})",
    "PoissonNoise(9, {})",
    "RicianNoise(1, {})",
]


@dataclass(frozen=True)
class Lift(a.ArrayStep):
    most: float

    def draw(self, rng, shape):
        return rng.uniform(1, self.most), shape

    def apply(self, x, parameters):
        assert x.shape[-len(parameters[1]) :] == parameters[1]
        return x + parameters[0]


@pytest.fixture
def case(tmp_path):
    return noise_case(tmp_path, channels=3)


@pytest.mark.parametrize("text", STEPS)
def test_a_built_in_step_keeps_to_its_channels(case, text):
    step, spec = eval(text.format("channels=[2, 0]"), vars(a)), raw_spec((4, 8, 8))
    image, plain = train_loader(case, spec, array=[step])[0][0], train_loader(case, spec)[0][0]
    assert (image != plain).any(axis=(0, 1, 2)).tolist() == [True, False, True]
    assert repr(step).endswith("channels=(2, 0))")


@pytest.mark.parametrize("engine", ["numba", "sitk", "torch"])
@pytest.mark.parametrize(("shape", "context"), [((4, 8, 8), 0), ((8, 8), 0), ((8, 8), 1)])
def test_a_users_step_acts_as_it_was_drawn(case, engine, shape, context):
    spec = raw_spec(shape, context=context)
    steps = [a.Brightness(2), Lift(9, p=0.5, channels=[1]), a.Brightness(3)]
    loader, plain = train_loader(case, spec, array=steps, engine=engine), train_loader(case, spec)
    lifts = []
    for number in range(12):
        drawn = dict(loader.plan(number).array_steps).get(steps[1], [(1, (0,))])
        lifts.append(drawn[0][1][0])
        added = np.repeat([0, lifts[-1], 0], 2 * context + 1)
        np.testing.assert_allclose(loader[number][0], (2 * plain[number][0] + added) * 3, 1e-5)
    assert 0 < np.count_nonzero(lifts) < 12


def test_a_users_step_can_be_called():
    image, _ = Lift(1, channels=[0])(np.zeros((4, 4, 2)), None, np.random.default_rng(0))
    assert image.mean(axis=(0, 1)).tolist() == [1, 0]


def test_overrides_of_a_built_in_step_are_obeyed(case):
    class Called(a.Brightness):
        def __call__(self, image, label, rng):
            image, label = super().__call__(image, label, rng)
            return -image, label

    class Applied(a.Brightness):
        def apply(self, x, parameters):
            return -super().apply(x, parameters)

    class Drawn(a.Brightness):
        def draw(self, rng, shape):
            return -2.0, 0.0

    class Pick(a.OneOf):
        pass

    spec = raw_spec((4, 8, 8))
    plain = train_loader(case, spec)
    for step in (Called(2, p=0.5), Applied(2, p=0.5), Drawn(2, p=0.5), Pick([Drawn()], p=0.5)):
        loader = train_loader(case, spec, array=[step])
        factors = {round(float(loader[n][0].sum() / plain[n][0].sum()), 3) for n in range(16)}
        assert factors == {1, -2}


def test_what_cannot_be_obeyed_is_refused(case):
    class Turn(a.Rotate):
        def __call__(self, image, label, rng):
            return image, label

    class Half(a.ArrayStep):
        def draw(self, rng):
            return None

    class Forgetful(Lift):
        def apply(self, x, parameters):
            x += 1

    with pytest.raises(ValueError, match="Turn has a __call__, which is never used"):
        a.Augmentation(image=[Turn(30)])
    with pytest.raises(ValueError, match=r"Half needs a method draw\(self, rng, shape\)"):
        a.Augmentation(array=[Half()])
    with pytest.raises(RuntimeError, match=r"Forgetful failed on case a: .*not None"):
        train_loader(case, raw_spec((8, 8)), array=[Forgetful(2)])[0]
    with pytest.raises(ValueError, match="names channel 3, but the scans have 3"):
        train_loader(case, raw_spec((8, 8)), array=[a.OneOf([a.Blur(1, channels=[3])])])
    for channels in (0, [], [1, 1], [-1], "t1"):
        with pytest.raises(ValueError, match="Blur's channels"):
            a.Blur(1, channels=channels)


def test_a_call_of_ones_own_keeps_to_its_channels(case):
    class Raised(a.Brightness):
        def __call__(self, image, label, rng):
            image += 100
            return image, label

    spec, step = raw_spec((8, 8)), Raised(channels=[1])
    added = train_loader(case, spec, array=[step])[0][0] - train_loader(case, spec)[0][0]
    np.testing.assert_allclose(added.mean(axis=(0, 1)), [0, 100, 0], atol=1e-3)
    with pytest.raises(ValueError, match="slices of context"):
        train_loader(case, raw_spec((8, 8), context=1), array=[step])
