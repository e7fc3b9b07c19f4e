"""Arrays on a server are read by region, and their chunks are fetched ahead."""

import os
import shutil
import threading

import numpy as np
import pytest
import tifffile

import segloader as sl
from segloader.decoding.large import in_place
from segloader.images import large
from segloader.images.large import chunked
from segloader.images.large.ahead import ahead
from segloader.loaders.base import reader_of
from segloader.loaders.batch_maker import BatchMaker
from tests.files import noise
from tests.large import blobs, write_hdf5, write_ome, write_zarr, zarr

zarr_store = pytest.importorskip("segloader.images.large.zarr_store")

SHAPE = (16, 32, 48)
IMAGE, LABEL = noise(SHAPE, np.uint16), blobs(SHAPE)
SPEC = sl.PatchSpec((8, 12, 12), 3, normalize=None)
SECRET = "s3cr3t"


@pytest.fixture(autouse=True)
def all_are_large(monkeypatch):
    monkeypatch.setattr(in_place, "LARGE", 0)
    monkeypatch.setattr(large, "LARGE", 0)


def forget_chunks(monkeypatch):
    monkeypatch.setattr(chunked, "_recent", chunked.Recent())
    monkeypatch.setattr(zarr_store, "_kept", chunked.Recent())


def write_tiles(path, array):
    tifffile.imwrite(path, array, tile=(32, 32), photometric="minisblack")
    return path


WRITERS = {
    "ome": lambda path, array: write_ome(path.with_suffix(".ome.zarr"), [array], chunk=16),
    "zarr 2": lambda p, a: write_zarr(p.with_suffix(".zarr"), a, (8, 16, 24), zarr_format=2),
    "shards": lambda p, a: write_zarr(p.with_suffix(".zarr"), a, (8, 16, 24), shards=(16, 32, 24)),
    "hdf5": lambda p, a: write_hdf5(p.with_suffix(".h5"), a, (8, 16, 16), compression="gzip"),
    "plain hdf5": lambda path, array: write_hdf5(path.with_suffix(".h5"), array, None),
    "tiff": lambda path, array: write_tiles(path.with_suffix(".tif"), array),
}


def written(kind, folder):
    """The image's and the label's paths within the folder."""
    pairs = ("image", IMAGE), ("label", LABEL)
    return [WRITERS[kind](folder / name, array).relative_to(folder) for name, array in pairs]


def loader_of(names, top, query="", **options):
    paths = (f"{top}/{name.as_posix()}{query}" for name in names)
    return sl.TrainLoader([sl.Case("a", *paths)], SPEC, **options)


def assert_same_batches(remote, local, **options):
    pairs = zip(remote.batches(2, steps=2, **options), local.batches(2, steps=2), strict=True)
    for ours, theirs in pairs:
        np.testing.assert_equal(ours, theirs)


@pytest.mark.parametrize("kind", WRITERS)
def test_patches_equal_those_of_the_local_file(kind, web, tmp_path, monkeypatch):
    names = written(kind, tmp_path)
    web.fault = lambda request: not request.path.endswith(f"?token={SECRET}") and 403
    monkeypatch.setattr(
        web.RequestHandlerClass.func, "list_directory", lambda self, _: self.send_error(403)
    )
    remote = loader_of(names, web.url, f"?token={SECRET}")
    forget_chunks(monkeypatch)
    assert_same_batches(remote, loader_of(names, tmp_path))


def test_workers_read_a_zarr_in_a_bucket(bucket, tmp_path):
    names = written("ome", tmp_path)
    remote = loader_of(names, bucket.publish(tmp_path))
    assert_same_batches(remote, loader_of(names, tmp_path), processes=1)


@pytest.mark.parametrize("kind", ["zarr 2", "hdf5", "tiff"])
def test_a_patchs_chunks_are_fetched_concurrently(kind, web, tmp_path, monkeypatch):
    spec = sl.PatchSpec(SHAPE, 3, normalize=None)
    image = f"{web.url}/{written(kind, tmp_path)[0].as_posix()}"
    loader = sl.TestLoader([sl.Case("a", image)], spec)
    forget_chunks(monkeypatch)
    meeting, met = threading.Barrier(8, timeout=5), []

    def wait_for_others(request):
        if request.command == "GET" and not met:
            met.append(meeting.wait())

    web.fault = wait_for_others
    np.testing.assert_array_equal(np.squeeze(next(iter(loader.batches(1, case="a")))), IMAGE)
    assert len(met) == 8


def test_the_next_batchs_chunks_are_fetched_ahead(web, tmp_path, monkeypatch):
    names = [
        write_zarr(tmp_path / f"{n}.zarr", a, (4, 8, 8)).relative_to(tmp_path)
        for n, a in enumerate((IMAGE, LABEL))
    ]
    remote, local = (loader_of(names, top) for top in (web.url, tmp_path))
    forget_chunks(monkeypatch)
    reader = reader_of(remote)
    maker = BatchMaker(reader, 1, range(2), (), list)
    maker.make_from(0)
    for key in list(ahead()._jobs):
        ahead().result(key)
    web.fault = lambda request: request.command == "GET" and 503
    np.testing.assert_equal(remote[1], local[1])
    with pytest.raises(sl.DataError, match="503"):  # as they were not all fetched
        [remote[number] for number in range(2, 6)]


def test_a_prediction_streams_from_a_bucket_to_a_bucket(bucket, tmp_path):
    image = write_ome(tmp_path / "a.ome.zarr", [LABEL], chunk=32)
    loader = sl.TestLoader([sl.Case("a", f"{bucket.publish(tmp_path)}/{image.name}")], SPEC)
    classes = np.eye(3, dtype=np.float32)
    loader.predict(lambda x: classes[x[..., 0].astype(int)], f"{bucket.url}/out", format="ome.zarr")
    for key in bucket.keys():  # noqa: SIM118
        (path := tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bucket.get(key))
    found = zarr.open_array(tmp_path / "out/a.ome.zarr/0")
    np.testing.assert_array_equal(np.squeeze(found[...]), LABEL)


@pytest.mark.parametrize("fault", [403, 503, "gone"])
def test_a_failure_is_never_a_missing_chunk(fault, web, tmp_path, monkeypatch, told):
    loader = loader_of(written("ome", tmp_path), web.url, f"?token={SECRET}")
    expected = loader[0]
    forget_chunks(monkeypatch)
    web.fault = lambda request: "/c/" in request.path and fault
    if fault == "gone":
        web.go_away()
    with pytest.raises(
        sl.DataError, match=rf"{web.url}/image.ome.zarr/0/.* (is ref|cannot be rea)"
    ) as caught:
        loader[0]
    assert SECRET not in told(caught.value)
    if fault != "gone":  # and the failure is not remembered
        web.fault = lambda _: None
        np.testing.assert_equal(loader[0], expected)


@pytest.mark.parametrize("kind", ["ome", "plain hdf5"])
def test_an_array_that_changes_gives_no_further_patch(kind, web, tmp_path, monkeypatch):
    loader = loader_of(names := written(kind, tmp_path), web.url)
    forget_chunks(monkeypatch)
    if kind == "ome":
        shutil.rmtree(tmp_path / names[0])
    else:
        (tmp_path / "image.h5").unlink()
        WRITERS[kind](tmp_path / "image", IMAGE + 1)
        os.utime(tmp_path / "image.h5", (1, 1))
    with pytest.raises(sl.DataError, match="has changed"):
        loader[0]


@pytest.mark.parametrize("kind", ["zarr 2", "shards"])
def test_a_zarr_that_is_uploaded_again_with_the_same_metadata(kind, bucket, tmp_path, monkeypatch):
    loader = loader_of(names := written(kind, tmp_path), bucket.publish(tmp_path))
    zarr.open_array(tmp_path / names[0], mode="r+")[:] = IMAGE + 1
    bucket.publish(tmp_path)
    forget_chunks(monkeypatch)
    monkeypatch.setattr(zarr_store, "REMOTE_CHECK", 0)
    with pytest.raises(sl.DataError, match=r"image\.zarr/.* has changed"):
        loader[0]


def test_workers_read_from_a_server_that_states_no_version(web, tmp_path, monkeypatch):
    monkeypatch.setattr(web.RequestHandlerClass.func, "date_time_string", lambda *_: "")
    names = written("tiff", tmp_path)
    assert_same_batches(loader_of(names, web.url), loader_of(names, tmp_path), processes=1)
