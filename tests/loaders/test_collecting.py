"""Garbage collection that begins on one of tf.data's threads."""

import gc
import threading
import weakref

import pytest
import tensorflow as tf

import segloader as sl
from tests.scans import noise_case, raw_spec, train_loader


@pytest.mark.parametrize(("in_a_cycle", "generation"), [(True, 2), (True, 0), (False, 2)])
def test_an_iterator_is_never_freed_by_its_own_call(tmp_path, in_a_cycle, generation):
    seen, dropped, collected = [], threading.Event(), threading.Event()

    def collect(image, label, rng):
        seen.append(None)
        if len(seen) == 2 and dropped.wait(60):  # while the second batch is prefetched
            gc.collect(generation)
            collected.set()
        return image, label

    loader = train_loader(noise_case(tmp_path), raw_spec((4, 4, 4)), array=[collect])
    owner = [iter(loader.dataset(1, read_threads=1))]
    alive = weakref.ref(owner[0])
    next(owner[0])
    if in_a_cycle:
        gc.collect()  # the iterator is old, and the cycle that holds it young
        gc.disable()  # or this thread might collect it first
        owner = [owner.pop()]
        owner.append(owner)
        del owner
    dropped.set()
    ended = collected.wait(60)
    gc.enable()
    assert ended and alive() is not None
    if in_a_cycle:
        gc.collect()
    else:
        owner.clear()
    assert alive() is None


FEEDS = {
    "derived": lambda loader: loader.dataset(1, read_threads=1).map(lambda x, y: x).prefetch(1),
    "repeated": lambda loader: loader.dataset(1, read_threads=1).repeat().take(8).prefetch(1),
    "mixed": lambda loader: loader.dataset(1, read_threads=1).apply(
        lambda ours: tf.data.Dataset.sample_from_datasets([ours], seed=0)
    ),
    "distributed": lambda loader: loader.distribute(
        tf.distribute.MirroredStrategy(["CPU:0"]), 1, read_threads=1
    ),
}


@pytest.mark.parametrize("feed", FEEDS)
def test_nor_is_the_iterator_of_what_is_made_from_the_dataset(tmp_path, feed):
    seen, dropped, collected = [], threading.Event(), threading.Event()

    def collect(image, label, rng):
        seen.append(None)
        if len(seen) == 3 and dropped.wait(60):
            gc.collect()
            collected.set()
        return image, label

    loader = train_loader(noise_case(tmp_path), raw_spec((4, 4, 4)), array=[collect])
    cycle = [iter(FEEDS[feed](loader))]
    cycle.append(cycle)
    alive = weakref.ref(cycle[0])
    next(cycle[0])
    gc.disable()
    del cycle
    dropped.set()
    ended = collected.wait(60)
    gc.enable()
    assert ended
    gc.collect()
    assert alive() is None


def test_a_collection_takes_no_hold_of_other_objects(tmp_path, monkeypatch):
    """A half-built tuple that something else holds cannot be resized."""
    listed = []
    monkeypatch.setattr(gc, "get_objects", lambda *generation: listed.append(generation) or [])

    def collect(image, label, rng):
        gc.collect(0)
        return image, label

    loader = train_loader(noise_case(tmp_path), raw_spec((4, 4, 4)), array=[collect])
    assert len(list(loader.dataset(1))) == len(loader)
    assert not listed


def test_no_pipeline_over_a_loader_has_an_autotuner_to_wait_for(tmp_path):
    loader, other = train_loader(noise_case(tmp_path), raw_spec((4, 4, 4))), tf.data.Options()
    other.deterministic = False
    fixed = sl.ValidationLoader(loader.cases, loader.spec)
    for ours in (loader.dataset(1), fixed.dataset(1)):
        mapped = ours.map(lambda x, y: x, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
        zipped = tf.data.Dataset.zip(tf.data.Dataset.range(3), mapped).with_options(other)
        assert zipped.options().autotune.enabled is False and len(list(zipped)) == 3
