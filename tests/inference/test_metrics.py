import math

import numpy as np
import pytest
import SimpleITK as sitk

from segloader import PatchSpec
from segloader.decoding.alignment import box_round
from segloader.inference.predict.postprocessing import cleaned
from segloader.inference.scores.metrics import score_arrays, score_table


def read(path):
    image = sitk.ReadImage(path)
    return sitk.GetArrayFromImage(image).astype(np.uint8), image.GetSpacing()[::-1]


def assert_equals_monai(prediction, truth, spacing, classes, tolerance):
    metrics = pytest.importorskip("monai.metrics")
    torch = pytest.importorskip("torch")
    scores = score_arrays(prediction, truth, spacing, [(c,) for c in classes], tolerance=tolerance)
    pair = [torch.tensor(np.stack([a == c for c in classes])[None]) for a in (prediction, truth)]
    options = {"include_background": True, "spacing": list(spacing)}
    confusion = metrics.get_confusion_matrix(*(one.float() for one in pair))
    expected = {
        "dice": metrics.compute_dice(*pair),
        "hd95": metrics.compute_hausdorff_distance(*pair, percentile=95, **options),
        "assd": metrics.compute_average_surface_distance(*pair, symmetric=True, **options),
        "precision": metrics.compute_confusion_matrix_metric("precision", confusion),
        "recall": metrics.compute_confusion_matrix_metric("recall", confusion),
        "nsd": metrics.compute_surface_dice(*pair, [tolerance] * len(classes), **options),
    }
    for measure, values in expected.items():
        ours = [scores[f"{measure}_{c}"] for c in classes]
        np.testing.assert_allclose(ours, values[0].numpy(), rtol=1e-5, err_msg=measure)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("flat", [False, True], ids=["3D", "2D"])
def test_equal_monai_on_two_peoples_hippocampi(shared, flat):
    folder = shared / "data/hippocampus/labels"
    a, b = (read(folder / f"hippocampus_{n}.nii.gz")[0][:28, :44, :32] for n in ("001", "003"))
    spacing = (2.5, 0.7, 1.1)
    if flat:
        a, b, spacing = a[:, :, 14], b[:, :, 14], spacing[:2]
    assert_equals_monai(a, b, spacing, [1, 2], tolerance=1.5)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_equal_monai_on_organs_that_touch_the_scans_edge(shared):
    truth, spacing = read(shared / "data/clinical/totalsegmentator/example_seg_mr.nii.gz")
    largest = np.argsort(np.bincount(truth.ravel()))[-5:-1].tolist()
    assert_equals_monai(np.roll(truth, (1, 2), (0, 2)), truth, spacing, largest, tolerance=4.0)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_nine_of_37_lesions_have_a_good_dice_and_show_their_misses(shared):
    label = sitk.ReadImage(shared / "data/clinical/ms_lesions/patient07_label.nii.gz")
    box = box_round(sitk.GetArrayFromImage(label) > 0)
    parts = sitk.RelabelComponent(sitk.ConnectedComponent(label[box[::-1]] > 0, True))
    ranks, spacing = sitk.GetArrayFromImage(parts), label.GetSpacing()[::-1]
    prediction, truth = np.uint8((ranks > 0) & (ranks <= 9)), np.uint8(ranks > 0)
    scores = score_arrays(prediction, truth, spacing, [(1,)])
    assert [scores[f"lesions_{n}_1"] for n in ("found", "missed", "false")] == [9, 28, 0]
    assert (round(scores["dice_1"], 2), scores["lesion_f1_1"]) == (0.8, 18 / 46)
    assert_equals_monai(prediction, truth, spacing, [1], tolerance=1.5)


def test_dice_and_volumes_equal_simpleitk(shared):
    truth = sitk.ReadImage(shared / "data/clinical/pyradiomics/brain1_label.nrrd", sitk.sitkUInt8)
    prediction = sitk.BinaryDilate(truth, (2, 1, 0))
    overlap, shapes = sitk.LabelOverlapMeasuresImageFilter(), sitk.LabelShapeStatisticsImageFilter()
    overlap.Execute(prediction, truth)
    arrays = [sitk.GetArrayFromImage(image) for image in (prediction, truth)]
    scores = score_arrays(*arrays, truth.GetSpacing()[::-1], [(1,)])
    assert scores["dice_1"] == pytest.approx(overlap.GetDiceCoefficient(1))
    for column, image in (("volume_1", prediction), ("label_volume_1", truth)):
        shapes.Execute(image)
        assert scores[column] == pytest.approx(shapes.GetPhysicalSize(1) / 1000)


def test_absent_missed_and_invented_classes():
    prediction, truth = np.zeros((2, 4, 4, 4), np.uint8)
    truth[1, 1, 1], prediction[2, 2, 2] = 1, 2
    scores = score_arrays(prediction, truth, (1, 1, 1), [(1,), (2,), (3,)])
    for c in (1, 2):
        assert [scores[f"{m}_{c}"] for m in ("dice", "hd95", "nsd")] == [0, math.inf, 0]
    assert np.isnan([scores[f"{m}_3"] for m in ("dice", "hd95", "nsd")]).all()
    assert scores["volume_3"] == 0


def test_a_single_slice_is_measured_by_its_outline():
    prediction, truth = np.zeros((2, 1, 30, 30), np.uint8)
    truth[0, 5:25, 5:25], prediction[0, 7:23, 7:23] = 1, 1
    scores = score_arrays(prediction, truth, (1, 0.5, 0.5), [(1,)], tolerance=0.9)
    assert scores["nsd_1"] == 0
    assert 1 <= scores["hd95_1"] <= math.sqrt(2)


def test_ignored_voxels_change_no_score_and_make_no_surface():
    prediction, truth = np.zeros((2, 1, 12, 12), np.uint8)
    ignored = np.ones(truth.shape, bool)
    ignored[:, 4:8, 1:11] = False
    truth[:, 4:8, :5], prediction[:, :, :7] = 1, 1
    scores = score_arrays(prediction, truth, (1, 1, 1), [(1,)], ignored=ignored)
    assert scores["dice_1"] == pytest.approx(2 * 16 / (16 + 24))
    assert (scores["hd95_1"], scores["nsd_1"]) == (2, 0)


def test_table_has_volumes_alone_for_a_case_without_a_label():
    label = np.arange(8, dtype=np.uint8).reshape(2, 2, 2) % 3
    structures = [(1,), (1, 2)]
    rows = {"007": score_arrays(label, None, (10, 10, 10), structures)}
    assert score_table(rows).to_dict("index") == {"007": {"volume_1": 3, "volume_1+2": 5}}
    table = score_table(rows | {"b": score_arrays(label, label, (1, 1, 1), structures)})
    assert list(table.columns[:3]) == ["dice_1", "dice_1+2", "hd95_1"]
    assert table["dice_1+2"].isna().tolist() == [True, False]


def test_largest_components_equal_simpleitk():
    classes = np.random.default_rng(0).choice(4, (12, 12, 12), p=[0.73, 0.09, 0.09, 0.09])
    expected = np.where(classes == 3, 3, 0)
    for c in (1, 2):
        mask = sitk.GetImageFromArray((classes == c).astype(np.uint8))
        ranked = sitk.GetArrayFromImage(sitk.RelabelComponent(sitk.ConnectedComponent(mask, True)))
        assert ranked.max() > 1
        expected[ranked == 1] = c
    classes = cleaned(classes, PatchSpec((1, 1, 1), 4), voxel_ml=1, largest={1, 2}, min_volume={})
    np.testing.assert_array_equal(classes, expected)
