import itertools
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import segloader as sl
from segloader import augment, profiling
from segloader.profiling import diagnosis, fit_trials, wait_logger
from segloader.profiling.fit_trials import Trial
from segloader.profiling.running import recipe_of
from tests.profiling.helpers import DATA, SPEC, nap, train_loader


class Sleepy(keras.layers.Layer):
    def call(self, x):
        zero = tf.numpy_function(lambda: np.float32(time.sleep(0.1) or 0), [], tf.float32)
        return x + tf.ensure_shape(zero, ())

    def compute_output_shape(self, shape):
        return shape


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
    found = profiling.diagnose(loader, tiny(), batch_size=4, read_threads=1, seconds=0.05)
    assert found.input_bound
    assert found.wait_fraction > 0.5
    assert found.bottleneck == "nap"
    assert found.loader_seconds >= 0.08 > found.model_seconds
    assert {"read_threads=2", "without Brightness"} <= set(found.what_if.index)
    assert found.what_if.index[0] == "without nap"
    assert np.allclose(found.what_if["speedup"] * found.what_if["step"], found.step_seconds)
    assert "is input-bound" in str(found)
    assert "nap (augment np)" in str(found)
    assert recipe_of(loader).array[1] is nap


def test_a_slow_model_is_not_input_bound():
    loader = sl.TrainLoader(DATA / "train.csv", SPEC)
    found = profiling.diagnose(loader, tiny(Sleepy()), batch_size=2, seconds=0.05)
    assert not found.input_bound
    assert found.model_seconds >= 0.1 > found.loader_seconds
    assert "not input-bound" in str(found)


class Decay(keras.optimizers.schedules.LearningRateSchedule):
    """Has no `get_config`."""

    def __call__(self, step):
        return 0.1 / (1 + keras.ops.cast(step, "float32"))


@pytest.mark.parametrize("trained", [False, True])
def test_training_goes_on_as_if_nothing_had_happened(train, trained):
    def make():
        layers = keras.layers.BatchNormalization(), keras.layers.Dropout(0.5, seed=1)
        return tiny(*layers, optimizer=keras.optimizers.Adam(Decay(), use_ema=True))

    def fit(model):
        return model.fit(train.dataset(2), shuffle=False, verbose=0)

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
    with pytest.raises(TypeError, match="TrainLoader itself"):
        profiling.diagnose(train.dataset(2), tiny(), batch_size=2)
    with pytest.raises(TypeError, match="Keras model"):
        profiling.diagnose(train, print, batch_size=2)
    with pytest.raises(ValueError, match="compile"):
        profiling.diagnose(train, keras.Sequential([keras.layers.Dense(3)]), batch_size=2)


def test_the_callback_logs_the_share_of_a_known_clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(wait_logger, "perf_counter", lambda: now[0])

    def fetch():
        now[0] += 3
        return "batch"

    class Model:
        def train_function(self, iterator):
            assert next(iterator) == "batch"
            now[0] += 1

    model, callback, logs = Model(), profiling.WaitLogger(), {}
    callback.set_model(model)
    callback.on_epoch_begin(0)
    for step in range(3):
        callback.on_train_batch_begin(step)
        model.train_function(iter(fetch, None))
        callback.on_train_batch_end(step)
    now[0] += 100  # validation
    callback.on_epoch_end(0, logs)
    assert logs == {"wait_fraction": 0.75}


@pytest.mark.parametrize("steps_per_execution", [1, 3])
def test_the_callback_changes_no_weight(steps_per_execution):
    loader = train_loader(nap)
    model, control = (tiny(steps_per_execution=steps_per_execution) for _ in range(2))
    control.set_weights(model.get_weights())

    def fit(model, *callbacks):
        # The filter hides the length, so Keras must find each epoch's end.
        dataset = loader.dataset(2, read_threads=1).filter(lambda *batch: True)
        return model.fit(dataset, epochs=2, shuffle=False, verbose=0, callbacks=list(callbacks))

    model.make_train_function()
    function = model.train_function
    shares = fit(model, profiling.WaitLogger()).history["wait_fraction"]
    fit(control)
    assert all(map(np.allclose, state(model), state(control)))
    assert int(model.optimizer.iterations) == 8
    assert model.train_function is function
    assert len(shares) == 2
    assert 0.3 < shares[1] <= 1


def test_an_unbuilt_model_and_sample_weights():
    loader = sl.TrainLoader(DATA / "train.csv", sl.PatchSpec((16, 16), 3, ignore_label=2))
    model = keras.Sequential([keras.layers.Dense(3, kernel_initializer="ones")])
    model.compile("adam", "mse", metrics=["mae"])
    found = profiling.diagnose(loader, model, batch_size=2, read_threads=1, seconds=0.3)
    assert found.what_if.index.str.startswith("read_threads=").all()
    assert (model.get_weights()[0] == 1).all()
    assert not model.optimizer.built


def test_fetching_a_ready_batch_is_no_waiting():
    fed = Trial(seconds=2, wait_fraction=0.5)
    assert Trial(4, 0.75).beyond(fed) == Trial(4, 0.5)
    assert Trial(2, 0.4).beyond(fed) == Trial(2, 0)


def test_a_turn_with_a_rare_dear_step_counts_in_full():
    turns = [Trial(0.01, 0, 100), Trial(0.01, 0, 100), Trial(0.1, 0.9, 20)]
    assert Trial.pooled(turns) == pytest.approx((4 / 220, 1.8 / 4, 220))


def test_a_machine_that_slows_down_favours_no_setting(train, monkeypatch):
    pace = itertools.count(1e-4, 1e-5)
    monkeypatch.setattr(fit_trials, "train_briefly", lambda *_: Trial(next(pace), 0.5, 10))
    monkeypatch.setattr(diagnosis, "compiled_first", lambda run, _: (run(), 0))
    found = profiling.diagnose(train, tiny(), batch_size=2, read_threads=1, seconds=0.05)
    assert len(found.what_if)
    assert np.allclose(found.what_if["speedup"], 1)
