"""The cache never serves what an earlier `preprocess` or `reader` gave."""

import importlib
import json
import shutil
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import SimpleITK as sitk

from segloader import DataError, DataWarning
from segloader.cache import fill as fetching
from segloader.cache.store import Store
from tests.files import make_case, noise, save

WAYS = {
    "a bound module": "import config, functools\npre = functools.partial(lambda x, c: x + c.V, c=config)",
    "a passed module": "import config\ndef f(x, c): return x + c.V\ndef pre(x): return f(x, config)",
    "an attribute": "import config\nclass P:\n def __call__(s, x): return x + s.c.V\npre = P()\npre.c = config",
    "getattr": "import config\ndef pre(x): return getattr(config, 'a' + 'dd')(x)",
    "an inner import": "def pre(x):\n from pkg import sub\n return sub.add(x)",
    "a relative import": "from pkg import pre",
    "singledispatch": "import config, functools\n@functools.singledispatch\ndef pre(x): pass\npre.register(object, config.add)",
    "import_module": "import importlib\ndef pre(x): return importlib.import_module('config').add(x)",
    "globals": "from config import V\ndef pre(x): return x + globals()['V']",
    "a file": "def pre(x):\n with open('v.txt') as f: return x + int(f.read())",
    "a file read once": "import functools, pathlib\nv = functools.cache(lambda: int(pathlib.Path('v.txt').read_text()))\ndef pre(x): return x + v()",
    "a variable": "import os\ndef pre(x): return x + int(os.environ['AMOUNT'])",
    "environ": "from os import environ as e\ndef pre(x): return x + int(e['AMOUNT'])",
}
# ruff: noqa: E501


@pytest.fixture
def cases(tmp_path):
    return [make_case(tmp_path, f"c{n}", n, noise(seed=n), ending=".nii") for n in range(3)]


@pytest.fixture
def filled(monkeypatch):
    """The ids of the cases that were decoded for the cache."""
    ids, decode = [], fetching.decode
    monkeypatch.setattr(fetching, "decode", lambda c, *rest: ids.append(c.id) or decode(c, *rest))
    return ids


def added(store):
    """What the function has added to each case."""
    images = (store.open(n).image[0] - noise(seed=int(c.id[1])) for n, c in enumerate(store.cases))
    return [np.unique(image).item() for image in images]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes a user's project, and returns its script's `pre` as a new process would."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "pkg").mkdir()

    def forget():
        for name in ("config", "pkg", "pkg.sub"):
            sys.modules.pop(name, None)
        importlib.invalidate_caches()

    def start(script, amount):
        module = f"V = {amount}\ndef add(x): return x + {amount}\n"
        files = {"config.py": module, "pkg/sub.py": module, "v.txt": str(amount), "main.py": script}
        files["pkg/__init__.py"] = "def pre(x):\n from . import sub\n return sub.add(x)"
        for name, text in files.items():
            if not (path := tmp_path / name).exists() or path.read_text() != text:
                path.write_text(text)
        monkeypatch.setenv("AMOUNT", str(amount))
        forget()
        space = {"__name__": "__main__", "__file__": str(tmp_path / "main.py")}
        exec(script, space)
        return space["pre"]

    yield start
    forget()


@pytest.mark.parametrize("way", WAYS)
def test_an_edit_is_seen_without_running_the_function(way, cases, project, filled, monkeypatch):
    monkeypatch.setattr(fetching.Rerun, "accepts", lambda *_: True)
    for amount in (1, 200):
        assert added(Store(cases, preprocess=project(WAYS[way], amount))) == [amount] * 3
    filled.clear()
    other_line = "" if way == "globals" else "\nRATE = 0.1"
    Store(cases, preprocess=project(WAYS[way] + other_line, 200))
    assert not filled


@pytest.fixture
def atlas(tmp_path):
    """Sets an amount in a file that only C code reads, and returns a function that adds it."""
    path = str(tmp_path / "atlas.nii")

    def set_to(amount):
        save(np.full((2, 2, 2), amount, np.int16), tmp_path / "atlas.nii")
        return lambda image: image + sitk.ReadImage(path)[0, 0, 0]

    return set_to


def test_a_change_that_no_key_shows_is_found_by_running_again(cases, atlas, filled):
    Store(cases, preprocess=atlas(1))
    assert added(Store(cases[:1], preprocess=atlas(2))) == [2]
    assert added(Store(cases, preprocess=atlas(2))) == [2, 2, 2]  # the first was sound already
    assert len(filled) == 6
    Store(cases, preprocess=atlas(2))
    assert len(filled) == 6


def test_the_same_holds_for_a_reader(cases, atlas):
    for amount in (1, 2):
        add = atlas(amount)

        def reader(path, add=add):
            return None if "label" in path.name else add(sitk.ReadImage(path))

        assert added(Store(cases, reader=reader)) == [amount] * 3


def test_renewing_leaves_a_running_loader_its_entries(cases, atlas, filled):
    old = Store(cases, preprocess=atlas(1))
    new = Store(cases, preprocess=atlas(2))
    assert (added(old), added(new)) == ([1] * 3, [2] * 3)
    assert added(Store(cases, preprocess=atlas(2))) == [2] * 3 and len(filled) == 6


def test_a_warm_start_runs_the_function_once_and_ignores_its_log(cases, tmp_path):
    def logged(image):
        with open(tmp_path / "log", "a") as log:
            log.write("x")
        return image

    Store(cases, preprocess=logged), Store(cases, preprocess=logged)
    assert (tmp_path / "log").read_text() == "xxxx"


def test_a_readers_sidecar_renews_its_own_case(cases, tmp_path, filled):
    def reader(path):
        try:
            return sitk.ReadImage(path) + json.loads(path.with_suffix(".json").read_text())
        except FileNotFoundError:
            return None

    (tmp_path / "c1.json").write_text("1")
    assert added(Store(cases, reader=reader)) == [0, 1, 0]
    filled.clear()
    (tmp_path / "c1.json").write_text("2"), (tmp_path / "c2.json").write_text("3")
    assert added(Store(cases, reader=reader)) == [0, 2, 3] and sorted(filled) == ["c1", "c2"]


def test_a_random_function_keeps_its_first_result_with_a_warning(cases, tmp_path):
    def jitter(image):
        return sitk.Cast(image, sitk.sitkFloat64) + np.random.default_rng().uniform(0, 1e4)

    store = partial(Store, cases[:1], cache=tmp_path / "cache", preprocess=jitter)
    first = store().summaries
    with pytest.warns(DataWarning, match="other voxels each time.*version"):
        assert store().summaries == first
    jitter.version = 1
    renewed, last = store().summaries, store()
    assert first != renewed == last.summaries
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(DataError, match=r"as they were.*repeatable"):
        last.open(0)


def test_a_version_vouches_for_an_opaque_object(cases, filled):
    def same(image, hidden=(n for n in ())):
        return image

    for same.version, total in (("a", 3), ("a", 3), ("b", 6)):
        Store(cases, preprocess=[partial(same)])
        assert len(filled) == total


@pytest.mark.parametrize("voxels_too", [False, True])
def test_another_cpus_rounding_is_no_change(tmp_path, monkeypatch, voxels_too):
    image, summarize = noise(dtype=np.float32), fetching.summarize

    def elsewhere(case, decoded, levels):
        if voxels_too:
            decoded = replace(decoded, image=np.nextafter(decoded.image, np.float32(1e9)))
        summary, voxels = summarize(case, decoded, levels)
        return replace(summary, std=(summary.std[0] * (1 + 1e-14),)), voxels

    cases = [make_case(tmp_path, image=image)]
    with monkeypatch.context() as patch:
        patch.setattr(fetching, "summarize", elsewhere)
        store = Store(cases, cache=tmp_path / "cache")
    shutil.rmtree(tmp_path / "cache")
    np.testing.assert_array_equal(store.open(0).image[0], image)
    assert Store(cases, cache=tmp_path / "cache").summaries == store.summaries
    shutil.rmtree(tmp_path / "cache")
    save(image[::-1], cases[0].images[0])  # with the same statistics
    with pytest.raises(DataError, match=r"a\.nii\.gz has changed"):
        store.open(0)
