import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from segloader import DataError, DataWarning, PatchSpec, ValidationLoader
from segloader.cache import fill
from segloader.cache import store as stores
from segloader.cache.store import Store
from segloader.decoding.summary import Summary
from segloader.io import Case
from tests.files import classes, flip_bit, make_case, noise, save, write_list, write_series
from tests.scans import same_bits

SHAPE = (8, 30, 30)


@pytest.fixture
def cases(tmp_path):
    return [make_case(tmp_path, f"c{n}", n, noise(SHAPE, seed=n), ending=".nii") for n in range(4)]


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def assert_right(store):
    for index, case in enumerate(store.cases):
        voxels, seed = store.open(index), int(case.id[1:])
        np.testing.assert_array_equal(voxels.image[0], noise(SHAPE, seed=seed))
        np.testing.assert_array_equal(voxels.label, classes(SHAPE, seed))


def writable(path):
    path.chmod(0o600)
    return path


def replace_in_disguise(path, data):
    """The same size, inode and modification time."""
    before = path.stat()
    assert len(data) == before.st_size
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


DAMAGE = {
    "removed": os.unlink,
    "emptied": lambda path: os.truncate(path, 0),
    "halved": lambda path: os.truncate(path, path.stat().st_size // 2),
    "a byte short": lambda path: os.truncate(path, path.stat().st_size - 1),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "header bit": lambda path: flip_bit(path, 500),
    "voxel bit": lambda path: flip_bit(path, -9000),
    "overwritten and removed": lambda path: (flip_bit(path, -9000), path.unlink()),
    "emptied and removed": lambda path: (os.truncate(path, 0), path.unlink()),
    "overwritten and renamed": lambda path: (flip_bit(path, -9000), path.rename(f"{path}.old")),
    "another case's": lambda path: shutil.copy(
        min(set(path.parent.glob("*.safetensors")) - {path}), path
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("when", ["before the start", "before opening", "while mapped", "to copy"])
def test_a_damaged_entry_costs_only_time(cases, cache, damage, when, monkeypatch):
    if when == "to copy":  # as small entries of a long list are
        monkeypatch.setattr(stores, "MAX_MAPS", 1)
    store = Store(cases[:2], cache=cache)
    if when == "while mapped":
        assert_right(store)
    DAMAGE[damage](writable(min(cache.glob("*.safetensors"))))
    assert_right(Store(cases[:2], cache=cache) if when == "before the start" else store)


def test_a_stream_checks_each_entry_once(cases, cache, monkeypatch):
    loader = ValidationLoader(cases, PatchSpec(SHAPE, 3), cache=cache, samples_per_volume=3)
    expected = list(loader.batches(2))
    DAMAGE["overwritten and removed"](writable(min(cache.glob("*.safetensors"))))
    DAMAGE["emptied"](writable(min(cache.glob("*.safetensors"))))
    checks, check = [], stores._Mapped.check
    monkeypatch.setattr(stores._Mapped, "check", lambda self: checks.append(1) or check(self))
    assert same_bits(list(loader.batches(2, read_threads=1)), expected)
    assert len(checks) == len(cases)


def test_a_damaged_map_is_not_trusted_because_its_entry_was_made_again(cases, cache):
    assert_right(store := Store(cases[:1], cache=cache))
    DAMAGE["overwritten and removed"](writable(min(cache.glob("*.safetensors"))))
    Store(cases[:1], cache=cache)
    assert_right(store)


def test_only_the_owner_can_read_the_cache_and_nobody_can_write_to_an_entry(cases, cache):
    Store(cases[:1], cache=cache)
    assert [path.stat().st_mode & 0o777 for path in (cache, *cache.iterdir())] == [0o700, 0o400]


def test_a_copied_cache_is_verified_and_used(cases, cache, tmp_path, monkeypatch):
    Store(cases, cache=cache)
    shutil.copytree(cache, tmp_path / "copy", copy_function=shutil.copy)
    monkeypatch.setattr(fill, "decode", None)
    assert_right(Store(cases, cache=tmp_path / "copy"))


def test_an_entry_that_lacks_a_fact_is_made_again(cases, cache, monkeypatch):
    whole = Summary.to_json
    with monkeypatch.context() as patch:
        patch.setattr(Summary, "to_json", lambda self: dict(list(whole(self).items())[1:]))
        Store(cases[:1], cache=cache)
    assert_right(Store(cases[:1], cache=cache))


@pytest.mark.parametrize("kind", [".nii", ".mhd", ".nhdr", ".hdr", "dicom"])
def test_a_replaced_source_is_never_served_stale(tmp_path, kind):
    if kind == "dicom":
        path, file = tmp_path, write_series(tmp_path, noise())[-1]
    else:
        path = save(noise(), tmp_path / f"x{kind}")
        file = max(tmp_path.iterdir())
    for last in (1000, 2000):
        replace_in_disguise(file, file.read_bytes()[:-2] + np.int16(last).tobytes())
        assert Store([Case("a", path)], require_labels=False).open(0).image.flat[-1] == last


def test_a_running_store_never_switches_to_other_voxels(cases, cache):
    store = Store(cases, cache=cache)
    shutil.rmtree(cache)
    cases[0].images[0].touch()
    replace_in_disguise(cases[1].images[0], cases[2].images[0].read_bytes())
    cases[3].label.unlink()
    np.testing.assert_array_equal(store.open(0).image[0], noise(SHAPE))
    for index, cause in ((1, "c1.nii.*has changed"), (3, "c3_label.nii does not exist")):
        with pytest.raises(DataError, match=cause):
            store.open(index)


def test_a_source_that_changes_while_it_is_read(cases, cache):
    def meddle(image):
        cases[0].label.touch()
        return image

    with pytest.raises(DataError, match=r"c0_label\.nii changed while"):
        Store(cases[:1], cache=cache, preprocess=meddle)


def test_a_full_disk(cases, cache):
    Store(cases, cache=False)  # nothing else may need to write below
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(DataWarning, match="cannot be written"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        try:
            store = Store(cases, cache=cache)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_right(store)
    assert not list(cache.glob("*.safetensors*"))


def test_a_read_only_cache_and_little_memory(cases, cache, monkeypatch):
    Store(cases[:1], cache=cache)

    def refuse(*args, **kwargs):  # permissions would not stop root
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(fill, "write_arrays", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(fill, "usable_memory", lambda: 1)
    with pytest.warns(DataWarning, match="Read-only"):
        store = Store(cases, cache=cache)
    assert_right(store)
    assert len(store._fetcher.held) == 1


def test_a_cache_that_cannot_be_made(cases):
    with pytest.warns(DataWarning, match="cannot be written"):
        assert_right(Store(cases, cache=cases[0].label / "cache"))


def test_the_limit_drops_the_least_recently_used(cases, cache, monkeypatch):
    files = []
    for case in cases[:3]:
        Store([case], cache=cache)
        files += set(cache.iterdir()) - set(files)
    limit = int(files[0].stat().st_size * 3.5)
    monkeypatch.setenv("SEGLOADER_CACHE_LIMIT", f"{limit / 1000} kB")
    (theirs := cache / "model.safetensors").write_bytes(bytes(limit))
    Store(cases[:1], cache=cache)
    Store(cases[3:], cache=cache)
    assert [file.exists() for file in (*files, theirs)] == [True, False, True, True]
    with pytest.warns(DataWarning, match="SEGLOADER_CACHE_LIMIT"):
        assert_right(Store(cases, cache=cache))
    assert sum(file.stat().st_size for file in cache.glob("segloader-*.safetensors")) <= limit
    monkeypatch.setenv("SEGLOADER_CACHE_LIMIT", "plenty")
    with pytest.raises(ValueError, match="such as 200GB"):
        Store(cases, cache=cache)


def test_threads_survive_clearing_with_few_maps_and_no_descriptors(cases, cache, monkeypatch):
    monkeypatch.setattr(stores, "MAX_MAPS", 2)
    store = Store(cases, cache=cache)
    before = len(os.listdir("/dev/fd"))
    first = store.open(0)

    def work(n):
        if n % 10 == 0:
            shutil.rmtree(cache, ignore_errors=True)
        assert_right(store)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(60)))
    assert len(store._maps) <= 2 and len(os.listdir("/dev/fd")) <= before
    np.testing.assert_array_equal(first.image[0], noise(SHAPE))  # its map outlives the entry


CHILD = """
import os, signal, sys
from segloader.cache.store import Store
listed, cache, fate = sys.argv[1:]
if fate == "killed":
    rename = os.replace
    def replace(old, new):
        if str(old).endswith(".part") and any(n.endswith("tensors") for n in os.listdir(cache)):
            os.truncate(old, 9000)
            os.kill(os.getpid(), signal.SIGKILL)
        rename(old, new)
    os.replace = replace
else:
    import segloader._kernels.volumes, segloader.images.formats.nifti
    print(flush=True)
    input()
store = Store(listed, cache=cache)
print([int(store.open(n).image.sum()) for n in range(4)])
"""


def test_a_killed_run(cases, cache, tmp_path, monkeypatch):
    listed = write_list(tmp_path / "cases.csv", cases)
    child = subprocess.run([sys.executable, "-c", CHILD, listed, cache, "killed"], timeout=120)
    assert child.returncode == -signal.SIGKILL
    partial = list(cache.glob(".*/*.part"))
    assert partial
    assert_right(Store(listed, cache=cache))
    assert [path.suffix for path in cache.iterdir()] == [".safetensors"] * 4


def test_two_runs_at_once(cases, cache, tmp_path, monkeypatch):
    listed = write_list(tmp_path / "cases.csv", cases)
    command = [sys.executable, "-c", CHILD, listed, cache, "waits"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    children = [subprocess.Popen(command, **pipes) for _ in range(2)]
    for child in children:
        child.stdout.readline()
    for child in children:
        print(file=child.stdin, flush=True)
    sums = str([int(noise(SHAPE, seed=n).sum()) for n in range(4)])
    assert [child.communicate(timeout=120)[0].strip() for child in children] == [sums, sums]
    monkeypatch.setattr(fill, "decode", None)
    assert_right(Store(listed, cache=cache))
    assert len(list(cache.glob("*.safetensors*"))) == 4
