"""What a run may replace in a folder of predictions."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk

from segloader import Case, DataError, Segmenter, TestLoader
from segloader.inference import prediction_files, score_folder
from tests.inference.scans import names, oracle, plain_spec, random_label, voxels, write_case

SPEC = plain_spec((7, 10, 13), channel_names=("t1",))


def nearest(shift):
    """Models that differ in a captured value alone."""
    return lambda images: np.exp(-np.abs(images + shift - np.arange(3))).astype(np.float32)


def by_loader(model, cases, out, **options):
    return TestLoader(cases, SPEC, cache=False).predict(model, out, **options)


def by_segmenter(model, cases, out, **options):
    return Segmenter(model, SPEC).predict(cases, out, **options)


@pytest.fixture(params=[by_loader, by_segmenter])
def predict(request):
    return request.param


@pytest.fixture
def cases(tmp_path):
    return [write_case(tmp_path, name, random_label(seed=n)) for n, name in enumerate("abc")]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def state(folder):
    """Any rewritten file differs in this."""
    held = (path for path in folder.rglob("*.*") if ".segloader" not in path.parts)
    return {p: (p.stat().st_ino, p.read_bytes()) for p in held if p.suffix != ".csv"}


def table(out):
    return pd.read_csv(out / "scores.csv", index_col="id")


@pytest.mark.parametrize("name", ["b.nii.gz", "probabilities/b.nii.gz"])
@pytest.mark.parametrize("options", [{}, {"skip_existing": True}])
def test_a_file_with_no_record_is_replaced_only_on_request(predict, cases, out, name, options):
    (out / name).parent.mkdir(parents=True)
    shutil.copy(cases[0].label, out / name)
    before = state(out)
    with pytest.raises(DataError, match=r"b\.nii\.gz exists.*--overwrite"):
        predict(nearest(0), cases, out, **options)
    assert state(out) == before
    predict(nearest(0), cases, out, overwrite=True, **options)
    assert np.array_equal(voxels(out / "b.nii.gz"), random_label(seed=1))
    assert not (out / "probabilities/b.nii.gz").exists()


@pytest.mark.parametrize("shift", [0, 1])
def test_a_corrected_prediction_is_kept(predict, cases, out, shift):
    predict(nearest(0), cases, out)
    sitk.WriteImage(sitk.ReadImage(cases[0].label), out / "c.nii.gz")
    before = state(out)
    with pytest.raises(DataError, match=r"c\.nii\.gz has been edited"):
        predict(nearest(shift), cases, out)
    assert state(out) == before


def test_the_source_is_the_scans_content_wherever_it_lies(predict, cases, out, tmp_path):
    predict(nearest(0), cases[:1], out)
    before, moved = state(out), cases[0].images[0].rename(tmp_path / "moved.nii.gz")
    predict(nearest(0), [Case("a", moved)], out, skip_existing=True)
    shutil.copy(cases[1].images[0], moved)  # the next patient, under the same name
    for options in ({}, {"skip_existing": True}, {"format": "seg.nrrd"}):
        with pytest.raises(DataError, match="from another scan"):
            predict(nearest(0), [Case("a", moved)], out, **options)
    assert state(out) == before
    predict(nearest(0), [Case("a", moved)], out, format="seg.nrrd", overwrite=True)
    assert [path.name for path in state(out)] == ["a.seg.nrrd"]


def test_another_model_takes_over_whole_or_is_refused(predict, cases, out):
    predict(nearest(0), cases, out, probabilities=True)
    predict(nearest(0), cases, out, format="seg.nrrd")
    assert len(before := state(out)) == 9 and len(score_folder(cases, SPEC, out)) == 3
    for given, options in [(cases[:2], {}), (cases, {"shard": (0, 2)})]:
        with pytest.raises(DataError, match="comes from another model"):
            predict(nearest(1), given, out, **options)
    with pytest.raises(ValueError, match=r"shape|scores"):
        predict(lambda images: images[:, 1:], cases, out)
    assert state(out) == before
    (out / "b.nii.gz").write_bytes(b"damaged")
    scores = predict(nearest(1), cases, out, skip_existing=True)
    assert len(state(out)) == 3 and (scores["dice_1"] == 0).all()
    predict(nearest(0), cases[:1], out, overwrite=True)
    assert [path.name for path in state(out)] == ["a.nii.gz"]


def test_a_folder_that_was_emptied_is_anyones(predict, cases, out):
    predict(nearest(0), cases, out)
    for name in names(out):
        (out / name).unlink()
    predict(nearest(1), [Case("a", cases[1].images)], out)
    assert len(state(out)) == 1


def keras_model(weight):
    import keras

    model = keras.Sequential([keras.Input((7, 10, 13, 1)), keras.layers.Dense(3)])
    model.set_weights([np.array([[0, weight, 2]]), np.zeros(3)])
    return model


def torch_model(weight):
    layer = pytest.importorskip("torch").nn.Conv3d(1, 3, 1, bias=False)
    layer.weight.data.fill_(weight)
    return layer


def random_but_versioned(version):
    def model(images):
        return np.random.default_rng().random((*images.shape[:-1], 3))

    model.version = version
    return model


def refusing_noise(shift):
    return lambda images: np.roll(oracle(images), shift, -1)


@pytest.mark.parametrize(
    "make", [keras_model, torch_model, nearest, random_but_versioned, refusing_noise]
)
def test_models_are_told_apart_and_known_again(cases, out, make):
    by_loader(make(1), cases[:1], out)
    by_segmenter(make(1), cases[1:2], out)
    for model, options in [(make(2), {}), (make(1), {"largest_component": True})]:
        with pytest.raises(DataError, match="another model or other settings"):
            by_loader(model, cases[2:], out, **options)


def test_the_table_has_a_row_for_every_case_in_the_folder(cases, out):
    by_segmenter(nearest(0), cases[:1], out)
    by_segmenter(nearest(0), [Case("=b", cases[1].images)], out)
    by_loader(nearest(0), cases[2:], out)
    assert table(out)["dice_1"].fillna(-1).to_dict() == {"'=b": -1, "a": 1, "c": 1}
    assert table(out)["volume_1"].notna().all()
    by_loader(nearest(1), cases[:1], out, overwrite=True)
    assert table(out)["dice_1"].to_dict() == {"a": 0}
    (out / "scores.csv").write_text("id,my notes\n")
    with pytest.raises(DataError, match=r"scores\.csv was not written by predict"):
        by_segmenter(nearest(1), cases, out)
    by_loader(nearest(1), cases, out)
    assert (out / "scores.csv").read_text() == "id,my notes\n"


def test_shards_write_one_folder_and_one_table_at_once(cases, out):
    def task(rank):
        return by_segmenter(nearest(0), cases, out, shard=(rank, 3))

    with ThreadPoolExecutor(3) as pool:
        tables = list(pool.map(task, range(3)))
    pd.testing.assert_frame_equal(table(out), pd.concat(tables))


def test_a_run_stops_when_another_model_has_taken_its_folder(cases, out):
    def interrupted(images):
        if np.array_equal(images[0, ..., 0], random_label(seed=1)):
            by_segmenter(nearest(1), cases[:1], out)
        return nearest(0)(images)

    with pytest.raises(DataError, match="has taken over"):
        by_segmenter(interrupted, cases, out)
    assert table(out)["dice_1"].to_dict() == {"a": 0} and len(state(out)) == 1


@pytest.mark.parametrize("moves", range(1, 12))
def test_a_run_that_dies_at_any_step_can_be_resumed(cases, out, monkeypatch, moves):
    by_segmenter(nearest(1), cases[:2], out, probabilities=True)
    replace, done = os.replace, []

    def dying(old, new):
        if done.append(new) or len(done) > moves:
            raise KeyboardInterrupt
        replace(old, new)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", dying)
        by_segmenter(nearest(0), cases[:2], out, probabilities=True)
    by_segmenter(nearest(0), cases[:2], out, probabilities=True, skip_existing=True)
    assert table(out)["dice_1"].tolist() == [1, 1] and len(state(out)) == 4
    assert score_folder(cases[:2], SPEC, out)["dice_1"].tolist() == [1, 1]


def test_a_takeover_never_removes_an_input(cases, out):
    by_loader(nearest(0), cases[:1], out)
    with pytest.raises(DataError, match="is an input"):
        by_loader(nearest(1), [Case("next", out / "a.nii.gz")], out, overwrite=True)


def test_a_newer_record_is_refused(cases, out, monkeypatch):
    by_loader(nearest(0), cases[:1], out)
    monkeypatch.setattr(prediction_files, "VERSION", 0)
    with pytest.raises(DataError, match="Upgrade segloader"):
        by_loader(nearest(0), cases[:1], out, overwrite=True)


def test_scoring_refuses_what_could_be_the_wrong_file(cases, out):
    by_loader(nearest(1), cases, out)
    sitk.WriteImage(sitk.ReadImage(cases[0].label), out / "a.mha")
    with pytest.raises(DataError, match="could each be its prediction"):
        score_folder(cases, SPEC, out)
    shutil.copy(out / "a.mha", labels := cases[0].label.parent)
    with pytest.raises(DataError, match=r"(?s)2 of 3 .*is its label"):
        score_folder(cases, SPEC, labels)
