"""No entry that a live loader uses is taken away, and a dead loader holds none."""

import os
import pickle
import subprocess
import sys
import time

import pytest

from segloader import DataWarning
from segloader.cache import entry as entry_file
from segloader.cache import eviction as leases
from segloader.cache.store import Store
from segloader.cli import main
from tests.cache.test_cache import assert_right, cache, cases  # noqa: F401
from tests.files import flip_bit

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
    live.cycle = live
    del live
    assert_right(Store(cases[2:], cache=cache))
    assert len(entries(cache)) == 2 and not entries(cache).keys() & before.keys()


def test_clear_and_verify_leave_a_loader_its_entries(cases, cache, capsys):
    Store(cases, cache=cache)
    store = pickle.loads(pickle.dumps(Store(cases[:2], cache=cache)))  # as a worker gets it
    assert clear(cache) == 2 and "kept 2" in capsys.readouterr().out
    assert_right(store)
    status = (path := min(entries(cache))).stat()
    flip_bit(path, -9000)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # as a failing disk would
    assert main(["cache", "verify", "--folder", str(cache)]) == 1 and path.exists()
    assert_right(store)
    assert main(["cache", "verify", "--folder", str(cache)]) == 0
    del store
    assert clear(cache) == 0 and not os.listdir(cache)


def test_a_killed_process_holds_nothing(cases, cache):
    Store(cases[:1], cache=cache)
    (entry,) = entries(cache)
    code = (
        "import sys, pathlib; from segloader.cache.eviction import Lease;"
        "entry = pathlib.Path(sys.argv[1]); lease = Lease(entry.parent, [entry.name]);"
        "lease.renew(); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, entry], **pipes) as child:
        child.stdout.readline()
        (draft := cache / f"{entry.name}.{'0' * 16}.part").touch()
        assert clear(cache) == 1 and draft.exists()
        child.kill()
    Store(cases[:1], cache=cache)  # a warm start
    assert os.listdir(cache) == [entry.name] and clear(cache) == 0


def test_another_machines_lease_holds_while_it_is_renewed(cases, cache, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(leases, "_machine", lambda: "another node")
        patch.setattr(leases, "_heart", leases._Heart())
        patch.setattr(leases, "BEAT", 0.01)
        store = Store(cases[:1], cache=cache)
        (lease,) = cache.glob("*lease*")
        os.utime(lease, (0, 0))
        deadline = time.monotonic() + 30
        while not lease.stat().st_mtime:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        left_behind = lease.read_text()
    del store
    (lease := cache / f"segloader-lease-{'0' * 16}").write_text(left_behind)
    assert clear(cache) == 1
    with monkeypatch.context() as patch:
        ahead = time.time() + 9999
        patch.setattr(time, "time", lambda: ahead)  # of the file server's clock
        assert clear(cache) == 1
    os.utime(lease, (0, time.time() - leases.LAPSE - 5))
    assert clear(cache) == 0 and not os.listdir(cache)


def test_a_draft_without_a_lease_goes_when_it_is_old(cases, cache):
    Store(cases[:1], cache=cache)
    old, new = (cache / f"segloader-{n * 32}.safetensors.{n * 16}.part" for n in "01")
    old.touch(), new.touch(), os.utime(old, (0, 0))
    Store(cases[:1], cache=cache)
    assert (old.exists(), new.exists()) == (False, True)


def test_an_entry_that_another_loader_has_just_written_is_not_replaced(cases, cache, monkeypatch):
    write, theirs = entry_file.write_entry, []

    def overtaken(*arguments):
        monkeypatch.undo()
        theirs.extend([Store(cases[:1], cache=cache), entries(cache)])
        write(*arguments)

    monkeypatch.setattr(entry_file, "write_entry", overtaken)
    assert_right(Store(cases[:1], cache=cache))
    assert entries(cache) == theirs[1]
