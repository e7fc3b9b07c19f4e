"""Decoding and prediction."""

import time

import numpy as np
import pytest

import segloader as sl
from segloader import profiling
from segloader.decoding import preprocess
from tests.profiling.helpers import DATA

SPEC = sl.PatchSpec((32, 32, 32), 3)
CASES = DATA / "validation.csv"


def dawdle(image, label):
    time.sleep(0.02)
    return image, label


def test_each_part_of_decoding_and_predicting_has_its_row(tmp_path):
    calls = []

    def model(images):
        calls.append(time.sleep(0.1))
        return np.full((*images.shape[:-1], 3), 1 / 3, np.float32)

    loader = sl.TestLoader(CASES, SPEC, preprocess=dawdle, cache=False)
    table = profiling.time_cases(loader, model, cases=1, profile=tmp_path / "a.prof", batch_size=99)
    assert set(table.loc["decode"].index) == {
        "read files",
        "wait for a lock",
        "dawdle",
        "statistics",
    }
    assert set(table.loc["predict"].index) == {
        "windows",
        "model",
        "stitching",
        "writing",
        "scoring",
    }
    assert table.loc[("decode", "dawdle"), "waiting"] > 0.015
    assert table.loc[("predict", "model"), "waiting"] > 0.005
    assert (table["cases"] == 1).all()
    called = profiling.read_profile(tmp_path / "a.prof").groupby("function")["ncalls"].sum()
    assert (called["dawdle"], called["model"]) == (1, 1) and "score" in called
    with pytest.raises(TypeError, match="only a TestLoader"):
        profiling.time_cases(sl.ValidationLoader(CASES, SPEC), model)


def test_decoding_time_leaves_out_the_wait_for_a_lock(monkeypatch):
    now = [0.0]

    class Contended:
        def acquire(self):
            now[0] += 1000

        def release(self):
            pass

    def step(image, label):
        now[0] += 1
        return image, label

    monkeypatch.setattr("segloader._core.probe.perf_counter", lambda: now[0])
    monkeypatch.setattr(preprocess, "_one_at_a_time", Contended())
    loader = sl.TestLoader(sl.read_cases(CASES)[:1], SPEC, preprocess=step, cache=False)
    decode = profiling.time_loaders(loader, batch_size=1, batches=1)["decode"]
    assert decode.item() == pytest.approx(1)
