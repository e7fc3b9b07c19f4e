"""Segmenter.predict, with a function for a network: the class is the first channel's value."""

import gc
import os
import weakref

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk

import segloader as sl
from segloader import DataError, DataWarning, Segmenter
from segloader.workflow.new_scans.predicting import ScanPredictor

pytestmark = pytest.mark.usefixtures("no_unexpected_warnings")

TRUTH = np.zeros((6, 9, 10), np.uint8)
TRUTH[1:4, 1:5, 1:5], TRUTH[4:, 6:, 6:], TRUTH[0, 8, 9] = 1, 2, 1
OTHER = 2 - TRUTH


def first_channel(batch):
    return -np.abs(batch[..., :1] - np.arange(3, dtype=np.float32))


def segmenter(*names, spec=None, **options):
    own = {"channel_names": names} if names else {"normalize": [None]}
    spec = sl.PatchSpec((4, 8, 8), 3, **{"normalize": None, **own, **(spec or {})})
    return Segmenter(first_channel, spec, **options)


def image(array, spacing=(1, 1, 2)):
    made = sitk.GetImageFromArray(array)
    made.SetSpacing(spacing)
    made.SetOrigin((3, -4, 5))
    return made


def write(folder, files, **options):
    for name, array in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        sitk.WriteImage(image(array, **options), folder / name)
    return [folder / name for name in files]


def written(folder):
    """For each prediction, whether it is right."""
    return {
        path.name.partition(".")[0]: np.array_equal(
            sitk.GetArrayFromImage(sitk.ReadImage(path)), TRUTH
        )
        for path in folder.glob("[!.]*")
        if path.suffix != ".csv"
    }


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SEGLOADER_CACHE", str(tmp_path / "cache"))
    yield
    assert not (tmp_path / "cache").exists()


@pytest.fixture
def scans(tmp_path):
    return tmp_path / "scans"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize(
    ("names", "first", "second", "case"),
    [
        (("t2", "t1"), "p1_t2.mha", "p1_t1.mha", "p1"),
        (("Venous", "arterial"), "p1_venous.mha", "p1_Arterial.mha", "p1"),
        (("t1post", "t1"), "p1_T1_post.mha", "p1_t1.mha", "p1"),
        (("venous", "phase2"), "p1/venous.mha", "p1/phase2.mha", "p1"),
        (("t2", "t1"), "brain_0000.mha", "brain_0001.mha", "brain"),
    ],
)
@pytest.mark.parametrize("as_files", [False, True])
def test_channels_go_by_name(scans, out, names, first, second, case, as_files):
    files = write(scans, {second: OTHER, first: TRUTH})
    table = segmenter(*names).predict(files if as_files else scans, out)
    assert written(out) == {case: True} and list(table.index) == [case]
    assert list(pd.read_csv(out / "scores.csv")["id"]) == [case]


def test_given_files_are_one_scan_by_any_word_of_their_names_or_else_in_order(scans, out):
    model = segmenter("t2", "t1")
    model.predict(write(scans, {"p1_T1_reg.mha": OTHER, "p1_T2_reg.mha": TRUTH}), out)
    model.predict(write(scans, {"t1/p2.mha": OTHER, "t2/p2.mha": TRUTH}), out)
    model.predict(write(scans, {"b.mha": TRUTH, "a.mha": OTHER}), out)
    with_prior = write(scans, {"p3_mask.mha": TRUTH, "p3_t1.mha": OTHER})
    assert written(out) == {"p1": True, "p2": True, "b": True}
    segmenter("mask", "t1").predict(with_prior[::-1], out, overwrite=True)
    assert written(out) == {"p3": True}


@pytest.mark.parametrize("given_as", ["folder", "files", "list"])
@pytest.mark.parametrize(
    ("names", "found"),
    [
        (("t1", "t2"), ("t2", "flair")),
        (("t1", "t2"), ("dwi", "adc")),
        (("t1", "t2"), ("t1", "venous")),
        (("ct",), ("pet",)),
    ],
)
def test_no_channel_is_taken_against_its_name(scans, out, given_as, names, found):
    files = write(scans, {f"p1_{name}.mha": TRUTH for name in found})
    listed = pd.DataFrame([{f"image_{n}": path for n, path in zip(found, files, strict=True)}])
    with pytest.raises(DataError, match="comes without the channel"):
        segmenter(*names).predict({"folder": scans, "files": files, "list": listed}[given_as], out)
    assert not written(out)


def test_given_files_of_several_patients_are_never_one_scan(scans, out):
    both = np.stack([TRUTH, OTHER], -1)
    segmenter("t2", "t1").predict(write(scans, {"a.mha": both, "b.mha": both}), out)
    segmenter().predict(write(scans, {"p1/ct.mha": TRUTH, "p2/ct.mha": TRUTH}), scans / "ct")
    for names in (["c_t1.mha", "d_t1.mha"], ["c_t1.mha", "d_t2.mha"]):
        with pytest.raises(DataError, match="2 of 2 cases could not"):
            segmenter("t2", "t1").predict(write(scans, dict.fromkeys(names, TRUTH)), out)
    assert written(out) == {"a": True, "b": True}
    assert written(scans / "ct") == {"p1": True, "p2": True}


def test_numbered_files_take_their_names_from_dataset_json(scans, out):
    write(scans, {"imagesTs/a_0000.mha": OTHER, "imagesTs/a_0001.mha": TRUTH})
    (scans / "dataset.json").write_text('{"channel_names": {"0": "T1", "1": "T2"}}')
    segmenter("t2", "t1").predict(scans / "imagesTs", out)
    assert written(out) == {"a": True}


def test_the_trainings_columns_name_the_channels_of_a_spec_without_names(scans, out):
    t2, t1 = write(scans, {"a_t2.mha": TRUTH, "a_t1.mha": OTHER})
    spec = sl.PatchSpec((4, 8, 8), 3, normalize=None)
    cases = pd.DataFrame({"image_t2": [t2], "image_t1": [t1]})
    trained_on = sl.TestLoader(cases, spec, cache=False)
    Segmenter(first_channel, spec, trained_on=trained_on).predict(scans, out)
    assert written(out) == {"a": True}
    segmenter(spec={"normalize": [None, None]}).predict(scans, out, images=["t2", "t1"])
    assert written(out) == {"a": True}


@pytest.mark.parametrize(("first", "second"), [("t2", "t1"), ("0000", "0001")])
def test_a_scan_that_lacks_a_channel_is_skipped_or_gets_zeros(scans, out, first, second):
    names = [f"p1_{first}", f"p1_{second}", f"p2_{first}", f"p3_{second}"]
    write(scans, {f"{name}.mha": TRUTH for name in names})
    with pytest.raises(DataError, match=f"p2_{first}.mha comes without the channel {second}"):
        segmenter("t2", "t1").predict(scans, out)
    assert written(out) == {"p1": True}
    table = segmenter("t2", "t1", missing_channels="zero").predict(scans, out)
    assert written(out) == {"p1": True, "p2": True, "p3": False}
    assert table.loc["p3"].sum() == 0


def test_further_channels_are_left_out_by_name_alone(scans, out):
    write(scans, {"a_flair.mha": OTHER, "a_t1.mha": TRUTH})
    with pytest.warns(DataWarning, match="leaves out flair"):
        segmenter("t1").predict(scans, out)
    assert written(out) == {"a": True}
    with pytest.raises(DataError, match=r"has 2 channels, but the model takes 1 channel\. Choose"):
        segmenter().predict(scans, out / "2")
    with pytest.raises(DataError, match=r"has 1 channel, but the model takes 2 channels \(t2, t1"):
        segmenter("t2", "t1").predict(write(scans, {"b.mha": TRUTH}), out / "3")


def test_bad_scans_and_labels_stop_no_other(scans, out):
    write(scans, {f"p{n}.mha": TRUTH for n in range(1, 7)})
    labels = {"p1_seg": TRUTH, "p2_seg": TRUTH, "p3_seg": TRUTH * 9, "p5_seg": TRUTH}
    labels |= {"p5_mask": TRUTH, "p6_seg": TRUTH[1:], "p7_seg": TRUTH}
    write(scans, {f"{name}.mha": label for name, label in labels.items()})
    (scans / "p2.mha").write_bytes((scans / "p2.mha").read_bytes()[:-100])
    with pytest.warns(DataWarning) as said, pytest.raises(DataError, match="1 of 6") as caught:
        segmenter().predict(scans, out)
    assert [(name, "p2.mha" in text) for name, text in caught.value.findings] == [("p2", True)]
    assert written(out) == dict.fromkeys(["p1", "p3", "p4", "p5", "p6"], True)
    warnings = "\n".join(str(one.message) for one in said)
    for part in ("p3  is predicted, but not", "p5 is not scored", "p6  is predicted", "p7_seg"):
        assert part in warnings
    table = pd.read_csv(out / "scores.csv", index_col="id")
    pd.testing.assert_frame_equal(table, caught.value.scores)
    assert table["dice_1"].dropna().to_dict() == {"p1": 1.0}
    assert table["volume_2"].tolist() == pytest.approx([(TRUTH == 2).sum() * 2 / 1000] * 5)


def test_a_scan_on_which_the_model_fails_is_skipped(scans, out):
    write(scans, {"a.mha": TRUTH + 50, "b.mha": TRUTH})
    spec = segmenter().spec
    model = Segmenter(lambda x: np.where(x > 9, np.nan, first_channel(x)), spec)
    with pytest.raises(DataError, match=r"a\.mha gets no usable scores"):
        model.predict(scans, out)
    assert written(out) == {"b": True}


def test_shards_share_a_list_and_a_table(scans, out):
    write(scans, {"a.mha": TRUTH})
    rows = "".join(f"{name},a.mha,a.mha\n" for name in ("01", "02", "03"))
    (scans / "list.csv").write_text(f"id,image,label\n{rows}")
    tables = [segmenter().predict(scans / "list.csv", out, shard=(n, 2)) for n in (0, 1)]
    assert [list(table.index) for table in tables] == [["01", "03"], ["02"]]
    assert list(pd.read_csv(out / "scores.csv", dtype=str)["id"]) == ["01", "02", "03"]
    assert segmenter().predict(scans / "list.csv", out, shard=(4, 5)).empty


def test_no_input_is_overwritten(scans, out):
    a, b = write(scans, {"a.mha": TRUTH, "b.mha": OTHER})
    (scans / "scores.csv").write_text("id,image,label\nc,a.mha,a.mha\n")
    before = {path: path.read_bytes() for path in scans.iterdir()}
    for given, folder, message in [
        (a, scans, "would overwrite"),
        ([sl.Case("b", a), sl.Case("c", b)], scans, "of b would overwrite"),
        (scans / "scores.csv", scans, "scores would overwrite"),
        (scans, scans / "out", "would be taken for scans"),
    ]:
        with pytest.raises(DataError, match=message):
            segmenter().predict(given, folder)
    assert {path: path.read_bytes() for path in scans.iterdir()} == before


def test_only_one_scan_is_held_at_a_time(scans, out, monkeypatch):
    write(scans, {f"p{n}.mha": TRUTH for n in range(3)})
    make, stores, alive = ScanPredictor._prediction, [], []

    def watched(runner, case):
        alive.append(sum(store() is not None for store in stores))
        loader = make(runner, case)
        stores.append(weakref.ref(loader.store))
        return loader

    monkeypatch.setattr(ScanPredictor, "_prediction", watched)
    gc.disable()  # which may not run for many scans
    try:
        segmenter().predict(scans, out)
    finally:
        gc.enable()
    assert alive == [0, 0, 0]


@pytest.mark.parametrize("options", [{"largest_component": True}, {"min_volume": {1: 0.003}}, {}])
def test_an_image_gets_what_its_file_does_and_nothing_is_written(tmp_path, scans, out, options):
    spec = {"label_map": {7: 1, 9: 2}, "orientation": "RAS"}
    model = segmenter("t2", "t1", spec=spec, mirror="x", **options)
    t2, t1 = image(TRUTH), image(OTHER.astype(np.int16))
    results = [model.predict(given) for given in ([t2, t1], {"T1": t1, "t2": t2})]
    assert not os.listdir(tmp_path)
    model.predict(write(scans, {"a_t2.mha": TRUTH, "a_t1.mha": OTHER}), out)
    wanted = np.array([0, 7, 9])[TRUTH]
    wanted[0, 8, 9] = 0 if options else 7
    for result in (*results, sitk.ReadImage(out / "a.mha")):
        assert np.array_equal(sitk.GetArrayFromImage(result), wanted)
        assert (result.GetSpacing(), result.GetOrigin()) == (t2.GetSpacing(), t2.GetOrigin())
    with pytest.raises(DataError, match="The image has 1 channel, but the model takes 2"):
        model.predict(t2)


def test_a_reader_and_a_preprocess_function_are_used(scans, out):
    scans.mkdir()
    (scans / "a.h5").write_bytes(b"its own format")
    model = segmenter(reader=lambda path: image(OTHER), preprocess=lambda scan: 2 - scan)
    model.predict(scans, out)
    assert written(out) == {"a": True}
    assert np.array_equal(sitk.GetArrayFromImage(model.predict(image(OTHER))), TRUTH)


def ct(seed, padding=-1000):
    rng = np.random.default_rng(seed)
    voxels = np.where(TRUTH == 1, rng.normal(60, 90, TRUTH.shape), -1000)
    voxels[4:] = rng.normal(20, 90, voxels[4:].shape)
    voxels[:, :, 0] = padding
    return voxels.astype(np.float32)


def normal(mean, std):
    return np.random.default_rng(0).normal(mean, std, TRUTH.shape)


def mr(seed):
    return np.random.default_rng(seed).gamma(2, 80, TRUTH.shape).astype(np.float32)


@pytest.mark.parametrize(
    ("kind", "normaliser", "scan", "message"),
    [
        (ct, sl.normalize.Window(-200, 300), image(ct(5, padding=-3024), (1.5, 1.5, 1.2)), None),
        (ct, sl.normalize.Window(-200, 300), image(mr(5)), "no values below 0"),
        (ct, sl.normalize.Window(-200, 300), image(ct(5) + 1024), "rescale"),
        (ct, sl.normalize.Window(-200, 300), image(ct(5, -3024) + 1024), "90th percentile"),
        (ct, sl.normalize.Window(-200, 300), image(ct(5) / 1000), "spread over"),
        (ct, sl.normalize.ZScore(), image(mr(5)), "no values below 0"),
        (ct, sl.normalize.ZScore(), image(mr(5) / 4), "no values below 0"),
        (ct, sl.normalize.ZScore(), image(mr(5) - 20), "no values below 0"),
        (mr, sl.normalize.ZScore(), image(mr(5) * 1e4), None),
        (mr, sl.normalize.ZScore(), image((mr(5) - 160) / 110), None),
        (mr, sl.normalize.ZScore(), image(ct(5)), "as a CT does"),
        (mr, None, image(mr(5) * 256), "spread over"),
        (mr, None, image(mr(5), (1, 1, 7)), "perhaps spacing of 7 mm along z"),
        (ct, sl.normalize.Window(-200, 300), image(normal(-1000, 2)), "perhaps spread over"),
        (mr, None, image(mr(5) + normal(0, 60)), None),
        (ct, sl.normalize.Window(-200, 300), image(normal(70, 10)), "perhaps no values below 0"),
        (ct, sl.normalize.Window(-200, 300), image(normal(-760, 80)), "perhaps 90th percentile"),
        (
            lambda n: mr(n) * TRUTH,
            sl.normalize.ZScore(nonzero=True),
            image(mr(5)),
            "perhaps mask it",
        ),
    ],
)
def test_only_a_scan_far_from_the_training_gives_a_warning(scans, kind, normaliser, scan, message):
    files = write(scans, {f"{n}.mha": kind(n) for n in range(3)})
    spec = sl.PatchSpec(TRUTH.shape, 3, normalize=normaliser)
    trained_on = sl.TestLoader([sl.Case(path.stem, path) for path in files], spec, cache=False)
    model = Segmenter(first_channel, spec, trained_on=trained_on)
    if message is None:
        assert model.predict(scan).GetSize() == scan.GetSize()
    elif message.startswith("perhaps"):  # a cut field of view can look like that
        with pytest.warns(DataWarning, match=f"^The image .*{message[8:]}"):
            model.predict(scan)
    else:
        with pytest.raises(DataError, match=f"^The image .*{message}"):
            model.predict(scan)
        assert model.predict(scan, allow_unusual=True).GetSize() == scan.GetSize()


def test_real_scans_of_the_trainings_kind_get_no_warning(shared, out):
    folder, spec = shared / "data" / "hippocampus", sl.PatchSpec((48, 64, 48), 3)
    cases = [sl.Case(case.id, case.images) for case in sl.read_cases(folder / "test.csv")]
    model = Segmenter(first_channel, spec, trained_on=sl.TestLoader(cases[:3], spec, cache=False))
    assert len(model.predict(cases[3:], out, format="seg.nrrd")) == 17


@pytest.mark.parametrize("format", ["dicom-seg", "rtstruct", "seg.nrrd"])
def test_a_series_gets_each_format_with_its_names(shared, out, format):
    series = shared / "data" / "hospital" / "seg" / "series"
    names = ("background", "bright", "brighter")
    model = segmenter(spec={"class_names": names, "normalize": [sl.normalize.ZScore()]})
    wanted = sitk.GetArrayFromImage(model.predict(sl.io.read_image(series)))
    model.predict(sorted(series.iterdir()), out, format=format)
    (file,) = out.glob("series*")
    assert file.name.startswith("series.") and b"brighter" in file.read_bytes()
    swapped = {"class_names": ("background", "brighter", "bright")}
    given = [sl.Case("again", series, file)] if format == "seg.nrrd" else [series, file]
    (_, row), *_ = segmenter(spec=swapped).predict(given, out / "again").iterrows()
    ratio = row["label_volume_2"] / row["label_volume_1"]
    assert ratio == pytest.approx((wanted == 1).sum() / (wanted == 2).sum())
    with pytest.warns(DataWarning) as said:
        model.predict(min(series.iterdir()), out)
    assert "is one of 3 DICOM slices" in str(said[0].message)
