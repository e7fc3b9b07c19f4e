"""A long list starts from its index, and notices all that it would notice without one."""

import os
import pickle
from dataclasses import replace

import numpy as np
import pytest
import xxhash

import segloader as sl
from segloader.cache import fill
from segloader.cache.eviction import remove_outdated
from segloader.cache.store import Store
from tests.scans import noise_case


@pytest.fixture
def cases(tmp_path, monkeypatch):
    monkeypatch.setattr(fill, "LONG_LIST", 3)
    return [noise_case(tmp_path, name, (3, 4, 5), seed=n) for n, name in enumerate("abc")]


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Gives a store, and the cases that were looked up one by one. It checks against no cache."""
    looked_up, real = [], fill.Fetcher._look_up
    monkeypatch.setattr(fill.Fetcher, "_look_up", lambda s, i: looked_up.append(i) or real(s, i))

    def opened(cases, **options):
        truth = Store(cases, cache=False, **options)
        looked_up.clear()
        store = Store(cases, cache=tmp_path / "cache", **options)
        assert store.summaries == truth.summaries
        for n in range(len(cases)):
            np.testing.assert_array_equal(store.open(n).image, truth.open(n).image)
            np.testing.assert_array_equal(store.open(n).label, truth.open(n).label)
        return store, list(looked_up)

    return opened


def index_of(tmp_path):
    (path,) = (tmp_path / "cache").rglob("*.index")
    return path


def test_a_second_start_reads_no_header_and_marks_the_entries_as_used(cases, start, tmp_path):
    store, looked_up = start(cases)
    path, written = store.paths()[1], index_of(tmp_path).stat()
    os.utime(path, ns=(10**9, os.stat(path).st_mtime_ns))
    Store(cases, cache=tmp_path / "cache")
    assert looked_up == [0, 1, 2] and os.stat(path).st_atime > 10**9 and start(cases)[1] == []
    assert index_of(tmp_path).stat().st_ino == written.st_ino
    assert os.name == "nt" or not written.st_mode & 0o077


def test_only_equal_grids_become_one_object(cases, start, tmp_path):
    cases.append(noise_case(tmp_path, "d", (4, 4, 5), seed=3))
    start(cases)
    store, looked_up = start(cases)
    first, second, _, other = (summary.grid for summary in store.summaries)
    assert looked_up == [] and first is second and other.shape != first.shape


def test_a_changed_or_missing_source_is_noticed(cases, start, tmp_path):
    held = start(cases)
    noise_case(tmp_path, "b", (3, 4, 5), seed=9)
    assert start(cases)[1] == [1] and start(cases)[1] == []
    cases[2].label.unlink()
    with pytest.raises(sl.DataError, match="1 of 3"):
        Store(cases, cache=tmp_path / "cache")
    del held


@pytest.mark.parametrize("damage", ["removed", "cut", "overwritten"])
def test_a_damaged_entry_is_noticed(cases, start, damage):
    path = start(cases)[0].paths()[0]
    os.chmod(path, 0o600)
    with open(path, "r+b") as file:
        file.seek(-30, os.SEEK_END)
        file.truncate() if damage == "cut" else file.write(b"\xee" * 30)
    if damage == "removed":
        os.remove(path)
    assert start(cases)[1] == [0]


def test_other_settings_order_or_columns_have_another_index(cases, start):
    start(cases)
    spaced = [replace(case, columns={"series": "1"}) for case in cases]
    for listed, options in [(cases[::-1], {}), (cases, {"orientation": "RAS"}), (spaced, {})]:
        assert start(listed, **options)[1] == [0, 1, 2]
    assert start(cases, quantiles=[0.5])[1] == [0, 1, 2] and start(cases)[1] == []


def test_an_index_that_is_damaged_or_names_other_code_is_ignored(cases, start, tmp_path):
    start(cases)
    path = index_of(tmp_path)
    foreign = pickle.dumps(print)
    signed = xxhash.xxh3_128_digest(path.name.encode() + foreign) + foreign
    for data in (b"", path.read_bytes()[:-1], path.read_bytes().replace(b"grid", b"grit"), signed):
        path.write_bytes(data)
        assert start(cases)[1] == [0, 1, 2] and start(cases)[1] == []


def test_no_index_outlives_an_entry(cases, start, tmp_path):
    start(cases)
    cases[0].images[0].unlink()
    assert remove_outdated(tmp_path / "cache") == 1
    assert not list((tmp_path / "cache").rglob("*.index"))
