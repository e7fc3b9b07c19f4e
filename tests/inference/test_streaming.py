"""OME-Zarr predictions, block by block. Blocks and memory are made tiny, so that there are many."""

import shutil
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
import tifffile
from hypothesis import given
from hypothesis import strategies as st

import segloader as sl
from segloader import Case, DataError, DataWarning
from segloader.cli import main
from segloader.images.grid import Grid
from segloader.inference import blocks, score_folder
from segloader.inference.predict import sweeps
from segloader.inference.predict.stitching import Layout, Windows
from segloader.spec.lattice import Lattice
from tests.inference.scans import (
    OBLIQUE,
    assert_same_image,
    measured,
    names,
    oracle,
    plain_spec,
    random_label,
    voxels,
    write_case,
)
from tests.large import write_svs, zarr

SHAPE = 12, 21, 26
TURNED = np.array([[0, 0, -1], [1, 0, 0], [0, -1, 0]])
LARGE = {"max_voxels": 5000}  # which makes an array of SHAPE too large to be held whole


@pytest.fixture(autouse=True)
def tiny_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", (4, 11, 13))
    monkeypatch.setattr(blocks, "FLAT_BLOCK", (1, 8, 9))


class Model:
    """Its scores depend on the place in the window, so any other window would give other labels."""

    def __init__(self, channels=3, version=1, dies_after=np.inf):
        self.channels, self.version, self.dies_after, self.windows = (
            channels,
            version,
            dies_after,
            0,
        )

    def __call__(self, images):
        if self.windows >= self.dies_after:
            raise KeyboardInterrupt
        self.windows += len(images)
        noise = np.random.default_rng(self.version).random((*images.shape[1:-1], self.channels))
        return ((noise + np.cos(images[..., :1] - np.arange(self.channels)) ** 2) / 2).astype("f4")


def level(path, number=0):
    return zarr.open_array(path / str(number), mode="r")[...]


def as_zarr(path, array):
    """With the geometry that `write_case` gives."""
    axes = [{"name": name, "type": "space", "unit": "millimeter"} for name in "zyx"]
    scale = {"type": "scale", "scale": np.float32([2.5, 1.3, 0.7]).tolist()}
    shift = {"type": "translation", "translation": [100, 12.25, -31.5]}
    image = {"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": [scale, shift]}]}
    group = zarr.create_group(path, attributes={"ome": {"version": "0.5", "multiscales": [image]}})
    group.create_array("0", data=array, chunks=(8, 16, 16))
    return path


@pytest.fixture
def case(tmp_path):
    return write_case(tmp_path, "a", random_label(SHAPE))


@pytest.fixture
def large(tmp_path):
    """The voxels of `case`."""
    paths = (as_zarr(tmp_path / f"{name}.ome.zarr", random_label(SHAPE)) for name in ("a", "seg"))
    return Case("a", *paths)


def predict(case, out, model=None, spec=None, **options):
    loader = sl.TestLoader([case], spec or plain_spec(), **LARGE if case.images[0].is_dir() else {})
    return loader.predict(model or Model(), out, **{"tolerance": None, **options})


@pytest.mark.parametrize(
    ("direction", "spec", "options"),
    [
        (None, plain_spec(), {"mirror": "x"}),
        (TURNED, plain_spec(spacing=(0.6, 2, 1.1), label_map={300: 2, 2: 1}), {}),
        (OBLIQUE, plain_spec(spacing=(4, 1, 1.5), regions=[(1, 2), (2,), (1,)]), {}),
        (None, plain_spec((7, 8), spacing=(2, 1)), {}),
        (None, plain_spec(), {"largest_component": True}),
        (TURNED, plain_spec(), {"other": plain_spec((6, 8, 8), spacing=(2, 2, 2))}),
    ],
)
def test_labels_equal_those_of_the_whole_volume(tmp_path, monkeypatch, direction, spec, options):
    monkeypatch.setattr(sweeps, "MEMORY", 20_000)
    image, options = random_label(SHAPE), dict(options)
    case = replace(write_case(tmp_path, "a", image, direction=direction), label=None)
    model = [Model(), (options.pop("other"), Model(version=2))] if "other" in options else Model()
    whole = predict(case, tmp_path / "whole", model, spec, **options)
    streamed = predict(case, tmp_path / "out", model, spec, format="ome.zarr", **options)
    path, expected = tmp_path / "out" / "a.ome.zarr", tmp_path / "whole" / "a.nii.gz"
    assert len(np.unique(voxels(expected))) > 1
    np.testing.assert_array_equal(level(path), voxels(expected))
    assert_same_image(sl.io.read_image(path), expected)
    pd.testing.assert_frame_equal(measured(streamed), measured(whole))
    assert streamed["confidence"].item() == pytest.approx(whole["confidence"].item(), abs=0.005)


@pytest.mark.parametrize("direction", [None, OBLIQUE])
def test_a_single_slice_keeps_its_place(tmp_path, direction):
    case = write_case(tmp_path, "a", random_label((1, 7, 8)), direction=direction)
    scores = predict(case, tmp_path / "out", oracle, plain_spec((7, 8)), format="ome.zarr")
    assert scores["dice_1"].item() == 1
    assert_same_image(sl.io.read_image(tmp_path / "out" / "a.ome.zarr"), case.label)


@given(st.data())
def test_shards_and_sweeps_divide_the_blocks_and_keep_every_window(data):
    shape = data.draw(st.tuples(*[st.integers(1, 40)] * 3))
    window, count = data.draw(st.tuples(*[st.integers(1, 9)] * 3)), data.draw(st.integers(1, 7))
    grid = Grid(shape)
    lattice = Lattice.of(grid, data.draw(st.sampled_from([None, (0.7, 1.9, 1)])))
    summary = type("Summary", (), {"grid": grid, "file_grid": grid, "in_place": False})
    layout = Layout(summary, lattice, Windows.covering(lattice.shape, window, 0.25), grid)
    covered, numbers = np.zeros(shape, int), set()
    for rank in range(count):
        if len(own := sweeps.share_of(blocks.blocks_of(shape), rank, count)):
            for boxes in sweeps.sweeps_of(own, [layout], 2000):
                numbers.update(layout.sweep(boxes).numbers(0, 10**9))
                for box in boxes:
                    covered[blocks.slices_of(box)] += 1
    assert (covered == 1).all()
    assert lattice.shape != shape or len(numbers) == len(layout.windows)


@pytest.mark.parametrize(
    ("shape", "window", "most"),
    [
        ((2000,) * 3, (128,) * 3, 1.2),
        ((2000,) * 3, (64,) * 3, 1.1),
        ((1, 50_000, 50_000), (1, 512, 512), 1),
    ],
)
def test_few_windows_run_twice_at_true_sizes(monkeypatch, shape, window, most):
    monkeypatch.undo()
    grid = Grid(shape)
    summary = type("Summary", (), {"grid": grid, "file_grid": grid, "in_place": True})
    layout = Layout(summary, Lattice.of(grid, None), Windows.covering(shape, window, 0.5), grid)
    groups = sweeps.sweeps_of(blocks.blocks_of(shape), [layout], 2)
    assert sum(len(layout.sweep(one).windows) for one in groups) <= most * len(layout.windows)


@pytest.mark.parametrize("shape", [(5, 70, 131), (70, 131)])
def test_ome_zarr_py_reads_the_pyramid(tmp_path, monkeypatch, shape):
    reader, io = (pytest.importorskip(f"ome_zarr.{name}") for name in ("reader", "io"))
    monkeypatch.undo()
    label = random_label(shape)
    case = write_case(tmp_path, "a", label, ending=".nii.gz" if len(shape) == 3 else ".png")
    spec = plain_spec((5, 40, 40)[-len(shape) :], class_names=("background", "cell", "wall"))
    scores = predict(case, tmp_path / "out", oracle, spec, format="ome.zarr", tolerance=1)
    assert scores.filter(like="dice").eq(1).all(axis=None) and scores["hd95_1"].item() == 0
    (node,) = reader.Reader(io.parse_url(tmp_path / "out" / "a.ome.zarr"))()
    image, about = sitk.ReadImage(case.label), node.metadata
    assert {axis.get("unit") for axis in about["axes"]} == {
        "millimeter" if len(shape) == 3 else None
    }
    assert about["properties"][2] == {"name": "wall"} and len(node.data) == 3
    for array, (scale, shift) in zip(node.data, about["coordinateTransformations"], strict=True):
        steps = np.divide(scale["scale"], image.GetSpacing()[::-1])
        np.testing.assert_allclose(steps, steps.round())
        np.testing.assert_allclose(shift["translation"], image.GetOrigin()[::-1])
        np.testing.assert_array_equal(array, label[tuple(np.s_[:: round(n)] for n in steps)])


def test_a_killed_run_goes_on_and_trusts_no_damaged_block(case, tmp_path):
    out, whole = tmp_path / "out", Model()
    predict(case, tmp_path / "whole", whole)
    with pytest.raises(KeyboardInterrupt):
        predict(case, out, Model(dies_after=0.8 * whole.windows), format="ome.zarr")
    with pytest.raises(DataError, match=r"a\.ome\.zarr"):
        score_folder([case], 3, out)
    shutil.copytree(out, tmp_path / "cut")
    predict(case, out, rest := Model(), format="ome.zarr")
    assert 0 < rest.windows < 0.5 * whole.windows

    chunks = tmp_path / "cut" / "a.ome.zarr" / "0" / "c" / "0"
    (chunks / "0" / "0").unlink()
    (chunks / "1" / "1").write_bytes(b"")
    (chunks / "1" / "0").write_bytes((chunks / "1" / "0").read_bytes()[:-9])
    predict(case, tmp_path / "cut", format="ome.zarr")
    for folder in (out, tmp_path / "cut"):
        np.testing.assert_array_equal(
            level(folder / "a.ome.zarr"), voxels(tmp_path / "whole/a.nii.gz")
        )
        assert sorted(path.name for path in (folder / "a.ome.zarr").iterdir()) == ["0", "zarr.json"]
    predict(case, out, Model(dies_after=0), format="ome.zarr")  # a whole one is only scored


def test_shards_divide_one_volume(case, large, tmp_path):
    expected, out = predict(case, tmp_path / "whole", whole := Model()), tmp_path / "out"
    spec = plain_spec(channel_names=["ct"])
    for rank in (2, 0, 1):
        segmenter = sl.Segmenter(model := Model(), spec)
        assert not (out / "a.ome.zarr" / "zarr.json").exists()
        with pytest.warns(DataWarning, match="no surface") if rank == 1 else nullcontext():
            scores = segmenter.predict([large], out, shard=(rank, 3), **LARGE)
        assert len(scores) == (rank == 1) and 0 < model.windows < 0.7 * whole.windows
    np.testing.assert_array_equal(level(out / "a.ome.zarr"), voxels(tmp_path / "whole/a.nii.gz"))
    pd.testing.assert_frame_equal(scores, expected)
    pd.testing.assert_frame_equal(pd.read_csv(out / "scores.csv", index_col="id"), expected)


def test_the_folder_belongs_to_one_model_and_scan(case, large, tmp_path):
    out, path = tmp_path / "out", tmp_path / "out" / "a.ome.zarr"
    with pytest.raises(KeyboardInterrupt):
        predict(large, out, Model(dies_after=200))
    predict(large, out, Model(version=2))
    predict(case, tmp_path / "whole", Model(version=2))
    np.testing.assert_array_equal(level(path), expected := voxels(tmp_path / "whole/a.nii.gz"))

    zarr.open_array(path / "0")[0] = 2
    with pytest.raises(DataError, match="has been edited"):
        predict(large, out, Model(version=2))
    predict(large, out, Model(version=2), overwrite=True)
    np.testing.assert_array_equal(level(path), expected)
    with pytest.raises(DataError, match="would overwrite"):
        predict(replace(large, label=path / "0"), out, Model(version=2), overwrite=True)
    zarr.open_array(large.images[0] / "0")[0, 0, 0] = 7
    with pytest.raises(DataError, match="from another scan"):
        predict(large, out, Model(version=2))


def test_scores_stream_and_equal_those_of_nifti(case, large, tmp_path, capsys):
    spec = plain_spec(classes=2, ignore_label=2)
    expected = predict(case, tmp_path / "whole", Model(2), spec)
    for scores in (
        predict(large, None, Model(2), spec),
        predict(large, tmp_path / "out", Model(2), spec),
        score_folder([large], spec, tmp_path / "out", tolerance=None, **LARGE),
        score_folder([large], spec, tmp_path / "whole", tolerance=None, max_voxels=6552),
        score_folder([case], spec, tmp_path / "out", tolerance=None),
    ):
        pd.testing.assert_frame_equal(
            scores, expected if "confidence" in scores else measured(expected)
        )
    (tmp_path / "list.csv").write_text(f"id,image,label\na,{large.images[0]},{large.label}\n")
    given = tmp_path / "list.csv", tmp_path / "out", "-o", tmp_path / "s.csv", "--max-voxels", 5000
    assert main(["score", *map(str, given), "--quick"]) == 0
    expected = score_folder([case], 3, tmp_path / "whole", tolerance=None)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "s.csv", index_col="id"), expected)


def test_what_needs_the_whole_volume_is_refused(large, tmp_path):
    model, out = Model(), tmp_path / "out"
    for option, text in (
        ({"format": "nifti"}, "too large to be written whole"),
        ({"probabilities": True, "format": "ome.zarr"}, "holds only labels"),
        ({"min_volume": 1}, "postprocess=False"),
    ):
        with pytest.raises(DataError, match=text):
            predict(large, out, model, **option)
    with pytest.raises(DataError, match="Call predict"):
        sl.TestLoader([large], plain_spec(), **LARGE).stitch("a", [])
    assert not model.windows and not out.exists()
    segmenter = sl.Segmenter(model, plain_spec(channel_names=["ct"]), largest_component=True)
    segmenter.predict(large.images[0], out, postprocess=False, **LARGE)
    assert names(out) == ["a.ome.zarr", "scores.csv"]


@pytest.mark.parametrize("max_voxels", [3000, 10**6])
def test_a_slide_is_read_at_a_coarse_level_and_written_at_the_finest(tmp_path, max_voxels):
    mask = random_label((16, 20))
    levels = [np.kron(mask[..., None], np.ones((n, n, 3), np.uint8)) for n in (4, 1)]
    levels[0][...] = 0  # which must not be read
    tifffile.imwrite(tmp_path / "mask.tif", mask)
    case = Case("a", write_svs(tmp_path / "a.svs", levels, compression=None), tmp_path / "mask.tif")
    loader = sl.TestLoader([case], plain_spec((8, 8), spacing=(2e-3, 2e-3)), max_voxels=max_voxels)
    scores = loader.predict(oracle, tmp_path / "out", format="ome.zarr", tolerance=None)
    image = sl.io.read_image(tmp_path / "out" / "a.ome.zarr")
    found, true = voxels(image), mask.repeat(4, 0).repeat(4, 1)
    np.testing.assert_allclose(image.GetSpacing(), 5e-4)
    np.testing.assert_array_equal(found[1::4, 2::4], mask)
    both, ours, theirs = (
        ((a == 2) & (b == 2)).sum() for a, b in [(found, true), (found,) * 2, (true,) * 2]
    )
    assert scores["dice_2"].item() == pytest.approx(2 * both / (ours + theirs))
    assert scores["label_volume_2"].item() == pytest.approx(theirs * 5e-4**2)


@pytest.mark.parametrize("orientation", ["LPS", "RIA"])
def test_a_coarse_level_that_stops_short_leaves_no_empty_border(tmp_path, monkeypatch, orientation):
    """Most writers round a level's size down, and state no translation."""
    monkeypatch.setattr(sweeps, "MEMORY", 1000)
    image = random_label((15, 23, 27))
    group = zarr.open_group(path := as_zarr(tmp_path / "a.zarr", image))
    group.create_array("1", data=image[:12:4, :20:4, :24:4])
    ome, spacing = group.attrs["ome"], np.float32([10, 5.2, 2.8]).tolist()
    sets = ome["multiscales"][0]["datasets"]
    moves = [{"type": "scale", "scale": spacing}, sets[0]["coordinateTransformations"][1]]
    sets.append({"path": "1", "coordinateTransformations": moves})
    group.attrs["ome"] = ome
    spacing = spacing if orientation == "LPS" else [spacing[1], spacing[0], spacing[2]]
    spec = plain_spec((2, 2, 4), spacing=spacing, orientation=orientation)
    predict(Case("a", path), tmp_path / "out", lambda x: np.float32([0, 1, 0]) + 0 * x, spec)
    assert level(tmp_path / "out" / "a.ome.zarr").all()
