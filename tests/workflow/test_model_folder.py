"""The model folder: what it holds, what it refuses, and that it never costs anyone a file."""

import hashlib
import json
import os
import shutil
import sys
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest

import segloader as sl
from segloader import DataError, Segmenter
from segloader.workflow import model_folder

DATA = Path(__file__).parents[2] / "test_data"
SPEC = sl.PatchSpec((4, 8, 8), 3, class_names=("background", "organ", "lesion"))
BATCH = np.random.default_rng(0).normal(size=(1, 4, 8, 8, 2)).astype(np.float32)
FILES = ["model.json", "network_0.json", "network_0.weights.h5", "spec.json"]


def network(*middle, classes=3, **options):
    x = inputs = keras.Input((None, None, None, 2))
    for layer in middle:
        x = layer(x)
    return keras.Model(inputs, keras.layers.Dense(classes, "softmax", **options)(x))


def scores(model):
    return keras.ops.convert_to_numpy(model(BATCH))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def edit(folder, change):
    """As a user would: without the manifest's own checksum."""
    manifest = json.loads((folder / "model.json").read_text())
    manifest.pop("checksum", None)
    change(manifest)
    (folder / "model.json").write_text(json.dumps(manifest))


def unchanged(image):
    return image


class Gain(keras.Layer):
    def __init__(self, factor=1.0, **options):
        super().__init__(**options)
        self.factor = factor

    def call(self, x):
        return x * self.factor


class Forgetful(Gain):
    def get_config(self):
        return {"name": self.name}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    model = network(keras.layers.Dense(4, "relu"), lambda x: x * 2 + 1)
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    folder = tmp_path_factory.mktemp("saved") / "model"
    cases = sl.TestLoader(DATA / "test.csv", SPEC, cache=False)
    Segmenter(model, SPEC, trained_on=cases, mirror="x", min_volume={"lesion": 0.5}).save(folder)
    return model, folder


@pytest.fixture
def folder(original, tmp_path):
    return Path(shutil.copytree(original[1], tmp_path / "model"))


@pytest.fixture
def without_keras(monkeypatch):
    """Building a network would now fail with an ImportError."""
    monkeypatch.setitem(sys.modules, "keras", None)


def test_a_copy_gives_the_same_model(original, folder):
    loaded = Segmenter.load(folder)
    assert loaded.spec == SPEC == sl.PatchSpec.load(folder / "spec.json")
    assert np.array_equal(scores(loaded.models[0]), scores(original[0]))
    settings = model_folder.read(folder)[0].settings
    assert (settings.mirror, settings.min_volume) == ("x", {2: 0.5})


def test_it_holds_no_optimizer_and_names_no_case(folder):
    assert sorted(os.listdir(folder)) == FILES
    with h5py.File(folder / "network_0.weights.h5") as weights:
        assert "layers" in weights and "optimizer" not in weights
    held = b"".join(contents(folder).values())
    assert not [word for word in (b"phantom", b"test_data", b"Adam") if word in held]


def test_mixed_precision_comes_back_as_float32(tmp_path):
    model = network(keras.layers.Dense(4, dtype="mixed_float16"), dtype="mixed_float16")
    Segmenter([model, network()], SPEC).save(tmp_path)
    first, second = Segmenter.load(tmp_path).models
    hidden, shift, last, bias = model.get_weights()
    wanted = np.exp((BATCH @ hidden + shift) @ last + bias)
    np.testing.assert_allclose(scores(first), wanted / wanted.sum(-1, keepdims=True), atol=1e-6)
    assert len(second.get_weights()) == 2


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("fault", ["missing", "cut", "flipped"])
def test_a_damaged_file_is_named_before_keras_is_needed(folder, name, fault, without_keras):
    data = bytearray((folder / name).read_bytes())
    data[data.rindex(b"3") if name.endswith("json") else -9] ^= 2
    (folder / name).write_bytes(data[: len(data) // 2] if fault == "cut" else data)
    if fault == "missing":
        (folder / name).unlink()
    with pytest.raises(DataError) as caught:
        Segmenter.load(folder)
    assert str(caught.value).startswith(str(folder / name))


def test_a_newer_folder_asks_for_an_upgrade(folder, without_keras):
    edit(folder, lambda manifest: manifest.update(version=3))
    with pytest.raises(DataError, match=r"model\.json has format version 3.*Upgrade"):
        Segmenter.load(folder)


def test_settings_can_be_edited_and_are_checked(folder):
    edit(folder, lambda manifest: manifest["settings"].update(mirror=False, min_volume=2))
    settings = model_folder.read(folder)[0].settings
    assert (settings.mirror, settings.min_volume) == ("", {1: 2, 2: 2})
    edit(folder, lambda manifest: manifest["settings"].update(overlap=1))
    with pytest.raises(DataError, match=r"model\.json is damaged, or was changed \(overlap"):
        model_folder.read(folder)


def test_windows_line_ends_are_no_damage(folder):
    for path in folder.glob("*.json"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert model_folder.read(folder)[0].spec == SPEC


@pytest.mark.parametrize(
    ("activation", "message"),
    [
        ({"class_name": "__lambda__", "config": {"value": ""}}, "has a lambda"),
        ({"module": "keras.layers", "class_name": "TFSMLayer", "config": {}}, "has a TFSMLayer"),
        ({"class_name": "Dense", "config": {}}, "before Keras 3"),
        ({"module": "os", "class_name": "function", "config": "getcwd"}, "needs getcwd"),
        ({"module": "keras.utils", "class_name": "function", "config": "pad_sequences"}, "needs"),
        ({"module": "keras", "class_name": "function", "config": "utils.normalize"}, "needs"),
    ],
)
def test_a_config_may_name_only_the_parts_of_a_network(folder, activation, message):
    path = folder / "network_0.json"
    config = json.loads(path.read_text())
    config["config"]["layers"][-1]["config"]["activation"] = activation
    path.write_bytes(text := json.dumps(config).encode())
    digest = {"bytes": len(text), "sha256": hashlib.sha256(text).hexdigest()}
    edit(folder, lambda manifest: manifest["files"].update({path.name: digest}))
    with pytest.raises(DataError, match=rf"network_0\.json.*{message}"):
        Segmenter.load(folder)


def test_own_layers_are_given_or_registered(tmp_path):
    Segmenter(model := network(Gain(3.0)), SPEC).save(tmp_path)
    with pytest.raises(DataError, match=r'needs Gain.*custom_objects={"Gain": Gain}'):
        Segmenter.load(tmp_path)
    given = Segmenter.load(tmp_path, custom_objects={"Gain": Gain})
    with keras.saving.custom_object_scope({"Gain": Gain}):
        registered = Segmenter.load(tmp_path)
    for loaded in (given, registered):
        assert np.array_equal(scores(loaded.models[0]), scores(model))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: network(keras.layers.Lambda(lambda x: x)), "it has a Lambda"),
        (lambda: network(Forgetful(30.0)), "gives other scores"),
        (lambda: network(classes=5), "does not fit the spec"),
    ],
)
def test_a_model_that_would_not_come_back_is_refused_and_the_earlier_stays(folder, make, message):
    before = contents(folder)
    with pytest.raises(ValueError, match=message):
        Segmenter(make(), SPEC).save(folder)
    assert contents(folder) == before and os.listdir(folder.parent) == ["model"]


@pytest.mark.parametrize("from_inside", [False, True])
def test_an_earlier_model_is_replaced_whole(folder, from_inside, monkeypatch):
    (folder / "network_1.json").write_text("of a second fold")
    if from_inside:
        monkeypatch.chdir(folder)
    Segmenter(network(), SPEC, overlap=0.25).save("." if from_inside else folder)
    assert sorted(os.listdir("." if from_inside else folder)) == FILES
    assert os.listdir(folder.parent) == ["model"]
    assert model_folder.read(folder)[0].settings.overlap == 0.25


def test_a_folder_with_anything_else_is_left_alone(original, folder, tmp_path):
    (folder / "notes.txt").write_text("mine")
    SPEC.save(tmp_path / "own" / "spec.json")
    for place, message in [
        (folder, "holds notes.txt"),
        (tmp_path / "own", "holds spec.json"),
        (folder / "notes.txt", "notes.txt is a file"),
        (folder / "notes.txt" / "model", "notes.txt is a file"),
    ]:
        for attempt in (model_folder.check_replaceable, Segmenter(original[0], SPEC).save):
            with pytest.raises(DataError, match=message):
                attempt(place)
    assert sorted(os.listdir(folder)) == sorted([*FILES, "notes.txt"])
    model_folder.check_replaceable(tmp_path / "new" / "model")
    assert not (tmp_path / "new").exists()


def test_a_model_refuses_to_load_without_its_functions(original, tmp_path):
    cases = sl.TestLoader(DATA / "test.csv", SPEC, cache=False, preprocess=unchanged)
    Segmenter(original[0], SPEC, trained_on=cases, reader=unchanged).save(tmp_path)
    with pytest.raises(DataError, match=r"preprocess function unchanged.*--preprocess"):
        Segmenter.load(tmp_path, reader=unchanged)
    with pytest.raises(DataError, match=r"reader function unchanged.*--reader"):
        Segmenter.load(tmp_path, preprocess=unchanged)
    with pytest.raises(DataError, match="but is given <lambda>"):
        Segmenter.load(tmp_path, preprocess=lambda image: image, reader=unchanged)


def test_channels_that_disagree_are_refused(original):
    named = sl.PatchSpec((4, 8, 8), 3, channel_names=("t1", "t2", "flair"))
    with pytest.raises(ValueError, match="3 by the spec's channel_names, 2 by the input"):
        Segmenter(original[0], named)


def test_a_folder_of_format_1_still_opens(tmp_path):
    """Never record it again. Its network is a softmax of (0.5, first channel, second channel)."""
    shutil.unpack_archive(Path(__file__).with_name("model_format_1.zip"), tmp_path)
    stored = model_folder.read(tmp_path)[0]
    assert (stored.spec, stored.channel_names) == (SPEC, ("t1", "t2"))
    assert vars(stored.settings) == {
        "mirror": "x",
        "largest_component": (1,),
        "min_volume": {2: 0.5},
        "from_logits": False,
        "overlap": 0.25,
        "missing_channels": "zero",
        "resample": True,
    }
    assert len(stored.seen.intensities) == 2
    wanted = np.exp(np.insert(BATCH, 0, 0.5, axis=-1))
    found = scores(Segmenter.load(tmp_path).models[0])
    np.testing.assert_allclose(found, wanted / wanted.sum(-1, keepdims=True), atol=1e-6)
