"""Pipelines that are not ours."""

import functools
import itertools
import pickle
import time

import numpy as np
import pytest
import tensorflow as tf

from segloader import profiling
from segloader.profiling.meters.stopwatch import recorded_spans
from segloader.profiling.sources import source_of
from segloader.profiling.sources.iterables import timing
from tests.profiling.helpers import train_loader

SLEEP = 0.015


def slow(x):
    time.sleep(SLEEP)
    return x


def steps_of(source, **options):
    return profiling.time_steps(source, **options).droplevel([0, 1, 2])


def calls_of(source, tmp_path, function="slow", **options):
    table = profiling.read_profile(profiling.profile(source, tmp_path / "a.prof", **options))
    return table.set_index("function").loc[function, "ncalls"]


def test_an_endless_generator_is_not_drained(tmp_path):
    def mine():
        for number in made:
            yield slow(np.full(2, number))

    made = itertools.count()
    assert steps_of(mine(), batches=2).loc["mine", "mean"] >= SLEEP
    assert calls_of(mine(), tmp_path, batches=2) == 2
    assert next(made) == 5
    found = profiling.diagnose(mine(), SLEEP, seconds=0.01)
    assert found.step_seconds >= 2 * SLEEP  # nothing was read ahead
    assert found.what_if.index.tolist() == ["reading ahead on a thread"]
    with pytest.raises(ValueError, match="too few batches"):
        profiling.diagnose(iter([1, 2]), 0.001)


def test_watch_gives_the_same_batches(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("segloader.profiling.diagnosis.trials.perf_counter", lambda: now[0])

    class Batches(list):
        def __iter__(self):
            for batch in super().__iter__():
                now[0] += 3
                yield batch

    watched, seen = profiling.watch(Batches("abc")), []
    for _ in range(2):
        for batch in watched:
            now[0] += 1
            seen.append(batch)
        now[0] += 100  # validation
    assert (seen, len(watched), watched.wait_fraction) == ([*"abcabc"], 3, 0.75)
    assert "GIL is not seen" in repr(watched)
    assert next(profiling.watch(itertools.count(5))) == 5


def chain():
    numbers = profiling.Pipeline(tf.data.Dataset.from_generator(itertools.count, tf.int64, ()))
    numbers = numbers.shuffle(2).map(lambda x: x * 6, 2, name="times_6").map(in_python)
    pairs = numbers.map(lambda x: {"x": x}).filter(lambda pair: pair["x"] >= 0)
    return pairs.batch(3).unbatch().batch(2).prefetch(1)


def in_python(x):
    return tf.ensure_shape(tf.numpy_function(slow, [x], tf.int64), ())


def test_each_stage_of_a_tf_data_chain_is_timed(tmp_path):
    source = source_of(chain(), None)
    assert (next(source.stream())["x"].numpy() % 6 == 0).all()
    steps = steps_of(chain(), batches=3)
    assert steps.index[0] == "in_python"
    assert steps.loc["in_python", "mean"] >= 2 * SLEEP * 0.8
    assert {"source", "shuffle", "times_6", "unbatch", "batch #2"} <= set(steps.index)
    assert calls_of(chain(), tmp_path, batches=3) == 6
    changes = dict(source.changes(source.record(1).steps(), thorough=True))
    assert {"without in_python", "num_parallel_calls=AUTOTUNE for in_python"} <= set(changes)
    assert next(changes["without in_python"].stream())["x"].shape == (2,)


def test_a_plain_dataset_is_one_step():
    found = profiling.diagnose(tf.data.Dataset.range(9).map(in_python), 0.001, seconds=0.001)
    assert found.steps.index.tolist() == [("source", "source")] and "Pipeline" in str(found)
    assert found.loader_seconds > SLEEP / 4


def test_our_dataset_after_map_stays_where_it_was():
    def later(image, label):
        return tf.ensure_shape(tf.numpy_function(slow, [image], image.dtype), image.shape), label

    loader = train_loader()
    pipeline = profiling.Pipeline(loader.dataset(1, read_threads=1)).map(later)
    found = profiling.diagnose(pipeline, 0.001, seconds=0.001)
    assert (found.bottleneck, found.input_bound) == ("later", True)
    assert ("augment img.", "interpolate") in found.steps.index
    assert np.array_equal(next(iter(pipeline.dataset))[0][0], loader[0][0])


def test_a_filter_sees_the_loaders_own_batches():
    loader = train_loader()
    first = loader[0][0]
    others = profiling.Pipeline(loader.dataset(1)).filter(lambda x, y: tf.reduce_any(x != first))
    assert steps_of(others, batches=2).loc["interpolate", "batches"] == 2


def test_our_batches_stay_where_they_were(tmp_path):
    loader = train_loader(lambda image, label, rng: (slow(image), label))
    batches = loader.batches(1)
    assert profiling.diagnose(batches, 0.001, seconds=0.001).bottleneck == "<lambda>"
    assert calls_of(batches, tmp_path, batches=2) == 2
    assert np.array_equal(next(iter(batches))[0][0], loader[0][0])


def with_monai(torch):
    monai = pytest.importorskip("monai")
    steps = monai.transforms
    compose = steps.Compose(
        [steps.RandFlipd("x", 0.5), steps.Lambdad("x", slow), steps.RandGaussianNoised("x", 1)]
    )
    dataset = monai.data.Dataset([{"x": torch.zeros(1, 4, 4)}] * 4, compose.set_random_state(0))
    return functools.partial(monai.data.DataLoader, dataset), "RandFlipd", lambda batch: batch["x"]


def with_torchio(torch):
    tio = pytest.importorskip("torchio")
    subjects = [tio.Subject(x=tio.ScalarImage(tensor=torch.zeros(1, 4, 4, 4)))] * 4
    compose = tio.Compose([tio.RandomFlip(), tio.Lambda(slow), tio.RandomNoise()])
    make = functools.partial(tio.SubjectsLoader, tio.SubjectsDataset(subjects, compose))
    return make, "RandomFlip", lambda batch: batch["x"]["data"]


def with_a_queue(torch):
    tio = pytest.importorskip("torchio")
    make, other, voxels = with_torchio(torch)
    queue = tio.Queue(make.args[0], 2, 1, tio.UniformSampler(2), shuffle_patches=False)
    return functools.partial(tio.SubjectsLoader, queue), other, voxels


def with_batchgenerators(torch):
    transforms = "batchgeneratorsv2.transforms."
    compose = pytest.importorskip(transforms + "utils.compose").ComposeTransforms
    mirror = pytest.importorskip(transforms + "spatial.mirroring").MirrorTransform

    class Patches(torch.utils.data.IterableDataset):
        def __init__(self):
            self.chain = compose([mirror((0, 1)), functools.wraps(slow)(lambda **all: slow(all))])

        def __iter__(self):
            while True:
                yield self.chain(image=torch.rand(1, 4, 4))["image"]

    return functools.partial(torch.utils.data.DataLoader, Patches()), "MirrorTransform", lambda x: x


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.parametrize(
    ("library", "workers"),
    [(with_monai, 0), (with_torchio, 1), (with_a_queue, 0), (with_batchgenerators, 1)],
)
def test_each_transform_is_timed_and_the_loader_stays_as_it_was(library, workers, tmp_path):
    torch = pytest.importorskip("torch")

    def fresh():
        torch.manual_seed(0)
        make, other, voxels = library(torch)
        return make(batch_size=2, num_workers=workers), other, voxels

    loader, other, voxels = fresh()
    expected = voxels(next(iter(loader)))
    loader = fresh()[0]
    steps = steps_of(loader, batches=3)
    assert steps.loc["slow", "mean"] >= 2 * SLEEP and other in steps.index
    assert calls_of(loader, tmp_path, batches=2) >= 4
    if not workers:
        found = profiling.diagnose(loader, 0.001, seconds=0.001)
        assert found.bottleneck == "slow" and "without slow" in found.what_if.index
    assert torch.equal(voxels(next(iter(loader))), expected)


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.parametrize("form", ["shuffled", "batch sampler", "unbatched", "persistent"])
def test_a_data_loader_is_read_with_its_own_settings_and_keeps_its_order(form):
    torch = pytest.importorskip("torch")

    class Doubling(torch.utils.data.DataLoader):
        def __iter__(self):
            return (self.factor * batch for batch in super().__iter__())

    def fresh():
        shuffled = {"shuffle": True, "generator": torch.Generator().manual_seed(0)}
        options = {
            "shuffled": shuffled | {"batch_size": 4, "drop_last": True},
            "batch sampler": {"batch_sampler": [[5, 0, 1], [2]]},
            "unbatched": shuffled | {"batch_size": None},
            "persistent": shuffled | {"num_workers": 1, "persistent_workers": True},
        }
        loader = Doubling(torch.arange(6), **options[form])
        loader.factor = 2
        return loader

    expected, loader = [batch.tolist() for batch in fresh()], fresh()
    stream = itertools.islice(source_of(fresh(), None).stream(), len(expected))
    assert [batch.tolist() for batch in stream] == expected
    assert (steps_of(loader)["batches"] == len(expected)).all()
    assert [batch.tolist() for batch in loader] == expected


@pytest.mark.parametrize("cache_dir", [None, "somewhere"])
def test_a_dataset_that_stores_its_results_only_ever_stores_the_right_ones(cache_dir):
    class Compose:
        def __init__(self, *transforms):
            self.transforms = transforms

        def __call__(self, x):
            return functools.reduce(lambda x, step: step(x), self.transforms, x)

    class Stored:
        def __init__(self):
            self.cache_dir, self.rng = cache_dir, np.random.default_rng(0)
            self.transform = Compose(lambda x: slow(x + 1), self.same)

        def same(self, x):
            owners.add(id(self))
            return x

        def __iter__(self):
            self.rng.random()
            results.add((batch := self.transform(np.zeros(1))).item())
            yield batch

    results, owners, dataset = set(), set(), Stored()
    found = profiling.diagnose(dataset, SLEEP, seconds=0.01)
    assert results == ({1} if cache_dir else {0, 1})
    assert owners == {id(dataset)}
    assert dataset.rng.random() == np.random.default_rng(0).random()
    assert "Nothing is read ahead" in str(found)


def test_the_verdict_says_that_a_cache_may_not_be_full():
    dataset = profiling.Pipeline(tf.data.Dataset.range(8)).cache().batch(2)
    assert "first epoch" in str(profiling.diagnose(dataset, 0.001, seconds=0.01))


def test_a_timed_transform_is_of_its_class_in_a_spawned_worker(tmp_path):
    steps = pytest.importorskip("monai").transforms
    with recorded_spans() as spans:
        timed = timing(spans)(steps.RandFlip(1, 0), "flip")
        copy = pickle.loads(pickle.dumps(timed))
        assert issubclass(type(copy), steps.RandFlip)
        assert copy(np.arange(2.0)[None]).tolist() == [[1, 0]]
