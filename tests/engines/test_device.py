"""What is particular to the engines that use torch."""

import numpy as np
import pytest

import segloader as sl
from segloader import augment as a
from tests.scans import noise_case, raw_spec, train_loader

torch = pytest.importorskip("torch")
needs_gpu = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device"),
]
DEVICES = ["torch", pytest.param("cuda", marks=needs_gpu)]


def test_cuda_without_that_device_is_an_error(tmp_path):
    with pytest.raises(RuntimeError, match="needs CUDA device 99"):
        train_loader(noise_case(tmp_path), raw_spec((4, 4)), engine="cuda:99")
    if not torch.cuda.is_available():
        with pytest.raises(RuntimeError, match="needs CUDA device 0"):
            sl.TestLoader([noise_case(tmp_path)], raw_spec((4, 4)), engine="cuda")
    with pytest.raises(ValueError, match="engine must be"):
        train_loader(noise_case(tmp_path), raw_spec((4, 4)), engine="gpu")


def test_volumes_stay_as_stored_within_the_budget(tmp_path):
    from segloader.engines.torch_engine import Resident

    cases = [noise_case(tmp_path, str(n), (10, 10, 10), np.int16, seed=n) for n in range(4)]
    store = train_loader(cases, raw_spec((4, 4)))._reader.store
    resident = Resident(torch.device("cpu"), budget=2 * 3000)
    first, second = resident.get(store.open(0), 0), resident.get(store.open(1), 1)
    assert resident.get(store.open(0), 0) is first and first[0].dtype == torch.int16
    resident.get(store.open(2), 2)
    assert resident.bytes == 6000 and resident.get(store.open(0), 0) is first
    again = resident.get(store.open(1), 1)
    assert again is not second
    np.testing.assert_array_equal(again[0][0], sl.load_case(cases[1]).image[..., 0])


@pytest.mark.parametrize("engine", DEVICES)
def test_batches_reach_keras_by_dlpack_and_match_the_default_engine(tmp_path, engine):
    import keras
    import tensorflow as tf

    case = noise_case(tmp_path, channels=2, age="61")
    spec = sl.PatchSpec((8, 8, 8), 2, ignore_label=2)
    steps = (
        [a.Flip()],
        [a.GaussianNoise(0.1), a.Gamma((0.7, 1.5)), lambda x, y, rng: (x[::-1], y[::-1])],
    )
    options = {"targets": {"age": sl.targets.Column("age")}}
    ours, theirs = (
        train_loader(case, spec, *steps, engine=e, **options) for e in ("numba", engine)
    )
    theirs._reader.engine.device = (
        theirs._reader.engine.device or "cpu"
    )  # the GPU's route, on any machine
    for wanted, batch in zip(ours.dataset(4), theirs.dataset(4), strict=True):
        tf.nest.map_structure(
            lambda x, y: np.testing.assert_allclose(x, y, atol=1e-3), wanted, batch
        )
        assert ("GPU" in batch[0].device) == (engine == "cuda")

    image = keras.Input(ours.image_shape)
    age = keras.layers.Dense(1)(keras.layers.Flatten()(image))
    model = keras.Model(image, {"label": keras.layers.Dense(2, "softmax")(image), "age": age})
    model.compile("adam", {"label": "categorical_crossentropy", "age": "mse"})
    model.fit(theirs.dataset(4), epochs=2, shuffle=False, verbose=0)
    assert int(model.optimizer.iterations) == 4


@pytest.mark.parametrize("engine", DEVICES)
def test_the_other_loaders_match_the_default_engine(tmp_path, engine):
    cases, spec = (
        [noise_case(tmp_path, spacing=(2, 1, 1))],
        sl.PatchSpec((8, 8, 16), 3, spacing=(1.5, 1, 1)),
    )
    for make in (
        lambda e: [image for image, _ in sl.ValidationLoader(cases, spec, engine=e).dataset(3)],
        lambda e: list(sl.TestLoader(cases, spec, engine=e).dataset(3, case="a")),
    ):
        np.testing.assert_allclose(
            np.concatenate(make(engine)), np.concatenate(make("numba")), atol=1e-4
        )
