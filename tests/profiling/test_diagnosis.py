import dataclasses
import importlib.util
import itertools
import os
import subprocess
import sys
import time

import keras
import numpy as np
import pytest

import segloader as sl
from segloader import augment, profiling
from segloader.profiling.diagnosis import diagnose, keras_training, trials
from segloader.profiling.diagnosis.trials import Trial, losses
from segloader.profiling.diagnosis.verdict import Cost
from segloader.profiling.meters import stopwatch
from segloader.profiling.meters.usage import GilSample, gil_timeline
from segloader.profiling.sources import loaders
from segloader.profiling.sources.loaders import LoaderSource, recipe_of
from tests.profiling.helpers import DATA, SPEC, linux, nap, spin, train_loader


@pytest.fixture
def no_what_ifs(monkeypatch):
    """Each is a further `fit`, or starts worker processes."""
    monkeypatch.setattr(LoaderSource, "changes", lambda *_: iter(()))


def tiny(*layers, optimizer="sgd", **options):
    model = keras.Sequential([keras.Input((*SPEC.shape, 2)), *layers, keras.layers.Dense(3)])
    model.compile(optimizer, "mse", jit_compile=False, **options)
    return model


def state(model):
    return [v.numpy().copy() for v in (*model.variables, *model.optimizer.variables)]


def same(before, after):
    return len(before) == len(after) and all(map(np.array_equal, before, after))


def test_a_sleeping_step_is_named_and_dropping_it_helps_most():
    loader = train_loader(augment.Brightness(1.1), nap)
    found = profiling.diagnose(loader, 0.002, batch_size=2, read_threads=1, seconds=0.02)
    assert found.input_bound
    assert found.wait_fraction > 0.5
    assert (found.bottleneck, found.limit) == ("nap", "waiting")
    assert found.loader_seconds >= 0.035 > found.model_seconds
    assert {"read_threads=2", "without Brightness"} <= set(found.what_if.index)
    assert found.what_if.index[0] == "without nap"
    assert np.allclose(found.what_if["speedup"] * found.what_if["step"], found.step_seconds)
    assert "is input-bound" in str(found)
    assert "nap (augment np)" in str(found)
    assert recipe_of(loader).array[1] is nap
    assert not dataclasses.replace(found, busy=0.5).is_valid
    assert dataclasses.replace(found, busy=0.05).bottleneck == "nap"


@pytest.mark.parametrize("source", [lambda loader: loader, lambda loader: loader.batches(1)])
def test_a_busy_machine_gives_no_verdict(source, busy_machine, no_what_ifs):
    found = profiling.diagnose(source(train_loader(nap)), 0.001, batch_size=1, seconds=0.001)
    assert (found.input_bound, found.bottleneck, found.limit, found.cores_needed) == (None,) * 4
    assert np.isnan([found.wait_fraction, found.gil_fraction, found.sharing_fraction]).all()
    assert found.what_if.empty and found.scaling.isna().all(axis=None)
    assert str(found).startswith("No verdict") and "input-bound" not in str(found)


@linux
def test_a_step_that_holds_the_gil_is_called_so(no_what_ifs):
    def hog(image, label, rng):
        spin(0.008)
        return image, label

    def step(batch):
        for _ in range(4):  # as a framework does round each of its kernels
            time.sleep(0.0005)

    found = profiling.diagnose(train_loader(hog), step, batch_size=2, read_threads=1, seconds=0.02)
    assert (found.limit, found.bottleneck, found.cores_needed) == ("GIL", "hog", None)
    assert found.wait_fraction == pytest.approx(1 - found.model_seconds / found.step_seconds)
    assert "limit is the GIL" in str(found)


def test_a_slow_model_is_not_input_bound(train, monkeypatch):
    step = Trial(0.102, 0.001, 0.01, 50)
    monkeypatch.setattr(diagnose, "_turns", lambda *_: {"": [step]})
    found = profiling.diagnose(train, 0.1, batch_size=2, seconds=0.01)
    assert (found.input_bound, found.limit, found.cores_needed) == (False, None, 1)
    assert found.model_seconds == 0.1 > found.loader_seconds
    assert "not input-bound" in str(found)


class Decay(keras.optimizers.schedules.LearningRateSchedule):
    """Has no `get_config`."""

    def __call__(self, step):
        return 0.1 / (1 + keras.ops.cast(step, "float32"))


@pytest.mark.parametrize("trained", [False, True])
def test_training_goes_on_as_if_nothing_had_happened(train, trained, no_what_ifs):
    def make():
        layers = keras.layers.BatchNormalization(), keras.layers.Dropout(0.5, seed=1)
        return tiny(*layers, optimizer=keras.optimizers.Adam(Decay(), use_ema=True))

    def fit(model):
        return model.fit(train_loader().dataset(2), shuffle=False, verbose=0)

    model, control = make(), make()
    control.set_weights(model.get_weights())
    history = (fit(control), fit(model))[1] if trained else None
    before, optimizer = state(model), model.optimizer
    profiling.diagnose(train, model, batch_size=2, read_threads=1, seconds=0.01)
    assert same(before, state(model))
    assert (model.optimizer, model.history, optimizer.built) == (optimizer, history, trained)
    assert fit(model).history == fit(control).history
    assert same(state(model), state(control))


def test_a_failure_leaves_the_model_as_it_was(train):
    steps = []

    class Fails(keras.Sequential):
        def train_step(self, data):
            steps.append(data)
            if len(steps) == 3:
                raise KeyboardInterrupt
            return super().train_step(data)

    model = Fails([keras.Input(train.image_shape), keras.layers.Dense(3)])
    model.compile(
        keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()), "mse", run_eagerly=True
    )
    before = state(model)
    with pytest.raises(KeyboardInterrupt):
        profiling.diagnose(train, model, batch_size=2, seconds=0.01)
    assert same(before, state(model))


def test_bad_arguments(train):
    with pytest.raises(TypeError, match="pass batch_size"):
        profiling.diagnose(train, 0.1)
    with pytest.raises(TypeError, match="iterable of batches"):
        profiling.diagnose("train.csv", 0.1)
    with pytest.raises(TypeError, match=r"batches of \(x, y\)"):
        profiling.diagnose([{"image": 1}], tiny(), seconds=0.001)
    with pytest.raises(TypeError, match="Keras model"):
        profiling.diagnose(train, None, batch_size=2)
    with pytest.raises(ValueError, match="compile"):
        profiling.diagnose(train, keras.Sequential([keras.layers.Dense(3)]), batch_size=2)


@pytest.mark.parametrize(
    ("cores", "holds_gil", "waits", "shares"),
    [(0, True, 0.8, 0), (2, False, 0.3, 0.5)],
    ids=["a device that waits for the GIL", "a CPU model that shares its cores"],
)
def test_the_callback_logs_the_share_of_a_known_clock(monkeypatch, cores, holds_gil, waits, shares):
    """A step takes 10: 3 to fetch, and 7 for a model that takes 2 once the loader has stopped."""
    now, cpu, loading = [0.0], [0.0], [True]

    def pause(patience):
        loading[0] = False
        return keras_training._Pause(0, 0, 1e-9, 1e-9 * holds_gil, True)

    monkeypatch.setattr(keras_training, "perf_counter", lambda: now[0])
    monkeypatch.setattr(keras_training, "process_time", lambda: cpu[0])
    monkeypatch.setattr(keras_training, "_wait_for_quiet", pause)
    monkeypatch.setattr(keras_training, "_PAUSING", 1)

    def fetch():
        now[0], cpu[0], loading[0] = now[0] + 3, cpu[0] + 9, True
        return "batch"

    class Model:
        def train_function(self, iterator):
            assert next(iterator) == "batch"
            now[0] += 7 if loading[0] else 2
            cpu[0] += 2 * cores

    model, callback, logs = Model(), profiling.WaitLogger(), {}
    callback.set_model(model)
    for epoch in range(2):
        callback.on_epoch_begin(epoch)
        for step in range(3):
            callback.on_train_batch_begin(step)
            model.train_function(iter(fetch, None))
            callback.on_train_batch_end(step)
        callback._due, callback._step = np.inf, 100  # no more pauses
        now[0] += 100  # validation
        callback.on_epoch_end(epoch, logs)
    assert logs == {"wait_fraction": pytest.approx(waits)}
    assert callback.sharing_fraction == pytest.approx(shares)


@pytest.mark.parametrize("steps_per_execution", [1, 3])
def test_the_callback_changes_no_weight(steps_per_execution, monkeypatch):
    monkeypatch.setattr(keras_training, "_EARLY", (3,))
    model, control = (tiny(steps_per_execution=steps_per_execution) for _ in range(2))
    control.set_weights(model.get_weights())

    def fit(model, *callbacks):
        # The filter hides the length, so Keras must find each epoch's end.
        dataset = train_loader(nap).dataset(2, read_threads=1).filter(lambda *batch: True)
        return model.fit(dataset, epochs=2, shuffle=False, verbose=0, callbacks=list(callbacks))

    model.make_train_function()
    function = model.train_function
    shares = fit(model, profiling.WaitLogger()).history["wait_fraction"]
    fit(control)
    assert all(map(np.allclose, state(model), state(control)))
    assert int(model.optimizer.iterations) == 8
    assert model.train_function is function
    assert len(shares) == 2
    assert 0.1 < shares[1] <= 1


def test_an_unbuilt_model_and_sample_weights(no_what_ifs):
    loader = sl.TrainLoader(DATA / "train.csv", sl.PatchSpec((16, 16), 3, ignore_label=2))
    model = keras.Sequential([keras.layers.Dense(3, kernel_initializer="ones")])
    model.compile("adam", "mse", metrics=["mae"])
    found = profiling.diagnose(loader, model, batch_size=2, read_threads=1, seconds=0.01)
    assert found.step_seconds > 0
    assert (model.get_weights()[0] == 1).all()
    assert not model.optimizer.built


def test_lost_time_is_told_apart(monkeypatch):
    monkeypatch.setattr(trials, "usable_cores", lambda: 2)
    # Fetching a ready batch is no waiting.
    assert losses(Trial(4, 3), Trial(2, 1), 0) == (0.5, 0, 0)
    device = losses(Trial(0.284, 0.08, 0.284), Trial(0.088, 0, 0.002), 0.27)
    assert (device.wait_fraction, device.sharing) == pytest.approx((1 - 88 / 284, 0))
    # A model on both cores, beside a loader that leaves the GIL free, and one that does not.
    assert losses(Trial(1.25, 0, 2.5), Trial(1, 0, 2), 0) == (0, 0, 0.2)
    assert losses(Trial(2, 0, 4), Trial(1, 0, 2), 2) == (0, 0.25, 0.25)


def test_throughput_follows_cores_until_the_gil_is_full():
    free, half, held = (Cost(cpu=1, gil=gil, disk=0, waiting=0, seconds=1) for gil in (0, 0.5, 1))
    assert [free.pace(n) for n in (1, 2, 8)] == [1, 0.5, 0.125]
    assert [held.pace(n) for n in (1, 2, 8)] == pytest.approx([1, 1, 1])
    assert (half.pace(2), half.pace(64)) == pytest.approx(((1 + 0.5**2) / 2, 0.5))
    assert [cost.cores_for(0.3) for cost in (free, half)] == [4, None]


def test_a_cost_takes_its_cpu_time_from_a_plain_run_and_keeps_its_waiting():
    timed = Cost(cpu=10, gil=5, disk=1, waiting=2, seconds=13)
    assert timed.corrected(Trial(11, 11, cpu=8)) == pytest.approx((8, 4, 1, 2, 11))
    assert timed.corrected(Trial(11, 11, cpu=22)).cpu == 11  # another thread was at work


def test_what_timing_the_steps_costs_is_not_in_the_prediction(train, no_what_ifs, monkeypatch):
    queued = stopwatch.Stopwatch.run_queued
    monkeypatch.setattr(
        stopwatch.Stopwatch, "run_queued", lambda *given: (spin(0.03), queued(*given))
    )
    found = profiling.diagnose(train, 0, batch_size=1, seconds=0.02)
    assert found.scaling["seconds"][1] < found.steps["cpu"].sum() / 2


def test_cores_that_were_seen_to_be_too_few_are_not_called_enough(train, no_what_ifs, monkeypatch):
    monkeypatch.setattr(trials.Trainer, "alone", lambda *_: Trial(1, 0, 0, 10**6))
    monkeypatch.setattr(trials.Trainer, "together", lambda *_: Trial(2, 1, 0, 10**6))
    monkeypatch.setattr(Cost, "limit", lambda *_: "CPU")
    monkeypatch.setattr(diagnose, "usable_cores", lambda: 2)
    for threads, needed in [(1, 1), (2, 3)]:
        found = profiling.diagnose(train, 1, batch_size=1, read_threads=threads, seconds=0.01)
        assert found.cores_needed == needed


def test_samples_that_a_blocked_thread_missed_are_filled_in():
    free = [GilSample(n, False, 0, 1) for n in range(50)]
    times, held = gil_timeline([*free, GilSample(50, True, 49, 50)])
    assert held.tolist() == [False] * 50 + [True] * 50
    assert times[held].min() == 50 < times.max() < 99


def test_a_turn_with_a_rare_dear_step_counts_in_full():
    turns = [Trial(0.01, 0, 0, 100), Trial(0.01, 0, 0, 100), Trial(0.1, 0.09, 0, 20)]
    assert Trial.pooled(turns) == pytest.approx((4 / 220, 1.8 / 220, 0, 220))


def test_a_machine_that_slows_down_favours_no_setting(train, monkeypatch):
    monkeypatch.setattr(loaders, "_is_worth_processes", lambda steps: False)
    pace = itertools.count(1e-4, 1e-5)
    monkeypatch.setattr(trials.Trainer, "together", lambda *_: Trial(next(pace), 0, 0, 10**6))
    found = profiling.diagnose(train, 1e-5, batch_size=2, read_threads=1, seconds=0.05)
    assert len(found.what_if)
    assert np.allclose(found.what_if["speedup"], 1)


BACKEND = """
import time, keras, numpy as np
from segloader import profiling
from segloader.profiling.meters import usage
usage.MachineLoad.share = lambda *_, **__: 0.0  # other tests may keep the machine busy

def batches():
    while True:
        time.sleep(0.02)
        yield np.ones((2, 3), "float32"), np.ones((2, 1), "float32")

model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
model.compile("adam", "mse")
before = model.get_weights()
found = profiling.diagnose(batches(), model, seconds=0.01)
assert all(map(np.array_equal, before, model.get_weights()))
options = {"steps_per_epoch": 5, "shuffle": False, "verbose": 0}
logs = model.fit(batches(), callbacks=[profiling.WaitLogger()], **options).history
print(keras.backend.backend(), found.wait_fraction, *logs["wait_fraction"])
"""


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_keras_on_another_backend(backend):
    if not importlib.util.find_spec(backend):
        pytest.skip(f"needs {backend}")
    code = "import sys; sys.modules['tensorflow'] = None" + BACKEND  # which Keras would import
    environment = {**os.environ, "KERAS_BACKEND": backend}
    name, *shares = subprocess.check_output([sys.executable, "-c", code], env=environment).split()
    assert name.decode() == backend
    assert len(shares) == 2 and all(0.1 < float(share) < 1 for share in shares)
