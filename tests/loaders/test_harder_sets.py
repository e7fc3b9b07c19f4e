"""Partial and missing labels, absent channels, masks, regions, maps and whole pictures."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import segloader as sl
from segloader import augment as a
from segloader import normalize, targets
from segloader.sampling.order import WeightedOrder
from tests.scans import noise_case, raw_spec, same_bits, train_loader, write_case

pytestmark = pytest.mark.usefixtures("no_unexpected_warnings")
ENGINES = ["numba", "sitk", "torch"]
SHAPE = (12, 20, 22)
TURNED = [[0, 0, 1], [0, -1, 0], [1, 0, 0]]


def side_file(case, name, array, **geometry):
    """The case with a further column, which names a file that holds the array."""
    folder = case.images[0].parent
    path = write_case(folder, f"{case.id}_{name}", array, array, **geometry).images[0]
    return replace(case, columns={**case.columns, name: path})


@pytest.mark.parametrize("labels", ["sparse", "one_hot"])
def test_batches_say_which_classes_a_case_has(tmp_path, labels):
    label = np.indices(SHAPE)[2] % 3
    cases = [
        write_case(
            tmp_path, name, label + 1.0, (label * np.isin(label, has)).astype(np.uint8), has=text
        )
        for name, has, text in [("a", [1], "Liver"), ("b", [2], "2.0"), ("c", [1, 2], "liver; 2")]
    ]
    spec = raw_spec(
        (4, 4, 6), labels=labels, class_names=("air", "liver", "kidney"), deep_supervision=1
    )
    loader = train_loader(cases, spec, [a.Flip(swap=[(1, 2)])], labelled="has")
    for number, (_, (label, _), (weights, half)) in enumerate(loader):
        present = np.unique(label if labels == "sparse" else label.argmax(-1))
        assert weights.shape == half.shape == (1, 1, 1, 3)
        assert np.flatnonzero(weights).tolist() == present.tolist()
        assert len(present) == 2 + (loader.plan(number).case == "c")


def test_an_empty_mask_cell_is_an_unlabelled_class(tmp_path):
    case = noise_case(tmp_path)
    mask = side_file(case, "m", (np.indices(SHAPE)[0] > 5).astype(np.uint8)).columns["m"]
    rows = [("a", case.images[0], mask, None), ("b", case.images[0], None, mask)]
    table = pd.DataFrame(rows, columns=["id", "image", "label_liver", "label_kidney"])
    spec = sl.PatchSpec.from_cases(table, shape=SHAPE, labels="sparse", verbose=False)
    loader = sl.ValidationLoader(table, spec, samples_per_volume=1)
    found = {
        loader.plan(n).case: (y.max(), w.ravel().tolist()) for n, (_, y, w) in enumerate(loader)
    }
    assert spec.class_names[1:] == ("liver", "kidney")
    assert found == {"a": (1, [1, 1, 0]), "b": (2, [1, 0, 1])}


def test_a_class_that_a_case_is_said_to_lack_is_left_out(tmp_path):
    with pytest.warns(sl.DataWarning, match="holds class 2, which it is said to lack"):
        loader = train_loader(noise_case(tmp_path, has="1"), raw_spec((4, 4, 4)), labelled="has")
    assert {int(label.max()) for _, label, _ in loader} == {1}
    for text in ("", "3", "spleen"):
        with pytest.raises(sl.DataError, match="List the classes that it has"):
            train_loader(noise_case(tmp_path, has=text), raw_spec((4, 4, 4)), labelled="has")


@pytest.mark.parametrize("engine", ENGINES)
def test_cases_without_a_label_weigh_nothing(tmp_path, engine):
    cases = [noise_case(tmp_path), replace(noise_case(tmp_path, "b"), label=None)]
    steps = [a.Rotate(20), a.OneOf([lambda image, label, rng: (image, label)], p=0.5)]
    with pytest.raises(sl.DataError, match="has no label"):
        train_loader(cases, raw_spec((4, 4, 4)))
    loader = train_loader(cases, raw_spec((4, 4, 4)), steps, missing_labels="ignore", engine=engine)
    for number, (image, label, weights) in enumerate(loader):
        is_labelled = loader.plan(number).case == "a"
        assert image.any() and label.any() == is_labelled and (weights == is_labelled).all()
    with pytest.raises(sl.DataError, match="does not exist"):
        train_loader(replace(cases[0], label="gone.nii"), loader.spec, missing_labels="ignore")


def test_a_second_view(tmp_path):
    case, spec = noise_case(tmp_path), raw_spec((4, 6, 6))
    views = {"free": targets.View(), "other": targets.View(), "same": targets.View(aligned=True)}
    steps = [a.Flip()], [a.Brightness(shift=(1, 9))]
    loader, plain = (
        train_loader(case, spec, *steps, targets=views),
        train_loader(case, spec, *steps),
    )
    flipped = 0
    for number, (image, y) in enumerate(loader):
        assert np.array_equal(image, plain[number][0]) and not np.array_equal(y["free"], y["other"])
        assert np.ptp(y["same"] - image) < 1e-3 < abs(y["same"] - image).max()
        assert np.ptp(np.sort(y["free"], None) - np.sort(image, None)) < 1e-3
        flipped += np.ptp(y["free"] - image) > 1
    assert flipped


@given(
    st.lists(st.sampled_from([0, 0.5, 1, 7]), min_size=1, max_size=40).filter(any),
    st.integers(0, 3),
)
def test_an_epoch_gives_each_case_its_share(weights, epoch):
    order = WeightedOrder(weights, 4, 0.5, seed=1)
    counts = Counter(order.case(epoch * len(order) + n) for n in range(len(order)))
    for case, weight in enumerate(weights):
        assert abs(counts[case] - len(order) * weight / sum(weights)) < 1 + 1e-9
        assert weight or not counts[case]


def test_case_weights_come_from_a_column(tmp_path):
    cases = [noise_case(tmp_path, name, weight=weight) for name, weight in (("a", 1), ("b", 3))]
    loader = train_loader(cases, raw_spec((4, 4)), case_weights="weight")
    assert Counter(loader.plan(n).case for n in range(16)) == {"a": 4, "b": 12}
    with pytest.raises(sl.DataError, match="case a has -1 for weight"):
        train_loader(noise_case(tmp_path, weight=-1), raw_spec((4, 4)), case_weights="weight")


def test_an_absent_channel_is_zero_and_stays_so(tmp_path):
    case = noise_case(tmp_path, channels=2)
    rows = [("a", *case.images, case.label), ("b", None, case.images[1], case.label)]
    table = pd.DataFrame(rows, columns=["id", "image_t1", "image_t2", "label"])
    with pytest.raises(sl.DataError, match='or pass missing_channels="zero"'):
        sl.TrainLoader(table, raw_spec(SHAPE))
    spec = sl.PatchSpec(SHAPE, 3, normalize=normalize.CT(), channel_names=("t2", "t1"))
    spec = spec.fit(table, missing_channels="zero")
    assert spec.normalize[1].mean == pytest.approx(100, abs=3)
    steps = [a.Brightness(shift=1), a.ChannelDropout(p_channel=1)]
    listed = sl.read_cases(table, missing_channels="zero")
    loader = train_loader(
        listed, spec, array=steps, missing_channels="zero", preprocess=lambda x: x + 1
    )
    for number in (n for n in range(16) if loader.plan(n).case == "b"):
        assert loader[number][0].any(axis=(0, 1, 2)).tolist() == [True, False]
    with pytest.raises(sl.DataError, match="lacks a channel"):
        sl.TrainLoader(listed, spec)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((8, 10, 12), {}),
        ((8, 10, 12), {"interpolation": "cubic"}),
        ((10, 12), {"spacing": (None, 0.7)}),
    ],
)
def test_masks_and_maps_stay_on_the_label(tmp_path, engine, shape, options):
    """The label is a function of position, and the map holds positions, so one gives the other."""
    indices = np.indices((28, 30, 32))
    label = (indices.sum(axis=0) // 4 % 3).astype(np.uint8)
    geometry = {"spacing": (1.5, 1, 0.8), "direction": TURNED}
    case = write_case(tmp_path, "a", np.stack([label * 0.1, label + 0.0], -1), label, **geometry)
    where = tmp_path / "where.mha"
    image = sitk.GetImageFromArray(np.moveaxis(indices + 1.0, 0, -1), isVector=True)
    image.CopyInformation(sitk.ReadImage(case.label))
    sitk.WriteImage(image, where)
    case = replace(case, columns={"where": where, "prior": case.label})
    maps = {
        "where": targets.Map("where"),
        "prior": targets.Map("prior", normalize=normalize.Mask()),
    }
    spec = raw_spec(shape, normalize=[normalize.Mask(), None], **options)
    steps = [a.Rotate(40), a.Elastic(4, spacing=12), a.Flip()], [a.GaussianNoise(1)]
    loader = train_loader(case, spec, *steps, targets=maps, engine=engine, samples_per_volume=4)
    for image, y in loader:
        assert np.array_equal(image[..., 0], (y["label"] * 0.1).astype(np.float32))
        assert (y["prior"][..., 0] == y["label"]).mean() > 0.995
        position = y["where"] - 1
        clear = ((abs(position % 1 - 0.5) > 0.05) & (position > 2) & (position < 25)).all(axis=-1)
        expected = np.rint(position).sum(axis=-1) // 4 % 3
        assert np.array_equal(y["label"][clear], expected[clear])


def test_a_map_on_another_grid_needs_resample(tmp_path):
    ramp = np.indices(SHAPE)[2].astype(np.float32)
    case = write_case(tmp_path, "a", ramp, (ramp > 5).astype(np.uint8))
    case = side_file(
        case, "dose", 2 * np.indices((7, 11, 12))[2].astype(np.float32), spacing=(2, 2, 2)
    )
    options = {"targets": {"dose": targets.Map("dose")}, "image": [a.Rotate(30)]}
    with pytest.raises(sl.DataError, match=r"dose_0.mha is not on its scan's grid"):
        train_loader(case, raw_spec((4, 6, 6)), **options)
    image, y = train_loader(case, raw_spec((4, 6, 6)), resample=True, **options)[1]
    inside = (image > 0) & (image < 21)
    np.testing.assert_allclose(y["dose"][inside], image[inside], atol=1e-3)
    with pytest.raises(ValueError, match="cannot follow the SimpleITK step"):
        train_loader(case, raw_spec((4, 4)), [lambda i, j, rng: (i, j)], targets=options["targets"])


def test_a_mask_channel_is_never_blended(tmp_path):
    case = noise_case(tmp_path)
    prior = np.random.default_rng(0).integers(0, 2, (6, 10, 11), np.uint8) * 5
    coarse = side_file(case, "prior", prior, spacing=(2, 2, 2)).columns["prior"]
    case, spec = (
        replace(case, images=(case.images[0], coarse)),
        raw_spec((4, 6, 6), normalize=[None, normalize.Mask()]),
    )
    assert set(train_loader(case, spec, resample=True)[0][0][..., 1].ravel()) == {0, 5}
    with pytest.raises(sl.DataError, match="has fractions in a channel"):
        train_loader(case, spec, resample=True, preprocess=sitk.SmoothingRecursiveGaussian)
    with pytest.raises(RuntimeError, match="a Mask channel has come back with fractions"):
        train_loader(case, spec, [lambda i, j, rng: (sitk.Mean(i), j)], resample=True)[0]


@pytest.mark.parametrize("spacing", [None, (1.3, 2, 0.6)])
def test_patches_stay_in_the_region(tmp_path, spacing):
    indices = np.moveaxis(np.indices((30, 40, 40)), 0, -1).astype(np.float32)
    case = write_case(
        tmp_path, "a", indices, (indices[..., 2] % 3).astype(np.uint8), direction=TURNED
    )
    region = np.zeros((30, 40, 40), np.uint8)
    region[8, 10, 12] = region[19, 25, 29] = 1
    case = side_file(case, "region", region, direction=TURNED)
    loader = train_loader(
        case,
        raw_spec((4, 4, 4), spacing=spacing),
        roi="region",
        roi_margin=2,
        samples_per_volume=300,
    )
    seen = np.array([image for image, _ in loader]).reshape(-1, 3)
    np.testing.assert_allclose(
        [seen.min(0), seen.max(0)], [[6, 8, 10], [21, 27, 31]], atol=1.0 * bool(spacing)
    )


def test_functions_of_the_label(tmp_path):
    label = np.zeros((9, 9, 9), np.uint8)
    label[4, 4, 4], label[0, 0, 0] = 1, 9
    case = write_case(tmp_path, "a", label + 1.0, label, spacing=(2, 1, 1))
    heads = {
        "distance": targets.SignedDistance(limit=7),
        "size": targets.FromLabel(lambda label, spacing: [(label == 1).sum() * np.prod(spacing)]),
        "grown": targets.FromLabel(lambda label: ndimage.binary_dilation(label == 1)),
    }
    _, y, weights = train_loader(case, raw_spec((9, 9, 9), ignore_label=9), targets=heads)[0]
    expected = np.linalg.norm(
        (np.moveaxis(np.indices(label.shape), 0, -1) - 4) * (2, 1, 1), axis=-1
    )
    np.testing.assert_allclose(y["distance"][..., 0], np.where(label == 1, -1, expected.clip(0, 7)))
    assert (
        (y["distance"][..., 1] == 7).all() and y["size"].tolist() == [2] and y["grown"].sum() == 7
    )
    assert np.array_equal(weights["distance"], label != 9) and weights["size"] == 1


@pytest.mark.parametrize(("resize", "filled"), [("stretch", (16, 16)), ("pad", (8, 16))])
def test_a_whole_picture_fills_its_patch_and_does_not_alias(tmp_path, resize, filled):
    stripes = np.broadcast_to(100.0 + 50 * (-1) ** np.arange(80), (1, 20, 80))
    label = np.ones((1, 20, 80), np.uint8)
    label[:, 10:, 40:] = 2
    case = write_case(tmp_path, "a", stripes, label, spacing=(1, 2, 1))
    image, classes = train_loader(case, raw_spec((16, 16), resize=resize))[0]
    expected = np.kron([[1, 1], [1, 2]], np.ones(np.array(filled) // 2))
    assert np.array_equal(classes, np.pad(expected, [((16 - n) // 2,) * 2 for n in filled]))
    assert abs(image[classes > 0] - 100).max() < 3
    aliased = train_loader(case, raw_spec((16, 16), resize=resize, antialias=False))[0][0]
    assert abs(aliased[classes > 0] - 100).min() > 40
    coarse = train_loader(case, raw_spec((16, 16), spacing=(None, 5), antialias=True))
    assert abs(coarse[0][0] - 100).max() < 3 and coarse.plan(0).spacing == (2, 5)


def test_all_of_it_is_the_same_on_any_thread(tmp_path):
    case = noise_case(tmp_path, channels=2, has="all", weight=2)
    case = replace(case, columns={**case.columns, "mask": case.label})
    spec = raw_spec((4, 6, 6), normalize=[None, normalize.Mask()], ignore_label=2)
    heads = {"map": targets.Map("mask"), "view": targets.View()}
    options = {"roi": "mask", "labelled": "has", "case_weights": "weight", "targets": heads}
    loader = train_loader(case, spec, [a.Rotate(30)], [a.GaussianNoise(1)], **options)

    def flat(batch, pick):
        return [pick(batch[0]), *(pick(part[key]) for part in batch[1:] for key in sorted(part))]

    batches = loader.dataset(1, read_threads=2).as_numpy_iterator()
    assert same_bits(
        [flat(one, np.asarray) for one in loader], [flat(one, lambda x: x[0]) for one in batches]
    )


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ({"resize": "pad", "spacing": (1, 1)}, {}, "leave out spacing"),
        ({"resize": "crop"}, {}, "'pad' or 'stretch'"),
        ({"resize": "pad"}, {"roi": "has"}, "antialias=False"),
        ({}, {"roi": "box"}, "has no column 'box'"),
        ({}, {"missing_channels": "skip"}, "must be 'zero'"),
        ({}, {"labelled": "has", "targets": {"d": targets.SignedDistance()}}, "nobody labelled"),
        ({}, {"targets": {"d": targets.Map("has", normalize=normalize.CT())}}, "takes its values"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, spec, options, message):
    with pytest.raises(ValueError, match=message):
        train_loader(noise_case(tmp_path, has="all"), raw_spec((4, 4), **spec), **options)


def test_a_mask_of_several_classes_cannot_follow_a_swap(tmp_path):
    spec = raw_spec((4, 4), normalize=normalize.Mask())
    with pytest.raises(ValueError, match="which values to swap in the Mask"):
        train_loader(noise_case(tmp_path), spec, [a.Flip(swap=[(1, 2)])])


def test_a_region_outside_its_scan_is_refused_and_an_empty_one_is_the_whole_scan(tmp_path):
    scan, mask = np.arange(1, 65, dtype=np.uint8).reshape(4, 4, 4), np.zeros((4, 4, 12), np.uint8)
    paths = [tmp_path / name for name in ("scan.nii", "empty.nii", "beside.nii")]
    for path, voxels in zip(paths, (scan, mask, mask + (np.arange(12) > 9)), strict=True):
        sitk.WriteImage(sitk.GetImageFromArray(voxels), path)
    case = sl.Case("a", paths[0], paths[0], columns={"empty": paths[1], "beside": paths[2]})
    spec, options = raw_spec((4, 4, 4), 65), {"resample": True, "roi_margin": 0}
    with pytest.raises(sl.DataError, match=r"beside\.nii.*outside its scan"):
        sl.TrainLoader([case], spec, roi="beside", **options)
    with pytest.warns(sl.DataWarning, match="marks nothing"):
        assert sl.TrainLoader([case], spec, roi="empty", **options)[0][0].all()


def test_an_rtstruct_serves_as_a_region(shared):
    folder = shared / "data/hospital/rtstruct"
    columns = {"outline": folder / "RS.dcm", "mask": folder / "PET_mask.nii.gz"}
    case = sl.Case("a", folder / "series", columns["mask"], columns=columns)
    plans = [
        train_loader(case, raw_spec((4, 4, 4), 2), roi=roi, foreground_fraction=0).plan(0)
        for roi in (*columns, None)
    ]
    assert plans[0] == plans[1] != plans[2]
