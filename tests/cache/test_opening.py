"""Entries are looked at once for a batch, and by other threads if the disk is slow."""

import os
import threading
import time
from collections import Counter

import numpy as np
import pytest

import segloader as sl
from segloader.cache import opening, watch
from segloader.loaders.base import reader_of
from tests.cache.test_cache import DAMAGE, SHAPE
from tests.files import make_case, noise

SPEC = sl.PatchSpec(SHAPE, 3)


@pytest.fixture
def cases(tmp_path):
    return [make_case(tmp_path, f"c{n}", n, noise(SHAPE, seed=n), ending=".nii") for n in range(4)]


@pytest.fixture
def looks(monkeypatch):
    """Each look's file, whether it kept the GIL, and whether this thread made it."""
    noted, status = [], watch._status

    def look(path, stat):
        is_own = threading.current_thread() is threading.main_thread()
        noted.append((path, stat is watch._stat_keeping_the_gil, is_own))
        return status(path, stat)

    monkeypatch.setattr(watch, "_status", look)
    return noted


@pytest.fixture
def slow(monkeypatch):
    monkeypatch.setattr(watch, "SLOW", -1)
    monkeypatch.setattr(watch, "_RETRY", 600)


def test_each_case_is_looked_at_once_for_a_batch(cases, tmp_path, looks, monkeypatch):
    monkeypatch.setattr(watch, "SLOW", 600)
    reader = reader_of(sl.TrainLoader(cases, SPEC, cache=tmp_path / "cache"))
    for first in (0, 16):
        reader.read(range(first, first + 16), range(64, 80))
    assert sorted(Counter(looks).values()) == [2] * 4
    assert all(keeps and is_own for _, keeps, is_own in looks)


def test_one_slow_look_is_chance_and_two_are_a_slow_disk_for_a_while(monkeypatch):
    pace, seen = watch.Pace(), []
    for seconds in (0.002, 0, 0.002, 0.002):
        pace.note(seconds)
        seen.append(pace.is_slow())
    monkeypatch.setattr(watch, "perf_counter", lambda: time.perf_counter() + 60)
    assert [*seen, pace.is_slow()] == [False, False, False, True, False]


def test_a_slow_disk_is_asked_ahead_and_without_the_gil(cases, tmp_path, looks, slow, monkeypatch):
    loader = sl.TrainLoader(cases, SPEC, samples_per_volume=1, cache=tmp_path / "cache")
    reader = reader_of(loader)
    reader.read(range(4))
    looks.clear()
    for name in ("LIFE", "REST"):
        monkeypatch.setattr(opening, name, 600)
    reader.read(range(2), range(2, 4))
    reader.store._opener._threads.shutdown()  # no further look can be begun there
    assert len(set(looks)) == len(looks) == 4
    assert not any(keeps or is_own for _, keeps, is_own in looks)
    reader.read(range(2, 4), range(2))
    assert len(looks) == 4
    monkeypatch.setattr(opening, "LIFE", 0)
    reader.read(range(2, 4), range(2))
    assert len(looks) == 6


@pytest.mark.parametrize("damage", ["emptied", "voxel bit", "removed", "another case's"])
@pytest.mark.parametrize("then", ["a rest", "no stream"])
def test_damage_on_a_slow_disk_is_seen(cases, tmp_path, slow, monkeypatch, damage, then):
    cache = tmp_path / "cache"
    reader = reader_of(sl.TrainLoader(cases, SPEC, cache=cache))
    expected = reader_of(sl.TrainLoader(cases, SPEC, cache=False)).read(range(8))
    monkeypatch.setattr(opening, "LIFE", 600)
    for _ in range(3):
        reader.read(range(8), range(8, 16))
    DAMAGE[damage](min(cache.glob("*.safetensors")))
    if then == "a rest":
        time.sleep(2 * opening.REST)
    else:
        monkeypatch.setattr(opening, "REST", 600)
    found = reader.read(range(8), range(8, 16) if then == "a rest" else ())
    assert all(map(np.array_equal, found, expected))
    assert len(list(cache.glob("*.safetensors"))) == 4


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_gets_threads_of_its_own(cases, tmp_path, slow):
    loader = sl.TrainLoader(cases, SPEC, cache=tmp_path / "cache")
    expected = [loader[n][0] for n in range(8)]
    if (child := os.fork()) == 0:
        try:
            threading.Timer(30, os._exit, [2]).start()
            os._exit(not np.array_equal([loader[n][0] for n in range(8)], expected))
        finally:
            os._exit(3)
    assert os.waitpid(child, 0)[1] == 0
