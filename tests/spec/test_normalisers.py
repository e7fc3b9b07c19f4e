import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

import segloader as sl
from segloader import augment, normalize
from tests.scans import raw_spec, train_loader, write_case

SHAPE = (10, 12, 20)


def scan(folder, name="a", gain=1.0, seed=0):
    rng = np.random.default_rng(seed)
    image = (rng.gamma(2, 100, SHAPE) * gain - 50).astype(np.float32)
    image[:3] = 0
    label = (rng.random(SHAPE) < 0.5).astype(np.uint8)
    return write_case(folder, name, image, label), image.astype(np.float64), label


def scaled(x, low, high):
    return (np.clip(x, low, high) - low) / (high - low)


KNOWN = [
    (normalize.ZScore(), lambda x: (x - x.mean()) / x.std()),
    (normalize.ZScore(nonzero=True), lambda x: (x != 0) * (x - x[x != 0].mean()) / x[x != 0].std()),
    (normalize.Window(20, 240), lambda x: scaled(x, 20, 240)),
    (normalize.Quantiles(0.01, 0.9), lambda x: scaled(x, *np.quantile(x, [0.01, 0.9]))),
    (normalize.CT(low=-20, high=300, mean=90, std=40), lambda x: (np.clip(x, -20, 300) - 90) / 40),
    (
        normalize.HistogramMatch(levels=(0, 0.6, 0.9), landmarks=(-1, 0, 5)),
        lambda x: np.interp(x, np.quantile(x, [0, 0.6, 0.9]), [-1, 0, 5]),
    ),
]


@pytest.mark.parametrize("engine", ["numba", "sitk", "torch"])
@pytest.mark.parametrize(("normaliser", "truth"), KNOWN, ids=[repr(n) for n, _ in KNOWN])
def test_normalisers_act_on_the_scan_before_it_is_interpolated(tmp_path, normaliser, truth, engine):
    if engine == "torch":
        pytest.importorskip("torch")
    case, image, _ = scan(tmp_path)
    spec = sl.PatchSpec(SHAPE, 2, normalize=normaliser)
    np.testing.assert_allclose(
        train_loader(case, spec, engine=engine)[0][0][..., 0], truth(image), atol=1e-5
    )
    moved = train_loader(
        case, spec, [augment.Translate(0.25)], engine=engine, foreground_fraction=0
    )
    wanted = ndimage.shift(truth(image), 0.25, order=1, mode="nearest")
    np.testing.assert_allclose(moved[0][0][..., 0], wanted, atol=1e-4)


def test_all_three_loaders_use_the_whole_volumes_statistics(tmp_path):
    case, image, _ = scan(tmp_path)
    wanted, spec = KNOWN[0][1](image), sl.PatchSpec(SHAPE[1:], 2)
    for loader in (sl.TrainLoader([case], spec), sl.ValidationLoader([case], spec)):
        np.testing.assert_allclose(
            loader[1][0][..., 0], wanted[int(loader.plan(1).centre[0])], atol=1e-5
        )
    (windows,) = sl.TestLoader([case], spec).dataset(10, case="a")
    np.testing.assert_allclose(windows[..., 0], wanted, atol=1e-5)


def test_each_channel_has_its_own_normaliser(tmp_path):
    _, image, label = scan(tmp_path)
    case = write_case(tmp_path, "b", np.stack([image, image * 2], -1).astype(np.float32), label)
    patch, _ = train_loader(
        case, sl.PatchSpec(SHAPE, 2, normalize=[None, normalize.Window(0, 400)])
    )[0]
    np.testing.assert_allclose(patch, np.stack([image, scaled(image, 0, 200)], -1), atol=1e-4)
    with pytest.raises(sl.DataError, match="2 channels, but normalize lists 3"):
        train_loader(case, sl.PatchSpec(SHAPE, 2, normalize=[None] * 3))


def test_ct_is_fitted_to_the_training_foreground_and_saved(tmp_path):
    scans = [scan(tmp_path, str(n), 1 + n, n) for n in range(3)]
    cases, unfitted = (
        [case for case, _, _ in scans],
        sl.PatchSpec(SHAPE, 2, normalize=normalize.CT()),
    )
    with pytest.raises(ValueError, match=r"spec\.fit"):
        sl.ValidationLoader(cases, unfitted)
    spec = unfitted.fit(cases[:2])
    values = np.concatenate([image[label > 0] for _, image, label in scans[:2]])
    wanted = [*np.percentile(values, [0.5, 99.5]), values.mean(), values.std()]
    np.testing.assert_allclose(list(vars(spec.normalize).values()), wanted, rtol=0.03)
    spec.save(tmp_path / "spec.json")
    assert sl.PatchSpec.load(tmp_path / "spec.json") == spec == spec.fit(cases[2:])


def test_histogram_matching_undoes_a_monotonic_change(tmp_path):
    image = np.random.default_rng(0).uniform(1, 2, SHAPE).astype(np.float32)
    label = (image > 1.5).astype(np.uint8)
    cases = [
        write_case(tmp_path, name, x, label) for name, x in (("a", image), ("b", 100 * image**3))
    ]
    spec = sl.PatchSpec(SHAPE, 2, normalize=normalize.HistogramMatch()).fit(cases[:1])
    first, second = (train_loader(case, spec)[0][0][..., 0] for case in cases)
    np.testing.assert_allclose(first, scaled(image, *np.quantile(image, [0.01, 0.99])), atol=1e-4)
    np.testing.assert_allclose(second, first, atol=0.01)


@pytest.mark.filterwarnings("ignore::segloader.DataWarning")
@pytest.mark.parametrize("normaliser", [n for n, _ in KNOWN], ids=repr)
def test_a_constant_scan_gives_finite_patches(tmp_path, normaliser):
    for value in (0.0, 7.0):
        case = write_case(tmp_path, str(value), np.full(SHAPE, value), np.ones(SHAPE, np.uint8))
        assert np.isfinite(train_loader(case, raw_spec(SHAPE, normalize=normaliser))[0][0]).all()


def pet_list(folder, gain, column="image_pet", centred=False):
    suv = np.resize(np.float32([0, 0.25, 0.5, 1, 1.5, 2, 4, 8, 0, 0, 0, 40]), SHAPE)
    case = write_case(folder, "a", suv * gain - centred * suv.mean(), (suv > 2).astype(np.uint8))
    return pd.DataFrame({"id": ["a"], column: case.images, "label": [case.label]})


def test_pet_in_suv_gets_one_scale_on_which_a_doubling_adds_a_half(tmp_path):
    spec = sl.PatchSpec.from_cases(listed := pet_list(tmp_path, 1), shape=SHAPE)
    assert spec.normalize == normalize.PET()
    spec.save(tmp_path / "spec.json")
    image = sl.TrainLoader(listed, sl.PatchSpec.load(tmp_path / "spec.json"))[0][0]
    wanted = [-1, -0.5, 0, 0.5, 0.75, 1, 1.5, 2, -1, -1, -1, 3]
    np.testing.assert_allclose(image.ravel()[:12], wanted, atol=1e-6)


def test_other_units_and_other_scans_are_not_taken_for_suv(tmp_path):
    other = sl.PatchSpec.from_cases(pet_list(tmp_path, 1, "image_t1"))
    centred = sl.PatchSpec.from_cases(pet_list(tmp_path, 1, centred=True))
    in_becquerels = sl.PatchSpec.from_cases(listed := pet_list(tmp_path, 3000))
    assert normalize.PET() not in (other.normalize, centred.normalize, in_becquerels.normalize)
    with pytest.raises(sl.DataError, match="cannot take for SUV"):
        sl.TrainLoader(listed, sl.PatchSpec(SHAPE, 2, normalize=normalize.PET()))
