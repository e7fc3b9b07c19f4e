"""Studies as they are exported: a series for each channel or organ, listed spacings and SUV."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pydicom import Dataset

import segloader as sl
from tests.decoding.test_names import labels
from tests.scans import raw_spec, write_case
from tests.spec.test_wrong_voxels import NOISE, ORGAN, SHAPE, propose, series


def case_of(**row):
    return sl.read_cases(pd.DataFrame([{"id": "a", **row}]))[0]


def test_each_channel_takes_its_own_series_and_the_cache_tells_them_apart(tmp_path):
    series(tmp_path, modality="CT", voxels=ORGAN, SeriesDescription="body")
    series(tmp_path, modality="MR", voxels=2 * ORGAN, SeriesDescription="head")
    label = write_case(tmp_path.parent, "a", NOISE, ORGAN).label
    for second, peak in (("head", 2), ("body", 1)):
        case = case_of(
            image_a=tmp_path, image_b=tmp_path, series="body", series_b=second, label=label
        )
        loader = sl.ValidationLoader([case], raw_spec(SHAPE, channel_names=("b", "a")))
        assert loader[0][0].max(axis=(0, 1, 2)).tolist() == [peak, 1]


def test_a_series_for_each_organ_is_a_folder_of_masks(tmp_path):
    lesion = ORGAN * (np.arange(12) == 5)
    case = sl.Case("a", series(tmp_path / "ct"), tmp_path / "masks")
    series(case.label / "liver", voxels=255 * ORGAN)
    for voxels in (lesion, lesion.swapaxes(1, 2)):  # the cache sees the change
        series(case.label / "cyst", voxels=voxels)
        spec = propose([case], shape=SHAPE, labels="sparse")
        assert spec.class_names == ("background", "cyst", "liver")
        assert np.array_equal(sl.ValidationLoader([case], spec)[0][1], 2 * ORGAN - voxels)


def test_a_listed_spacing_is_a_pictures_size_in_training_and_scores(tmp_path):
    files = {"image": tmp_path / "a.png", "label": tmp_path / "mask.png"}
    for path in files.values():
        Image.fromarray(ORGAN[1]).save(path)
    for text, spacing in (("0.5", (0.5, 0.5)), ("0.25 2", (0.25, 2))):
        cases = [case_of(**files, spacing=text)]
        assert propose(cases).spacing == spacing == sl.load_case(cases[0]).spacing[1:]
        shifted = sl.TestLoader(cases, raw_spec(SHAPE[1:], 2))
        scores = shifted.predict(lambda x: np.roll(x, 1, axis=1), tmp_path / text)
        assert scores["hd95_1"].item() == pytest.approx(spacing[0])
        again = sl.inference.score_folder(cases, 2, tmp_path / text)
        assert again["hd95_1"].item() == pytest.approx(spacing[0])


def test_a_files_own_spacing_stands(tmp_path):
    image = write_case(tmp_path, "a", NOISE, ORGAN, (3, 1, 1)).images[0]
    assert sl.load_case(case_of(image=image, spacing="1 1 3")).spacing == (3, 1, 1)
    with pytest.warns(sl.DataWarning, match="stands over its list's"):
        assert sl.load_case(case_of(image=image, spacing="0.5")).spacing == (3, 1, 1)
    np.save(tmp_path / "a.npy", NOISE)
    assert sl.load_case(case_of(image=tmp_path / "a.npy", spacing="2")).spacing == (2, 2, 2)
    with pytest.raises(sl.DataError, match="Give three"):
        sl.load_case(case_of(image=tmp_path / "a.npy", spacing="2 2"))


def pet(folder, units="BQML", weight=70, gain=1):
    """Scanned at 00:30, one half-life after 280 MBq at 23:30: 1 SUV is 2,000 Bq/ml at 70 kg."""
    drug = Dataset()
    drug.RadionuclideTotalDose, drug.RadionuclideHalfLife = 280e6, 3600
    drug.RadiopharmaceuticalStartTime = "233000"
    tags = {"Units": units, "PatientWeight": weight, "DecayCorrection": "START"}
    tags |= {"CorrectedImage": ["DECY", "ATTN"], "RadiopharmaceuticalInformationSequence": [drug]}
    for event in ("Series", "Acquisition"):
        tags |= {f"{event}Date": "20240102", f"{event}Time": "003000"}
    image = series(folder, modality="PT", voxels=gain * (1.0 + 3 * ORGAN), **tags)
    return sl.Case(folder.name, image, write_case(folder.parent, "l", NOISE, ORGAN).label)


def test_pet_becomes_suv_under_a_spec_that_says_so(tmp_path):
    cases = [
        pet(tmp_path / "a", gain=2000),
        pet(tmp_path / "b", weight=35, gain=4000),
        pet(tmp_path / "c", "GML"),
    ]
    propose(cases, shape=SHAPE, normalize=None).save(tmp_path / "spec.json")
    spec = sl.PatchSpec.load(tmp_path / "spec.json")
    for image, _ in sl.ValidationLoader(cases, spec, samples_per_volume=1):
        np.testing.assert_allclose(image[..., 0], 1 + 3 * ORGAN, rtol=1e-5)
    assert sl.ValidationLoader(cases[:1], raw_spec(SHAPE))[0][0].max() == 8000
    with pytest.raises(sl.DataError, match="has the units GML, but other cases have BQML"):
        sl.ValidationLoader(cases, raw_spec(SHAPE))


def test_pet_that_cannot_become_suv(tmp_path):
    whole, counts = pet(tmp_path / "a"), pet(tmp_path / "b", "CNTS")
    weightless = pet(tmp_path / "c", weight=None)
    assert not propose([whole, weightless]).suv
    with pytest.raises(sl.DataError, match="has the units CNTS"):
        propose([whole, counts])
    for case in (counts, weightless):
        with pytest.raises(sl.DataError, match="the spec takes SUV"):
            sl.TestLoader([case], propose([whole]))


def test_a_channels_name_chooses_its_modality_and_one_series_is_never_two(tmp_path):
    study = series(tmp_path / "study", modality="CT", voxels=ORGAN)
    twice = case_of(image_a=study, image_b=study, series_a="t1", series_b="t2")
    with pytest.raises(sl.DataError, match="t2"):
        sl.load_case(twice)
    series(study, modality="PT", voxels=2 * ORGAN)
    label = write_case(tmp_path, "a", NOISE, ORGAN).label
    case = case_of(image_ct=study, image_pet=study, label=label)
    for names, peaks in ((("ct", "pet"), [1, 2]), (("pet", "ct"), [2, 1])):
        loader = sl.ValidationLoader([case], raw_spec(SHAPE, channel_names=names))
        assert loader[0][0].max(axis=(0, 1, 2)).tolist() == peaks


def test_labelme_names_become_class_names(tmp_path):
    Image.fromarray(ORGAN[1]).save(tmp_path / "a.png")
    corners = {"cyst": [[3, 3], [5, 5]], "kidney": [[1, 1], [9, 9]]}
    cases = []
    for name, order in (("a", ["cyst", "kidney"]), ("b", ["kidney"])):
        shapes = [{"label": n, "shape_type": "rectangle", "points": corners[n]} for n in order]
        drawn = {"shapes": shapes, "imagePath": "a.png", "imageHeight": 12, "imageWidth": 12}
        (tmp_path / f"{name}.json").write_text(json.dumps(drawn))
        cases.append(sl.Case(name, tmp_path / "a.png", tmp_path / f"{name}.json"))
    spec = propose(cases, shape=SHAPE[1:], labels="sparse")
    found = [[spec.class_names[labels(cases, spec)[c][n, n]] for n in (0, 2, 4)] for c in "ab"]
    assert found == [["background", "kidney", "cyst"], ["background", "kidney", "kidney"]]
