"""What `from_cases` takes from a dataset.json and from the scans' geometry."""

import json

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

import segloader as sl
from segloader import augment, normalize
from tests.scans import raw_spec, train_loader, write_case

pytestmark = pytest.mark.usefixtures("no_unexpected_warnings")
REGIONS = {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}
SAGITTAL = [[0, 1, 0], [0, 0, 1], [1, 0, 0]]
CORONAL = [[0, 1, 0], [1, 0, 0], [0, 0, 1]]


def propose(cases, **given):
    return sl.PatchSpec.from_cases(cases, verbose=False, **given)


@pytest.fixture
def data_set(tmp_path):
    def make(labels, channel="T2"):
        rng = np.random.default_rng(0)
        for name, ends in (("imagesTr/a_0000", (-1000, 200)), ("labelsTr/a", (0, 4))):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            voxels = rng.integers(*ends, (8, 8, 8), np.int16)
            sitk.WriteImage(sitk.GetImageFromArray(voxels), tmp_path / f"{name}.nii.gz")
        described = {"channel_names": {"0": channel}, "labels": labels, "file_ending": ".nii.gz"}
        (tmp_path / "dataset.json").write_text(
            json.dumps({**described, "regions_class_order": [1, 2]})
        )
        return tmp_path

    return make


def test_a_dataset_json_gives_its_ignore_label_regions_and_ct(data_set):
    spec = propose(sl.read_cases(data_set(REGIONS, "CT")))
    assert (spec.num_classes, spec.ignore_label, spec.regions) == (3, 3, ((1, 2), (2,)))
    assert isinstance(spec.normalize, normalize.CT) and spec.channel_names == ("CT",)
    plain = propose(data_set({"background": 0, "liver": 1, "tumour": 2, "ignore": 3}))
    assert (plain.class_names, plain.regions) == (("background", "liver", "tumour"), None)
    assert plain.normalize == normalize.ZScore()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"labels": "sparse"}, (3, 3, None)),
        ({"regions": None}, (3, 3, None)),
        ({"num_classes": 3}, (3, 3, None)),
        ({"num_classes": 4}, (4, None, None)),
        ({"label_map": {3: 0}}, (3, None, None)),
        ({"label_map": {2: 1, 1: 1}}, (2, 3, None)),
        ({"ignore_label": None, "regions": [(3,)]}, (4, None, ((3,),))),
    ],
)
def test_the_callers_arguments_come_first(data_set, given, expected):
    spec = propose(data_set(REGIONS), **given)
    assert (spec.num_classes, spec.ignore_label, spec.regions) == expected


@pytest.mark.parametrize(
    ("low", "padding", "is_ct"), [(-1000, -8192, True), (-100, -32768, True), (-4096, -4096, False)]
)
def test_a_padded_ct_is_told_from_signed_mr(tmp_path, low, padding, is_ct):
    image = np.random.default_rng(0).integers(low, -low // 2, (8, 20, 20), np.int16)
    image[:, :3], image[:, -2:] = padding, -2048
    spec = propose([write_case(tmp_path, "a", image, (image > 0).astype(np.uint8))])
    assert isinstance(spec.normalize, normalize.CT) == is_ct


@pytest.mark.parametrize(("direction", "sideways"), [(SAGITTAL, 0), (CORONAL, 2), (np.eye(3), 2)])
def test_z_crosses_the_slices_and_a_swap_follows_left_and_right(tmp_path, direction, sideways):
    points = np.tensordot(
        direction, np.indices((4, 24, 24)) - np.reshape([1.5, 11.5, 11.5], (3, 1, 1, 1)), 1
    )
    label = 1 + (points[2] > 0).astype(np.uint8)
    case = write_case(tmp_path, "a", points.sum(0), label, (4.4, 0.6, 0.6), direction)
    spec = propose([case], labels="sparse")
    assert (spec.shape, spec.spacing) == ((4, 24, 24), (4.4, 0.6, 0.6))
    assert propose([case], ndim=2).spacing == (0.6, 0.6)
    assert propose([case], shape=(8, 8, 8)).orientation == "LPS"
    plain = train_loader(case, spec)[0][1]
    assert np.ptp(plain, axis=sideways).all()
    for axes in ("zyx", "x"):
        loader = train_loader(case, spec, [augment.OneOf([augment.Flip(axes=axes, swap=[(1, 2)])])])
        assert all(np.array_equal(label, plain) for _, label in loader)
        assert len({image.tobytes() for image, _ in loader}) > 1


def test_photographs_are_not_rescaled_by_their_print_size(tmp_path):
    pixels, cases = np.arange(80, dtype=np.uint8).reshape(8, 10), []
    Image.fromarray(pixels % 2).save(tmp_path / "mask.png")
    for number, dots in enumerate((72, 300, 72)):
        Image.fromarray(pixels).save(path := tmp_path / f"{number}.jpg", dpi=(dots, dots))
        cases.append(sl.Case(str(number), path, tmp_path / "mask.png"))
    with pytest.warns(sl.DataWarning, match=r"1.jpg claims 300 dots per inch"):
        assert propose(cases).spacing is None
        with pytest.raises(sl.DataError, match=r"1.jpg claims 300 dots per inch"):
            propose(cases, spacing=(1, 1), normalize=normalize.Quantiles())


@pytest.mark.parametrize("engine", ["numba", "sitk", "torch"])
@pytest.mark.parametrize("value", [0, -7, 1e9])
def test_a_constant_channel_takes_the_first_landmark(tmp_path, engine, value):
    case = write_case(
        tmp_path, "a", np.full((4, 4, 4), value, np.float32), np.ones((4, 4, 4), np.uint8)
    )
    match = normalize.HistogramMatch(levels=(0.1, 0.9), landmarks=(0.25, 1))
    with pytest.warns(sl.DataWarning, match="constant"):
        loader = train_loader(case, raw_spec((4, 4, 4), normalize=match), engine=engine)
    assert (loader[0][0] == 0.25).all()


def test_names_and_colours_are_saved(tmp_path):
    label_map = {"Lung_L": 1, (255, 0, 0): 2, 255: 1}
    spec = sl.PatchSpec(
        (8, 8), 3, class_names=["air", "lung", "Äpfel"], channel_names=["t1"], label_map=label_map
    )
    spec.save(tmp_path / "spec.json")
    assert json.loads((tmp_path / "spec.json").read_text())["version"] == 3
    assert sl.PatchSpec.load(tmp_path / "spec.json") == spec


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_names": ("a", "b")}, "needs 3 names"),
        ({"class_names": ("a", "b c", "B_C")}, "must differ"),
        ({"channel_names": "t1"}, "list or tuple"),
        ({"channel_names": [""]}, "must be names"),
        ({"label_map": {"255": 1}}, "whole number"),
        ({"label_map": {(256, 0, 0): 1}}, "up to 255"),
        ({"label_map": {"b": 2}, "class_names": ("a", "B", "c")}, "already has class 1"),
    ],
)
def test_bad_names_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        sl.PatchSpec((8, 8), 3, **options)
