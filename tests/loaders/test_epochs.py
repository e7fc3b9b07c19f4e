"""No way of looping over a training loader gives the same patches again, unless it is asked to."""

import pickle
import subprocess
import sys
import warnings
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import segloader as sl
from segloader.loaders.base import reader_of, with_reader
from segloader.loaders.batch_maker import streams_restored
from segloader.loaders.feeds.tensorflow.dataset import position_of, positions_of
from tests.loaders.test_batches import PHANTOMS, SPEC, as_lightning, fitted, make

BUILT = {}


@pytest.fixture(scope="module", autouse=True)
def built():
    """A loader of 24 patches an epoch, and the number of each patch by its bytes."""
    BUILT["loader"] = loader = make()
    BUILT["numbers"] = {loader[number][0].tobytes(): number for number in range(400)}


def fresh():
    return with_reader(BUILT["loader"], reader_of(BUILT["loader"]))


def numbers(batches):
    images = (image for batch in batches for image in np.asarray(batch[0]))
    return [BUILT["numbers"][image.tobytes()] for image in images]


@pytest.mark.parametrize("feed", ["batches", "dataset"])
def test_a_call_inside_the_loop_is_as_good_as_one_outside(feed):
    def epochs(feed_of_epoch):  # the second breaks off, with batches made ahead
        return [numbers(islice(feed_of_epoch(), steps)) for steps in (9, 1, 9)]

    inside, outside = fresh(), getattr(fresh(), feed)(5)
    wanted = [[*range(20)], [*range(20, 25)], [*range(40, 60)]]
    assert epochs(lambda: getattr(inside, feed)(5)) == epochs(lambda: outside) == wanted


def test_all_feeds_go_on_from_each_other_and_start_step_replays():
    loader = fresh()
    early, unread = loader.dataset(7), iter(loader.batches(2))
    assert numbers(loader.batches(5)) + numbers(early) == [*range(41)]
    shared = loader.distribute(tf.distribute.MirroredStrategy(["CPU:0"]), 4, steps=2)
    assert numbers(shared) + numbers(unread) + numbers(early) == [*range(41, 94)]
    assert numbers(loader.batches(4, start_step=0)) + numbers(loader.dataset(4)) == [*range(48)]
    assert numbers(fresh().batches(4)) == [*range(24)]


def test_each_fit_on_new_batches_has_new_patches():
    loader = fresh()
    seen = [patch for _ in range(2) for patch in fitted(loader.batches(4), 0, None, resume=False)]
    assert numbers([[[image for image, _ in seen]]]) == [*range(96)]


def test_shards_go_on_side_by_side_and_never_overlap():
    loader = fresh()
    seen = numbers(loader.batches(3, steps=1))
    for _ in range(2):
        seen += [n for rank in (0, 1) for n in numbers(loader.batches(2, shard=(rank, 2)))]
    seen += numbers(loader.batches(3, steps=1))
    assert sorted(seen) == [0, 1, 2, *range(4, 55)]


@pytest.mark.parametrize("feed", ["batches", "dataset"])
def test_a_rank_of_a_torch_job_takes_its_own_shard(monkeypatch, feed):
    group = SimpleNamespace(is_available=lambda: True, is_initialized=lambda: True)
    group.get_rank, group.get_world_size = lambda: 1, lambda: 2
    monkeypatch.setitem(sys.modules, "torch.distributed", group)
    assert numbers(getattr(fresh(), feed)(2, steps=2)) == [2, 3, 6, 7]


@settings(max_examples=25, deadline=None)
@given(st.integers(1, 6), st.integers(1, 6), st.integers(1, 2), st.integers(1, 9), st.booleans())
def test_a_state_goes_on_with_the_next_patch_at_any_batch_size(before, after, ranks, taken, fixed):
    options = {"steps": 3} if fixed else {}
    batches = fresh().batches(before, **options)
    state = [batches.state_dict() for _ in range(3) for _ in batches][taken - 1]
    seen = []
    for rank in range(ranks):
        resumed = fresh().batches(after, shard=(rank, ranks), **options)
        resumed.load_state_dict(state)
        seen += numbers(resumed) + numbers(resumed)
    assert len(seen) >= after * ranks
    assert sorted(seen) == [*range(taken * before, taken * before + len(seen))]


@pytest.mark.parametrize("state", [{"version": 1}, {"version": 2, "untaken": 0}])
def test_older_states_open_and_later_calls_go_on_from_them(state):
    loader = fresh()
    batches = loader.batches(5)
    batches.load_state_dict({**state, "start": 4, "taken": 3})
    assert batches.state_dict() == {"version": 3, "patch": 35, "taken": 15, "untaken": 0}
    assert numbers(loader.batches(5, steps=1)) == numbers(batches) == [*range(35, 40)]


def test_a_second_lightning_training_has_new_patches():
    loader = fresh()
    runs = [as_lightning(loader.batches(1, steps=2), 2) for _ in range(3)]
    assert len({image for run in runs for image, _ in run}) == 18
    replay = as_lightning(loader.batches(1, steps=2, start_step=0), 2)
    assert replay == runs[0]
    resumed = as_lightning(fresh().batches(1, steps=2), 2, 3, runs[1][2][1])
    assert resumed == runs[1][3:]


def test_streams_can_be_rewound_and_are_found_behind_derived_datasets():
    loader = fresh()
    first, second = loader.dataset(4), fresh().dataset(4)
    both = tf.data.Dataset.zip(first.repeat(), second).map(lambda one, other: one)
    assert set(positions_of(both)) == {position_of(first), position_of(second)}
    with streams_restored():
        assert numbers(both) == [*range(24)]
    assert numbers(second) == [*range(24)]


def test_torchs_data_loader_is_refused():
    data = pytest.importorskip("torch.utils.data")
    loader = fresh()
    for wrapped in (
        data.DataLoader(loader, 2, shuffle=True),
        data.DataLoader(data.Subset(loader, range(8)), 2),
        data.DataLoader(loader.batches(2), None),
    ):
        with pytest.raises(TypeError, match=r"loader\.batches"):
            next(iter(wrapped))
    assert len(list(data.DataLoader(sl.ValidationLoader(PHANTOMS, SPEC), 32))) == 2


@pytest.mark.parametrize("form", ["concatenated", "unbatched", "subset"])
def test_torchs_wrappers_are_refused_unless_the_patches_are_fixed(form):
    data = pytest.importorskip("torch.utils.data")
    wrap = {
        "concatenated": lambda one: data.DataLoader(data.ConcatDataset([one]), 5, shuffle=True),
        "unbatched": lambda one: data.DataLoader(one, None),
        "subset": lambda one: data.DataLoader(data.Subset(one, range(len(one))), None),
    }[form]
    train, valid = wrap(make()), wrap(sl.ValidationLoader(PHANTOMS, SPEC, samples_per_volume=1))
    with pytest.raises(TypeError, match=r"loader\.batches"):
        next(iter(train))
    assert [*valid, *valid]


def test_no_epoch_is_repeated_by_index_in_silence():
    train = make()
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert [*train]
    with pytest.warns(UserWarning, match=r"repeated.*loader\.batches"):
        list(train)


def test_any_wrapper_is_refused_in_a_data_loaders_worker(monkeypatch):
    data = pytest.importorskip("torch.utils.data")
    monkeypatch.setattr(data, "get_worker_info", SimpleNamespace)
    loader = fresh()
    inherited = loader.batches(2, start_step=5)
    inherited._pid += 1  # as if the trainer's process had made it
    for wrapper in (data.ConcatDataset([loader]), loader.batches(2), inherited):
        with pytest.raises(TypeError, match=r"loader\.batches"):
            next(iter(wrapper))
    assert numbers(loader.batches(2, steps=1, start_step=5)) == [10, 11]


def test_batches_made_beside_keras_open_without_it():
    batches = sl.TrainLoader(PHANTOMS, SPEC).batches(4)
    code = "import pickle, sys; print(len(pickle.load(sys.stdin.buffer)), 'keras' in sys.modules)"
    options = {"input": pickle.dumps(batches), "capture_output": True, "check": True}
    assert subprocess.run([sys.executable, "-c", code], **options).stdout.split() == [
        b"16",
        b"False",
    ]
