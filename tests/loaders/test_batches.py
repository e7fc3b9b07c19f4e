"""`batches` for NumPy and torch, and worker processes for those and for tf.data."""

import gc
import os
import pickle
import signal
import threading
from contextlib import suppress
from itertools import accumulate, count, islice
from multiprocessing import active_children
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import segloader as sl
from segloader import augment as a
from segloader.loaders.base import reader_of, with_reader
from segloader.loaders.batch_maker import BatchMaker
from segloader.loaders.feeds.batch_format import BatchFormat
from segloader.loaders.feeds.lookahead import Lookahead
from segloader.loaders.feeds.workers import transport
from segloader.loaders.feeds.workers.worker import BlockWriter
from segloader.training import ResumeStream
from tests.scans import same_bits

PHANTOMS = Path(__file__).parents[2] / "test_data" / "train.csv"
SPEC = sl.PatchSpec((24, 20), 3, labels="sparse")


def make(spec=SPEC, step=None, **options):
    step = step or (lambda image, label, rng: (image + rng.normal(size=image.shape), label))
    recipe = a.Augmentation(image=[a.Rotate(30), a.Flip()], array=[a.GaussianNoise(0.1), step])
    return sl.TrainLoader(PHANTOMS, spec, augment=recipe, samples_per_volume=3, **options)


def patches(batches):
    flat = (map(np.asarray, keras.tree.flatten(batch)) for batch in batches)
    return [patch for arrays in flat for patch in zip(*arrays, strict=True)]


@pytest.fixture(scope="module")
def built():
    return make()


@pytest.fixture
def loader(built):
    return with_reader(built, reader_of(built))


@pytest.fixture(scope="module")
def stream(built):
    return [built[number] for number in range(120)]


@pytest.mark.parametrize("threads", [1, 3])
def test_passes_go_on_as_a_datasets_do(loader, stream, threads):
    batches = loader.batches(5, read_threads=threads)
    assert len(batches) == 4
    iter(batches)  # never read, so it is no pass
    assert same_bits(patches(batches), stream[:20])
    assert same_bits(patches(islice(batches, 1)), stream[20:25])
    twice = list(zip(batches, batches, strict=True))
    assert same_bits(patches(pair[n] for n in (0, 1) for pair in twice), stream[40:80])
    assert same_bits(patches(loader.batches(5, start_step=7, n_epochs=2)), stream[35:75])


@pytest.mark.parametrize("feed", ["batches", "dataset"])
def test_steps_only_cut_the_stream(loader, stream, feed):
    shards = [getattr(loader, feed)(30, steps=1, n_epochs=2, shard=(n, 2)) for n in (0, 1)]
    assert len(shards[0]) == 2
    assert same_bits(patches(b for turn in zip(*shards, strict=True) for b in turn), stream)


def test_validation_shards_hold_every_patch_once_on_every_pass():
    validation = sl.ValidationLoader(PHANTOMS, SPEC, samples_per_volume=1)
    first, second = (validation.batches(3, shard=(rank, 2)) for rank in (0, 1))
    for _ in range(2):
        (one, three), (two,) = first, second
        assert same_bits(patches([one, two, three]), list(validation))


def test_a_state_resumes_within_a_pass_and_after_one(loader, stream):
    batches, states = loader.batches(5), []
    for _ in range(2):
        states += [batches.state_dict() for _ in batches]
    for taken, state in enumerate(states, 1):
        resumed = loader.batches(5)
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        end = (taken // 4 + 1) * 20
        assert same_bits(patches(resumed), stream[taken * 5 : end])
        assert same_bits(patches(resumed), stream[end : end + 20])
    with pytest.raises(ValueError, match="state_dict"):
        batches.load_state_dict({**states[0], "version": 4})


def test_set_epoch_skips_forward_and_keeps_a_loaded_state(loader, stream):
    batches = loader.batches(5)
    batches.load_state_dict({"version": 1, "start": 4, "taken": 3})
    for epoch, first, end in ((1, 35, 40), (3, 60, 80), (0, 80, 100)):
        batches.set_epoch(epoch)
        assert same_bits(patches(batches), stream[first:end])


def reloaded(loader, batches):
    twin = with_reader(loader, reader_of(loader)).batches(5, steps=len(batches))
    twin.load_state_dict(batches.state_dict())
    return twin


@pytest.mark.parametrize("taken", [1, 3, 4])
def test_after_a_break_a_resumed_run_goes_on_as_the_unbroken_one(loader, stream, taken):
    batches = loader.batches(5)
    for number, _ in enumerate(batches, 1):
        if number == taken:
            break
    resumed = reloaded(loader, batches)
    assert resumed.state_dict() == batches.state_dict()
    assert same_bits(patches(resumed), stream[20:40])
    assert same_bits(patches(batches), stream[20:40])


def test_set_epoch_takes_up_a_pass_that_was_left(loader, stream):
    batches = loader.batches(5)
    list(batches)
    with suppress(KeyboardInterrupt):
        for _ in batches:
            raise KeyboardInterrupt
    for each in (reloaded(loader, batches), batches):
        each.set_epoch(1)
        assert same_bits(patches(each) + patches(each), stream[25:60])


def test_closing_an_old_loop_leaves_the_running_one_alone(loader, stream):
    batches = loader.batches(5)
    old, new = iter(batches), iter(batches)
    next(old), next(new)
    del old
    assert same_bits(patches(reloaded(loader, batches)), stream[25:40])


def as_lightning(batches, epoch_length, step=0, state=None):
    """Three epochs from `step` on, beside a loader of `epoch_length`: each batch and its state.

    profiling/check_feeds.py does this with Lightning itself.
    """
    seen = []
    if state:
        batches.load_state_dict(state)
    for epoch in range(step // epoch_length, 3):
        batches.sampler.set_epoch(epoch)
        cycle = (batch for _ in count() for batch in batches)
        for image, _ in islice(cycle, (epoch + 1) * epoch_length - step - len(seen)):
            seen.append((image.tobytes(), batches.state_dict()))
    return seen


@pytest.mark.parametrize("steps", [1, 2, 5, 7])
def test_lightnings_epochs_resume_whatever_the_loaders_length(loader, stream, steps):
    images, states = zip(*as_lightning(loader.batches(1, steps=steps), 5), strict=True)
    assert len(set(images)) == 15
    assert list(images[::5]) == [stream[epoch * steps][0].tobytes() for epoch in range(3)]
    for step, state in [*enumerate(states, 1), (5, None), (10, None)]:
        resumed = as_lightning(make().batches(1, steps=steps), 5, step, state)
        assert tuple(image for image, _ in resumed) == images[step:]


def test_lightning_finds_both_samplers_on_validation_batches():
    batches = sl.ValidationLoader(PHANTOMS, SPEC, samples_per_volume=1).batches(4)
    first = patches(batches)
    batches.sampler.set_epoch(3)
    assert batches.batch_sampler is None and same_bits(patches(batches), first)


def test_a_first_version_state_from_a_cycled_loader_repeats_nothing(loader, stream):
    resumed = as_lightning(loader.batches(1, steps=2), 5, 6, {"version": 1, "start": 6, "taken": 1})
    assert resumed[0][0] == stream[7][0].tobytes()
    assert not {image for image, _ in resumed} & {image.tobytes() for image, _ in stream[:7]}


def test_a_look_at_a_batch_does_not_move_the_epochs(loader, stream):
    batches = loader.batches(5)
    next(iter(batches))
    batches.set_epoch(0)
    assert same_bits(patches(batches), stream[:20])


def test_a_copy_has_its_own_position():
    batches = sl.TrainLoader(PHANTOMS, SPEC, samples_per_volume=1).batches(4)
    list(batches)
    assert same_bits(patches(pickle.loads(pickle.dumps(batches))), patches(batches))


def heads(**options):
    spec = sl.PatchSpec((8, 16, 12), 3, ignore_label=9, deep_supervision=1, **options)
    return make(spec, targets={"copy": sl.targets.Image()})


@pytest.mark.parametrize("labels", ["sparse", "one_hot"])
def test_torch_gets_channels_first_and_long_classes(labels):
    torch = pytest.importorskip("torch")
    loader = heads(labels=labels)
    plain, tensors = (
        next(iter(loader.batches(2, framework=f, start_step=0))) for f in ("numpy", "torch")
    )
    keras.tree.assert_same_structure(plain, tensors)
    for array, tensor in zip(*map(keras.tree.flatten, (plain, tensors)), strict=True):
        assert tensor.is_contiguous()
        assert tensor.dtype == (torch.float32 if array.dtype.kind == "f" else torch.int64)
        assert np.array_equal(tensor, np.moveaxis(array, -1, 1) if array.ndim == 5 else array)
    tensors[0].zero_()
    assert tensors[1]["copy"].any()


def fitted(batches, first, steps, epochs=2, *, resume=True):
    """The patches that `fit` reads in that many epochs from `first` on."""

    class Reader(keras.Model):
        def train_step(self, batch):
            seen.append(batch)
            return {"loss": 0.0}

    seen, model = [], Reader()
    model.compile(run_eagerly=True)
    options = {"initial_epoch": first, "steps_per_epoch": steps, "verbose": 0}
    model.fit(batches, epochs=first + epochs, callbacks=[ResumeStream(batches)] * resume, **options)
    return patches(seen)


@pytest.mark.parametrize(("first", "steps", "begins"), [(0, None, 0), (2, None, 8), (1, 2, 2)])
def test_fit_reads_the_stream_in_order_though_it_shuffles(loader, stream, first, steps, begins):
    seen = fitted(loader.batches(5), first, steps, resume=first > 0)
    assert same_bits(seen, stream[begins * 5 :][: (steps or 4) * 10])


@pytest.mark.parametrize(
    "wrong", [{"framework": "jax"}, {"processes": -1}, {"steps": 0}, {"read_threads": 0}]
)
def test_wrong_arguments_are_named(loader, wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        loader.batches(2, **wrong)


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("labels", ["sparse", "one_hot"])
def test_a_worker_writes_any_batch_whatever_came_before(framework, labels):
    maker = heads(labels=labels).batches(3)._maker()
    form = BatchFormat.of(maker.slots, framework)
    writer = BlockWriter(maker.reader, form)
    for first, size in enumerate([3, 3, 1, 3, 2, 2, 3]):
        numbers, block = range(first, first + size), np.full(400_000, 255, np.uint8)
        writer.write(numbers, block)
        spans = form.spans((size, *slot.shape) for slot in maker.slots)
        for span, array in zip(spans, form.views(maker.reader.read(numbers)), strict=True):
            assert np.array_equal(span.within(block), array)


def test_a_workers_engine_works_in_the_shared_block(loader):
    maker = loader.batches(2)._maker()
    writer = BlockWriter(maker.reader, BatchFormat.of(maker.slots, "numpy"))
    writer.write(range(2), block := np.zeros(10_000, np.uint8))
    writer._asked.clear()
    assert all(np.shares_memory(array, block) for array in writer._reader.read(range(2, 4)))


@given(
    jumps=st.lists(st.sampled_from([1, 1, 1, 1, 0, 3, -2]), max_size=30),
    burst=st.integers(1, 2),
    shards=st.integers(1, 3),
)
def test_the_lookahead_gives_each_batch_asked_for_and_begins_none_past_the_end(
    jumps, burst, shards
):
    begun, dropped = [], []
    workers = SimpleNamespace(burst=burst, depth=2, finish=int, drop=dropped.append, close=list)
    workers.begin = lambda numbers: begun.extend(numbers) or numbers
    maker = BatchMaker(None, 2, range(45), (), tuple, (shards - 1, shards))
    numbers, lookahead = maker.next_pass(), Lookahead(maker, workers)
    assert list(map(lookahead.make, numbers)) == begun == list(numbers)
    asked = [numbers[place % len(numbers)] for place in accumulate(jumps)]
    assert list(map(lookahead.make, asked)) == asked
    lookahead.close()
    assert sorted(begun) == sorted([*numbers, *asked, *dropped]) and set(begun) == set(numbers)


def test_tf_data_gets_the_same_bits_from_a_process(stream):
    dataset = make(cache=False).dataset(5, processes=1, n_epochs=3)
    assert same_bits(patches(list(dataset) + list(dataset)), stream)


def test_processes_last_from_pass_to_pass_and_end_with_their_batches(loader):
    pytest.importorskip("torch")
    before = set(active_children())
    batches, plain = (
        loader.batches(2, framework="torch", processes=n, steps=25, start_step=0) for n in (3, 0)
    )
    held, workers = list(batches), set(active_children()) - before
    next(iter(batches))
    held += batches
    assert len(workers) == 3 and set(active_children()) - before == workers
    del batches
    gc.collect()
    assert not any(worker.is_alive() for worker in workers)
    expected = [*plain, *plain, *plain]
    assert same_bits(patches(held), patches(expected[:25] + expected[50:]))


def test_a_workers_error_and_its_death_are_reported_and_the_next_pass_works(tmp_path, stream):
    def step(image, label, rng):
        if (tmp_path / "fail").exists():
            raise KeyError("no table")
        return image + rng.normal(size=image.shape), label

    before = set(active_children())
    with make(step=step).batches(2, processes=1, steps=10) as batches:
        (tmp_path / "fail").touch()
        with pytest.raises(RuntimeError, match=r"step failed on case phantom_\d+: KeyError"):
            list(batches)
        (tmp_path / "fail").unlink()
        (worker,) = set(active_children()) - before
        os.kill(worker.pid, signal.SIGTERM)
        with pytest.raises(RuntimeError, match=f"worker process {worker.pid} has ended"):
            list(batches)
        assert same_bits(patches(batches), stream[40:60])
    assert set(active_children()) <= before


def test_a_step_that_cannot_be_sent_is_refused():
    lock = threading.Lock()
    loader = make(step=lambda image, label, rng: lock and (image, label))
    with pytest.raises(TypeError, match=r"lock.*processes=0"):
        loader.dataset(2, processes=1)


@pytest.mark.skipif(os.name == "nt", reason="Windows needs no file for shared memory")
def test_shared_memory_finds_room_without_memfd(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    array = np.arange(5000)
    segment = transport.stow({"voxels": array})
    segment.seal()
    copy = transport.unstow(segment.memory)["voxels"]
    assert np.array_equal(copy, array)
    assert np.shares_memory(copy, np.frombuffer(segment.memory, np.uint8))
    with pytest.raises(MemoryError, match="TMPDIR"):
        transport.SharedBlock(2**60)
