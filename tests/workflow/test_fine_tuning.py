"""`init` keeps what the other model has learnt, and scores no case that it has seen."""

import shutil
from dataclasses import replace

import keras
import numpy as np
import pytest

import segloader as sl
from segloader.cases.reading import case_list
from segloader.cases.splits import Split
from segloader.normalize import CT, Window, ZScore
from segloader.spec.stores import Reading, open_store
from segloader.workflow.fine_tuning import InitialModel
from tests.inference.scans import write_case
from tests.workflow.trainings import write_data

READING = Reading(False, None, None, False, 999)


def linear(spec, channels):
    return keras.Sequential([keras.Input((*spec.shape, channels)), keras.layers.Dense(2)])


def first_weights(result):
    return [model.get_weights()[0] for model in result.segmenter.models]


@pytest.mark.parametrize("options", [{"shape": (8, 8, 8)}, {"shape": (8, 8), "context": 1}])
def test_classes_and_channels_go_by_name_and_keep_their_scores(tmp_path, options):
    names = {"class_names": ("air", "liver", "cyst"), "channel_names": ("t1", "t2")}
    old, slices = sl.PatchSpec(num_classes=3, **names, **options), 3 if "context" in options else 1
    network, rng = sl.training.unet(old, 2 * slices), np.random.default_rng(0)
    network.set_weights([w + rng.uniform(0, 0.02, w.shape) for w in network.get_weights()])
    sl.Segmenter(network, old).save(tmp_path / "old")
    names = {"class_names": ("air", "Cyst", "vein", "liver"), "channel_names": ("t2", "pet", "T1")}
    new, init = replace(old, num_classes=4, **names), InitialModel(tmp_path / "old", None)
    init.weights_for(new, 3 * slices)(tuned := init.build(new, 3 * slices), 0)
    assert init.size == "small" and "afresh for pet and vein." in init.text

    t1, t2 = rng.standard_normal((2, 1, *old.shape, slices), np.float32)
    before = keras.ops.convert_to_numpy(network(np.concatenate([t1, t2], -1)))
    after = keras.ops.convert_to_numpy(tuned(np.concatenate([t2, 0 * t1, t1], -1)))[..., [0, 3, 1]]
    np.testing.assert_allclose(after / after.sum(-1, keepdims=True), before, atol=1e-4)
    assert np.abs(before[..., 1] - before[..., 2]).max() > 0.01


def test_the_spec_is_the_old_one_as_far_as_it_suits(tmp_path):
    def spec_for(values, **old):
        old = sl.PatchSpec((8, 8), 2, spacing=(2, 2), **old)
        sl.Segmenter(linear(old, 1), old).save(tmp_path / "old")
        case = write_case(tmp_path, "a", np.resize(np.uint8(values), (1, 16, 16)))
        init = InitialModel(tmp_path / "old", linear)
        return (
            old,
            init,
            init.spec_for(case_list([case]), READING, {})[0],
        )

    merged = {"label_map": {1: 1, 2: 1}, "class_names": ("air", "organ"), "normalize": Window(0, 2)}
    old, _, new = spec_for([0, 1, 2], **merged)
    assert new == old
    _, init, new = spec_for([0, 1, 2], normalize=CT(low=0, high=1, mean=0, std=1))
    assert (new.num_classes, new.spacing, new.normalize) == (3, (2, 2), ZScore(nonzero=True))
    with pytest.raises(sl.DataError, match="fixed to other classes"):
        init.weights_for(new, 1)
    with pytest.raises(sl.DataError, match="leave out shape="):
        init.spec_for(case_list([]), READING, {"shape": (8, 8, 8)})


def test_no_case_is_scored_by_a_network_that_has_seen_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cases, said = sl.read_cases(write_data(tmp_path)), []
    old = sl.train(cases, "old", folds=2, steps=2, model=linear)
    renamed = [replace(case, id=f"other{n}") for n, case in enumerate(cases)]
    further = sl.train(renamed, "further", steps=1, init="old", learning_rate=1e-12)
    (held,) = further.scores.index
    fold = old.scores["fold"][held.replace("other", "case")]
    np.testing.assert_allclose(first_weights(further)[0], first_weights(old)[fold], atol=1e-6)
    assert further.held_out

    # Only that case is new to `further`, whose first weights have seen two of the others.
    init = InitialModel(tmp_path / "further", None)
    store = open_store(further.segmenter.spec, renamed, READING)
    split, _ = init.starts(Split([([], renamed)], True, ""), store, "id")
    assert [case.id for case in split.folds[0][1]] == [held] and len(split.folds[0][0]) == 3
    with pytest.warns(sl.DataWarning, match="further was trained on 3 held-out cases"):
        assert not init.starts(Split([([], split.folds[0][0])], True, ""), store, "id")[0].held_out
    smooth = open_store(replace(further.segmenter.spec, resize="pad"), renamed, READING)
    assert "If further was" in init.starts(split, smooth, "id")[0].text

    shutil.rmtree("old_training")
    sl.train(cases, "blind", steps=1, init="old", log=said.append)
    assert "If old was trained on any of those" in said[0] and "Network: that of old," in said[0]
    with pytest.raises(sl.DataError, match="would be lost"):
        sl.train(cases, "old", init="old")
    with pytest.raises(sl.DataError, match="patients' data in the model"):
        sl.train(cases, "old/tuned", init="old")
    further.segmenter.save("old")
    with pytest.raises(sl.DataError, match="model that it starts from has changed"):
        sl.train(cases, "blind", steps=1, init="old")
