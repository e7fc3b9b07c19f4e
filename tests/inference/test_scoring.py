"""Scores are taken against the label file as it is, by `predict` and `score_folder` alike."""

import numpy as np
import pytest
import SimpleITK as sitk

from segloader import Case, DataError, DataWarning, TestLoader
from segloader.inference import score_folder
from segloader.inference.predict.postprocessing import cleaned
from tests.files import save
from tests.inference.scans import measured, oracle, plain_spec, random_label, write_case

pytestmark = pytest.mark.filterwarnings("ignore", category=DataWarning)
VOXEL = 0.7 * 0.9 * 2 / 1000


def scored(tmp_path, case, spec):
    scores = TestLoader([case], spec, resample=True).predict(oracle, tmp_path / "out")
    assert score_folder([case], spec, tmp_path / "out", resample=True).equals(measured(scores))
    return scores.loc["a"]


def two_lesions():
    label = np.zeros((12, 8, 8), np.uint8)
    label[:3, :3, :3], label[8:10, 6, 6] = 1, 1
    return label


@pytest.mark.parametrize(
    ("part", "geometry"),
    [(np.s_[:6], {}), (np.s_[1::3], {"spacing": (0.7, 0.9, 6), "origin": (11, -20, 33)})],
    ids=["slab", "coarse"],
)
def test_a_lesion_that_the_first_channel_misses_counts_as_missed(tmp_path, part, geometry):
    label = two_lesions()
    image = save(label[part], tmp_path / "i.nii", **geometry)
    case = Case("a", image, save(label, tmp_path / "l.nii"))
    row = scored(tmp_path, case, plain_spec())
    assert row["dice_1"] == pytest.approx(2 * 27 / (27 + 29))
    assert row[["volume_1", "label_volume_1"]].tolist() == pytest.approx([27 * VOXEL, 29 * VOXEL])

    def renumber(image, label):
        return image * 2, label * 2

    loader = TestLoader([case], plain_spec(), resample=True, preprocess=renumber)
    assert loader.predict(oracle, None).loc["a", "dice_2"] == row["dice_1"]

    sitk.WriteImage(sitk.ReadImage(case.label), tmp_path / "out/a.nii")
    assert score_folder([case], 2, tmp_path / "out", resample=True).loc["a", "dice_1"] == 1


def test_what_is_predicted_beyond_the_label_file_counts_as_false(tmp_path):
    label = two_lesions()
    small = save(label[7:], tmp_path / "l.nii", origin=(11, -20, 45))
    row = scored(tmp_path, Case("a", save(label, tmp_path / "i.nii"), small), plain_spec())
    assert row["dice_1"] == pytest.approx(2 * 2 / (29 + 2))


def test_masks_on_grids_of_their_own_are_scored_whole(tmp_path):
    label, masks = two_lesions(), tmp_path / "masks"
    masks.mkdir()
    save(label[:4], masks / "liver.nii")
    save(label[5:], masks / "tumour.nii", origin=(11, -20, 41))
    case = Case("a", save(label[:7], tmp_path / "i.nii"), masks)
    row = scored(tmp_path, case, plain_spec(class_names=("background", "liver", "tumour")))
    assert row[["dice_1", "dice_2", "label_volume_2"]].tolist() == pytest.approx([1, 0, 2 * VOXEL])


@pytest.mark.parametrize(
    "options",
    [
        {"ignore_label": 2},
        {"ignore_label": 0},
        {"ignore_label": 1, "regions": ((1, 2), (2,))},
        {"label_map": {1: 0, 2: 1}},
    ],
)
def test_a_class_without_a_value_in_the_labels_survives_its_file(tmp_path, options):
    case = write_case(tmp_path, "a", random_label(seed=1), image=random_label())
    spec = plain_spec(**options)
    model = (lambda x: np.concatenate([x > 0.5, x > 1.5], -1)) if spec.regions else oracle
    loader = TestLoader([case], spec)
    scores = loader.predict(model, tmp_path)
    assert (scores.loc["a", ["volume_1", "volume_2"]] > 0).all()
    assert score_folder([case], spec, tmp_path).equals(measured(scores))
    assert loader.predict(model, tmp_path, skip_existing=True).equals(scores)


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ({1, 2, 3}, "1233222111100000"),
        ({3}, "1233222121102000"),
        ({2}, "1233232111100000"),
    ],
)
def test_largest_component_leaves_no_hole_in_a_region(chosen, expected):
    classes = np.array([[list(map(int, "1233232121102030"))]], np.uint8)
    spec = plain_spec(classes=4, regions=((1, 2, 3), (2, 3), (3,)))
    classes = cleaned(classes, spec, voxel_ml=1, largest=chosen, min_volume={})
    assert "".join(map(str, classes.ravel())) == expected


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("slicer_values_traded", {"class_names": ("background", "liver", "tumour")}),
        ("png_tables_traded", {"label_map": {(255, 0, 0): 1, (0, 255, 0): 2}}),
    ],
)
def test_names_and_colours_decide_the_classes_that_are_scored(shared, tmp_path, name, options):
    cases, spec = shared / "field_files" / name / "cases.csv", plain_spec((32, 32), **options)
    loader = TestLoader(cases, spec)
    scores = loader.predict(lambda x: oracle(x.astype(int) % 3), tmp_path, tolerance=None)
    assert score_folder(cases, spec, tmp_path, tolerance=None).equals(measured(scores))
    with pytest.raises(DataError, match=r"p02 .* as 2, but p01"):
        score_folder(cases, 3, tmp_path, tolerance=None)
