"""A prediction lies exactly on its scan."""

import itertools

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from segloader import Case, DataError, DataWarning, TestLoader, read_cases
from segloader.inference import score_folder
from segloader.io import read_image
from tests.inference.scans import (
    OBLIQUE,
    assert_same_image,
    measured,
    oracle,
    plain_spec,
    random_label,
    voxels,
    write_case,
)

TURNS = [
    np.eye(3)[:, order] * signs
    for order in itertools.permutations(range(3))
    for signs in itertools.product((1, -1), repeat=3)
]


@pytest.fixture(scope="module")
def turned_cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("turned")
    return [
        write_case(folder, f"{kind}{n}", random_label(seed=n), direction=tilt @ turn)
        for kind, tilt in (("straight", np.eye(3)), ("oblique", OBLIQUE))
        for n, turn in enumerate(TURNS)
    ]


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        (plain_spec((4, 6, 8)), {}),
        (plain_spec((8, 9), orientation="RAS"), {"overlap": 0}),
        (plain_spec(), {"pad_to_multiple": 4}),
    ],
    ids=["3D", "2D", "whole"],
)
def test_label_comes_back_for_all_48_axis_orders(turned_cases, tmp_path, spec, options):
    loader = TestLoader(turned_cases, spec, **options)
    scores = loader.predict(oracle, tmp_path, batch_size=7, tolerance=None)
    assert scores[["dice_1", "dice_2"]].to_numpy().tolist() == [[1, 1]] * 96
    for case in turned_cases:
        path = tmp_path / f"{case.id}.nii.gz"
        assert_same_image(path, case.label)
        np.testing.assert_array_equal(
            nibabel.load(path).affine, nibabel.load(case.images[0]).affine
        )


@pytest.mark.parametrize("engine", ["numba", "sitk", "torch"])
def test_resampled_scores_equal_simpleitk_there_and_back(tmp_path, engine):
    if engine == "torch":
        pytest.importorskip("torch")
    image = np.random.default_rng(0).random((7, 10, 13), np.float32)
    label = random_label(classes=2)
    case = write_case(tmp_path, "a", label, image=image, direction=OBLIQUE @ TURNS[29])
    loader = TestLoader([case], plain_spec(classes=2, spacing=(1.6, 1.6, 1.6)), engine=engine)
    outputs = (np.concatenate([1 - x, x], -1) for x in loader.dataset(3, case="a"))
    ours = loader.stitch("a", outputs, probabilities=True)

    scan = sitk.ReadImage(case.images[0])
    size = np.round(np.multiply(scan.GetSize(), scan.GetSpacing()) / 1.6)
    ratio = scan.GetSize() / size
    coarse = sitk.Image(size.astype(int).tolist(), sitk.sitkFloat32)
    coarse.SetSpacing((ratio * scan.GetSpacing()).tolist())
    coarse.SetDirection(scan.GetDirection())
    coarse.SetOrigin(scan.TransformContinuousIndexToPhysicalPoint(((ratio - 1) / 2).tolist()))
    expected = sitk.Resample(sitk.Resample(scan, coarse), scan)
    np.testing.assert_allclose(voxels(ours)[..., 1], voxels(expected), atol=1e-4)
    np.testing.assert_allclose(ours.GetOrigin(), scan.GetOrigin(), atol=1e-5)


@pytest.mark.parametrize(
    ("ending", "shape"),
    [(e, (5, 8, 9)) for e in (".nii", ".mha", ".mhd", ".nrrd", ".nhdr", ".tif")]
    + [(e, (8, 9)) for e in (".nii.gz", ".mha", ".nrrd", ".png", ".tif")]
    + [(".nii.gz", (1, 8, 9))],
)
def test_prediction_has_its_scans_format(tmp_path, ending, shape):
    placed = ending not in (".png", ".tif")
    direction = (OBLIQUE if len(shape) == 3 else [[0, -1], [1, 0]]) if placed else None
    case = write_case(tmp_path, "a.b", random_label(shape), ending=ending, direction=direction)
    scores = TestLoader([case], plain_spec((6, 6))).predict(oracle, tmp_path / "out")
    assert_same_image(tmp_path / "out" / f"a.b{ending}", case.label)
    assert score_folder([case], 3, tmp_path / "out").equals(measured(scores))


def test_jpeg_gives_png_with_the_label_files_values(tmp_path):
    mask = np.kron(random_label((3, 4), classes=2), np.ones((8, 8), np.uint8)) * 255
    case = write_case(tmp_path, "a", mask, ending=".jpg")
    loader = TestLoader([case], plain_spec((16, 16), 2, label_map={255: 1}))
    assert loader.predict(lambda x: x / 255, tmp_path / "out").loc["a", "dice_1"] == 1
    assert_same_image(tmp_path / "out/a.png", case.label)


def test_dicom_gives_nifti_on_the_series_grid(shared, tmp_path):
    (case,) = read_cases(shared / "data/clinical/totalsegmentator/ct_dicom.csv")
    loader = TestLoader([Case("ct", case.images)], plain_spec((256, 256), 2), overlap=0)
    loader.predict(lambda x: x > 200, tmp_path)
    assert_same_image(tmp_path / "ct.nii.gz", read_image(case.images[0]) > 200)


@pytest.mark.parametrize("kind", ["sheared", "no codes", "microns", "NIfTI-2", "big-endian"])
@pytest.mark.filterwarnings("ignore", category=DataWarning)
def test_nibabel_reads_the_scans_affine_whatever_its_header(tmp_path, kind):
    affine = np.diag([0.7, -1.3, 2.5, 1])
    affine[1, 2], affine[:3, 3] = (0.9 if kind == "sheared" else 0), (4, 5, 6)
    header = nibabel.Nifti1Header(endianness=">") if kind == "big-endian" else None
    make = nibabel.Nifti2Image if kind == "NIfTI-2" else nibabel.Nifti1Image
    scan = make(random_label(), None if kind == "no codes" else affine, header)
    scan.header.set_xyzt_units("micron" if kind == "microns" else "mm")
    scan.to_filename(tmp_path / "scan.nii.gz")
    loader = TestLoader([Case("a", tmp_path / "scan.nii.gz")], plain_spec())
    loader.predict(oracle, tmp_path, probabilities=True)
    scan = nibabel.load(tmp_path / "scan.nii.gz")
    for name, expected in (("a", random_label()), ("probabilities/a", np.eye(3)[random_label()])):
        written = nibabel.load(tmp_path / f"{name}.nii.gz")
        np.testing.assert_array_equal(written.affine, scan.affine)
        np.testing.assert_allclose(written.get_fdata(), expected, atol=1e-6)
        assert written.header.get_xyzt_units()[0] == scan.header.get_xyzt_units()[0]


def crop(image):
    return image[2:-3, 1:, :-2]


def test_what_preprocess_cropped_is_background_and_counts_as_missed(tmp_path):
    label = random_label()
    case = write_case(tmp_path, "a", label, direction=OBLIQUE @ TURNS[13])
    scores = TestLoader([case], plain_spec(), preprocess=crop).predict(oracle, tmp_path)
    expected = np.zeros_like(label)
    expected[:-2, 1:, 2:-3] = label[:-2, 1:, 2:-3]
    np.testing.assert_array_equal(voxels(tmp_path / "a.nii.gz"), expected)
    found, true = (expected == 1).sum(), (label == 1).sum()
    assert scores.loc["a", "dice_1"] == pytest.approx(2 * found / (found + true))


def straighten(image):
    centre = image.TransformContinuousIndexToPhysicalPoint([(n - 1) / 2 for n in image.GetSize()])
    target = sitk.Image([60] * 3, image.GetPixelID())
    target.SetSpacing([0.4] * 3)
    target.SetOrigin([c - 12 for c in centre])
    return sitk.Resample(image, target, interpolator=sitk.sitkNearestNeighbor)


def test_label_comes_back_from_a_preprocess_that_turns_the_grid(tmp_path):
    case = write_case(tmp_path, "a", random_label((6, 7, 8)), direction=OBLIQUE, spacing=(2, 2, 2))
    TestLoader([case], plain_spec((24, 24, 24)), preprocess=straighten).predict(oracle, tmp_path)
    assert_same_image(tmp_path / "a.nii.gz", case.label)


@pytest.mark.filterwarnings("ignore", category=DataWarning)
@pytest.mark.parametrize(
    ("shape", "spacing"), [((7, 10, 13), 1e3), ((7, 10, 13), 1e9), ((9, 9), 1e3)]
)
def test_a_spacing_in_the_wrong_unit_is_refused_by_name(tmp_path, shape, spacing):
    case = write_case(tmp_path, "a", random_label(shape), spacing=[spacing] * len(shape))
    spec = plain_spec((4,) * len(shape), spacing=(1,) * len(shape))
    with pytest.raises(DataError, match=r"a\.nii\.gz has a spacing of .* millimetres"):
        TestLoader([case], spec)


def test_a_scan_that_the_spec_would_make_enormous_is_refused(tmp_path):
    case = write_case(tmp_path, "a", random_label((12, 12, 12)), spacing=[45] * 3)
    with pytest.raises(DataError, match="limit of 67,108,864"):
        TestLoader([case], plain_spec(spacing=(1, 1, 1)))
