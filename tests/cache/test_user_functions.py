"""What `preprocess` and `reader` return is kept for the run, or with a `version` for good."""

import os
import pickle
import shutil
import subprocess
import sys
import types
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
import pytest
import SimpleITK as sitk

from segloader import DataError, DataWarning, PatchSpec, ValidationLoader
from segloader.cache import fill, keys
from segloader.cache.store import Store
from tests.files import make_case, noise, save, write_list
from tests.scans import same_bits

AMOUNT = 0


@pytest.fixture
def cases(tmp_path):
    return [make_case(tmp_path, f"c{n}", n, noise(seed=n), ending=".nii") for n in range(3)]


@pytest.fixture
def filled(monkeypatch):
    """The ids of the cases that were decoded for the cache."""
    ids, decode = [], fill.decode
    monkeypatch.setattr(fill, "decode", lambda c, *rest: ids.append(c.id) or decode(c, *rest))
    return ids


def new_run():
    keys._shared.clear()
    keys._latest.clear()


def added(store):
    """What the function has added to each case."""
    images = (store.open(n).image[0] - noise(seed=int(c.id[1])) for n, c in enumerate(store.cases))
    (amount,) = np.unique(list(images))
    return amount


def add(image, amount):
    return image + amount


def add_global(image):
    return image + AMOUNT


class Adder:
    def __init__(self, amount):
        self.amount, self.calls = amount, 0

    def __call__(self, image):
        self.calls += 1
        return image + self.amount

    def method(self, image):
        return self(image)


def by_filter(amount):
    shift = sitk.ShiftScaleImageFilter()
    shift.SetShift(amount)
    return lambda image: shift.Execute(image)


WAYS = {
    "two lambdas": lambda n: [None, lambda image: image + 1, lambda image: image + 2][n],
    "a closure": lambda n: lambda image: image + n,
    "a default": lambda n: lambda image, n=n: image + n,
    "a partial": lambda n: partial(add, amount=n),
    "an array": lambda n: lambda x, a=np.arange(9999) // 9998 * n: x + int(a.sum()),  # noqa: B008
    "an image": lambda n: partial(lambda x, a: x + a[0, 0], a=sitk.Image(2, 2, 2) + n),
    "an object": Adder,
    "a method": lambda n: Adder(n).method,
}


def versioned(function, version="1"):
    vars(getattr(function, "__self__", function))["version"] = version
    return function


@pytest.mark.parametrize("way", [*WAYS.values(), by_filter], ids=[*WAYS, "a filter"])
def test_different_functions_never_share_results(way, cases):
    stores = [Store(cases, preprocess=way(amount)) for amount in (1, 2)]
    assert list(map(added, stores)) == [1, 2]


@pytest.mark.parametrize("way", WAYS)
def test_a_runs_loaders_share_results_and_the_next_run_does_not(way, cases, filled, tmp_path):
    store = partial(Store, cache=tmp_path / "cache", preprocess=WAYS[way](1))
    store(cases[:2])
    assert added(last := store(cases)) == 1 and len(filled) == 3
    assert added(last) == 1 and not any(tmp_path.glob("cache/**/*.safetensors"))
    new_run()
    assert added(store(cases)) == 1 and len(filled) == 6


@pytest.mark.parametrize("way", WAYS)
def test_a_version_keeps_results_by_code_and_arguments(way, cases, filled):
    for amount, version, total in ((1, "a", 3), (1, "a", 3), (2, "a", 6), (2, "b", 9), (1, "a", 9)):
        new_run()
        assert added(Store(cases, preprocess=versioned(WAYS[way](amount), version))) == amount
        assert len(filled) == total


@pytest.mark.parametrize("way", ["cached", "inherited"])
def test_a_version_goes_with_code_that_pickle_only_names(way, monkeypatch):
    library, digests = types.ModuleType("library"), set()
    monkeypatch.setitem(sys.modules, "library", library)
    for amount in (1, 1, 2):
        exec(f"def step(self, image=0): return image + {amount}", vars(library))
        base = type("Base", (), {"__call__": library.step, "__module__": "library"})
        library.step = lru_cache(library.step)
        step = library.step if way == "cached" else type("Own", (base,), {})()
        digests.add(keys._digest(versioned(step), with_globals=False))
    assert len(digests) == 2


def test_every_function_needs_a_version(cases):
    first = versioned(partial(add, amount=1))
    assert Store(cases, preprocess=[first]).paths()
    assert not Store(cases, preprocess=[first, add_global]).paths()
    assert not Store(cases, preprocess=first, reader=lambda path: None).paths()


def test_a_setting_that_changes_during_the_run_counts(cases, monkeypatch):
    adder, shift = Adder(0), sitk.ShiftScaleImageFilter()
    for amount in (1, 2):
        monkeypatch.setitem(globals(), "AMOUNT", amount)
        adder.amount = amount
        shift.SetShift(amount)
        for function in (add_global, adder, adder.method, lambda image: shift.Execute(image)):
            assert added(Store(cases, preprocess=function)) == amount


def test_a_version_cannot_vouch_for_an_argument_that_cannot_be_read(cases):
    for amount in (1, 2):
        with pytest.warns(DataWarning, match="not kept"):
            assert added(Store(cases, preprocess=versioned(by_filter(amount)))) == amount


def test_a_readers_corrected_side_file_is_read_by_the_next_run(cases, tmp_path):
    def reader(path):
        if "label" not in path.name:
            return sitk.ReadImage(path) + sitk.ReadImage(tmp_path / "atlas.nii")[0, 0, 0]

    for amount in (1, 2):
        new_run()
        save(np.full((2, 2, 2), amount, np.int16), tmp_path / "atlas.nii")
        assert added(Store(cases, reader=reader)) == amount


@pytest.mark.parametrize("has_proc", [True, False])
def test_workers_map_the_runs_results(cases, tmp_path, monkeypatch, has_proc):
    def logged(image):
        with open(tmp_path / "log", "a") as log:
            log.write("x")
        return image + 1

    if not has_proc:
        isdir = os.path.isdir
        monkeypatch.setattr(os.path, "isdir", lambda p: str(p)[:6] != "/proc/" and isdir(p))
    cache = tmp_path / "cache"
    loader = ValidationLoader(cases, PatchSpec((4, 4, 4), 3), preprocess=logged, cache=cache)
    assert same_bits(list(loader.batches(2, processes=1)), list(loader.batches(2)))
    assert (tmp_path / "log").read_text() == "xxx"
    assert bool(os.listdir(cache)) != has_proc


def test_a_copy_that_outlives_the_run_decodes_again(cases):
    saved = pickle.dumps(Store(cases, preprocess=partial(add, amount=1)))
    new_run()
    other = Store(cases, preprocess=partial(add, amount=2))  # it may get the same descriptor
    assert (added(pickle.loads(saved)), added(other)) == (1, 2)


CHILD = """
import sys
import types
from segloader.cache.store import Store
def kept(image, names={"a", "b", "c", "d"}): return image + 1
kept.version = 1
stores = [Store(sys.argv[1], cache=sys.argv[2], preprocess=f) for f in (kept, lambda x: x + 2)]
print(stores[0].paths(), flush=True)
input()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the next run removes the file")
def test_a_killed_run_leaves_only_versioned_results(cases, tmp_path):
    listed, cache, seen = write_list(tmp_path / "a.csv", cases[:1]), tmp_path / "cache", set()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    for seed in "12":
        command, env = [sys.executable, "-c", CHILD, listed, cache], {"PYTHONHASHSEED": seed}
        with subprocess.Popen(command, env=os.environ | env, **pipes) as child:
            seen.add(child.stdout.readline())
            child.kill()
    held = b"".join(path.read_bytes() for path in cache.rglob("*") if path.is_file())
    assert len(seen) == 1
    assert [held.count((noise() + amount).tobytes()) for amount in (1, 2)] == [1, 0]


def test_a_random_function_cannot_be_restored(cases, tmp_path):
    def jitter(image):
        return sitk.Cast(image, sitk.sitkFloat64) + np.random.default_rng().uniform(0, 1e4)

    store = Store(cases[:1], cache=tmp_path / "cache", preprocess=versioned(jitter))
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(DataError, match=r"as they were.*repeatable"):
        store.open(0)


@pytest.mark.parametrize("voxels_too", [False, True])
def test_another_cpus_rounding_is_no_change(tmp_path, monkeypatch, voxels_too):
    image, summarize = noise(dtype=np.float32), fill.summarize

    def elsewhere(case, decoded, levels):
        if voxels_too:
            decoded = replace(decoded, image=np.nextafter(decoded.image, np.float32(1e9)))
        summary, voxels = summarize(case, decoded, levels)
        return replace(summary, std=(summary.std[0] * (1 + 1e-14),)), voxels

    cases = [make_case(tmp_path, image=image)]
    with monkeypatch.context() as patch:
        patch.setattr(fill, "summarize", elsewhere)
        store = Store(cases, cache=tmp_path / "cache")
    shutil.rmtree(tmp_path / "cache")
    np.testing.assert_array_equal(store.open(0).image[0], image)
    assert Store(cases, cache=tmp_path / "cache").summaries == store.summaries
    shutil.rmtree(tmp_path / "cache")
    save(image[::-1], cases[0].images[0])  # with the same statistics
    with pytest.raises(DataError, match=r"a\.nii\.gz has changed"):
        store.open(0)
