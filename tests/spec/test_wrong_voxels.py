"""Scans that could be misread: undefined voxels, other units, kinds and patients, and old specs."""

import json
from dataclasses import replace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pydicom import Dataset
from pydicom.uid import CTImageStorage, generate_uid

import segloader as sl
from segloader import normalize
from tests.scans import noise_case, raw_spec, train_loader, write_case

pytestmark = pytest.mark.usefixtures("no_unexpected_warnings")
SHAPE = (4, 12, 12)
ORGAN = np.pad(np.ones((2, 4, 4), np.uint8), [(1, 1), (4, 4), (4, 4)])
NOISE = np.random.default_rng(0).normal(0, 10, SHAPE).astype(np.float32)


def propose(cases, **given):
    return sl.PatchSpec.from_cases(cases, verbose=False, **given)


def whole_image(cases, normaliser, **options):
    spec = raw_spec(SHAPE, normalize=normaliser)
    return sl.ValidationLoader(cases, spec, samples_per_volume=1, **options)[0][0]


@pytest.mark.parametrize(
    ("normaliser", "offset", "background"),
    [
        (normalize.Window(-200, 200), 100, -1000),
        (normalize.CT(low=-90, high=150, mean=40, std=30), 100, -1000),
        (normalize.ZScore(nonzero=True), 0, 0),
        (normalize.ZScore(nonzero=True), 100, 0),
        (normalize.ZScore(), 100, 0),
        (normalize.Quantiles(), -1000, None),
        (None, -1000, None),
    ],
)
def test_undefined_voxels_are_background(tmp_path, normaliser, offset, background):
    image, cases = NOISE + offset, []
    for name, value in (
        ("nan", np.nan),
        ("a", image[:, 3:].min() if background is None else background),
    ):
        image[:, :3] = value
        cases.append(write_case(tmp_path, name, image, ORGAN))
    with pytest.warns(sl.DataWarning, match="NaN becomes background"):
        found = whole_image(cases[:1], normaliser)
    np.testing.assert_allclose(found, whole_image(cases[1:], normaliser), atol=1e-6)


def test_a_resampled_channel_is_background_beyond_its_file(tmp_path):
    case = write_case(tmp_path, "a", NOISE, ORGAN)
    slab = write_case(tmp_path, "b", NOISE[:2] + 40, ORGAN[:2]).images[0]
    case = replace(case, images=(*case.images, slab))
    image = whole_image([case], [None, normalize.Window(-200, 200)], resample=True)[..., 1]
    assert image[:2].min() > 0.4 and not image[2:].any()


def test_a_volume_in_centimetres_is_told_from_a_fine_scan(tmp_path):
    def case(name, side, step):
        image = np.random.default_rng(side).random((side,) * 3, np.float32)
        return write_case(tmp_path, name, image, (image > 0.5).astype(np.uint8), (step,) * 3)

    usual = [case("a", 8, 1), case("b", 8, 1.2)]
    assert train_loader([*usual, case("fine", 64, 0.1)], raw_spec((4, 4, 4)))
    with pytest.raises(sl.DataError, match=r"1 of 3 .*\n.*odd_0.mha .* centimetres"):
        train_loader([*usual, case("odd", 8, 0.1)], raw_spec((4, 4, 4)))


@pytest.mark.parametrize("spacing", [(1e-3,) * 3, (1e3,) * 3, (1e3, 1, 1)])
def test_a_scan_in_another_unit_is_refused(tmp_path, spacing):
    cases = [noise_case(tmp_path, n, spacing=s) for n, s in (("a", (1, 1, 1)), ("odd", spacing))]
    for use in (propose, lambda cases: train_loader(cases, raw_spec((4, 4, 4)))):
        with pytest.raises(sl.DataError, match=r"1 of 2 .*\n.*odd_0.mha .* metres or microns"):
            use(cases)
    spec = raw_spec((4, 4, 4), spacing=(1, 1, 1))
    with pytest.raises(sl.DataError, match=r"odd_0.mha .* over 50 times"):
        sl.TestLoader(cases[1:], spec)

    def repair(image):
        image.SetSpacing((1, 1, 1))
        return image

    assert train_loader(cases, spec, preprocess=repair).plan(0).spacing == (1, 1, 1)


def test_a_normaliser_suits_every_case(tmp_path):
    def case(name, air, tissue, gain=1):
        image = gain * (NOISE + 60 * ORGAN) + tissue
        image[:, :2] = air
        return write_case(tmp_path, name, image, ORGAN)

    cts = [case("a", -1000, 40), case("b", -1000, 40), case("cropped", -100, 40)]
    assert isinstance(propose(cts).normalize, normalize.CT)
    signed = case("signed", -1200, 3000, 20)
    assert propose([signed]).normalize == normalize.ZScore()
    for other in (
        case("mr", 0, 100),
        case("bright", -40, 9000, 50),
        case("scored", -2, 0, 0.1),
        case("resampled", -20, 300, 3),
        replace(case("stated", -100, 40), columns={"modality": "MR"}),
        signed,
    ):
        assert propose([*cts, other]).normalize == normalize.ZScore()
        for fixed in (normalize.CT(), normalize.Window(-200, 200)):
            with pytest.raises(sl.DataError, match=f"{other.id} .* not in Hounsfield"):
                raw_spec(SHAPE, normalize=fixed).fit([*cts, other])
    bone = case("bone", -200, 900, 20)
    bone = replace(bone, columns={"Modality": "ct"})
    assert raw_spec(SHAPE, normalize=normalize.CT()).fit([*cts, bone]).normalize.high > 900


def test_a_file_named_for_one_channel_is_not_taken_as_another(tmp_path):
    def load(*names):
        files = [write_case(tmp_path, name, NOISE, ORGAN).images[0] for name in names]
        files = [file.rename(file.with_stem(n)) for file, n in zip(files, names, strict=True)]
        return sl.TestLoader([sl.Case("a", files)], raw_spec(SHAPE, channel_names=("t1", "t2")))

    for names in (("a_t1", "a_t2"), ("before", "after"), ("t1_visit_t2", "t2_visit_t2")):
        assert len(load(*names).cases) == 1
    for names in (("a_T2", "a_T1"), ("a_t2", "a_flair")):
        with pytest.raises(sl.DataError, match=f"{names[0]}.* the place of the channel t1"):
            load(*names)


def series(folder, patient="anna", modality="CT", frame="1.2.3", spacing=1, voxels=None, **tags):
    folder.mkdir(exist_ok=True, parents=True)
    uid = generate_uid()
    for z, plane in enumerate(NOISE + 100 if voxels is None else voxels):
        file = Dataset()
        file.SOPClassUID, file.SOPInstanceUID = CTImageStorage, generate_uid()
        file.SeriesInstanceUID, file.FrameOfReferenceUID = uid, frame
        file.PatientID, file.Modality, file.PixelSpacing = patient, modality, [spacing] * 2
        file.ImagePositionPatient, file.ImageOrientationPatient = [0, 0, z], [1, 0, 0, 0, 1, 0]
        file.update(tags)
        file.set_pixel_data(plane.astype(np.int16), "MONOCHROME2", 16)
        file.save_as(folder / f"{modality}{z}.dcm", enforce_file_format=True)
    return folder


@pytest.mark.parametrize("role", ["channel", "label"])
@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"patient": "ben"}, "another patient"),
        ({"frame": "1.2.4", "spacing": 2}, "another frame of reference"),
        ({"frame": "1.2.4", "patient": ""}, None),
        ({"patient": "Anonymous"}, None),
    ],
)
def test_files_of_another_patient_or_frame_are_refused(tmp_path, role, other, cause):
    ct, second = series(tmp_path / "ct"), series(tmp_path / "second", voxels=ORGAN, **other)
    case = sl.Case("a", [ct, second]) if role == "channel" else sl.Case("a", ct, second)
    if cause is None:
        assert sl.load_case(case, resample=True).image.shape[:3] == SHAPE
    else:
        with pytest.raises(sl.DataError, match=cause):
            sl.load_case(case, resample=True)


def test_modalities_share_a_channel_only_if_the_list_says_so(tmp_path):
    kinds = ["CT", "CT", "PT"]
    folders = [series(tmp_path / str(n), modality=kind) for n, kind in enumerate(kinds)]
    table = pd.DataFrame({"image": folders})
    with pytest.raises(sl.DataError, match="2 is PT, but other cases have CT"):
        sl.TestLoader(table, raw_spec(SHAPE))
    assert len(sl.TestLoader(table.assign(Modality=kinds), raw_spec(SHAPE)).cases) == 3


def test_a_turned_photograph_is_refused_if_its_mask_fits_either_way(tmp_path):
    (exif := Image.Exif())[274] = 3
    Image.fromarray(ORGAN[1] * 200).save(tmp_path / "a.jpg", exif=exif)
    Image.fromarray(ORGAN[1]).save(tmp_path / "a.png")
    with pytest.raises(sl.DataError, match="EXIF orientation"):
        sl.load_case(sl.Case("a", tmp_path / "a.jpg", tmp_path / "a.png"))


@pytest.mark.parametrize("size", [8, 96], ids=["small", "poured into the cache"])
def test_a_version_1_spec_gives_its_model_the_same_voxels_or_refuses(tmp_path, size):
    voxels = np.random.default_rng(0).random((size, size, 8), np.float32)
    image = nib.Nifti1Image(voxels, None)
    image.header.set_zooms((1.5, 1.5, 10))
    image.header.set_sform(np.eye(4), 2)
    nib.save(image, tmp_path / "a.nii.gz")
    nib.save(nib.Nifti1Image(voxels.round(), None, image.header), tmp_path / "label.nii.gz")

    def loader(**more):
        spec = {"shape": [4, 4, 4], "num_classes": 2, **more}
        path = tmp_path / "spec.json"
        path.write_text(json.dumps({"format": "segloader.PatchSpec", "version": 1, "spec": spec}))
        sl.PatchSpec.load(path).save(path)
        case = sl.Case("a", tmp_path / "a.nii.gz", tmp_path / "label.nii.gz")
        return sl.TrainLoader([case], sl.PatchSpec.load(path))

    assert loader().plan(0).spacing == (10, 1.5, 1.5)
    with pytest.raises(sl.DataError, match="spec of version 1"):
        loader(spacing=[1, 1, 1])
    assert loader(spacing=[5, 3, 3], calibration=True).plan(0).spacing == (5, 3, 3)


def test_sided_classes_need_a_scan_that_says_where_left_is(tmp_path):
    nib.save(nib.Nifti1Image(NOISE, None), tmp_path / "a.nii")
    cases = [sl.Case("a", tmp_path / "a.nii")]
    spec = raw_spec(SHAPE, class_names=("background", "L1", "Kidney_L"))
    with pytest.raises(sl.DataError, match="the class Kidney_L needs"):
        sl.TestLoader(cases, spec)
    for other in (
        replace(spec, orientation=None),
        replace(spec, class_names=("b", "L1", "bright cleft")),
    ):
        with pytest.warns(sl.DataWarning, match="orientation"):
            sl.TestLoader(cases, other)


def test_sided_classes_are_proposed_in_the_files_order_if_no_scan_has_an_orientation(tmp_path):
    nib.save(nib.Nifti1Image(NOISE, None), tmp_path / "a.nii")
    nib.save(nib.Nifti1Image(ORGAN, None), tmp_path / "label.nii")
    case = sl.Case("a", tmp_path / "a.nii", tmp_path / "label.nii")
    with pytest.warns(sl.DataWarning, match="orientation"):
        assert propose([case], class_names=("background", "left atrium")).orientation is None


def test_one_named_series_is_not_two_channels(tmp_path):
    study = series(tmp_path / "study", modality="MR", SeriesDescription="T1")
    with pytest.raises(sl.DataError, match="one series for both t1 and flair"):
        sl.TestLoader(pd.DataFrame([{"image_t1": study, "image_flair": study}]), raw_spec(SHAPE))


def test_an_anonymisers_patient_id_does_not_make_all_cases_one_patient(tmp_path):
    folders = {name: series(tmp_path / name, "ANONYMOUS") for name in "abc"}
    cases = [sl.Case(n, path, columns={"patient_name": "anon"}) for n, path in folders.items()]
    assert len(sl.io.k_fold(cases, 3)) == 3
