"""LabelMe's shapes, and the readers that the refusals of COCO and run lengths show."""

import base64
import io
import json
import math
import textwrap

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from matplotlib.path import Path as Polygon
from numpy.testing import assert_array_equal
from PIL import Image
from scipy import ndimage

from segloader import DataError, DataWarning, PatchSpec
from segloader.cache.store import Store
from segloader.images.formats.labelme import foreign_labels, is_labelme
from segloader.images.reading import read_scan
from segloader.images.scan import Source
from segloader.io import Case, load_case, read_cases
from tests.files import noise, save
from tests.images.test_fuzz import mutations

Y, X = np.mgrid[:40, :60]
BOX = (Y >= 5) & (Y <= 20) & (X >= 10) & (X <= 30)
CORNERS = [[5.5, 3.2], [50.1, 8.7], [30.4, 20], [40, 35.5], [8, 30]]


def drawn(path, *shapes):
    listed = [dict(zip(("label", "shape_type", "points", "mask"), s, strict=False)) for s in shapes]
    drawing = {"shapes": listed, "imagePath": "a.png", "imageHeight": 40, "imageWidth": 60}
    path.write_text(json.dumps(drawing, ensure_ascii=False), "utf-8-sig")
    return path


def masks_of(path):
    scan = read_scan(Source(path, is_label=True))
    return {one.name: scan.voxels[one.layer, 0] == one.value for one in scan.segments}


def test_labelmes_name_for_ignoring_is_ours(tmp_path):
    path = drawn(tmp_path / "a.json", ("__ignore__", "rectangle", [[10, 5], [30, 20]]))
    assert_array_equal(masks_of(path)["ignore"], BOX)


@pytest.mark.parametrize(
    ("kind", "points", "truth"),
    [
        ("polygon", CORNERS, Polygon(CORNERS).contains_points(np.c_[X.flat, Y.flat] + 0.5)),
        (None, [[10, 5], [30, 5], [30, 20], [10, 20]], BOX),
        ("rectangle", [[30, 20], [10, 5]], BOX),
        ("circle", [[50, 20], [44, 28]], np.hypot(Y - 20, X - 50) <= 10),
        ("point", [[9, 20]], np.hypot(Y - 20, X - 9) <= 5),
        ("line", [[5, 20], [50, 20]], (abs(Y - 20) <= 5) & (X >= 5) & (X <= 50)),
    ],
)
def test_a_shape_is_right_to_within_its_outline(tmp_path, kind, points, truth):
    mask, truth = (
        masks_of(drawn(tmp_path / "a.json", ("肝", kind, points)))["肝"],
        truth.reshape(40, 60),
    )
    near = np.ones((3, 3))
    assert mask[ndimage.binary_erosion(truth, near)].all() and truth.sum() > 50
    assert not mask[~ndimage.binary_dilation(truth, near, 2)].any()


def test_names_overlaps_masks_and_the_eraser(tmp_path):
    Image.fromarray(np.eye(4, dtype=bool)).save(file := io.BytesIO(), "PNG")
    path = drawn(
        tmp_path / "a.json",
        ("liver", "rectangle", [[10, 5], [20, 20]]),
        ("liver", "rectangle", [[15, 5], [40, 20]]),
        ("_background_", "rectangle", [[31, 0], [59, 39]]),
        ("cyst", "mask", [[12, 8], [15, 11]], base64.b64encode(file.getvalue()).decode()),
    )
    cyst = (X - Y == 4) & (Y >= 8) & (Y <= 11)
    np.testing.assert_equal(masks_of(path), {"cyst": cyst, "liver": BOX})
    assert is_labelme(path) and foreign_labels(path) is None


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_the_later_of_two_crossing_shapes_wins_and_an_inner_one_survives(tmp_path, names):
    label = drawn(
        tmp_path / "a.json",
        ("c", "rectangle", [[12, 8], [14, 10]]),
        (names[0], "rectangle", [[10, 5], [30, 20]]),
        (names[1], "rectangle", [[25, 5], [50, 20]]),
    )
    truth = np.zeros((40, 60))
    truth[5:21, 10:31], truth[5:21, 25:51] = (" ab".index(name) for name in names)
    truth[8:11, 12:15] = 3
    image = save(noise((40, 60), np.uint8), tmp_path / "a.png")
    assert_array_equal(load_case(Case("a", image, label)).label[0], truth)


def test_a_picture_without_shapes_does_not_stop_the_names_from_deciding(tmp_path):
    for n, names in enumerate([["cat", "dog"], ["dog"], []]):
        save(noise((40, 60), np.uint8, seed=n), tmp_path / f"{n}.png")
        shapes = ((name, "point", [[9 + 20 * i, 20]]) for i, name in enumerate(names))
        drawn(tmp_path / f"{n}.json", *shapes)
    with pytest.warns(DataWarning, match="is empty"):
        spec = PatchSpec.from_cases(tmp_path, cache=False)
    assert sorted(spec.class_names) == ["background", "cat", "dog"]


def test_it_is_the_label_of_its_picture(tmp_path):
    image = save(noise((40, 60), np.uint8), tmp_path / "a.png")
    label = drawn(tmp_path / "a.json", ("lesion", "rectangle", [[10, 5], [30, 20]]))
    assert_array_equal(load_case(Case("a", image, label)).label[0], BOX)
    with pytest.raises(DataError, match="List it as the label"):
        load_case(Case("a", label))
    with pytest.raises(DataError, match="unknown type 'cuboid'"):
        masks_of(drawn(label, ("lesion", "cuboid", CORNERS)))
    assert masks_of(drawn(label)) == {}


def test_damage_gives_a_label_or_an_error(tmp_path):
    path, refused = drawn(tmp_path / "a.json", ("a", "polygon", CORNERS)), 0
    for data in mutations(path.read_bytes()):
        path.write_bytes(data)
        try:
            assert read_scan(Source(path, 10**5, is_label=True)).voxels.ndim == 4
        except DataError as error:
            refused += "did not foresee" not in str(error) or -1000
    assert refused > 20


def shown_reader(case, name, **modules):
    """The function in the error that a case gets."""
    with pytest.raises(DataError, match=name) as caught:
        load_case(case)
    names = {"np": np, "sitk": sitk, **modules}
    exec(textwrap.dedent(str(caught.value).partition("\n")[2]), names)
    return names.popitem()[1]


def test_run_lengths_are_named_and_the_reader_shown_reads_them(tmp_path):
    image, table = save(noise((256, 256), np.uint8), tmp_path / "a.png"), tmp_path / "runs.csv"
    table.write_text("ImageId,EncodedPixels\nb,1 9\na,3 2 258 4\nc,\n")
    reader = shown_reader(Case("a", image, table), "run lengths", pd=pd, math=math)
    (tmp_path / "list.csv").write_text("id,image,label\na,a.png,runs.csv/a\n")

    def marked():
        store = Store(read_cases(tmp_path / "list.csv"), reader=reader, cache=tmp_path / "cache")
        return np.argwhere(store.open(0).label[0].T).tolist()

    reader.version = 1
    assert marked() == [[0, 2], [0, 3], [1, 1], [1, 2], [1, 3], [1, 4]]
    table.write_text("ImageId,EncodedPixels\na,3 1\n")
    assert marked() == [[0, 2]]
    for cell in ("3 2 258 4", "3 2 " * 200 + "9 1"):
        with pytest.raises(DataError, match="run lengths"):
            load_case(Case("a", image, tmp_path / cell))
    with pytest.raises(DataError, match=r"a part of runs\.csv, pass a reader"):
        load_case(Case("a", image, table / "a"))


def test_coco_is_named_and_the_reader_shown_reads_it(tmp_path):
    image, path = save(noise((40, 60), np.uint8), tmp_path / "a.png"), tmp_path / "coco.json"
    outline = {"id": 1, "image_id": 7, "category_id": 3}
    outline["segmentation"] = [[10, 5, 31, 5, 31, 21, 10, 21]]
    images = [{"id": 7, "file_name": "a.png", "height": 40, "width": 60}]
    path.write_text(json.dumps({"images": images, "annotations": [outline]}))
    reader = shown_reader(Case("a", image, path), r"COCO.*coco\.json/FILE_NAME")
    assert not is_labelme(path)
    pytest.importorskip("pycocotools.coco")
    reader.__globals__["pycocotools"] = __import__("pycocotools")
    assert_array_equal(load_case(Case("a", image, path / "a.png"), reader=reader).label[0], 3 * BOX)
