import shlex

import pytest

from segloader import Case, DataError
from segloader.cases.case import details_of, series_of, spacing_of
from segloader.cases.reading import case_list
from segloader.cases.tables.csv_file import write_list
from segloader.cli import with_flags
from segloader.io import read_cases
from tests.cases.test_folders import described, each, lay_out


@pytest.mark.parametrize(
    ("files", "images", "label", "first"),
    [
        ("#/a.nii #/b.nii #/._a.nii", "{id}/a.nii", "{id}/b.nii", "21 21/a.nii 21/b.nii"),
        ("#.nii #_x.nii", "{id}.nii", "{id}_x.nii", "21 21.nii 21_x.nii"),
        ("#.nii #_x.nii", "{id}_x.nii", "{id}.nii", "21 21_x.nii 21.nii"),
        ("[a]/#+.png b/#.json", "[a]\\{id}+.png", "./b/{id}.json", "21 [a]/21+.png b/21.json"),
        ("#/s#.mhd #/s#.raw #/s#.txt #/s0.nii", "{id}/s{id}.*", None, "21 21/s21.mhd -"),
        ("#/* labels/#.nii notes.txt", "{id}", "labels/{id}.nii", "21 21 labels/21.nii"),
        ("#/* #/RS.1.#.dcm:RTSTRUCT", "{id}/", "{id}/RS*", "21 21 21/RS.1.21.dcm"),
        ("#/*", ["ct={id}", "pet={id}"], None, "21 ct pet 21 21 -"),
        ("a/# b/#", {"pet": "b/{id}", "ct": "a/{id}"}, None, "21 pet ct b/21 a/21 -"),
    ],
)
def test_patterns_pair_files(tmp_path, files, images, label, first):
    cases = read_cases(lay_out(tmp_path, each(files)), images=images, label=label)
    assert [case.id for case in cases] == ["21", "22", "23"]
    assert described(tmp_path, cases)[0] == first


def test_other_fields_become_columns_and_survive_in_a_written_list(tmp_path):
    lay_out(tmp_path, each("=x/p#/v1.nii =x/p#/v2.nii liver/p#_1.nii liver/p#_2.nii") + " c/p21_2")
    label = {"liver": "liver/{patient}_{visit}.nii", "cyst": "c/{patient}_{visit}"}
    cases = read_cases(tmp_path, images="{site}/{patient}/v{visit}.nii", label=label)
    assert cases[1].id == "=x_p21_2"
    assert cases[1].columns == {"site": "=x", "patient": "p21", "visit": "2"}
    assert details_of(cases[0]).masks == (("liver", tmp_path / "liver/p21_1.nii"), ("cyst", None))
    write_list(cases, tmp_path / "cases.csv")
    assert "\n=" not in (text := (tmp_path / "cases.csv").read_text()) and ",=" not in text
    for old, new in zip(cases, read_cases(tmp_path / "cases.csv"), strict=True):
        assert (old.id, old.images, details_of(old)) == (new.id, new.images, details_of(new))
        assert old.columns.items() <= new.columns.items()


@pytest.mark.parametrize(
    ("more", "images", "label", "cause"),
    [
        ("a/9.nii", "a/{id}.nii", "b/{id}.nii", "a/9.nii has no label that fits b/"),
        ("b/9.nii", "a/{id}.nii", "b/{id}.nii", "b/9.nii is a label with no image"),
        ("b/21.mha", "a/{id}.nii", "b/{id}.*", "b/21.mha and b/21.nii all fit one pattern"),
        ("a/9.nii", ["a/{id}.nii", "b/{id}.nii"], None, "no file that fits b/"),
        ("", "a/{id}.png", None, "nothing in .* fits the pattern a/"),
        ("", "{part}/{id}.nii", None, "same id"),
        ("", "a/{id}.nii", "b/{case}.nii", "share no field"),
        ("", "a/{id}.nii", "b", "'b' is no pattern"),
        ("", "a/{id.nii", None, "is no pattern"),
        ("", "**/{id}.nii", None, "is no pattern"),
        ("", None, "b/{id}.nii", "a pattern for each image"),
        ("", ["x=a/{id}.nii", "X=b/{id}.nii"], None, "a name of its own"),
    ],
)
def test_patterns_that_leave_doubt_are_refused(tmp_path, more, images, label, cause):
    with pytest.raises(DataError, match=cause):
        read_cases(
            lay_out(tmp_path, f"{each('a/#.nii b/#.nii')} {more}"), images=images, label=label
        )


def test_a_field_that_only_some_patterns_have_must_agree_too(tmp_path):
    lay_out(tmp_path, "a/may/ct.nii a/pet.nii a/june/seg.nii")
    patterns = {"images": ["{id}/{day}/ct.nii", "{id}/pet.nii"], "label": "{id}/{day}/seg.nii"}
    with pytest.raises(DataError, match="has no label"):
        read_cases(tmp_path, **patterns)
    (case,) = read_cases(lay_out(tmp_path, "a/may/seg.nii"), **patterns)
    assert (case.label.parent.name, case.columns) == ("may", {"day": "may"})


def test_no_other_scan_or_its_label_is_offered_as_the_label(tmp_path):
    lay_out(tmp_path, each("#L.jpg #L_1st.png #R.jpg #R_1st.png"))
    offers = [line for line in case_list(tmp_path).advice.splitlines() if "images=" in line]
    assert offers == ['  read_cases(..., images="{id}.jpg", label="{id}_1st.png")']


def test_a_missing_channel_or_label_can_be_allowed(tmp_path):
    lay_out(tmp_path, "ct/1.nii pet/1.nii pet/2.nii seg/1.nii")
    patterns = {"images": ["ct=ct/{id}.nii", "pet=pet/{id}.nii"], "label": "seg/{id}.nii"}
    _, second = case_list(tmp_path, **patterns, missing_channels="zero", unlabelled=True).cases
    assert (second.images, second.label) == ((tmp_path / "pet/2.nii",), None)
    assert details_of(second).absent == (0,)


@pytest.mark.parametrize(
    ("files", "absent", "channels"),
    [
        ("1/t1.nii 1/t2.nii 2/t1.nii 3/t2.nii " + each("#/seg.nii", "123"), [1, 0], ("t1", "t2")),
        ("1/t1.nii 1/t2.nii 2/t1.nii 3/t1.nii " + each("#/seg.nii", "123"), [1, 1], ("t1", "t2")),
        (
            "imagesTr/a_0000.nii imagesTr/a_0001.nii imagesTr/b_0001.nii imagesTr/c_0000.nii "
            + each("labelsTr/#.nii", "abc"),
            [0, 1],
            (),
        ),
    ],
    ids=range(3),
)
def test_the_guess_allows_missing_channels_too(tmp_path, files, absent, channels):
    cases = read_cases(lay_out(tmp_path, files), missing_channels="zero")
    assert [details_of(case).absent for case in cases] == [(), *((n,) for n in absent)]
    assert {details_of(case).channels for case in cases} == {channels}


@pytest.mark.parametrize(
    ("files", "offer"),
    [
        (
            each("images/#_training.tif mask/#_training_mask.gif 1st_manual/#_manual1.gif"),
            '--images "images/{id}_training.tif" --label "1st_manual/{id}_manual1.gif"',
        ),
        (
            each("ct/S_#.nii pet/S_#.nii labels/S_#.nii"),
            '--images "ct=ct/{id}.nii" "pet=pet/{id}.nii" --label "labels/{id}.nii"',
        ),
        (
            each("t1/#.nii t2/#.nii labels/#.nii"),
            '--images "t1=t1/{id}.nii" "t2=t2/{id}.nii" --label "labels/{id}.nii"',
        ),
        (
            each("#/DICOM_anon/* #/Ground/liver_GT_000.png #/Ground/liver_GT_001.png"),
            '--images "{id}/DICOM_anon" --label "{id}/Ground"',
        ),
        (
            each("3Db1.#/PATIENT_DICOM/* 3Db1.#/LABELLED_DICOM/* 3Db1.#/MASKS_DICOM/liver/*"),
            '--images "{id}/PATIENT_DICOM" --label "{id}/MASKS_DICOM"',
        ),
        (
            each("train/p#/p#_f1.nii train/p#/p#_f1_gt.nii train/p#/p#_4d.nii test/p1#/p1#_f1.nii")
            + " train/p21/p21_f9.nii train/p21/p21_f9_gt.nii",
            '--images "train/{patient}/{patient}_f{part}.nii" '
            '--label "train/{patient}/{patient}_f{part}_gt.nii"',
        ),
        (
            each("#/t1.nii #/lesion.nii #/brain_mask.nii", ("anna", "ben")),
            '--images "{id}/t1.nii" --label "{id}/lesion.nii"',
        ),
        (
            each("$(x)/#.png it's/#_gt.png", ("anna", "ben")),
            """--images '$(x)/{id}.png' --label "it's/{id}_gt.png\"""",
        ),
        (
            "pt1/volume-0.nii pt1/volume-1.nii pt2/volume-2.nii " + each("seg/seg-#.nii", "012"),
            '--images "pt*/volume-{id}.nii" --label "seg/seg-{id}.nii"',
        ),
        (
            each("train/p#/p#_4d.nii train/p#/p#_f1.nii train/p#/p#_f1_gt.nii test/p1#/p1#_f1.nii"),
            '--images "train/{id}/{id}_f1.nii" --label "train/{id}/{id}_f1_gt.nii"',
        ),
        (
            each("#/pre/t1.nii #/pre/t2.nii #/wmh.nii", ("north/1", "north/2", "south/3")),
            '--images "t1=*/{id}/pre/t1.nii" "t2=*/{id}/pre/t2.nii" --label "*/{id}/wmh.nii"',
        ),
    ],
    ids=range(11),
)
def test_a_refusal_offers_patterns_that_work(tmp_path, files, offer):
    with pytest.raises(DataError) as refusal:
        read_cases(lay_out(tmp_path, files))
    assert f"\n  {offer}\n" in f"{with_flags(refusal.value)}\n"
    assert "--images" not in str(refusal.value) and "images=" not in with_flags(refusal.value)
    _, *images, _, label = shlex.split(offer)
    assert len(read_cases(tmp_path, images=images, label=label)) > 1


def test_a_real_study_gives_the_cases_of_its_lists(shared):
    folder = shared / "studies/sarcoma"
    channels = {"ct": "ct/{id}.nii.gz", "pet": "pet/{id}.nii.gz"}
    cases = read_cases(folder, images=channels, label="labels/{id}.nii.gz")
    listed = read_cases(folder / "train.csv") + read_cases(folder / "test.csv")
    assert cases == sorted(listed, key=lambda case: case.id)
    assert {details_of(case).channels for case in cases + listed} == {("ct", "pet")}


def test_a_series_for_each_channel(tmp_path):
    header = "image_ct,image_pet,image_mr,Series PET,series"
    (tmp_path / "a.csv").write_text(f"{header}\nx,x,x,4,2\n,y,y,5,\n")
    whole, part = read_cases(tmp_path / "a.csv", missing_channels="zero")
    assert [series_of(whole, n) for n in range(3)] == ["2", "4", "2"]
    assert [series_of(part, n) for n in range(2)] == ["5", None]


def test_the_spacing_column():
    def spacing(text):
        return spacing_of(Case("a", "a.png", columns={"Spacing": text}))

    assert {spacing(text) for text in ("0.07", "0,07", " 0.07 mm", "7e-2")} == {(0.07,)}
    texts = ("2 0.5 1", "2x0.5x1", "[2, 0.5, 1]", "2,0.5,1", "2;0.5;1")
    assert set(map(spacing, texts)) == {(2, 0.5, 1)}
    assert spacing("") is spacing("NA") is None
    for text in ("1,5", "0", "-1", "inf", "1 1 1 1", "fine", "70 um", "0,5 0,5"):
        with pytest.raises(DataError, match="millimetres"):
            spacing(text)
