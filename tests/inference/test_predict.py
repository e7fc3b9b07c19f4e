"""TestLoader.predict and score_folder."""

import threading

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from segloader import Case, DataError, TestLoader
from segloader.inference import score_folder
from segloader.inference.predict import writing as files
from tests.inference.scans import (
    assert_same_image,
    measured,
    names,
    oracle,
    plain_spec,
    random_label,
    voxels,
    write_case,
)

WHOLE = plain_spec((7, 10, 13))  # one window for each case


@pytest.fixture
def cases(tmp_path):
    return [write_case(tmp_path, name, random_label(seed=n)) for n, name in enumerate("abc")]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "deep" / "out"


def test_table_has_a_row_for_each_case_and_volumes_alone_without_a_label(cases, out):
    cases[1] = Case("b", cases[1].images)
    scores = TestLoader(cases, plain_spec(classes=4)).predict(lambda x: oracle(x, 4), out)
    assert (scores.index.name, list(scores.index)) == ("id", ["a", "b", "c"])
    assert scores.loc["a", ["dice_1", "hd95_1", "nsd_1"]].tolist() == [1, 0, 1]
    assert scores["dice_3"].isna().all()
    assert list(scores.loc["b"].dropna().index) == [*(f"volume_{n}" for n in "123"), "confidence"]
    millilitres = (random_label(seed=1) == 2).sum() * 0.7 * 1.3 * 2.5 / 1000
    assert scores.loc["b", "volume_2"] == pytest.approx(millilitres)
    assert names(out) == ["a.nii.gz", "b.nii.gz", "c.nii.gz"]
    assert score_folder(cases, 4, out).equals(measured(scores))


def test_ignored_voxels_are_left_out_of_the_scores(tmp_path, out):
    label = random_label()
    label[:3] = 255
    case, spec = (
        write_case(tmp_path, "a", label, image=random_label()),
        plain_spec(ignore_label=255),
    )
    scores = TestLoader([case], spec).predict(oracle, out)
    assert scores.loc["a", ["dice_1", "dice_2"]].tolist() == [1, 1]
    assert score_folder([case], spec, out).equals(measured(scores))


@pytest.mark.parametrize(
    ("mirror", "axes"), [(False, ()), ("x", (2,)), ("zy", (0, 1)), (True, (0, 1, 2))]
)
def test_models_and_mirrors_are_averaged(cases, out, mirror, axes):
    fixed = np.random.default_rng(0).dirichlet([1, 1, 1], (7, 10, 13))
    loader = TestLoader(cases[:1], WHOLE)
    loader.predict([oracle, lambda x: fixed[None]], out, mirror=mirror, probabilities=True)
    for axis in axes:
        fixed = (fixed + np.flip(fixed, axis)) / 2
    written = nibabel.load(out / "probabilities/a.nii.gz").get_fdata().transpose(2, 1, 0, 3)
    np.testing.assert_allclose(written, (fixed + np.eye(3)[random_label()]) / 2, atol=1e-6)
    assert names(out) == ["a.nii.gz", "probabilities"]


def test_keras_model_runs_in_inference_mode_and_its_first_output_counts(cases, out):
    import keras

    image = keras.Input((None, None, None, 1))
    dense = keras.layers.Dense(3)
    logits = dense(keras.layers.Dropout(0.5)(image))
    dense.set_weights([np.array([[0, 2, 4]]), np.array([0, -1, -4])])  # -(x - class)², plus x²
    model = keras.Model(image, [logits, keras.layers.AveragePooling3D(2)(logits)])
    loader = TestLoader(cases[:1], plain_spec((4, 6, 6)))
    loader.predict(model, out, batch_size=5)
    assert_same_image(out / "a.nii.gz", cases[0].label)
    outputs = model.predict(loader.dataset(5, case="a"), verbose=0)
    assert_same_image(loader.stitch("a", outputs), cases[0].label)


def test_a_model_may_reuse_its_output_buffer(cases):
    buffer = np.empty((1, 4, 6, 5, 3), np.float32)

    def model(images):
        buffer[:] = oracle(images)
        return buffer

    scores = TestLoader(cases, plain_spec()).predict(model, None, batch_size=1)
    assert (scores["dice_1"] == 1).all()


@pytest.mark.parametrize(("chosen", "left"), [(True, [0, 0]), ([2], [1, 0]), (False, [1, 2])])
def test_largest_component(tmp_path, chosen, left):
    label = np.zeros((7, 10, 13), np.uint8)
    label[:2, :4], label[:2, 5:], label[5, 5, 5:7] = 1, 2, (1, 2)
    loader = TestLoader([write_case(tmp_path, "a", label)], WHOLE)
    loader.predict(oracle, tmp_path, largest_component=chosen)
    label[5, 5, 5:7] = left
    np.testing.assert_array_equal(voxels(tmp_path / "a.nii.gz"), label)


def test_a_failed_run_keeps_finished_cases_and_can_be_resumed(cases, out):
    calls = []

    def model(images):
        calls.append(images)
        if len(calls) == 3:
            raise KeyError("no more")
        return oracle(images)

    model.version, loader = 1, TestLoader(cases, WHOLE)
    with pytest.raises(KeyError, match="while predicting the case c"):
        loader.predict(model, out)
    assert names(out) == ["a.nii.gz", "b.nii.gz"]
    assert not [t for t in threading.enumerate() if t.name.startswith("segloader-stitch")]
    (out / "b.nii.gz").write_bytes(b"damaged")
    scores = loader.predict(model, out, skip_existing=True)
    assert len(calls) == 5
    assert scores.equals(loader.predict(oracle, None))
    loader.predict(model, out, skip_existing=True, probabilities=True)
    assert len(calls) == 8


def test_the_model_runs_while_the_last_case_is_written(cases, out, monkeypatch):
    second_call, write = threading.Event(), files.write_label

    def slow_write(*args):
        assert second_call.wait(10)
        write(*args)

    def model(images):
        if (images[0, ..., 0] == random_label(seed=1)).all():
            second_call.set()
        return oracle(images)

    monkeypatch.setattr(files, "write_label", slow_write)
    TestLoader(cases, WHOLE).predict(model, out)
    assert len(names(out)) == 3


def test_a_failed_write_is_raised_and_leaves_the_old_file(cases, out, monkeypatch):
    loader = TestLoader(cases[:1], WHOLE)
    loader.predict(oracle, out)

    def fail(image, stream):
        stream.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(nibabel.Nifti1Image, "to_stream", fail)
    with pytest.raises(OSError, match="No space"):
        loader.predict(lambda x: 1 - oracle(x), out)
    assert names(out) == ["a.nii.gz"]
    assert_same_image(out / "a.nii.gz", cases[0].label)


@pytest.mark.parametrize("folder", ["images", "labels", "link", "new/../labels"])
def test_inputs_are_never_overwritten(cases, tmp_path, folder):
    (tmp_path / "link").symlink_to(tmp_path / "labels")
    before = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    with pytest.raises(DataError, match="would overwrite"):
        TestLoader(cases, WHOLE).predict(lambda x: 1 - oracle(x), tmp_path / folder)
    assert {path: path.read_bytes() for path in tmp_path.glob("*/*")} == before


def test_the_voxels_of_a_detached_header_are_never_overwritten(tmp_path):
    case = write_case(tmp_path, "a", random_label(), ending=".mhd")
    header = case.images[0].rename(tmp_path / "images/scan.mhd")
    with pytest.raises(DataError, match=r"would overwrite .*a\.raw"):
        TestLoader([Case("a", header)], WHOLE).predict(oracle, tmp_path / "images")


def test_no_id_leaves_the_folder(cases, tmp_path, out):
    ids = ["../x", "..", str(tmp_path / "y"), "site\\1", "ü 7"]
    renamed = [Case(name, cases[0].images, cases[0].label) for name in ids]
    scores = TestLoader(renamed, WHOLE).predict(oracle, out)
    assert list(scores.index) == ids
    assert (names(tmp_path), names(out.parent)) == (["deep", "images", "labels"], ["out"])
    assert len(names(out)) == 5
    assert "%2E.%2Fx.nii.gz" in names(out)
    assert score_folder(renamed, 3, out).equals(measured(scores))


def test_ids_that_share_a_file_name_are_refused(cases, out):
    loader = TestLoader([Case(name, cases[0].images) for name in ("a/b", "A%2Fb")], WHOLE)
    with pytest.raises(DataError, match="give one file name"):
        loader.predict(oracle, out)


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (
            lambda x: oracle(x)[:, 1:],
            {},
            ValueError,
            r"a: .*\(1, 6, 10, 13, 3\).*\(1, 7, 10, 13, 3\)",
        ),
        (lambda x: oracle(x) * np.nan, {}, ValueError, "a: .*NaN"),
        (lambda x: None, {}, ValueError, "shape"),
        ("model.keras", {}, TypeError, "load_model"),
        ([], {}, TypeError, "callable"),
        (oracle, {"mirror": "w"}, ValueError, "mirror"),
        (oracle, {"largest_component": [3]}, ValueError, "largest_component"),
        (oracle, {"tolerance": -1}, ValueError, "tolerance"),
        (oracle, {"batch_size": 0}, ValueError, "batch_size"),
    ],
)
def test_mistakes_are_explained_and_write_nothing(cases, out, model, options, error, message):
    with pytest.raises(error, match=message):
        TestLoader(cases, WHOLE).predict(model, out, **options)
    assert not list(out.glob("*"))


def test_score_folder_takes_other_formats_and_axis_orders(cases, tmp_path):
    sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(cases[0].label), "SAR"), tmp_path / "a.nrrd")
    assert score_folder(cases[:1], 3, tmp_path).loc["a", "dice_2"] == 1


def test_score_folder_lists_every_bad_prediction(cases, tmp_path):
    sitk.WriteImage(sitk.ReadImage(cases[0].label) * 4, tmp_path / "a.nii.gz")
    sitk.WriteImage(sitk.ReadImage(cases[1].label)[1:], tmp_path / "b.nii.gz")
    message = r"(?s)3 of 3 cases.*holds the value 4.*not on the grid.*c\.nii\.gz does not exist"
    with pytest.raises(DataError, match=message):
        score_folder(cases, 3, tmp_path)


@pytest.mark.parametrize("ending", [".mhd", ".nhdr"])
def test_an_older_header_does_not_hide_whose_voxels_they_are(tmp_path, ending):
    case = write_case(tmp_path, "a", random_label(), ending=ending)
    header = tmp_path / f"images/scan{ending}"
    header.write_bytes(case.images[0].read_bytes())
    loader = TestLoader([Case("a", header)], WHOLE)
    with pytest.raises(DataError, match=r"would overwrite .*a\.raw"):
        loader.predict(lambda x: 1 - oracle(x), tmp_path / "images")
    np.testing.assert_array_equal(voxels(header), random_label())
    for _ in range(2):  # an earlier prediction's voxels may be replaced
        loader.predict(oracle, tmp_path / "out")


@pytest.mark.parametrize("ending", [".mhd", ".nhdr"])
def test_any_id_suits_a_scan_with_a_detached_header(tmp_path, out, ending):
    case = write_case(tmp_path, "a", random_label(), ending=ending)
    ids = ["site/7", "50%", "a%d", " x", "=x", "LIST 1", "LISTER", "LOCAL", "ü 7"]
    renamed = [Case(name, case.images, case.label) for name in ids]
    scores = TestLoader(renamed, WHOLE).predict(oracle, out)
    assert score_folder(renamed, 3, out).equals(measured(scores))
    for each in renamed:
        assert_same_image(files.label_path(each, out), case.label)
    assert f"ü 7{ending}" in names(out)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_may_return_torch_tensors_with_gradients(cases, dtype):
    torch = pytest.importorskip("torch")

    def model(images):
        return torch.tensor(oracle(images), dtype=getattr(torch, dtype), requires_grad=True)

    assert (TestLoader(cases, WHOLE).predict(model, None)["dice_1"] == 1).all()


@pytest.mark.parametrize("folder", ["notes", "notes/out"])
def test_a_file_in_the_folders_place_is_explained(cases, tmp_path, folder):
    (tmp_path / "notes").write_text("kept")
    with pytest.raises(DataError, match="Choose another output folder"):
        TestLoader(cases, WHOLE).predict(oracle, tmp_path / folder)
    assert (tmp_path / "notes").read_text() == "kept"


@pytest.mark.parametrize(("stored", "made"), [(1, 2), (100, 1)])
def test_a_label_that_was_cropped_and_renumbered_is_not_scored_as_stored(tmp_path, stored, made):
    def renumber(image, label):
        return image[1:], (label // stored * made)[1:]

    mask = random_label(classes=2)
    case = write_case(tmp_path, "a", mask * stored, image=mask * made)
    with pytest.raises(DataError, match="renumber it with label_map"):
        TestLoader([case], WHOLE, preprocess=renumber).predict(oracle, None)


def test_a_label_that_was_cropped_and_had_its_classes_exchanged_is_not_scored(tmp_path):
    def exchange(image, label):
        return image[1:], (label * 2 % 3)[1:]

    loader = TestLoader([write_case(tmp_path, "a", random_label())], WHOLE, preprocess=exchange)
    with pytest.raises(DataError, match="renumber it with label_map"):
        loader.predict(oracle, None)
