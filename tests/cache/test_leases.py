"""No entry that a live loader uses is taken away, and a dead loader holds none."""

import os
import pickle
import subprocess
import sys
import time

import numpy as np
import pytest

from segloader import DataWarning, PatchSpec, TrainLoader
from segloader._core import files
from segloader.cache import entry, fill
from segloader.cache.store import Store
from segloader.cli import main
from segloader.io import Case
from tests.cache.test_cache import SHAPE, assert_right, cache, cases, writable  # noqa: F401
from tests.files import flip_bit, noise, save, write_series

# ruff: noqa: F811 (the fixtures)


def entries(cache):
    return {path: path.stat().st_ino for path in cache.glob("*.safetensors")}


def clear(cache):
    assert main(["cache", "clear", "--folder", str(cache)]) == 0
    return len(entries(cache))


def test_eviction_spares_a_live_loaders_entries_even_before_it_maps_them(cases, cache, monkeypatch):
    Store(cases[:2], cache=cache)
    live, before = Store(cases[:2], cache=cache), entries(cache)
    monkeypatch.setenv("SEGLOADER_CACHE_LIMIT", str(int(min(before).stat().st_size * 2.5)))
    with pytest.warns(DataWarning, match="all running loaders"):
        assert_right(Store(cases[2:], cache=cache))
    assert entries(cache) == before
    del live
    assert_right(Store(cases[2:], cache=cache))
    assert len(entries(cache)) == 2 and not entries(cache).keys() & before.keys()


def test_clear_and_verify_leave_a_loader_its_entries(cases, cache, capsys):
    Store(cases, cache=cache)
    store = pickle.loads(pickle.dumps(Store(cases[:2], cache=cache)))  # as a worker gets it
    assert clear(cache) == 2 and "kept 2" in capsys.readouterr().out
    assert_right(store)
    status = (path := min(entries(cache))).stat()
    flip_bit(writable(path), -9000)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # as a failing disk would
    assert main(["cache", "verify", "--folder", str(cache)]) == 1 and path.exists()
    assert_right(store)
    assert main(["cache", "verify", "--folder", str(cache)]) == 0
    del store
    assert clear(cache) == 0 and not os.listdir(cache)


def test_a_killed_process_holds_nothing(cases, cache):
    Store(cases[:1], cache=cache)
    (path,) = entries(cache)
    code = (
        "import sys, pathlib; from segloader.cache.eviction import Lease;"
        "entry = pathlib.Path(sys.argv[1]); lease = Lease(entry.parent, [entry.name]);"
        "(lease.publish([]) / 'a.part').touch(); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, path], **pipes) as child:
        child.stdout.readline()
        (draft,) = cache.glob(".*/*.part")
        assert clear(cache) == 1 and draft.exists()
        child.kill()
    Store(cases[:1], cache=cache)  # a warm start
    assert os.listdir(cache) == [path.name] and clear(cache) == 0


def test_another_machines_lease_holds_while_it_is_touched(cases, cache, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(files, "_machine", lambda: b"another node")
        patch.setattr(files, "lock", lambda file: None)  # one that only that node sees
        Store(cases[:1], cache=cache)
        store = Store(cases[:1], cache=cache)
    (claim,) = cache.glob(".*")
    for path in (claim, *claim.iterdir()):
        os.utime(path, (0, 0))
    os.utime(claim)
    assert clear(cache) == 1
    os.utime(claim, (0, 0))
    assert clear(cache) == 0 and not os.listdir(cache)
    assert_right(store)


def test_a_lasting_claim_is_touched(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_TOUCH", 0.01)
    claim = files.Claim(tmp_path, lasting=True)
    os.utime(claim.folder, (0, 0))
    deadline = time.monotonic() + 60
    while not claim.folder.stat().st_mtime:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_run_that_adds_entries_removes_old_voxels(cases, cache):
    paths = Store(cases, cache=cache).paths()
    running = Store(cases[2:3], cache=cache)
    save(noise(SHAPE, seed=9), cases[0].images[0])
    cases[1].label.unlink()
    cases[2].images[0].unlink()
    Store(cases[3:], cache=cache)
    assert len(entries(cache)) == 4
    new = Store(cases[:1], cache=cache).paths()[0]
    assert set(map(str, entries(cache))) == {new, paths[2], paths[3]}
    assert_right(running)
    del running
    assert main(["cache", "verify", "--folder", str(cache)]) == 0
    assert set(map(str, entries(cache))) == {new, paths[3]}


@pytest.mark.parametrize("kind", ["detached", "dicom"])
def test_old_voxels_go_with_any_file_that_they_came_from(tmp_path, cases, cache, kind):
    (folder := tmp_path / "scan").mkdir()
    if kind == "dicom":
        path, file = folder, write_series(folder, noise())[-1]
    else:
        path, file = save(noise(), folder / "x.mhd"), folder / "x.raw"
    (old,) = Store([Case("a", path)], cache=cache, require_labels=False).paths().values()
    file.unlink()
    Store(cases[:1], cache=cache, preprocess=lambda image: image)
    assert not os.path.exists(old)


def test_older_formats_are_removed_and_newer_ones_left(cases, cache, monkeypatch):
    paths = []
    for case, version in zip(cases, (entry.VERSION + 1, entry.VERSION - 1), strict=False):
        with monkeypatch.context() as patch:
            patch.setattr(entry, "VERSION", version)
            paths += Store([case], cache=cache).paths().values()
    (draft := cache / f"segloader-{'0' * 32}.safetensors.{'0' * 16}.part").write_bytes(b"voxels")
    Store(cases[2:], cache=cache)
    assert list(map(os.path.exists, [*paths, draft])) == [True, False, False]


def test_a_changed_data_file_leaves_a_running_loader_its_entry(tmp_path, cache):
    case = Case("a", save(noise(), tmp_path / "x.mhd"))
    old = Store([case], cache=cache, require_labels=False)
    (tmp_path / "x.raw").write_bytes(noise(seed=1).tobytes())
    new = Store([case], cache=cache, require_labels=False)
    np.testing.assert_array_equal(old.open(0).image[0], noise())
    np.testing.assert_array_equal(new.open(0).image[0], noise(seed=1))


def test_an_entry_that_another_loader_has_just_written_is_not_replaced(cases, cache, monkeypatch):
    write, theirs = fill.write_arrays, []

    def overtaken(*arguments):
        monkeypatch.undo()
        theirs.extend([Store(cases[:1], cache=cache), entries(cache)])
        write(*arguments)

    monkeypatch.setattr(fill, "write_arrays", overtaken)
    assert_right(Store(cases[:1], cache=cache))
    assert entries(cache) == theirs[1]


def test_the_search_for_old_voxels_is_no_use_of_an_entry(cases, cache):
    paths = list(Store(cases[:3], cache=cache).paths().values())
    for day, path in enumerate(paths, 1):
        os.utime(path, ns=(day * 86_400 * 10**9, os.stat(path).st_mtime_ns))
    Store(cases[3:], cache=cache)
    assert [os.stat(path).st_atime / 86_400 for path in paths] == [1, 2, 3]


def test_a_loader_that_was_dropped_keeps_no_old_voxels(cases, cache):
    def first_patch():
        with TrainLoader(cases[:1], PatchSpec((4, 4), 3), cache=cache).batches(1) as batches:
            return next(iter(batches))  # and the threads that read ahead have ended

    first_patch()
    (old,) = entries(cache)
    save(noise(SHAPE, seed=9), cases[0].images[0])
    first_patch()
    assert len(entries(cache)) == 1 and not old.exists()
