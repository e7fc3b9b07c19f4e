"""Small entries, and long lists of them."""

import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st

import segloader as sl
from segloader.cache import entry as entry_file
from segloader.cache import store as stores
from segloader.cache.store import Store
from segloader.decoding.labels import locations
from segloader.decoding.labels.locations import count_label
from tests.files import classes, make_case, noise
from tests.scans import same_bits


def picture(folder, channels=1):
    case = sl.Case("a", folder / "a.png", folder / "a_label.png")
    pixels = np.random.default_rng(0).integers(256, size=(64, 64, channels), dtype=np.uint8)
    sitk.WriteImage(sitk.GetImageFromArray(pixels.squeeze(), channels > 1), case.images[0])
    sitk.WriteImage(sitk.GetImageFromArray(pixels[..., 0] // 86), case.label)
    return case


def entries(cache):
    return set(cache.glob("*.safetensors"))


@pytest.mark.parametrize("channels", [1, 3])
def test_a_small_picture_takes_one_block_more_than_its_pixels(tmp_path, channels):
    (path,) = Store([picture(tmp_path, channels)], cache=tmp_path / "cache").paths().values()
    assert 0 < Path(path).stat().st_size - 64 * 64 * (channels + 1) <= 4096


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 128), st.sampled_from([1, 2, 3, 200, 1000]), st.integers(0, 2**32))
def test_a_search_finds_the_places_that_a_census_keeps(height, count, seed):
    rng = np.random.default_rng(seed)
    label = np.where(rng.random((1, height, 128)) < 0.6, 0, rng.integers(count, size=(height, 128)))
    found = count_label(label)
    held = (
        np.searchsorted(found.values, label).astype("u2") if found.indexed else label.astype("u1")
    )
    searched = locations.Searched(held, found.values.tolist())
    for (value, places), kept in zip(searched.items(), found.locations, strict=True):
        np.testing.assert_array_equal(places, kept)
        assert (label.flat[places] == value).all()


@pytest.mark.parametrize("shape", [(4, 64, 64), (5, 64, 64), (16, 64, 64), (17, 64, 64)])
def test_the_draws_do_not_depend_on_how_locations_are_stored(tmp_path, monkeypatch, shape):
    label = classes(shape)
    label[-1, -1, -1] = 3  # the highest index there is
    case, spec = make_case(tmp_path, image=noise(shape), label=label), sl.PatchSpec((2, 8, 8), 4)

    def drawn():
        loader = sl.TrainLoader([case], spec, foreground_fraction=1, cache=False)
        return [loader.plan(number) for number in range(30)]

    with monkeypatch.context() as patch:
        patch.setattr(locations, "SEARCHED", 0)
        patch.setattr(locations, "location_type", lambda _: np.dtype(np.int64))
        before = drawn()
    assert drawn() == before
    assert tuple(np.subtract(shape, 1)) in {plan.foreground for plan in before}


def test_a_long_list_gives_the_same_patches_with_little_kept(tmp_path, monkeypatch):
    cases = [make_case(tmp_path, f"c{n}", n) for n in range(6)]
    spec = sl.PatchSpec((4, 4, 4), 3)
    expected = list(sl.TrainLoader(cases, spec, cache=False))
    monkeypatch.setattr(stores, "MAX_MAPS", 2)
    monkeypatch.setattr(stores, "_SHARE_FOR_COPIES", 0)
    monkeypatch.setattr(sl.loaders.planners, "_REMEMBERED", 2)
    loader = sl.TrainLoader(cases, spec, cache=tmp_path / "cache")
    monkeypatch.setattr(entry_file, "map_file", None)  # they are read instead
    for ours, theirs in zip(*map(itertools.chain.from_iterable, (loader, expected)), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    reader = sl.loaders.base.reader_of(loader)
    assert len(reader.planner.placements) <= 2 >= len(reader.store._maps)
    assert not reader.store._copies


def test_small_entries_of_a_long_list_are_checked_and_then_need_no_file(tmp_path, monkeypatch):
    cases, cache = [make_case(tmp_path, f"c{n}", n) for n in range(3)], tmp_path / "cache"
    spec = sl.PatchSpec((4, 4, 4), 3)
    expected = list(sl.TrainLoader(cases, spec, cache=False))
    monkeypatch.setattr(stores, "MAX_MAPS", 2)
    loader = sl.TrainLoader(cases, spec, cache=cache)
    rotten = min(entries(cache))
    status, content = rotten.stat(), rotten.read_bytes()
    rotten.chmod(0o600)
    rotten.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(rotten, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert same_bits(list(loader), expected)
    shutil.rmtree(cache)
    assert same_bits(list(loader), expected) and not cache.exists()
