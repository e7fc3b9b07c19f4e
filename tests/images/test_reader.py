"""`reader=`: formats of the user's own."""

from functools import partial

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from segloader import DataError, DataWarning
from segloader.cache import direct_fill
from segloader.cache import fill as fetching
from segloader.cache.store import Store
from segloader.inference.predict import writing
from segloader.inference.prediction_files import label_path
from segloader.inference.scores.scoring import score_folder
from segloader.io import Case, load_case, read_cases, read_image
from tests.files import OBLIQUE, as_image, assert_same, classes, make_case, noise, save


def read_own(path, depth=2.0):
    if path.is_dir():
        path = path / "deep" / "voxels.own"
    if path.suffix != ".own":
        return None
    with open(path, "rb") as file:
        file.seek(3)
        return as_image(np.load(file), spacing=(0.7, 0.9, depth))


def turn(path):
    image = sitk.ReadImage(path)
    return as_image(sitk.GetArrayFromImage(image), spacing=(1, 2, 3), direction=OBLIQUE)


def own(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        file.write(b"own")
        np.save(file, array)
    return path


def test_listed_files_of_an_unknown_ending_mix_with_others(tmp_path):
    own(tmp_path / "a.own", noise())
    save(noise(seed=1), tmp_path / "b.nii.gz")
    own(tmp_path / "c.own", classes().astype(np.float32))
    (tmp_path / "x.csv").write_text("id,image_a,image_b,label,mask\n1,a.own,b.nii.gz,ill,c.own\n")
    (case,) = read_cases(tmp_path / "x.csv")
    volume = load_case(case, reader=read_own)
    np.testing.assert_array_equal(volume.image, np.stack([noise(), noise(seed=1)], -1))
    np.testing.assert_array_equal(volume.label, classes())
    assert_same(read_image(case.images[0], reader=read_own), as_image(noise()))
    with pytest.raises(DataError, match="pass reader="):
        load_case(case)


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (noise, "ndarray"),
        (sitk.Image, "no voxels"),
        (lambda: as_image(noise((20, 20, 20))), "max_voxels"),
        (lambda: as_image(classes(), origin=(np.inf, 0, 0)), "impossible geometry"),
        (lambda: as_image(classes(), origin=(0, 0, 0)), "not on the grid"),
        (lambda: as_image(classes() / 2), "fractions"),
        (lambda: as_image(noise(dtype=np.complex64)), "complex"),
    ],
)
def test_errors_name_the_file_and_the_function(tmp_path, result, cause):
    case = make_case(tmp_path)

    def mine(path):
        return result() if path == case.label else None

    with pytest.raises(DataError, match=rf"a_label\.nii\.gz .*(mine.*{cause}|{cause}.*mine)"):
        load_case(case, reader=mine, max_voxels=1000)


def test_nan_is_noticed(tmp_path):
    voxels = noise(dtype=np.float32)
    voxels[0, 0, 0] = np.nan
    with pytest.warns(DataWarning, match=r"read by read_own\) holds 1 voxels that are NaN"):
        volume = load_case(Case("a", own(tmp_path / "a.own", voxels)), reader=read_own)
    assert volume.image[0, 0, 0, 0] == 0


def test_the_cache_follows_the_reader_and_files_deep_in_a_folder(tmp_path, monkeypatch):
    own(tmp_path / "a" / "deep" / "voxels.own", noise())
    store = partial(Store, [Case("a", tmp_path / "a")], cache=tmp_path / "c", require_labels=False)
    assert store(reader=partial(read_own, depth=5.0)).summaries[0].grid.spacing[0] == 5
    assert store(reader=read_own).summaries[0].grid.spacing[0] == 2
    own(tmp_path / "a" / "deep" / "voxels.own", noise(seed=1))
    np.testing.assert_array_equal(store(reader=read_own).open(0).image[0], noise(seed=1))
    monkeypatch.setattr(fetching, "decode", None)
    assert store(reader=read_own).summaries[0].by_reader


@pytest.mark.parametrize("ending", [".nii.gz", ".mha"])
def test_predictions_lie_on_the_readers_grid(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(direct_fill, "_LARGE", 0)
    cases, out = [make_case(tmp_path, ending=ending)], tmp_path / "out"
    for _ in ("cold", "warm"):
        store = Store(cases, cache=tmp_path / "cache", reader=turn)
        assert store.cases == cases
        path = label_path(store.cases[0], out)
        assert path.name == "a.nii.gz"
        grid = store.summaries[0].file_grid
        writing.write_label(classes(), store.cases[0], grid, 3, path)
        assert_same(sitk.ReadImage(path), turn(cases[0].label))
    scores = score_folder(cases, 3, out, reader=turn, tolerance=None)
    assert scores.dice_1["a"] == 1
    assert scores.volume_1["a"] == pytest.approx((classes() == 1).sum() * 6e-3)
    again = Store(store.cases, cache=False)
    assert label_path(again.cases[0], out).name == "a" + ending


@pytest.mark.parametrize("mode", ["1", "L", "RGB", "RGBA"])
@pytest.mark.parametrize("ending", [".png", ".own"])
def test_a_picture_from_a_reader_counts_as_its_file_would(tmp_path, mode, ending):
    def calibrated(path):
        with Image.open(path) as picture:
            pixels = np.asarray(picture, np.uint8)
        image = sitk.GetImageFromArray(pixels, isVector=pixels.ndim == 3)
        image.SetSpacing((0.07, 0.07) if path.stem == "a" else (1, 1))
        return image

    Image.fromarray(classes((7, 9)) > 0).convert(mode).save(tmp_path / f"b{ending}", "PNG")
    case = Case("a", save(noise((7, 9), np.uint8), tmp_path / "a.png"), tmp_path / f"b{ending}")
    volume = load_case(case, reader=calibrated)
    np.testing.assert_array_equal(volume.label, load_case(case).label)
    assert volume.spacing == (1, 0.07, 0.07)
