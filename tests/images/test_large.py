"""Zarr, HDF5 and tiled TIFF are read as their own libraries wrote them, or refused."""

import json
import os
import pickle
import shutil
import sys
import time

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile

import segloader as sl
from segloader.images.large import chunked, open_pyramid
from segloader.images.scan import Source
from segloader.io import read_image
from tests.large import h5py, write_hdf5, write_ome, write_pyramid, write_svs, write_zarr, zarr

VOLUME = np.random.default_rng(0).integers(1, 999, (9, 21, 26)).astype(np.uint16)
PICTURE = np.random.default_rng(1).integers(0, 255, (100, 140, 3)).astype(np.uint8)
CHUNKS = 4, 8, 8
WRITERS = {
    "zarr3": lambda f, a: write_zarr(f / "a.zarr", a, CHUNKS),
    "zarr2": lambda f, a: write_zarr(f / "a.zarr", a, CHUNKS, zarr_format=2),
    "blosc": lambda f, a: write_zarr(f / "a.zarr", a, CHUNKS, compressors=zarr.codecs.BloscCodec()),
    "shards": lambda f, a: write_zarr(f / "a.zarr", a, CHUNKS, shards=(8, 16, 16)),
    "unnamed": lambda f, a: write_zarr(f / "a", a.astype(">u2"), CHUNKS, zarr_format=2, order="F"),
    "hdf5": lambda f, a: write_hdf5(f / "a.h5", a, CHUNKS, compression="gzip"),
    "contiguous": lambda f, a: write_hdf5(f / "a.h5", a, None),
    "tiff": lambda f, a: write_pyramid(f / "a.ome.tif", [a, a[:, ::2, ::2]], compression="zlib"),
}


def levels_of(path):
    return open_pyramid(Source(path)).levels


def voxels(path):
    return sitk.GetArrayFromImage(read_image(path))


@pytest.mark.parametrize("kind", WRITERS)
def test_regions_and_the_whole_hold_what_was_written(tmp_path, kind):
    if kind == "tiff":
        how = {"metadata": {"axes": "ZYX"}}
        path = write_pyramid(tmp_path / "a.ome.tif", [VOLUME, VOLUME[:, ::2, ::2]], **how)
    else:
        path = WRITERS[kind](tmp_path, VOLUME)
    np.testing.assert_array_equal(voxels(path), VOLUME)
    array = pickle.loads(pickle.dumps(levels_of(path)[0]))
    np.testing.assert_array_equal(array[:, 3:9, 7:17:3, 25:][0], VOLUME[3:9, 7:17:3, 25:])


@pytest.mark.parametrize(
    ("names", "order"),
    [
        *((None, order) for order in ("zyxc", "czyx", "tczyx", "tzyxc")),
        ("xcyz", "xcyz"),
        (("X", "Y", "Z", "channel"), "xyzc"),
    ],
)
def test_channels_are_found_by_name_or_by_shape(tmp_path, names, order):
    both = np.stack([VOLUME, VOLUME // 2], axis=-1)
    stored = both.transpose(["zyxc".index(a) for a in order.strip("t")])
    stored = stored[None] if "t" in order else stored
    path = write_zarr(tmp_path / "a.zarr", stored, (5,) * len(order), dimension_names=names)
    np.testing.assert_array_equal(voxels(path), both)


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_what_ome_zarr_py_writes_is_read_with_its_units(tmp_path, version):
    writer = pytest.importorskip("ome_zarr.writer")
    from ome_zarr.format import format_from_version

    group = zarr.open_group(tmp_path / "a.ome.zarr", zarr_format=2 if version == "0.4" else 3)
    how = {"fmt": format_from_version(version), "scale": {"z": 2.0, "y": 0.5, "x": 0.25}}
    how |= {"axes_units": dict.fromkeys("zyx", "micrometer"), "scale_factors": [2]}
    label = (VOLUME > 500).astype(np.uint8)
    writer.write_image(VOLUME[None, None], group, axes="tczyx", **how)
    writer.write_labels(label, group, name="cells", axes="zyx", **how)
    (case,) = sl.read_cases(tmp_path)
    assert (case.id, case.label) == ("a", tmp_path / "a.ome.zarr/labels/cells")
    volume = sl.load_case(case)
    np.testing.assert_array_equal(volume.image[..., 0], VOLUME)
    np.testing.assert_array_equal(volume.label, label)
    assert volume.spacing == pytest.approx((0.002, 0.0005, 0.00025))
    np.testing.assert_array_equal(levels_of(case.images[0])[1][:][0], group["s1"][0, 0])
    loader = sl.TrainLoader([case], sl.PatchSpec((4, 4, 4), 2, spacing=(0.002, 0.0011, 0.0006)))
    assert loader.cases and len(next(iter(loader.batches(2)))[0]) == 2


def test_scales_and_translations_compose(tmp_path):
    path = write_ome(tmp_path / "a.zarr", [VOLUME], scale=(4, 2, 1), shift=10, unit="nanometer")
    text = json.loads((path / "zarr.json").read_text())
    outer = [
        {"type": "scale", "scale": [2, 2, 2]},
        {"type": "translation", "translation": [1, 2, 3]},
    ]
    text["attributes"]["ome"]["multiscales"][0]["coordinateTransformations"] = outer
    (path / "zarr.json").write_text(json.dumps(text))
    image = read_image(path)
    assert image.GetSpacing() == pytest.approx((2e-6, 4e-6, 8e-6))
    assert image.GetOrigin() == pytest.approx((23e-6, 22e-6, 21e-6))


def test_a_slide_has_its_levels_and_microns_per_pixel(tmp_path):
    path = write_svs(tmp_path / "a.svs", [PICTURE, PICTURE[::4, ::4]])
    fine, coarse = levels_of(path)
    assert read_image(path).GetSpacing() == pytest.approx((0.0005, 0.0005))
    assert coarse.grid.spacing == pytest.approx((1, 0.002, 0.002))
    for number, level in enumerate((fine, coarse)):
        expected = tifffile.imread(path, level=number)
        np.testing.assert_array_equal(np.moveaxis(level[:][:, 0], 0, -1), expected)


@pytest.mark.parametrize("axes", ["ZCYX", "CZYX", "SYX", "YXS"])
def test_a_tiffs_planes_and_samples_become_channels(tmp_path, axes):
    if "S" in axes:
        expected, stored = PICTURE, PICTURE.transpose(["YXS".index(a) for a in axes])
        how = {"photometric": "rgb", "planarconfig": "separate" if axes == "SYX" else "contig"}
    else:
        expected = np.stack([VOLUME, VOLUME // 2], axis=-1)
        stored, how = expected.transpose(["ZYXC".index(a) for a in axes]), {}
    half = stored[tuple(slice(None, None, 1 + (a in "YX")) for a in axes)]
    metadata = {"axes": axes, **{f"PhysicalSize{a}": 3.0 for a in "ZYX"}}
    path = write_pyramid(tmp_path / "a.ome.tif", [stored, half], metadata=metadata, **how)
    assert len(levels_of(path)) == 2
    np.testing.assert_array_equal(voxels(path), expected)
    assert read_image(path).GetSpacing()[0] == pytest.approx(0.003)


def test_an_hdf5_file_names_its_arrays(tmp_path):
    path = tmp_path / "a.h5"
    write_hdf5(path, VOLUME, None, "t0/first")
    with h5py.File(path, "a") as file:
        file["t0/first"].attrs["element_size_um"] = [3, 2, 1]
    assert read_image(path).GetSpacing() == pytest.approx((0.001, 0.002, 0.003))
    write_hdf5(path, VOLUME, None, "t0/second")
    for wrong in (path, path / "t0/third"):
        with pytest.raises(sl.DataError, match=r"a\.h5/t0/first and a\.h5/t0/second"):
            read_image(wrong)


def test_a_missing_chunk_is_the_fill_value(tmp_path):
    expected = np.full(VOLUME.shape, 7, np.uint16)
    expected[:4, :8, 8:16] = part = VOLUME[:4, :8, 8:16]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", VOLUME.shape, "u2", chunks=CHUNKS, fillvalue=7)[:4, :8, 8:16] = (
            part
        )
    for path in (
        tmp_path / "a.h5",
        write_zarr(tmp_path / "a.zarr", expected, CHUNKS, fill_value=7),
    ):
        np.testing.assert_array_equal(voxels(path), expected)
        assert levels_of(path)[0].stored() == {(0, 0, 0, 1)}


@pytest.mark.parametrize("kind", ["zarr3", "zarr2", "blosc", "shards"])
@pytest.mark.parametrize("kept", [0, 0.5, 0.95])
def test_a_chunk_that_was_cut_short_is_named(tmp_path, kind, kept):
    path = WRITERS[kind](tmp_path, VOLUME)
    chunk = path / ("0.0.0" if kind == "zarr2" else "c/0/0/0")
    chunk.write_bytes(chunk.read_bytes()[: int(chunk.stat().st_size * kept)])
    with pytest.raises(sl.DataError, match=r"a\.zarr has a chunk .* z 0:4, y 0:8, x 0:8"):
        read_image(path)


@pytest.mark.parametrize("kind", ["hdf5", "svs"])
def test_a_chunk_of_zeros_within_a_file_is_named(tmp_path, kind):
    if kind == "hdf5":
        with h5py.File(path := WRITERS[kind](tmp_path, VOLUME).parents[1]) as file:
            *_, start, size = file["volumes/raw"].id.get_chunk_info(0)
    else:
        with tifffile.TiffFile(path := write_svs(tmp_path / "a.svs", [PICTURE])) as tiff:
            start, size = tiff.pages[0].dataoffsets[0], tiff.pages[0].databytecounts[0]
    data = bytearray(whole := path.read_bytes())
    data[start + size - size // 3 : start + size] = bytes(size // 3)
    path.write_bytes(data)
    with pytest.raises(sl.DataError, match=r"has a chunk that is damaged .* y 0:"):
        read_image(path)
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(sl.DataError, match="Copy"):
        read_image(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": [2**40] * 3}, "claims the shape"),
        ({"shape": [2**20] * 3}, "chunks of 512 bytes"),
        ({"chunks": [2**12] * 3}, "claims 1 chunks"),
        ({"chunks": [0, 1, 1]}, "damaged"),
        ({"shape": [2, 1, 9, 21, 26], "chunks": [1] * 5}, "series of 2 times"),
        ({"dtype": "<c8", "fill_value": None}, "complex64"),
        ({"compressor": {"id": "pickle"}}, "could run code"),
        ({"compressor": {"id": "unheard-of"}}, "unheard-of"),
    ],
)
def test_absurd_headers_are_refused(tmp_path, change, message):
    header = WRITERS["zarr2"](tmp_path, VOLUME) / ".zarray"
    header.write_text(json.dumps(json.loads(header.read_text()) | change))
    with pytest.raises(sl.DataError, match=message):
        read_image(header.parent)


def test_what_is_no_array_says_what_to_do(tmp_path, monkeypatch):
    zarr.open_group(tmp_path / "a.zarr").create_array("raw", data=VOLUME)
    (tmp_path / "b.zarr/0").mkdir(parents=True)
    with h5py.File(tmp_path / "v.h5", "w") as file:
        layout = h5py.VirtualLayout((4, 4), "u1")
        layout[:] = h5py.VirtualSource("gone.h5", "a", (4, 4))
        file.create_virtual_dataset("a", layout)
    messages = {"a.zarr": "a.zarr/raw", "b.zarr": "finish writing", "v.h5": "other files"}
    for name, message in (messages | dict.fromkeys(("c.zarr", "c.h5/a"), "not exist")).items():
        with pytest.raises(sl.DataError, match=message):
            read_image(tmp_path / name)
    monkeypatch.delitem(sys.modules, "segloader.images.large.hdf5")
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(sl.DataError, match=r"needs h5py.*segloader\[large\]"):
        read_image(tmp_path / "v.h5")


@pytest.mark.parametrize("change", ["chunk", "removal", "hdf5", "tiff"])
def test_a_change_while_it_is_open_is_refused(tmp_path, change):
    path = WRITERS[change if change in WRITERS else "zarr3"](tmp_path, VOLUME)
    array = levels_of(path)[0]
    time.sleep(0.02)  # a file's clock ticks coarsely
    if change == "chunk":
        zarr.open_array(path)[0, 0, 0] = 0
    elif change == "removal":
        shutil.rmtree(path)
    else:
        with open(next(tmp_path.iterdir()), "ab") as file:
            file.write(b"more")
    with pytest.raises(sl.DataError, match="has changed while it was in use"):
        array[:]


def test_chunks_and_open_files_are_kept_within_bounds(tmp_path, monkeypatch):
    monkeypatch.setattr(chunked, "_KEPT_BYTES", 3000)
    monkeypatch.setattr(chunked, "_MOST_OPEN", 2)
    monkeypatch.setattr(chunked, "_with_handles", chunked.deque())
    path = WRITERS["hdf5"](tmp_path, VOLUME)
    arrays = [levels_of(path)[0] for _ in range(4)]
    for array in arrays * 2:
        np.testing.assert_array_equal(array[:][0], VOLUME)
    assert sum(array._handle is not None for array in arrays) == 2
    assert sum(chunk.nbytes for chunk in chunked._recent._chunks.values()) < 3000


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_does_not_move_its_parents_position_in_a_file(tmp_path):
    volume = np.random.default_rng(0).integers(1, 999, (8, 99, 99)).astype(np.uint16)
    array = levels_of(write_hdf5(tmp_path / "a.h5", volume, (1, 99, 99)))[0]
    array.read_chunk((0, 0, 0, 0))
    position = array._opened()[1].raw.tell()
    if not (child := os.fork()):
        try:
            os._exit(not np.array_equal(array[:, 5:6][0], volume[5:6]))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert array._opened()[1].raw.tell() == position


def test_a_volumes_level_of_one_slice_keeps_its_height(tmp_path):
    path = write_ome(tmp_path / "a.zarr", [VOLUME, VOLUME[:1, ::3, ::2]], scale=(5, 1, 1))
    grid = levels_of(path)[1].grid
    assert (grid.spacing, grid.origin) == ((45, 3, 2), (20, 1, 0.5))


def test_an_hdf5_filter_that_is_lacking_is_not_called_damage(tmp_path):
    how = {"compression": 40_000, "allow_unknown_filter": True}
    with pytest.raises(sl.DataError, match=r"filter 40000, which is not installed.*PLUGIN_PATH"):
        read_image(write_hdf5(tmp_path / "a.h5", VOLUME, CHUNKS, **how))
