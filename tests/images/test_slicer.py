"""Slicer's segmentations, and NRRD predictions."""

import nrrd
import numpy as np
import pytest
import SimpleITK as sitk

from segloader import DataError
from segloader.images.formats import nrrd as our_nrrd
from segloader.images.formats.nrrd import write_segmentation
from segloader.images.grid import Grid
from segloader.images.reading import read_scan
from segloader.images.scan import Segment, Source
from tests.files import OBLIQUE, SHAPE, as_image, assert_same, classes, noise

GRID = Grid.of(as_image(classes(), direction=OBLIQUE))


def label(path):
    return read_scan(Source(path, is_label=True))


def save_layers(path, layers, **keys):
    steps = np.vstack([np.full(3, np.nan), np.eye(3)])
    header = {"space": "RAS", "space directions": steps, "kinds": ["list", *["domain"] * 3]}
    nrrd.write(str(path), np.moveaxis(layers, 0, -1).T, header | keys)
    return path


def test_older_files_have_a_layer_for_each_segment(tmp_path):
    layers = np.stack([classes() == 1, (classes() > 0) * 255, classes() > 9]).astype(np.uint8)
    keys = {f"Segment{n}_Name": name for n, name in enumerate(["a: b", "c", "none"])}
    scan = label(save_layers(tmp_path / "x.seg.nrrd", layers, Segment1_Color="1 0 0.2", **keys))
    np.testing.assert_array_equal(scan.voxels, layers)
    assert scan.segments == (
        Segment(1, "a: b"),
        Segment(255, "c", (255, 0, 51), 1),
        Segment(1, "none", layer=2),
    )


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"Segment0_Layer": "2"}, "in layer 2"),
        ({"Segment0_LabelValue": "one"}, "damaged.*one"),
        ({"Segment1_Name": "b", "Segment1_Layer": "0", "Segment1_LabelValue": "1"}, "'a' and 'b'"),
        ({"Segment1_Name": "b"}, "several values"),
    ],
)
def test_segments_that_make_no_sense(tmp_path, keys, cause):
    keys = {"Segment0_Name": "a", "Segment0_LabelValue": "1"} | keys
    with pytest.raises(DataError, match=cause):
        label(save_layers(tmp_path / "x.seg.nrrd", np.stack([classes()] * 2), **keys))


def test_names_without_values_are_refused(tmp_path):
    path = save_layers(tmp_path / "x.nrrd", classes()[None], Segment0_Name="a", Segment1_Name="b")
    with pytest.raises(DataError, match="without saying which value"):
        read_scan(Source(path, is_label=True))


@pytest.mark.parametrize("count", [1, 2])
def test_what_is_written_comes_back(tmp_path, count):
    layers = np.stack([classes(seed=n) for n in range(count)])
    segments = [Segment(0, "air"), Segment(1, "Lëber\\n\n:=", (9, 8, 7)), Segment(2, "b")]
    segments += [Segment(1, "c", layer=1)] * (count - 1)
    write_segmentation(layers.squeeze(), GRID, segments, path := tmp_path / "x.seg.nrrd")
    found = label(path).segments
    assert found[0] == segments[1] and len({one.colour for one in found}) == len(found)
    assert [(s.value, s.name, s.layer) for s in found] == [
        (s.value, s.name, s.layer) for s in segments[1:]
    ]
    assert_same(sitk.ReadImage(path), GRID.to_image(np.moveaxis(layers, 0, -1)))


def test_slicerio_opens_what_is_written(tmp_path):
    slicerio = pytest.importorskip("slicerio")
    segments = [Segment(1, "liver", (255, 0, 51)), Segment(2, "tumour")]
    write_segmentation(classes(), GRID, segments, path := tmp_path / "x.seg.nrrd")
    theirs = slicerio.read_segmentation(str(path))
    assert [(s["labelValue"], s["name"]) for s in theirs["segments"]] == [
        (1, "liver"),
        (2, "tumour"),
    ]
    assert theirs["segments"][0]["color"] == [1, 0, 0.2]
    np.testing.assert_array_equal(theirs["voxels"].T, classes())
    np.testing.assert_allclose(theirs["ijkToLPS"], GRID.affine[[2, 1, 0, 3]][:, [2, 1, 0, 3]])


def test_real_segments_agree_with_slicerio(shared):
    slicerio = pytest.importorskip("slicerio")
    paths = sorted(shared.glob("data/clinical/slicerio/*.seg.nrrd"))
    assert len(paths) == 2
    for path in paths:
        theirs = slicerio.read_segmentation(str(path), skip_voxels=True)["segments"]
        assert [(s.name, s.value, s.layer) for s in label(path).segments] == [
            (s["name"], s["labelValue"], s["layer"]) for s in theirs
        ]


@pytest.mark.parametrize("ending", [".nrrd", ".nhdr"])
@pytest.mark.parametrize(
    ("shape", "header"),
    [
        (SHAPE, {"space": "RAS", "space directions": OBLIQUE * 20, "space units": ["um"] * 3}),
        (SHAPE, {"space": "LAS", "space directions": np.eye(3), "space units": ["m", "cm", "mm"]}),
        (SHAPE, {"space dimension": 3, "space directions": OBLIQUE}),
        (SHAPE, {"spacings": [1, 2, 3], "units": ["microns"] * 3, "axis mins": [4, 5, 6]}),
        ((7, 9), {"space dimension": 2, "space directions": np.eye(2), "space units": ["cm"] * 2}),
    ],
)
def test_a_prediction_lies_on_its_scan_for_us_and_for_itk(tmp_path, ending, shape, header):
    if "space directions" in header:
        header = header | {"space origin": np.array([4.0, 5, 6])[: len(shape)]}
    nrrd.write(str(scan := tmp_path / "scan.nrrd"), noise(shape).T, header)
    grid, path = read_scan(Source(scan)).grid, tmp_path / f"made{ending}"
    our_nrrd.write_array(noise(shape).reshape(grid.shape), grid, path, scan, ndim=len(shape))
    assert_same(sitk.ReadImage(path), sitk.ReadImage(scan))
    np.testing.assert_allclose(label(path).grid.affine, grid.affine, atol=1e-12)
