"""Costs in units of a fixed workload, on a machine whose clock the tests move."""

import itertools
import json
from dataclasses import replace

import pytest

import segloader as sl
from segloader.profiling.meters import stopwatch, usage
from segloader.profiling.report import baseline
from tests.profiling.helpers import DATA, train_loader


class Machine:
    """Work takes `slowness` times its cost."""

    now, slowness, step_cost = 0.0, 1.0, 1.0

    def work(self, cost):
        self.now += cost * self.slowness
        return cost * self.slowness

    def loaders(self):
        def planted(image, label, rng):
            self.work(self.step_cost)
            return image, label

        return {"train": train_loader(planted)}


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    for module in (usage, baseline):
        monkeypatch.setattr(module, "thread_time", lambda: machine.now)
    for module in (usage, stopwatch):
        monkeypatch.setattr(module, "perf_counter", lambda: machine.now)
    monkeypatch.setattr(usage.ThreadMeter, "_count", lambda _: (0,) * 5)
    monkeypatch.setattr(baseline, "_BATCHES", 3)
    monkeypatch.setattr(baseline.Workload, "seconds", lambda _: machine.work(0.5))
    monkeypatch.setattr(baseline.WorkloadV1, "seconds", lambda _: machine.work(0.25))
    return machine


def test_a_cost_does_not_follow_the_machines_speed(machine, monkeypatch):
    """The speed changes from batch to batch, in the middle of the workload between them."""
    spells = itertools.cycle([1.0, 1.0, 2.0, 4.0, 4.0, 2.0, 1.0])

    def seconds(_):
        ending = machine.work(0.25)
        machine.slowness = next(spells)
        return ending + machine.work(0.25)

    monkeypatch.setattr(baseline.Workload, "seconds", seconds)
    costs = baseline.measure(machine.loaders(), 1, 100, baseline.Workload())["train"]
    assert costs["planted (augment np)"] == pytest.approx([2] * 10, rel=0.1)


@pytest.mark.parametrize(
    ("version", "turns", "cost"), [(1, 5, 4), (1, 7, 4), (2, 10, 2), (3, 10, 2)]
)
def test_each_version_is_compared_in_its_own_units(machine, tmp_path, version, turns, cost):
    costs = {"train": {"planted (augment np)": [cost] * turns}}
    saved = {"format": "segloader-baseline", "version": version, "settings": {}, "costs": costs}
    (tmp_path / "baseline.json").write_text(json.dumps(saved))
    machine.slowness, machine.step_cost = 3.0, 1.25
    arguments = machine.loaders(), 1, 0.01, baseline.load(tmp_path)
    lines, status = baseline.update(tmp_path / "new", *arguments)
    assert status == baseline.SLOWER
    assert "+25% CPU time" in lines[0] and "planted (augment np) adds 25%" in lines[0]
    again = baseline.load(tmp_path / "new")
    assert (again.version, set(again.costs["train"]["planted (augment np)"])) == (3, {2.5})


@pytest.mark.parametrize(
    ("after", "status", "words"),
    [
        ({"b": [3.3, 3.2, 3.4]}, baseline.PASSED, "No slower"),
        ({"b": [2, 4, 6]}, baseline.UNDECIDED, "No verdict"),
        ({"b": [1, 3, 5]}, baseline.UNDECIDED, "No verdict"),
        ({"new": [1, 1, 1]}, baseline.SLOWER, "new adds 25%"),
    ],
)
def test_a_baseline_tolerates_noise_and_no_more(after, status, words, tmp_path):
    before = {"a": [1.0, 1.02, 0.98], "b": [3.0, 3.0, 3.0]}
    lines, found = baseline._verdict([baseline.compare("train", before, before | after)], tmp_path)
    assert found == status and words in lines[0]


@pytest.mark.parametrize("version", [1, 2])
def test_earlier_settings_still_tell_whether_runs_can_be_compared(tmp_path, version):
    settings = {
        "batch size": "2",
        "number of cases": "8",
        "spec": "PatchSpec((8, 16, 16), num_classes=3, spacing=(2.0, 1.0, 1.0), labels='sparse')",
        "augmentation": "Augmentation(image=[Rotate(30)])",
        "engine": "NumbaEngine",
    }
    costs = {"train": {"a": [1.0] * 10}}
    saved = {"format": "segloader-baseline", "version": version, "settings": settings}
    (tmp_path / "baseline.json").write_text(json.dumps(saved | {"costs": costs}))
    spec = sl.PatchSpec((8, 16, 16), 3, spacing=(2, 1, 1))
    assert baseline.comparable(tmp_path, {"train": train_loader(spec=spec)}, 2).costs == costs
    for loader, size, words in [
        (train_loader(spec=spec), 4, "batch size was 2, and is now 4"),
        (train_loader(), 2, "spacing was"),
        (train_loader(spec=replace(spec, shape=(8, 8, 8))), 2, "patch shape was"),
        (sl.TrainLoader(DATA / "train.csv", spec), 2, "augmentation was on, and is now off"),
        (sl.TrainLoader(DATA / "validation.csv", spec), 2, "number of cases was 8"),
        (train_loader(spec=spec, engine="sitk"), 2, "engine was"),
    ]:
        with pytest.raises(sl.DataError, match=words):
            baseline.comparable(tmp_path, {"train": loader}, size)
