"""The stream of patches, and how tf.data cuts it."""

import pickle
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import segloader as sl
from segloader import augment as a
from segloader.loaders.base import reader_of, with_reader
from segloader.training import ResumeStream
from tests.scans import same_bits

PHANTOMS = Path(__file__).parents[2] / "test_data" / "train.csv"


def jitter(image, label, rng):
    return image + rng.normal(size=image.shape), label


RECIPE = a.Augmentation(
    image=[a.Rotate(30, p=0.7), a.Scale((0.8, 1.25), p=0.7), a.Flip(), a.Elastic(5, p=0.3)],
    array=[a.GaussianNoise(0.1), a.Gamma((0.7, 1.5)), jitter, a.Blur((0.5, 1), p=0.3)],
)


def make(shape=(8, 16, 16), **options):
    spec = sl.PatchSpec(shape, 3, spacing=(2, 1.2, 1.2)[-len(shape) :])
    return sl.TrainLoader(PHANTOMS, spec, **{"augment": RECIPE, "samples_per_volume": 3, **options})


def patches(*datasets):
    """The datasets' batches, taken in turn, as single patches."""
    batches = [batch for turn in zip(*datasets, strict=True) for batch in turn]
    return [
        patch for batch in batches for patch in zip(*(part.numpy() for part in batch), strict=True)
    ]


@pytest.fixture(scope="module", params=[(8, 16, 16), (24, 24)], ids=["3D", "2D"])
def built(request):
    return make(request.param)


@pytest.fixture
def loader(built):
    return with_reader(built, reader_of(built))


@pytest.fixture(scope="module")
def stream(built):
    return [built[number] for number in range(96)]


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("batch_size", [2, 6])
def test_threads_and_batch_size_change_no_bit(loader, stream, threads, batch_size):
    np.random.seed(threads)  # noqa: NPY002
    tf.random.set_seed(batch_size)
    assert same_bits(
        patches(loader.dataset(batch_size, n_epochs=2, read_threads=threads)), stream[:48]
    )


def test_the_cache_and_the_process_change_no_bit(loader, stream, tmp_path):
    for cache in (tmp_path, tmp_path, False):  # cold, warm, none
        other = make(loader.spec.shape, cache=cache)
        assert same_bits(list(other), stream[:24]) and other.plan(5) == loader.plan(5)
    assert len(list(tmp_path.rglob("*.safetensors"))) == 8
    assert same_bits(list(pickle.loads(pickle.dumps(loader))), stream[:24])
    assert loader.plan(5) != loader.plan(6) != make(loader.spec.shape, seed=1).plan(5)


def test_passes_go_on_finished_or_not_and_resume_at_start_step(loader, stream):
    dataset = loader.dataset(5)
    assert len(dataset) == 4
    iter(dataset)  # never read, so it is no pass
    assert same_bits(patches(dataset), stream[:20])
    assert same_bits(patches(dataset.take(1)), stream[20:25])
    assert same_bits(patches(dataset), stream[40:60])
    resumed = loader.dataset(5, start_step=7)
    assert same_bits(patches(resumed) + patches(resumed), stream[35:75])


def test_shards_in_turn_are_the_stream(loader, stream):
    shards = [loader.dataset(3, shard=(rank, 3)) for rank in range(3)]
    assert [len(shard) for shard in shards] == [2, 2, 2]
    assert same_bits(patches(*shards) + patches(*shards), stream[:36])
    resumed = [loader.dataset(3, shard=(rank, 3), start_step=5) for rank in range(3)]
    assert same_bits(patches(*resumed), stream[45:63])


def test_validation_repeats_and_its_shards_hold_every_patch_once(loader):
    valid = sl.ValidationLoader(PHANTOMS, loader.spec, samples_per_volume=2)
    dataset, wanted = valid.dataset(5), list(valid)
    assert [len(image) for image, _ in dataset] == [5, 5, 5, 1] and len(dataset) == 4
    assert same_bits(patches(dataset), wanted) and same_bits(patches(dataset), wanted)
    shards = [patches(valid.dataset(5, shard=(rank, 3))) for rank in range(3)]
    assert same_bits(shards[0][:5] + shards[1] + shards[2] + shards[0][5:], wanted)
    assert len(valid.dataset(5, shard=(7, 8))) == 0
    assert same_bits([valid[-1]], wanted[-1:])
    with pytest.raises(IndexError):
        valid[16]


def test_batches_have_static_shapes(loader):
    shape = loader.spec.shape
    assert loader.dataset(4).element_spec == (
        tf.TensorSpec((4, *shape, 2)),
        tf.TensorSpec((4, *shape, 3)),
    )
    valid = sl.ValidationLoader(PHANTOMS, sl.PatchSpec(shape, 3, labels="sparse"))
    assert valid.dataset(4).element_spec[1] == tf.TensorSpec((4, *shape), tf.uint8)
    assert valid.dataset(5).element_spec[1] == tf.TensorSpec((None, *shape), tf.uint8)


def test_batches_that_are_kept_are_never_overwritten(loader, stream):
    kept = list(loader.dataset(2, n_epochs=4, read_threads=4))
    views = list(loader.dataset(2, n_epochs=4, start_step=0).as_numpy_iterator())
    for _ in loader.dataset(2, n_epochs=4, start_step=1000):
        pass
    assert same_bits(patches(kept), stream)
    assert same_bits([patch for batch in views for patch in zip(*batch, strict=True)], stream)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 25}, "24 patches are too few"),
        ({"batch_size": 20, "shard": (0, 2)}, "2 shards"),
        ({"batch_size": 0}, "batch_size"),
        ({"shard": (2, 2)}, "rank below count"),
        ({"start_step": -1}, "start_step"),
        ({"read_threads": 0}, "read_threads"),
        ({"n_epochs": 1.5}, "n_epochs"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        make().dataset(**{"batch_size": 2, **options})


class Recorder(keras.Model):
    """Notes the first voxel of every image that it is trained on."""

    def __init__(self):
        super().__init__()
        self.dense, self.seen = keras.layers.Dense(3, "softmax"), Seen()
        self.compile("sgd", "categorical_crossentropy", jit_compile=False)
        self(np.zeros((1, 8, 16, 16, 2), np.float32))

    def call(self, image):
        return self.dense(image)

    def train_step(self, data):
        tf.numpy_function(self.seen.add, [data[0][:, 0, 0, 0, 0]], [])
        return super().train_step(data)


class Seen:
    def __init__(self):
        self.values = []

    def add(self, values):
        self.values += values.tolist()


def firsts(loader, start, end):
    return [float(loader[number][0].flat[0]) for number in range(start, end)]


def test_fit_sees_three_different_full_epochs_without_a_warning():
    train, model = make(), Recorder()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        model.fit(train.dataset(4), epochs=3, shuffle=False, verbose=0)
    assert [str(warning.message) for warning in caught if warning.category is UserWarning] == []
    assert model.seen.values == firsts(train, 0, 72) and len(set(model.seen.values)) == 72


def test_fit_resumes_from_a_backup(tmp_path):
    def crash(batch, logs):
        if len(first.seen.values) == 56:
            raise OSError("power cut")

    def fit(model, *callbacks):
        dataset = make().dataset(4)
        callbacks = [keras.callbacks.BackupAndRestore(tmp_path), ResumeStream(dataset), *callbacks]
        model.fit(dataset, epochs=4, callbacks=callbacks, shuffle=False, verbose=0)

    first, second, unbroken = Recorder(), Recorder(), Recorder()
    unbroken.set_weights(first.get_weights())
    with pytest.raises(OSError, match="power cut"):
        fit(first, keras.callbacks.LambdaCallback(on_train_batch_end=crash))
    fit(second)
    fit(unbroken)
    assert second.seen.values == unbroken.seen.values[48:] == firsts(make(), 48, 96)
    np.testing.assert_array_equal(second.dense.kernel, unbroken.dense.kernel)
