import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

import segloader as sl
from segloader import augment as a
from segloader import normalize as n
from tests.scans import noise_case, raw_spec, same_bits, train_loader

color = pytest.importorskip("skimage.color")

STEPS = [a.HueSaturation(hue=40, saturation=(0.5, 1.5)), a.Stain(0.2)]
SHAPE = 21, 35


def colours(seed=0, shape=SHAPE):
    """With black, white, a grey, and pure and paired colours."""
    rgb = np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)
    rgb[0, :8] = 255 * np.indices((2, 2, 2)).reshape(3, -1).T
    rgb[0, 8] = 90
    return rgb


def picture(folder, rgb, *further):
    paths = [folder / f"{name}.mha" for name in ("rgb", *range(len(further)), "label")]
    label = (rgb[..., 0] > rgb[..., 1]).astype(np.uint8)
    for path, array in zip(paths, (rgb, *further, label), strict=True):
        sitk.WriteImage(sitk.GetImageFromArray(array, isVector=array.ndim == 3), path)
    return sl.Case("a", paths[:-1], paths[-1])


def expected(step, drawn, rgb, white=255):
    if isinstance(step, a.HueSaturation):
        hue, saturation, value = np.moveaxis(color.rgb2hsv(rgb / white), -1, 0)
        hsv = (hue + drawn[0] / 360) % 1, (saturation * drawn[1]).clip(0, 1), value
        return color.hsv2rgb(np.stack(hsv, -1)) * white
    stains = color.rgb_from_hed[:2] / np.linalg.norm(color.rgb_from_hed[:2], axis=1)[:, None]
    basis = np.vstack([stains, np.cross(*stains)])
    amounts = -np.log10((rgb / white * 255 + 1) / 256) @ np.linalg.inv(basis)
    amounts = amounts * [*drawn[:2], 1] + [*drawn[2:], 0]
    return (10 ** -(amounts @ basis) * 256 - 1).clip(0, 255) * white / 255


@pytest.mark.parametrize("step", [a.HueSaturation((-360, 360), (0, 3)), a.Stain(1)], ids=repr)
@given(seed=st.integers(0, 2**32))
def test_a_step_called_by_itself_agrees_with_its_model(step, seed):
    rgb = colours(seed)
    found = step(rgb, None, np.random.default_rng(seed))[0]
    wanted = expected(step, step.draw(np.random.default_rng(seed), SHAPE), rgb)
    wanted[~rgb.any(axis=-1)] = 0
    np.testing.assert_allclose(found, wanted, rtol=0, atol=2e-3)


def test_a_positive_hue_turns_red_towards_yellow_and_eosin_takes_green():
    rng, red, pink = np.random.default_rng(0), [[[200, 0, 0]]], [[[243, 129, 236]]]
    turned = a.HueSaturation((60, 60))(np.array(red), None, rng)[0]
    np.testing.assert_allclose(turned, [[[200, 200, 0]]], atol=1e-4)

    class MoreEosin(a.Stain):
        def draw(self, rng, shape):
            return 1, 2, 0, 0

    darker = MoreEosin(0)(np.array(pink), None, rng)[0]
    np.testing.assert_allclose(darker, np.square(pink) / 255, atol=1)


@pytest.mark.parametrize("step", STEPS, ids=repr)
@pytest.mark.parametrize(
    ("engine", "normaliser"),
    [(e, n.ZScore()) for e in ("numba", "sitk", "torch")] + [("numba", n.Window(-50, 300))],
)
def test_true_colours_change_but_neither_padding_nor_a_mask(tmp_path, step, engine, normaliser):
    if engine == "torch":
        pytest.importorskip("torch")
    rgb, mask = colours(), colours(1)[..., 0] % 2 + 1
    spec = raw_spec((25, 41), 2, normalize=[normaliser] * 3 + [n.Mask()])
    loader = train_loader(picture(tmp_path, rgb, mask), spec, array=[step], engine=engine)
    image = loader[1][0]
    inside = image[..., 3] > 0
    assert np.array_equal(image[inside][:, 3], mask.ravel()) and not image[~inside].any()
    wanted = expected(step, loader.plan(1).array_steps[0].parameters[0][1], rgb)
    low, span = -50, 350
    if normaliser == n.ZScore():
        low, span = rgb.mean(axis=(0, 1)), rgb.std(axis=(0, 1))
    found = image[inside][:, :3].reshape(rgb.shape) * span + low
    np.testing.assert_allclose(found, wanted, rtol=0, atol=2e-3)


def test_named_channels_in_any_order_and_another_white(tmp_path):
    rgb, step = colours().astype(np.uint16) * 16, a.Stain(0.2, white=4080, channels=[2, 1, 0])
    case = picture(tmp_path, rgb[..., ::-1].copy(), rgb[..., 0])
    loader = train_loader(case, raw_spec(SHAPE, 2), array=[step])
    image = loader[0][0]
    wanted = expected(step, loader.plan(0).array_steps[0].parameters[0][1], rgb, 4080)
    wanted[0, 0] = 0
    np.testing.assert_allclose(image[..., 2::-1], wanted, rtol=0, atol=0.03)
    np.testing.assert_array_equal(image[..., 3], rgb[..., 0])


def test_a_stream_has_the_patches_that_are_made_one_by_one(tmp_path):
    steps = [a.Brightness((0.8, 1.2), p=0.5), a.Stain(0.1, p=0.5), a.Gamma((0.7, 1.5), p=0.5)]
    steps += [a.HueSaturation(20, p=0.5), a.Brightness((0.8, 1.2), p=0.5), a.Gamma(0.8, p=0.5)]
    case, spec = picture(tmp_path, colours()), raw_spec((16, 19), 2, normalize=n.ZScore())
    loader = train_loader(case, spec, [a.Rotate(30)], steps, samples_per_volume=96)
    batches = loader.batches(8, read_threads=1)
    assert same_bits([patch for batch in batches for patch in zip(*batch, strict=True)], [*loader])


@pytest.mark.parametrize("step", STEPS, ids=repr)
@pytest.mark.parametrize(
    "normaliser", [n.Window(20, 200), n.Quantiles(0.1, 0.9), n.ZScore(nonzero=True), n.Mask()]
)
def test_a_normaliser_that_loses_colours_is_refused(tmp_path, step, normaliser):
    spec = raw_spec(SHAPE, 2, normalize=[n.ZScore(), normaliser, n.ZScore()])
    with pytest.raises(
        sl.DataError, match=r"rgb.mha has a (normaliser that cannot be undone|Mask)"
    ):
        train_loader(picture(tmp_path, colours()), spec, array=[a.OneOf([step])])


def test_what_is_no_picture_is_refused(tmp_path):
    rgb, spec = colours(), raw_spec(SHAPE, 2)
    with pytest.raises(ValueError, match="needs red, green and blue, but the scans have 1 channel"):
        train_loader(noise_case(tmp_path), raw_spec((4, 4, 4)), array=STEPS)
    with pytest.raises(sl.DataError, match=r"no plain RGB picture.*channels=\[0, 1, 2\]"):
        train_loader(noise_case(tmp_path, channels=3), raw_spec((4, 4, 4)), array=STEPS)
    with pytest.raises(sl.DataError, match="no plain RGB picture"):
        train_loader(picture(tmp_path, rgb, rgb[..., 0]), spec, array=STEPS)
    with pytest.raises(sl.DataError, match="has the value -5"):
        train_loader(picture(tmp_path, rgb.astype(np.int16) - 5), spec, array=STEPS)
    for scale in (1 / 255, 257):
        with pytest.raises(sl.DataError, match=r"up to (1|65535)\. Give the value of clear glass"):
            train_loader(picture(tmp_path, (rgb * float(scale)).astype("f4")), spec, array=STEPS)


def test_bad_arguments_are_refused():
    class Own(a.Stain):
        def apply(self, x, parameters):
            return x

    for make, message in [
        (lambda: a.Stain(0.1, p_channel=0.5), "use p, not p_channel"),
        (lambda: a.Stain(0.1, channels=[0, 1]), r"\[red, green, blue\]"),
        (lambda: a.Stain((0, 0.1)), "strength"),
        (lambda: a.HueSaturation(saturation=-1), "saturation"),
        (lambda: Own(0.1), "only draw"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            make()
