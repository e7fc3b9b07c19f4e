import numpy as np
import pytest
from scipy import ndimage, stats

import segloader as sl
from segloader import augment as a
from tests.scans import noise_case, raw_spec, train_loader, write_case

STEPS = [
    a.GaussianNoise((0.05, 0.1)),
    a.RicianNoise(0.2),
    a.Gamma((0.7, 1.5)),
    a.Gamma((0.7, 1.5), invert=True, keep_stats=True),
    a.Blur((0.5, 2)),
    a.Brightness((0.7, 1.3), shift=(-1, 1)),
    a.Contrast((0.5, 1.5)),
    a.LowResolution((0.3, 0.8)),
    a.BiasField(0.5),
    a.Ghosting((0.1, 0.4)),
    a.CutOut((0.2, 0.5), boxes=(1, 3)),
    a.ChannelDropout(p_channel=1),
    a.PoissonNoise((20, 500)),
]


@pytest.fixture(params=[(7, 18, 37, 2), (18, 37, 2)], ids=["3D", "2D"])
def image(request):
    return np.random.default_rng(1).normal(0.5, 2, request.param).astype(np.float32)


def run(step, image, seed=0):
    label = np.ones(image.shape[:-1], np.uint8)
    before = image.copy()
    result, same = step(image, label, np.random.default_rng(seed))
    np.testing.assert_array_equal(image, before)
    assert same is label and result.dtype == np.float32 and result.shape == image.shape
    return result


def per_channel(function, image):
    return np.stack([function(x.astype(np.float64)) for x in np.moveaxis(image, -1, 0)], -1)


def test_gaussian_noise_is_white_normal_and_new_for_each_seed_and_channel():
    noise = run(a.GaussianNoise(2), np.zeros((61, 63, 65, 2), np.float32)) / 2
    first, second = noise[..., 0].ravel(), noise[..., 1].ravel()
    assert stats.kstest(first, "norm").pvalue > 0.01 and np.abs(first).max() > 4
    for other in (first, second, first**2 - 1):
        spectrum = np.fft.rfft(first) * np.conj(np.fft.rfft(other / other.std()))
        assert np.abs(np.fft.irfft(spectrum, len(first))[1:]).max() / len(first) < 0.012
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.01


def test_rician_noise_has_rices_distribution():
    noisy = run(a.RicianNoise(2), np.full((201, 203, 1), 3, np.float32))
    assert stats.kstest(noisy.ravel(), stats.rice(1.5, scale=2).cdf).pvalue > 0.01


@pytest.mark.parametrize("mean", [0.3, 5, 31, 33, 1000])
def test_poisson_noise_has_poissons_distribution_and_keeps_the_mean(mean):
    flat = np.full((400, 401, 1), 2, np.float32)
    flat[0, 0] = -1
    noisy = run(a.PoissonNoise(mean), flat).ravel()[1:]
    counts = np.rint((noisy + 1) * mean / 3)
    assert noisy.mean(dtype=np.float64) == pytest.approx(2, abs=4 * 3 / np.sqrt(mean * noisy.size))
    values = np.unique(counts)
    seen = np.searchsorted(np.sort(counts), values, "right") / counts.size
    assert np.abs(seen - stats.poisson(mean).cdf(values)).max() < 0.005
    assert counts.max() <= stats.poisson(mean).isf(1e-10)


@pytest.mark.parametrize("gamma", [0.05, 0.7, 1.5, 8])
@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("keep", [False, True])
def test_gamma(image, gamma, invert, keep):
    def wanted(x):
        x = -x if invert else x
        y = ((x - x.min()) / np.ptp(x)) ** gamma * np.ptp(x) + x.min()
        y = (y - y.mean()) / y.std() * x.std() + x.mean() if keep else y
        return -y if invert else y

    result = run(a.Gamma(gamma, invert=invert, keep_stats=keep), image)
    np.testing.assert_allclose(result, per_channel(wanted, image), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("sigma", [0.1, 0.7, 6])
def test_blur_is_scipys(image, sigma):
    wanted = per_channel(lambda x: ndimage.gaussian_filter(x, sigma), image)
    np.testing.assert_allclose(run(a.Blur(sigma), image), wanted, atol=1e-5)
    wanted = ndimage.gaussian_filter1d(image, sigma, axis=-3)
    np.testing.assert_allclose(run(a.Blur(sigma, axes="y"), image), wanted, atol=1e-5)


def test_brightness_and_contrast(image):
    np.testing.assert_allclose(run(a.Brightness(1.5, shift=-1), image), image * 1.5 - 1, atol=1e-5)
    wanted = per_channel(
        lambda x: np.clip((x - x.mean()) * 1.5 + x.mean(), x.min(), x.max()), image
    )
    np.testing.assert_allclose(run(a.Contrast(1.5), image), wanted, atol=1e-5)


def test_low_resolution_is_torchs_down_and_up(image):
    torch = pytest.importorskip("torch")
    planes, shape = torch.from_numpy(image).movedim(-1, 0)[None], image.shape[:-1]
    small = torch.nn.functional.interpolate(
        planes, [round(n * 0.6) for n in shape], mode="nearest-exact"
    )
    wanted = torch.nn.functional.interpolate(
        small, shape, mode={2: "bilinear", 3: "trilinear"}[len(shape)]
    )
    np.testing.assert_allclose(
        run(a.LowResolution(0.6), image), wanted[0].movedim(0, -1), atol=1e-4
    )


def test_ghosting_weakens_lines_of_k_space():
    image = np.random.default_rng(0).normal(size=(5, 36, 1)).astype(np.float32)
    lines = np.where(np.arange(36) % 4 == 0, 1, 1 - 0.3 * 4 / 3)[:, None]
    wanted = np.fft.ifft(np.fft.fft(image, axis=1) * lines, axis=1).real
    np.testing.assert_allclose(run(a.Ghosting(0.3, ghosts=3, axes="x"), image), wanted, atol=1e-5)


@pytest.mark.parametrize("shape", [(7, 18, 37), (18, 37)])
def test_a_bias_field_is_the_exponential_of_a_b_spline(tmp_path, shape):
    case = write_case(tmp_path, "a", np.full((7, 18, 37), 2.0), np.ones((7, 18, 37), np.uint8))
    with pytest.warns(sl.DataWarning):
        loader = train_loader(case, raw_spec(shape), array=[a.BiasField(0.5)])
    field = loader.plan(0).array_steps[0].parameters[0][1]
    knots = np.indices(shape) / np.reshape(shape, (-1, *[1] * len(shape))) * 2 + 1
    wanted = ndimage.map_coordinates(field.control[0], knots, order=3, prefilter=False)
    np.testing.assert_allclose(loader[0][0][..., 0], 2 * np.exp(wanted), rtol=1e-5)
    assert 0.05 < np.abs(wanted).max() <= 0.5


def test_cut_out_clears_one_box_in_all_channels(image):
    result = run(a.CutOut(0.4), image)
    (box,) = ndimage.find_objects((result != image).astype(int))
    assert [side.stop - side.start for side in box] == [
        *(round(n * 0.4) for n in image.shape[:-1]),
        2,
    ]
    assert not result[box].any()


def test_channels_are_chosen_by_their_own_probability_and_one_survives_dropout():
    image = np.ones((2, 2, 3), np.float32)
    changed = np.array(
        [run(a.Brightness(2, p_channel=0.25), image, n)[0, 0] == 2 for n in range(1000)]
    )
    np.testing.assert_allclose(
        [*changed.mean(0), changed.all(1).mean()], [0.25] * 3 + [1 / 64], atol=0.04
    )
    kept = {tuple(run(a.ChannelDropout(p_channel=0.7), image, n)[0, 0]) for n in range(300)}
    assert len(kept) == 7 and (0, 0, 0) not in kept


@pytest.mark.parametrize("step", STEPS, ids=repr)
def test_constant_and_tiny_patches_stay_finite(step):
    for patch in (np.zeros((3, 4, 5, 1)), np.full((1, 1, 2), -7.0), np.ones((1, 1, 1, 1))):
        assert np.isfinite(run(step, patch)).all()


@pytest.mark.parametrize("engine", ["torch", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("shape", "context"), [((7, 18, 21), 0), ((18, 21), 0), ((18, 21), 1)])
@pytest.mark.parametrize("step", STEPS, ids=repr)
def test_torch_runs_every_step_alike(tmp_path, step, shape, context, engine):
    if not pytest.importorskip("torch").cuda.is_available() and engine == "cuda":
        pytest.skip("no CUDA device")
    case, spec = noise_case(tmp_path, channels=2), sl.PatchSpec(shape, 3, context=context)
    ours, theirs = (
        train_loader(case, spec, array=[step], engine=e)[0][0] for e in ("numba", engine)
    )
    assert np.abs(ours - train_loader(case, spec)[0][0]).max() > 0.01
    at_a_tie = 0.002 if isinstance(step, a.PoissonNoise) else 0
    assert (np.abs(ours - theirs) > 2e-4).mean() <= at_a_tie
