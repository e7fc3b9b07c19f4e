"""What an entry leaves out, and what becomes of those of earlier formats."""

import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import segloader as sl
from segloader.cache import entry as entry_file
from segloader.cache import fill as fetching
from segloader.cache.store import Store
from segloader.decoding.labels import locations
from segloader.decoding.labels.locations import census
from tests.files import classes, make_case, noise
from tests.scans import same_bits


def picture(folder, channels=1):
    case = sl.Case("a", folder / "a.png", folder / "a_label.png")
    pixels = np.random.default_rng(0).integers(256, size=(64, 64, channels), dtype=np.uint8)
    sitk.WriteImage(sitk.GetImageFromArray(pixels.squeeze(), channels > 1), case.images[0])
    sitk.WriteImage(sitk.GetImageFromArray(pixels[..., 0] // 86), case.label)
    return case


def as_format_2(patch):
    patch.setattr(entry_file, "VERSION", 2)
    patch.setattr(locations, "SEARCHED", 0)
    patch.setattr(locations, "location_type", lambda _: np.dtype(np.int64))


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
    found = census(label)
    held = (
        np.searchsorted(found.values, label).astype("u2") if found.indexed else label.astype("u1")
    )
    searched = locations.Searched(held, found.values.tolist())
    for (value, places), kept in zip(searched.items(), found.locations, strict=True):
        np.testing.assert_array_equal(places, kept)
        assert (label.flat[places] == value).all()


@pytest.mark.parametrize("shape", [(4, 64, 64), (5, 64, 64), (16, 64, 64), (17, 64, 64)])
def test_the_draws_are_those_of_format_2(tmp_path, monkeypatch, shape):
    label = classes(shape)
    label[-1, -1, -1] = 3  # the highest index there is
    case, spec = make_case(tmp_path, image=noise(shape), label=label), sl.PatchSpec((2, 8, 8), 4)

    def drawn():
        loader = sl.TrainLoader([case], spec, foreground_fraction=1, cache=tmp_path / "cache")
        return [loader.plan(number) for number in range(30)]

    with monkeypatch.context() as patch:
        as_format_2(patch)
        before = drawn()
    assert drawn() == before
    assert tuple(np.subtract(shape, 1)) in {plan.foreground for plan in before}


def test_an_entry_of_format_2_makes_way_unless_it_is_in_use(tmp_path, monkeypatch):
    cases, cache = [make_case(tmp_path, name) for name in "abc"], tmp_path / "cache"
    with monkeypatch.context() as patch:
        as_format_2(patch)
        unused, _, not_listed = (Path(Store([one], cache=cache).paths()[0]) for one in cases)
        running = Store(cases[1:2], cache=cache)
    old = entry_file.read_entry(str(unused))
    old.verify(old.map())
    store = Store(cases[:2], cache=cache)
    assert entries(cache) == {not_listed, *map(Path, [running.paths()[0], *store.paths().values()])}
    assert len(entries(cache)) == 4


def test_an_entry_of_the_release_makes_way(tmp_path):
    case, cache = make_case(tmp_path), tmp_path / "cache"
    files = [str(case.images[0]), str(case.label)]
    stamps = [
        f"{s.st_size} {s.st_mtime_ns} {s.st_ctime_ns} {s.st_ino}"
        for s in (Path(f).stat() for f in files)
    ]
    salt = "(1, 3, 'LPS', False, (), 'c24ff855f6730c1b1e83a94b80402a1b')"  # as 0.1.0 names them
    key = xxhash.xxh3_128_hexdigest(ascii((salt, 1, files, stamps)).encode())
    (recorded,) = shutil.copytree(
        Path(__file__).parents[1] / "release/recorded/cache", cache
    ).iterdir()
    recorded.rename(cache / f"segloader-{key}.safetensors")
    (path,) = Store([case], cache=cache).paths().values()
    assert entries(cache) == {Path(path)}


def test_a_long_list_gives_the_same_patches_with_little_kept(tmp_path, monkeypatch):
    cases = [make_case(tmp_path, f"c{n}", n) for n in range(6)]
    spec = sl.PatchSpec((4, 4, 4), 3)
    expected = list(sl.TrainLoader(cases, spec, cache=False))
    monkeypatch.setattr(fetching, "MAX_MAPS", 2)
    monkeypatch.setattr(fetching, "_SHARE_FOR_COPIES", 0)
    monkeypatch.setattr(sl.loaders.planners, "_REMEMBERED", 2)
    loader = sl.TrainLoader(cases, spec, cache=tmp_path / "cache")
    monkeypatch.setattr(entry_file, "map_file", None)  # they are read instead
    for ours, theirs in zip(*map(itertools.chain.from_iterable, (loader, expected)), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    reader = sl.loaders.base.reader_of(loader)
    assert len(reader.planner.placements) <= 2 >= len(reader.store._fetcher._maps)
    assert not reader.store._fetcher._copies


def test_small_entries_of_a_long_list_are_checked_and_then_need_no_file(tmp_path, monkeypatch):
    cases, cache = [make_case(tmp_path, f"c{n}", n) for n in range(3)], tmp_path / "cache"
    spec = sl.PatchSpec((4, 4, 4), 3)
    expected = list(sl.TrainLoader(cases, spec, cache=False))
    monkeypatch.setattr(fetching, "MAX_MAPS", 2)
    loader = sl.TrainLoader(cases, spec, cache=cache)
    rotten = min(entries(cache))
    status, content = rotten.stat(), rotten.read_bytes()
    rotten.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(rotten, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert same_bits(list(loader), expected)
    shutil.rmtree(cache)
    assert same_bits(list(loader), expected) and not cache.exists()
