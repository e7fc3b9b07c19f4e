"""SUV by body weight, against calculations by hand, and series chosen by their modality."""

import math

import numpy as np
import pytest
from pydicom import Dataset

from segloader import DataError
from segloader.images.formats.dicom.folders import channels_in
from segloader.images.reading import read_scan
from segloader.images.scan import Source
from tests.files import noise, write_series
from tests.images.test_dicom_folders import add

PET = {
    "Modality": "PT",
    "Units": "BQML",
    "DecayCorrection": "START",
    "PatientWeight": 70,
    "SeriesDate": "20240229",
    "AcquisitionDate": "20240229",
    "SeriesTime": "110000",
    "AcquisitionTime": "110200.25",
    "CorrectedImage": ["ATTN", "DECY"],
}
TRACER = {
    "RadionuclideTotalDose": 350e6,
    "RadionuclideHalfLife": 6586.2,
    "RadiopharmaceuticalStartTime": "100000.00",
}
DATED = "RadiopharmaceuticalStartDateTime"


def by_hand(minutes, half_life=6586.2):
    return 70_000 / (350e6 * math.exp(-math.log(2) * 60 * minutes / half_life))


def series_of(folder, changes=None, tracer=None, edit=None):
    def fill(one, z):
        one.update(PET | (changes or {}))
        one.RadiopharmaceuticalInformationSequence = [item := Dataset()]
        item.update(TRACER | (tracer or {}))
        if edit:
            edit(one, z)

    write_series(folder, noise(), edit=fill)
    return read_scan(Source(folder)).series


AT_NIGHT = {"SeriesTime": "002000", "AcquisitionTime": "002000"}


@pytest.mark.parametrize(
    ("changes", "tracer", "factor"),
    [
        ({}, {}, by_hand(60)),
        (AT_NIGHT, {"RadiopharmaceuticalStartTime": "233000"}, by_hand(50)),
        (AT_NIGHT, {DATED: "20240228233000.000+0100"}, by_hand(50)),
        (AT_NIGHT, {DATED: "19000101233000"}, by_hand(50)),  # a date that was anonymised
        ({"SeriesTime": "235900", "AcquisitionDate": "20240301", "AcquisitionTime": "0001"},
         {"RadiopharmaceuticalStartTime": "2300"}, by_hand(59)),
        ({"SeriesTime": "150000"}, {}, by_hand(62 + 0.25 / 60)),  # processed later
        ({}, {DATED: "20240226110000", "RadionuclideHalfLife": 282240}, by_hand(4320, 282240)),
        ({"TimezoneOffsetFromUTC": "+0200"}, {DATED: "20240229080000+0000"}, by_hand(60)),
        ({"DecayCorrection": "ADMIN"}, {}, by_hand(0)),
        ({"Units": "GML", "PatientWeight": None}, {}, 1),
    ],
)  # fmt: skip
def test_the_factor_equals_a_calculation_by_hand(tmp_path, changes, tracer, factor):
    series = series_of(tmp_path, changes, tracer)
    assert series.suv_factor == pytest.approx(factor, rel=1e-9)
    assert (series.units, series.suv_problem) == (changes.get("Units", "BQML"), "")


def test_a_processed_series_starts_with_its_first_bed(tmp_path):
    def beds(one, z):
        one.AcquisitionTime = f"11{10 - 2 * z:02}00"
        one.ActualFrameDuration, one.FrameReferenceTime = 120_000, 1000 * (660 - 120 * z)

    factor = series_of(tmp_path, {"SeriesTime": "150000"}, edit=beds).suv_factor
    assert factor == pytest.approx(by_hand(60), rel=1e-4)


@pytest.mark.parametrize(
    ("changes", "private", "factor"),
    [
        ({"SeriesTime": "150000"}, (9, "GEMS_PETD_01", 0x0D, "DT", "20240229104500"), by_hand(45)),
        ({"Units": "CNTS"}, (0x7053, "Philips PET Private Group", 0, "DS", "0.002"), 0.002),
        ({"Units": "CNTS"}, (0x7053, "Philips PET Private Group", 9, "DS", "3"), 3 * by_hand(60)),
    ],
)
def test_the_makers_own_tags(tmp_path, changes, private, factor):
    def edit(one, z):
        one.private_block(*private[:2], create=True).add_new(*private[2:])

    assert series_of(tmp_path, changes, edit=edit).suv_factor == pytest.approx(factor)


@pytest.mark.parametrize(
    ("changes", "tracer", "problem"),
    [
        ({"PatientWeight": None}, {}, "lacks PatientWeight"),
        ({"PatientWeight": 70000}, {}, "cannot be kg"),
        ({}, {"RadionuclideTotalDose": 350}, "cannot be Bq"),
        ({}, {"RadiopharmaceuticalStartTime": "113000"}, "after the scan"),
        ({}, {"RadiopharmaceuticalStartTime": None}, "lacks RadiopharmaceuticalStartTime"),
        ({}, {"RadionuclideHalfLife": 282240}, "no usable date"),
        ({"CorrectedImage": ["DECY"]}, {}, "attenuation"),
        ({"DecayCorrection": "NONE"}, {}, "NONE"),
        ({"Units": "CNTS"}, {}, "CNTS"),
        ({"Units": "GML", "SUVType": "LBM"}, {}, "LBM"),
    ],
)
def test_why_there_is_no_factor(tmp_path, changes, tracer, problem):
    series = series_of(tmp_path, changes, tracer)
    assert series.suv_factor is None and problem in series.suv_problem


def chosen(folder, **how):
    source = Source(folder, **how)
    (number,) = np.unique(read_scan(source).voxels[0] - noise())
    assert not source.warnings
    return number


@pytest.mark.parametrize("nested", [False, True])
def test_a_channels_name_chooses_by_modality_or_description(tmp_path, nested):
    kinds = [("CT", "Venous"), ("PT", "WB 3D"), ("MR", "T1"), ("MR", "T2 axial")]
    for number, (modality, name) in enumerate(kinds, 1):
        add(tmp_path / (str(number) * nested), number, Modality=modality, SeriesDescription=name)
    add(tmp_path / ("9" * nested), 9, 1, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    names = {"CT": 1, "pet": 2, "suv": 2, "fdg_pet": 2, "t1": 3, "t2_axial": 4}
    assert {name: chosen(tmp_path, channel=name) for name in names} == names
    assert chosen(tmp_path, series="PT") == chosen(tmp_path, channel="pet", series="Venous") == 2
    assert chosen(tmp_path, channel="mri", series="3") == 3
    assert channels_in(tmp_path, ["ct", "pet"]) and not channels_in(tmp_path, ["ct", "flair"])
    for name, cause in {"mr": '2 series that "mr" fits', "flair": "5 series", "2": "5 s"}.items():
        with pytest.raises(DataError, match=f"{cause}.*`series_{name}` column"):
            chosen(tmp_path, channel=name)


def test_a_series_that_the_study_lacks_is_not_replaced_by_its_modalitys_only_one(tmp_path):
    add(tmp_path, 1)
    add(tmp_path, 2, Modality="PT", SeriesDescription="Uncorrected")
    with pytest.raises(DataError, match=r'no series "Corrected".*"Uncorrected"'):
        chosen(tmp_path, channel="pet", series="Corrected")


@pytest.mark.parametrize("how", [{"channel": "pet"}, {"series": "PT"}])
def test_a_lone_ct_is_not_taken_for_a_pet(tmp_path, how):
    add(tmp_path, 1)
    with pytest.raises(DataError, match=r'no series "(pet|PT)"'):
        chosen(tmp_path, **how)
    assert chosen(tmp_path, channel="ct", series="PT") == chosen(tmp_path, channel="venous") == 1
