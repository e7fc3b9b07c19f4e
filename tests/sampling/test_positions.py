from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import segloader as sl
from segloader.sampling.order import CASES_IN_USE, Order
from segloader.sampling.seeding import generator
from tests.scans import noise_case, raw_spec, train_loader, write_case


@given(
    cases=st.integers(1, 90),
    samples=st.sampled_from([1, 3, 8, 70]),
    seed=st.integers(),
    epoch=st.integers(0, 10**9),
)
def test_an_epoch_takes_its_share_of_each_case_from_few_at_a_time(cases, samples, seed, epoch):
    order = Order(cases, samples, 0, seed)
    drawn = np.array([order.case(epoch * len(order) + n) for n in range(len(order))])
    assert Counter(drawn.tolist()) == dict.fromkeys(range(cases), samples)
    spans = np.array([np.flatnonzero(drawn == case)[[0, -1]] for case in range(cases)])
    moments = np.arange(len(order))[:, None]
    assert ((spans[:, 0] <= moments) & (moments <= spans[:, 1])).sum(1).max() <= CASES_IN_USE
    assert len(set(drawn[:8])) == min(cases, 8)


def test_epochs_and_seeds_have_their_own_orders():
    orders = {
        tuple(Order(40, 2, 0, seed).case(80 * epoch + n) for n in range(80))
        for seed in range(4)
        for epoch in range(4)
    }
    assert len(orders) == 16
    assert len({generator(s, b"patch", n).random() for s in range(30) for n in range(30)}) == 900


@given(share=st.floats(0, 1), start=st.integers(0, 10**12), length=st.integers(1, 300))
def test_any_run_has_its_share_of_foreground_to_within_one(share, start, length):
    order = Order(1, 1, share, 0)
    assert abs(sum(map(order.is_foreground, range(start, start + length))) - share * length) <= 1


@pytest.fixture
def lesions(tmp_path):
    """Class 1 is large, class 2 is one voxel and class 3 is absent."""
    label = np.zeros((20, 40, 40), np.uint8)
    label[:10, :20, :20], label[18, 35, 39] = 1, 2
    return write_case(tmp_path, "a", label.astype(np.float32), label), label


@pytest.mark.parametrize(
    ("weights", "shares"), [(None, (0.5, 0.5)), ({2: 3, 3: 50}, (0.25, 0.75)), ({1: 0}, (0, 1))]
)
def test_classes_are_drawn_evenly_or_by_weight(lesions, weights, shares):
    case, label = lesions
    loader = train_loader(case, raw_spec((4, 4, 4), 4), class_weights=weights)
    voxels = [plan.foreground for plan in map(loader.plan, range(3000)) if plan.foreground]
    assert len(voxels) == 1000
    counts = np.bincount(label[tuple(np.transpose(voxels))], minlength=3)
    np.testing.assert_allclose(counts / 1000, (0, *shares), atol=0.05)


def test_merged_values_count_as_one_class(tmp_path):
    label = np.array([[[1, 2, 3, 4, 0, 0]]], np.uint8)
    case = write_case(tmp_path, "a", label.astype(np.float32), label)
    spec = raw_spec((1, 1), label_map={1: 1, 2: 1, 3: 1, 4: 2})
    loader = train_loader(case, spec, foreground_fraction=1, samples_per_volume=600)
    assert np.mean([patch[0, 0] == 2 for _, patch in loader]) == pytest.approx(0.5, abs=0.06)


def test_unaugmented_patches_are_crops_from_anywhere_inside(tmp_path):
    case = noise_case(tmp_path, shape=(5, 6, 7))
    volume, corners = sl.load_case(case), set()
    loader = sl.ValidationLoader([case], raw_spec((4, 4, 4)), samples_per_volume=400)
    for number, (image, label) in enumerate(loader):
        corner = np.subtract(loader.plan(number).centre, 1.5)
        box = tuple(slice(int(c), int(c) + 4) for c in corner)
        np.testing.assert_array_equal(image, volume.image[box])
        np.testing.assert_array_equal(label, volume.label[box])
        corners.add(tuple(corner))
    assert corners == set(np.ndindex(2, 3, 4))


def test_foreground_patches_stay_on_a_coarser_grid(lesions):
    case, _ = lesions
    loader = train_loader(
        case, raw_spec((4, 4, 4), spacing=(2, 2, 2)), foreground_fraction=1, class_weights={2: 0}
    )
    corners = (np.array([loader.plan(n).centre for n in range(100)]) + 0.5) / 2 - 2
    np.testing.assert_array_equal(corners, np.rint(corners))


def test_a_case_without_foreground_gives_ordinary_patches(tmp_path):
    image = np.arange(1000.0).reshape(10, 10, 10)
    with pytest.warns(sl.DataWarning):
        case = write_case(tmp_path, "a", image, np.zeros(image.shape, np.uint8))
        loader = train_loader(case, raw_spec((2, 2, 2)), foreground_fraction=1)
    assert len({patch.min() for patch, _ in loader}) > 4 and loader.plan(0).foreground is None


def test_patches_of_a_partly_labelled_scan_hold_labelled_voxels(tmp_path):
    label = np.full((30, 8, 8), 255, np.uint8)
    label[3], label[20], label[20, :2] = 0, 0, 1
    case = write_case(tmp_path, "a", label.astype(np.float32), label)
    loader = train_loader(case, raw_spec((8, 8), ignore_label=255), samples_per_volume=30)
    assert all(weights.all() for _, _, weights in loader)
    assert {loader.plan(n).centre[0] for n in range(30)} == {3, 20}
