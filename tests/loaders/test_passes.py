"""Which patches each pass over a dataset holds, and how they lie in memory."""

from pathlib import Path

import numpy as np
import pytest

import segloader as sl
from segloader import augment

TRAIN = Path(__file__).parents[2] / "test_data" / "train.csv"
SPEC = sl.PatchSpec((17, 20), 3, spacing=(1.3, 1.2), labels="sparse")
TURN = augment.Augmentation(image=[augment.Rotate(30), augment.Scale((0.8, 1.2))])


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
    loader = sl.TrainLoader(TRAIN, SPEC, samples_per_volume=1, augment=TURN, seed=1)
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
    loader = sl.ValidationLoader(TRAIN, SPEC, samples_per_volume=1)
    assert passes(loader, loader.dataset(3, shard=shard), 2, among=8) == [batches, batches]


@pytest.mark.parametrize("labels", ["one_hot", "sparse"])
@pytest.mark.parametrize("channels", [1, 2])
def test_batches_start_on_a_64_byte_boundary(labels, channels):
    """TensorFlow copies every array that does not."""
    first = sl.read_cases(TRAIN)[0]
    cases = [sl.Case(first.id, first.images[:channels], first.label)]
    shapes = [(3, 5, width) for width in range(1, 24)] + [(33, 47), (20, 90, 90)]
    held = [sl.TrainLoader(cases, sl.PatchSpec(shape, 3, labels=labels))[0] for shape in shapes]
    assert {array.ctypes.data % 64 for patch in held for array in patch} == {0}
