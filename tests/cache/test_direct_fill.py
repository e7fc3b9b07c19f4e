"""Entries that are written while decoding equal those of the ordinary way."""

import gzip
import os
import resource
import warnings

import numpy as np
import pytest
import SimpleITK as sitk
from safetensors.numpy import load_file

from segloader import DataError, DataWarning
from segloader.cache import direct_fill, fill
from segloader.cache.entry import read_entry
from segloader.cache.store import Store
from segloader.io import Case
from tests.files import as_image, classes, flip_bit, make_case, nifti, noise, save

SHAPE = (7, 65, 67)


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(direct_fill, "_LARGE", 0)
    monkeypatch.setattr(direct_fill, "_SLAB", 20_000)


def outcome(case, cache):
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        try:
            store = Store([case], cache=cache, require_labels=False)
        except DataError as error:
            return str(error)
    return store.summaries, store.open(0).image.tobytes(), [str(one.message) for one in heard]


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint16, np.float32])
@pytest.mark.parametrize("scale", [None, 1, 300])
def test_a_streamed_entry(tmp_path, monkeypatch, dtype, scale):
    arrays = [noise(SHAPE, dtype, seed) * (classes(SHAPE) > 0) for seed in range(4)]
    paths = [
        save(sitk.DICOMOrient(as_image(array), code), tmp_path / f"{code}.nii.gz")
        for array, code in zip(arrays, ["RAS", "LAS", "RPS", "LPS"], strict=True)
    ]
    label = scale and classes(SHAPE).astype(np.int16) * scale
    case = Case("a", paths, scale and save(label, tmp_path / "y.nii.gz"))
    ordinary = Store([case], cache=False, require_labels=False)
    with monkeypatch.context() as patch:
        patch.setattr(fill, "decode", None)
        store, warm = (Store([case], cache=tmp_path, require_labels=False) for _ in range(2))
    assert store.summaries == warm.summaries == ordinary.summaries
    np.testing.assert_array_equal(warm.open(0).label, ordinary.open(0).label)
    (path,) = tmp_path.glob("*.safetensors")
    np.testing.assert_array_equal(load_file(path)["image"], np.stack(arrays), strict=True)
    read_entry(str(path)).open(verify=True)
    path.unlink()  # the ordinary way restores it, and compares its checksum and summary
    np.testing.assert_array_equal(store.open(0).image, np.stack(arrays))


@pytest.mark.parametrize(
    "kind",
    ["LPI", "PLS", "nan", "inf", "constant", "scaled", "swapped", "long", "cut", "bit", "label"],
)
def test_odd_and_damaged_files_end_as_without_streaming(tmp_path, kind):
    array = noise(SHAPE, np.float32) * (kind != "constant")
    array[5, 6, 7] = {"nan": np.nan, "inf": -np.inf}.get(kind, 0)
    case = make_case(tmp_path, image=array)
    (path,) = case.images
    image = nifti(array, order=">" if kind == "swapped" else "<")
    if kind.isupper():
        save(sitk.DICOMOrient(as_image(array), kind), path)
    elif kind in ("scaled", "swapped", "nan", "inf"):
        image.set_data_dtype(np.int16 if kind == "scaled" else np.float32)
        image.to_filename(path)
        case = Case("a", path)
    elif kind == "long":
        path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes()) + b"more"))
    elif kind == "cut":
        os.truncate(path, path.stat().st_size - 3)
    elif kind != "constant":
        flip_bit(case.label if kind == "label" else path, -6)
    assert outcome(case, tmp_path / "cache") == outcome(case, False)
    assert len(list(tmp_path.glob("cache/*.safetensors"))) == (
        kind not in ("long", "cut", "bit", "label")
    )


def test_a_listed_spacing_counts_as_without_streaming(tmp_path):
    (path,) = make_case(tmp_path, image=noise(SHAPE)).images
    case = Case("a", path, columns={"spacing": "5"})
    assert outcome(case, tmp_path / "cache") == outcome(case, False)


def test_a_disk_that_fills_up_meanwhile(tmp_path):
    case = make_case(tmp_path, image=noise(SHAPE))
    Store([case], cache=tmp_path / "other")  # numba saves its compiled code
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (80_000, limits[1]))
    try:
        with pytest.warns(DataWarning, match="cannot be written"):
            store = Store([case], cache=tmp_path / "cache")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    np.testing.assert_array_equal(store.open(0).image[0], noise(SHAPE))
    assert not list(tmp_path.glob("cache/*.safetensors*"))
