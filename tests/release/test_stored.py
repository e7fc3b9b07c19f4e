"""What users stored with the release still opens whole."""

import json
import pickle
import shutil
import zipfile
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import segloader as sl
from segloader.cli import main
from tests.release import stored


@pytest.mark.parametrize("name", stored.SPECS)
def test_a_spec_loads_and_survives_another_saving(name, recorded, read, tmp_path):
    assert read(f"spec_{name}.json")["version"] == 1
    spec = sl.PatchSpec.load(recorded / f"spec_{name}.json")
    assert spec == stored.SPECS[name]
    spec.save(tmp_path / "spec.json")
    assert sl.PatchSpec.load(tmp_path / "spec.json") == spec


@pytest.fixture
def entry(recorded, tmp_path):
    """A copy of the entry. No loader looks it up, as its name depends on its source's inode."""
    (path,) = shutil.copytree(recorded / "cache", tmp_path / "cache").iterdir()
    return path


def test_a_cache_entry_is_removed_and_not_called_damaged(entry, capsys):
    assert main(["cache", "verify", "--folder", str(entry.parent)]) == 0
    assert "removed 1 of an older format" in capsys.readouterr().out and not entry.exists()


def test_a_profile_opens(recorded, read):
    columns, rows, calls, seconds = read("results.json")["profile"]
    table = sl.profiling.read_profile(recorded / "train.prof")
    assert set(columns) <= set(table.columns)
    assert (len(table), table.ncalls.sum()) == (rows, calls)
    assert table.tottime.sum() == pytest.approx(seconds)


def skip_if_saved_by_a_newer_keras(path):
    with zipfile.ZipFile(path) as archive:
        saved = json.loads(archive.read("metadata.json"))["keras_version"]
    pytest.importorskip("keras", saved, "Keras does not read its own layers from later versions")


def load_model(path, classes):
    """Also checks that `classes` are where the file says, which Keras's registry would hide."""
    import keras

    found = {}

    def note(item):
        if str(item.get("module")).startswith("segloader"):
            found[item["class_name"]] = getattr(import_module(item["module"]), item["class_name"])
        return item

    with zipfile.ZipFile(path) as archive:
        json.loads(archive.read("config.json"), object_hook=note)
    assert found == {kind.__name__: kind for kind in classes}
    return keras.saving.load_model(path)


def test_a_model_with_our_loss_and_metric_scores_the_same_and_trains_on(recorded, read):
    classes = [sl.training.DiceCrossEntropy, sl.training.Dice]
    skip_if_saved_by_a_newer_keras(recorded / "segmenter.keras")
    model = load_model(recorded / "segmenter.keras", classes)
    scores = model.evaluate(stored.PATCHES, stored.CLASSES, verbose=0, return_dict=True)
    assert scores == pytest.approx(read("results.json")["segmenter"], abs=1e-4)
    model.train_on_batch(stored.PATCHES, stored.CLASSES)
    assert model.optimizer.iterations.numpy() == 2


def test_a_model_with_a_grid_sampler_gives_the_same_samples(recorded, read):
    pytest.importorskip("torch")
    model = load_model(recorded / "warp.keras", [sl.ops.GridSample3D])
    samples = model([stored.VOLUMES, stored.POINTS]).numpy()
    assert samples.shape == (1, 1, 2, 3, 3)
    np.testing.assert_allclose(samples.ravel(), read("results.json")["warp"], atol=1e-3)


@pytest.fixture
def second(recorded):
    """What 463d712 stored of `stored.SPECS["full"]`, of a case, and of a U-Net."""
    return recorded / "463d712"


def test_the_second_releases_spec_and_pickles_open(second):
    assert json.loads((second / "spec.json").read_text("utf-8"))["version"] == 2
    case, spec = pickle.loads((second / "case_and_spec.pickle").read_bytes())
    assert spec == sl.PatchSpec.load(second / "spec.json") == stored.SPECS["full"]
    assert (case.id, case.label.name, case.columns["site"]) == ("a", "b.nii", "north")


def test_the_second_releases_unet_predicts_the_same(second):
    import keras

    assert sl.training.unet  # which registers its layers
    skip_if_saved_by_a_newer_keras(second / "unet.keras")
    model = keras.saving.load_model(second / "unet.keras")
    found = model.predict(np.tile(stored.PATCHES, (1, 2, 2, 2, 1)), verbose=0)
    np.testing.assert_allclose(found[:, 3, 3], np.load(second / "unet.npy"), atol=1e-4)


def test_a_pickled_case_and_spec_still_load():
    pickled = Path(__file__).with_name("recorded") / "case_and_spec.pickle"
    case, spec = pickle.loads(pickled.read_bytes())
    assert (case, spec) == (sl.Case("a", "a.nii"), sl.PatchSpec((8, 8), 2))
