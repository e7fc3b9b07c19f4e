import numpy as np
import pytest

import segloader as sl
from segloader import augment as a
from tests.scans import noise_case, raw_spec, same_bits, train_loader


@pytest.mark.parametrize(
    "text",
    [
        "Rotate(30)",
        "Rotate(z=180, p=0.2)",
        "Scale((0.8, 1.25), z=1)",
        "Flip()",
        "Flip(axes='yx')",
        "Gamma((0.7, 1.5), invert=True, p=0.1, p_channel=0.5)",
        "GaussianNoise(0.1)",
        "ChannelDropout()",
        "OneOf((Blur(1), Ghosting(0.2)), p=0.5)",
    ],
)
def test_steps_print_as_written(text):
    assert repr(eval(text, vars(a))) == text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Rotate()", "needs its degrees"),
        ("Rotate((30, -30))", "low, high"),
        ("Rotate((1, 2, 3))", "a range"),
        ("Scale(0)", "above 0"),
        ("Gamma(None)", "a number or a range"),
        ("Scale(1, p=1.5)", "p must be from 0 to 1"),
        ("Gamma(float('nan'))", "finite"),
        ("GaussianNoise(-1)", "at least 0"),
        ("Flip(axes='xx')", "each once"),
        ("Flip(axes=(0, 1))", "letters"),
        ("Flip(swap=[(1, 2), (2, 3)])", "no class twice"),
        ("Flip(axes='y', swap=[(1, 2)])", "none of its axes"),
        ("QuarterTurn(axes='zyx')", "a plane"),
        ("Elastic(20)", "could fold"),
        ("CutOut(0.2, boxes=1.5)", "whole"),
        ("OneOf([])", "at least one"),
        ("OneOf([Flip()], weights=[0])", "not all 0"),
        ("Augmentation(image=[Gamma(1)])", "belong in array"),
        ("Augmentation(array=[Flip()])", "belongs in image"),
        ("Augmentation(image=[Flip])", r"write Flip\("),
        ("Augmentation(array=[OneOf([3])])", "no function"),
        ("Augmentation(image=Flip())", "must be a list"),
    ],
)
def test_bad_arguments_are_named(text, message):
    with pytest.raises(ValueError, match=message):
        eval(text, vars(a))


@pytest.mark.parametrize(
    "step",
    [
        a.Rotate(x=10),
        a.Scale(z=2),
        a.Flip(axes="z"),
        a.QuarterTurn(axes="zy"),
        a.Flip(swap=[(1, 3)]),
    ],
)
def test_a_step_that_does_not_fit_the_spec_is_refused_when_the_loader_is_built(tmp_path, step):
    with pytest.raises(ValueError, match=type(step).__name__):
        train_loader(noise_case(tmp_path), raw_spec((8, 8)), [a.OneOf([step], p=0.001)])


@pytest.mark.parametrize("shape", [(4, 6, 8), (6, 8)])
def test_a_users_step_gets_the_patch_and_its_own_generator(tmp_path, shape):
    def step(image, label, rng):
        assert image.shape == (*shape, 2) and image.dtype == np.float32 and label.shape == shape
        image += rng.spawn(1)[0].integers(1, 1000)
        return image[..., ::-1].astype(np.float64), 2 - label.astype(np.int64)

    case = noise_case(tmp_path, channels=2, dtype=np.uint8)
    plain, loader = (train_loader(case, raw_spec(shape), array=steps) for steps in ([], [step]))
    added = set()
    for (image, label), (before, classes) in zip(loader, plain, strict=True):
        (amount,) = np.unique(image - before[..., ::-1])
        added.add(amount)
        np.testing.assert_array_equal(label, 2 - classes)
    assert len(added) == 8 and same_bits(list(loader), list(loader))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x, y, rng: x, r"must return \(image, label\)"),
        (lambda x, y, rng: (x[1:], y), "keep the shapes"),
        (lambda x, y, rng: (x * np.nan, y), "NaN"),
        (lambda x, y, rng: (x + np.float64(1e60), y), "infinite"),
        (lambda x, y, rng: (x, y + 1), "from 0 to 2"),
        (lambda x, y, rng: (x, y / 2), "whole numbers"),
        (lambda x, y, rng: next(iter([])), "StopIteration"),
    ],
)
def test_a_users_step_cannot_spoil_a_patch_silently(tmp_path, step, message):
    with pytest.raises(RuntimeError, match=f"<lambda> failed on case liver_7: .*{message}"):
        train_loader(noise_case(tmp_path, "liver_7"), raw_spec((8, 8)), array=[step])[0]


@pytest.mark.parametrize(
    ("shape", "rotate", "in_plane"),
    [
        ((128, 128, 128), a.Rotate(30, p=0.2), False),
        ((16, 64, 64), a.Rotate(z=180, p=0.2), True),
        ((256, 256), a.Rotate(z=180, p=0.2), False),
        ((128, 256), a.Rotate(z=15, p=0.2), False),
    ],
)
def test_the_nnunet_recipe_follows_the_patch_shape(shape, rotate, in_plane):
    recipe = a.nnunet(sl.PatchSpec(shape, 2))
    assert recipe.image[0] == rotate
    assert (recipe.image[1].z == 1) == (recipe.array[4].axes == "yx") == in_plane


def test_the_nnunet_recipe_acts_as_often_as_nnunets(tmp_path):
    spec = sl.PatchSpec((8, 8, 8), 3)
    recipe = a.nnunet(spec)
    loader = train_loader(noise_case(tmp_path), spec, recipe.image, recipe.array)
    plans = [loader.plan(number) for number in range(4000)]
    acted = [d.step for p in plans for d in p.image_steps + p.array_steps if d.parameters != ()]
    shares = [acted.count(step) / len(plans) for step in (*recipe.image, *recipe.array)]
    np.testing.assert_allclose(
        shares, [0.2, 0.2, 1, 0.1, 0.1, 0.15, 0.15, 0.125, 0.1, 0.3], atol=0.02
    )


@pytest.mark.parametrize("matrix", [[1, 2], np.eye(3)[:2], np.eye(2) * np.nan, np.eye(2) * 1j])
def test_a_users_bad_matrix_names_the_step_and_the_case(tmp_path, matrix):
    class Warp(a.ImageStep):
        def draw(self, rng):
            return a.uniform([1, 2], rng)

        def apply(self, plan, factor):
            return plan.transformed(np.multiply(matrix, factor))

    with pytest.raises(RuntimeError, match=r"Warp failed on case liver_7: .*2×2"):
        train_loader(noise_case(tmp_path, "liver_7"), raw_spec((8, 8)), [Warp()])[0]
