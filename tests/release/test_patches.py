"""The stream of patches is the release's: the same draws, and the same voxels to rounding."""

from collections import Counter

import numpy as np
import pytest

import segloader as sl
from tests.release import streams

STREAMS = streams.streams()


@pytest.fixture(scope="module")
def plans(read):
    return read("plans.json")


@pytest.fixture(scope="module")
def patches(recorded):
    with np.load(recorded / "patches.npz") as arrays:
        return dict(arrays)


def roughly(value):
    """Floats to rounding; whole numbers, among them the seeds, exactly."""
    if isinstance(value, dict):
        return {key: roughly(item) for key, item in value.items()}
    if isinstance(value, list):
        return [roughly(item) for item in value]
    return pytest.approx(value, rel=1e-9, abs=1e-9) if isinstance(value, float) else value


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * max(1, abs(expected).max()))


@pytest.mark.parametrize("stream", STREAMS)
def test_plans_and_patches(stream, plans, patches):
    facts, arrays = streams.observe(*STREAMS[stream]())
    assert facts["arrays"] == plans[stream]["arrays"]
    for number, (found, plan) in enumerate(
        zip(facts["plans"], plans[stream]["plans"], strict=True)
    ):
        assert found == roughly(plan), f"patch {number}"
    for name, found in arrays.items():
        expected = patches[stream + name]
        if streams.is_image(name):
            assert_close(found, expected)
        else:
            certain = expected != streams.TIE
            assert certain.mean() > 0.7
            np.testing.assert_array_equal(found[certain], expected[certain])


@pytest.mark.parametrize("kind", streams.NNUNET)
def test_nnunet_has_the_same_steps_and_each_acts_in_a_pinned_patch(kind, read):
    loader, count = streams.nnunet(streams.NNUNET[kind])
    recipe = sl.augment.nnunet(loader.spec)
    steps = [repr(step) for step in (*recipe.image, *recipe.array)]
    assert steps == read("nnunet.json")[kind]
    acted = Counter(
        repr(step)
        for plan in map(loader.plan, range(count))
        for step, parameters in (*plan.image_steps, *plan.array_steps)
        if parameters
    )
    assert set(acted) == set(steps)


@pytest.mark.filterwarnings("ignore::segloader.DataWarning")  # the cases share their files
@pytest.mark.parametrize("kind", streams.ORDERS)
def test_the_order_of_cases_over_two_epochs(kind, read):
    assert streams.order(*streams.ORDERS[kind]).split() == read("orders.json")[kind].split()


@pytest.mark.parametrize("kind", streams.WINDOWS)
def test_windows_and_their_stitching(kind, patches):
    for name, found in streams.windows(*streams.WINDOWS[kind]).items():
        assert_close(found, patches[f"test, {kind}/{name}"])


def passes(loader, dataset, count, among):
    """The numbers of the patches in each batch of each pass."""
    known = np.stack([loader[number][0].ravel() for number in range(among)])

    def number(image):
        (match,) = np.flatnonzero(abs(known - image.ravel()).max(axis=1) < 1e-4)
        return match

    return [
        [[number(image) for image in images.numpy()] for images, _ in dataset] for _ in range(count)
    ]


@pytest.mark.parametrize(
    ("options", "first", "second"),
    [
        ({}, [0, 3], [6, 9]),
        ({"read_threads": 1, "n_epochs": 2}, [0, 3, 6, 9], [12, 15, 18, 21]),
        ({"start_step": 3}, [9, 12], [15, 18]),
        ({"shard": (1, 2)}, [3], [9]),
        ({"shard": (1, 2), "n_epochs": 2, "start_step": 1}, [9, 15], [21, 27]),
        ({"shard": (2, 3), "n_epochs": 4}, [6, 15], [24, 33]),
    ],
    ids=str,
)
def test_each_pass_over_a_dataset_goes_on_in_the_stream(options, first, second):
    loader, _ = streams.train(streams.FLAT, samples_per_volume=1, augment=streams.TURN)
    dataset = loader.dataset(3, **options)
    assert len(loader) == 8
    assert len(dataset) == len(first)
    expected = [[[n, n + 1, n + 2] for n in starts] for starts in (first, second)]
    assert passes(loader, dataset, 2, among=36) == expected


@pytest.mark.parametrize(
    ("shard", "batches"),
    [
        ((0, 1), [[0, 1, 2], [3, 4, 5], [6, 7]]),
        ((0, 2), [[0, 1, 2], [6, 7]]),
        ((1, 2), [[3, 4, 5]]),
    ],
)
def test_each_pass_over_a_validation_dataset_is_the_same(shard, batches):
    loader = sl.ValidationLoader(streams.TRAIN, streams.spec_of(streams.FLAT), samples_per_volume=1)
    assert passes(loader, loader.dataset(3, shard=shard), 2, among=8) == [batches, batches]


@pytest.mark.parametrize("labels", ["one_hot", "sparse"])
@pytest.mark.parametrize("channels", [1, 2])
def test_batches_start_on_a_64_byte_boundary(labels, channels):
    """TensorFlow copies every array that does not."""
    first = sl.read_cases(streams.TRAIN)[0]
    cases = [sl.Case(first.id, first.images[:channels], first.label)]
    shapes = [(3, 5, width) for width in range(1, 24)] + [(33, 47), (20, 90, 90)]
    held = [sl.TrainLoader(cases, sl.PatchSpec(shape, 3, labels=labels))[0] for shape in shapes]
    assert {array.ctypes.data % 64 for patch in held for array in patch} == {0}
