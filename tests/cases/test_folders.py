import json
import random

import numpy as np
import pydicom
import pytest

from segloader import DataError, DataWarning, PatchSpec, TrainLoader
from segloader.cases.case import details_of
from segloader.cases.tables.csv_file import write_list
from segloader.io import read_cases
from tests.files import write_series

CLASSES = {"SEG": "66.4", "RTSTRUCT": "481.3", "RTDOSE": "481.2", "CR": "1"}


def lay_out(root, text):
    """Empty files; `a/*` is a DICOM series, and `a:SEG` a DICOM file of that modality."""
    for number, name in enumerate(text.split()):
        name, _, modality = name.partition(":")
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.name == "*" or modality:
            spare = root / ".spare"
            for one in write_series(spare, np.zeros((1 if modality else 3, 2, 2), np.int16)):
                header = pydicom.dcmread(one)
                header.SeriesInstanceUID = header.FrameOfReferenceUID = f"1.2.{number}"
                if modality:
                    header.Modality = modality
                    header.SOPClassUID = f"1.2.840.10008.5.1.4.1.1.{CLASSES[modality]}"
                    header.file_meta.MediaStorageSOPClassUID = header.SOPClassUID
                header.save_as(path if modality else path.with_name(one.name))
        elif name.endswith("/"):
            path.mkdir()
        else:
            path.touch()
    return root


def described(root, cases):
    def short(path):
        return "-" if path is None else path.relative_to(root).as_posix()

    return [
        " ".join([case.id, *details_of(case).channels, *map(short, (*case.images, case.label))])
        for case in cases
    ]


LAYOUTS = {
    "images/10.nii.gz images/9.mha masks/9_mask.png masks/10.nii other/x.nii cover.png": [
        "10 images/10.nii.gz masks/10.nii",
        "9 images/9.mha masks/9_mask.png",
    ],
    "Images/img01.nii Labels/label01.nii Images/._img01.nii Images/img01.json Labels/Thumbs.db": [
        "img01 Images/img01.nii Labels/label01.nii"
    ],
    "imagesTr/a_0001.nii imagesTr/a_0000.nii labelsTr/a.nii imagesTs/b_0000.nii labelsTs/b.nii": [
        "a imagesTr/a_0000.nii imagesTr/a_0001.nii labelsTr/a.nii"
    ],
    "images/c_0000.nii images/c_0001.nii labels/c_0000.nii labels/c_0001.nii": [
        "c_0000 images/c_0000.nii labels/c_0000.nii",
        "c_0001 images/c_0001.nii labels/c_0001.nii",
    ],
    "images/P_1_T2.nii images/P_1_t1.nii images/P_1_art.nii labels/P_1.nii": [
        "P_1 art t1 t2 images/P_1_art.nii images/P_1_t1.nii images/P_1_T2.nii labels/P_1.nii"
    ],
    "images/a.mhd images/a.raw images/b.hdr images/b.img labels/a.nhdr labels/a.raw.gz "
    "labels/b_gt.nii": ["a images/a.mhd labels/a.nhdr", "b images/b.hdr labels/b_gt.nii"],
    "images/a.nii images/b.nii labels/a/liver.nii labels/a/cyst.nii labels/b/liver.nii": [
        "a images/a.nii labels/a",
        "b images/b.nii labels/b",
    ],
    "images/a/t1.nii images/a/t2.nii labels/a/seg.nii": [
        "a t1 t2 images/a/t1.nii images/a/t2.nii labels/a/seg.nii"
    ],
    "images/x/1.nii images/x/2.nii labels/x/1.nii labels/x/2.nii": [
        "x_1 images/x/1.nii labels/x/1.nii",
        "x_2 images/x/2.nii labels/x/2.nii",
    ],
    "images/a/* images/b/* labels/a.dcm:SEG labels/b/1-1:RTSTRUCT": [
        "a images/a labels/a.dcm",
        "b images/b labels/b/1-1",
    ],
    "images/a.dcm:CR images/b.dcm:CR masks/a.png masks/b.png": [
        "a images/a.dcm masks/a.png",
        "b images/b.dcm masks/b.png",
    ],
    "train_images/a.png train_masks/a.png test_images/b.png": [
        "a train_images/a.png train_masks/a.png"
    ],
    "a.nii b.nii labels/a.nii labels/b.nii": ["a a.nii labels/a.nii", "b b.nii labels/b.nii"],
    "B-01/B-01-t2f.nii B-01/B-01-t1c.nii B-01/B-01-seg.nii B-02/t1c.nii B-02/t2f.nii "
    "B-02/truth.nii names.csv docs/a.txt": [
        "B-01 t1c t2f B-01/B-01-t1c.nii B-01/B-01-t2f.nii B-01/B-01-seg.nii",
        "B-02 t1c t2f B-02/t1c.nii B-02/t2f.nii B-02/truth.nii",
    ],
    "s1/ct.nii.gz s1/segmentations/liver.nii.gz s1/segmentations/rib_1.nii.gz s2/ct.nii.gz "
    "s2/segmentations/rib_1.nii.gz": [
        "s1 ct s1/ct.nii.gz s1/segmentations",
        "s2 ct s2/ct.nii.gz s2/segmentations",
    ],
    "a/imaging.nii a/segmentation.nii b/b.nrrd b/Segmentation.seg.nrrd c/x.nii c/cyst_mask.nii "
    "d/images/d.png d/masks/d.png": [
        "a a/imaging.nii a/segmentation.nii",
        "b b/b.nrrd b/Segmentation.seg.nrrd",
        "c c/x.nii c/cyst_mask.nii",
        "d d/images/d.png d/masks/d.png",
    ],
    "p1/p1_f1.nii p1/p1_f1_gt.nii p1/p1_f9.nii p1/p1_f9_gt.nii": [
        "p1_f1 p1/p1_f1.nii p1/p1_f1_gt.nii",
        "p1_f9 p1/p1_f9.nii p1/p1_f9_gt.nii",
    ],
    "a/* a/1.2.3:SEG a/view.jpg b/3-chest/* b/RS.1.2.dcm:RTSTRUCT b/RD.dcm:RTDOSE "
    "c/study/4-ax/* c/study/300-x/1-1.dcm:SEG NA/* NA/mask.nii": [
        "NA NA NA/mask.nii",
        "a a a/1.2.3",
        "b b/3-chest b/RS.1.2.dcm",
        "c c/study/4-ax c/study/300-x/1-1.dcm",
    ],
    "a/CT/* a/PET/* a/rs.dcm:RTSTRUCT": ["a ct pet a/CT a/PET a/rs.dcm"],
    "a/* a_seg.nii b/* RS_b.dcm:RTSTRUCT": ["a a a_seg.nii", "b b RS_b.dcm"],
    "a_image.nrrd a_label.nrrd b.nrrd b.seg.nrrd volume-1.nii segmentation-1.nii": [
        "a a_image.nrrd a_label.nrrd",
        "b b.nrrd b.seg.nrrd",
        "volume-1 volume-1.nii segmentation-1.nii",
    ],
    "a.nii b.nii a_masks/liver.nii b_masks/liver.nii": ["a a.nii a_masks", "b b.nii b_masks"],
    "a/ct.nii a/pet.nii a/ct_seg.nii": ["a ct pet a/ct.nii a/pet.nii a/ct_seg.nii"],
    "images/a_art.nii images/a_ven.nii labels/a/liver.nii": [
        "a art ven images/a_art.nii images/a_ven.nii labels/a"
    ],
    "a_t1.nii a_flair.nii a_seg.nii": ["a flair t1 a_flair.nii a_t1.nii a_seg.nii"],
    "ct.nii segmentations/liver.nii": ["data ct ct.nii segmentations"],
    "series/* label.seg:SEG": ["data series label.seg"],
    "*": ["data . -"],
    "* x:RTSTRUCT": ["data . x"],
    "a/* b/*": ["a a -", "b b -"],
    "a.dcm:CR b.dcm:CR": ["a a.dcm -", "b b.dcm -"],
    "Müller.nii =b_ct.nii": ["=b_ct =b_ct.nii -", "Müller Müller.nii -"],
    "scan.nii": ["scan scan.nii -"],
    "images/a.nii": ["a images/a.nii -"],
    "case_0000.nii case_0001.nii": ["case_0000 case_0000.nii -", "case_0001 case_0001.nii -"],
    "c1_0000.nii c1_0001.nii": ["c1 c1_0000.nii c1_0001.nii -"],
    "a_0000.nii b_0000.nii": ["a a_0000.nii -", "b b_0000.nii -"],
    "a_t1.nii a_t2.nii b/t1.nii b/t2.nii": [
        "a t1 t2 a_t1.nii a_t2.nii -",
        "b t1 t2 b/t1.nii b/t2.nii -",
    ],
    "site/1.nii site/2.nii": ["site_1 site/1.nii -", "site_2 site/2.nii -"],
}


@pytest.mark.parametrize("files", LAYOUTS, ids=lambda files: ascii(files[:30]))
def test_layouts_and_the_lists_written_of_them(tmp_path, files):
    root = lay_out(tmp_path / "data", files)
    cases = read_cases(root)
    assert described(root, cases) == LAYOUTS[files]
    for path in (root / "cases.csv", tmp_path / "elsewhere" / "cases.csv"):
        write_list(cases, path)
        assert described(root, read_cases(path)) == LAYOUTS[files]
    assert read_cases(root) == cases


def test_order_plays_no_part(tmp_path):
    rng = random.Random(0)
    names = {"_".join(rng.choices(["1", "10", "2", "p1"], k=rng.randint(1, 3))) for _ in range(60)}
    endings = {name: rng.choice(["", "_seg", "-mask", "_GT", ".label"]) for name in sorted(names)}
    lay_out(tmp_path, " ".join(f"images/{n}.nii masks/{n}{e}.mha" for n, e in endings.items()))
    pairs = {(case.id, case.images[0].name, case.label.name) for case in read_cases(tmp_path)}
    assert pairs == {(n, f"{n}.nii", f"{n}{e}.mha") for n, e in endings.items()}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ("notes.txt", "no scans"),
        ("a.mnc", "only a.mnc in a format"),
        ("images/a.nii images/b.nii labels/a.nii", "(?s)b.nii has no label.*--write-list"),
        ("images/a.nii labels/a.nii labels/b.nii", "b.nii is a label with no image"),
        ("images/a.nii images/b.nii labels/x.nii labels/y.nii", "4 of 4"),
        ("images/a.nii labels/x.nii", "2 of 2"),
        ("a.nii b_seg.nii", "2 of 2"),
        ("a.nii b.nii mask.nii", "3 of 3"),
        ("p1/p1_ct.nii p1/p2_seg.nii", "p2_seg.nii is a label with no image"),
        ("images/a.nii images/a.mha labels/a.nii", "a.mha and images/a.nii could each be its im"),
        ("images/a.nii images/a_mask.nii labels/a.nii", "could each be its image"),
        ("a.nii a_seg.nii a_mask.nii", "could each be its label"),
        ("a/ct.nii a/seg.nii a/labels/liver.nii", "could each be its label"),
        ("a/* a/1:SEG a/2:SEG", "could each be its label"),
        ("a/1-scout/* a/2-chest/* a/rs:RTSTRUCT", "3 of 3"),
        ("a/* a/organs.nii", "could each be its image"),
        ("a_t1.nii a_seg.nii a_mask_v2.nii", "a_mask_v2.nii is a label with no image"),
        ("images/a.nii labels/a.nii masks/a.nii", "labels/a.nii and masks/a.nii could each"),
        (
            "a/t1.nii a/t2.nii a/seg.nii b/t1.nii b/seg.nii",
            "b/t1.nii has no file for the channel t2",
        ),
        ("images/a_0000.nii images/a_0002.nii labels/a.nii", "channel 0001"),
        ("a_0000.nii a_0001.nii b_0000.nii", "b_0000.nii has no file for the channel 0001"),
        ("a.nii a_gt.nii b.nii b_gt.nii c_old.nii c_gt.nii", "c_old.nii is named unlike"),
        ("p1/ct.nii p1/seg.nii p2/", "p2 holds no scan"),
        ("train/images/a.nii train/labels/a.nii test/images/b.nii", "split into parts"),
        ("images/train/a.nii labels/train/a.nii", "split into parts"),
    ],
)
def test_what_is_left_over_or_ambiguous_is_refused(tmp_path, files, cause):
    with pytest.raises(DataError, match=cause):
        read_cases(lay_out(tmp_path, files))


def test_a_channel_of_unknown_name_is_refused_until_it_is_chosen(tmp_path):
    lay_out(tmp_path, "a/ct.nii a/body.nii a/pet.nii a/seg.nii")
    with pytest.raises(DataError, match=r"body\.nii may be a channel or a label"):
        read_cases(tmp_path)
    chosen = read_cases(tmp_path, images=["PET", "ct"])
    assert described(tmp_path, chosen) == ["a pet ct a/pet.nii a/ct.nii a/seg.nii"]
    with pytest.raises(DataError, match="no channel 't1'"):
        read_cases(tmp_path, images="t1")


def each(form, ids=(21, 22, 23)):
    return " ".join(form.replace("#", str(name)) for name in ids)


@pytest.mark.parametrize(
    "files",
    [
        "images/#_training.tif mask/#_training_mask.gif 1st_manual/#_manual1.gif",
        "images/#.png masks/#.png vessels/#.png",
        "images/#.png labels/#.png expert_2/#.png",
        "images/#.png labels/#.png labels_v2/#.png",
        "images/#.png masks/#.png #_gt.png",
        "images/#.png masks/#.png lesions/#/a.png lesions/#/b.png",
        "imagesTr/#_0000.nii labelsTr/#.nii rater2/#.nii",
        "#_training.tif #_training_mask.gif #_manual1.gif",
        "#.png #_mask.png #_1stHO.png",
        "#.png #_mask.png manual/#.png",
        "p#/t1.nii p#/brain_mask.nii p#/lesion.nii",
        "p#/t1.nii p#/brain_mask.nii p#/lesion_v2.nii",
        "p#/ct.nii p#/seg.nii p#/seg_rater2.nii",
        "p#/ct.nii p#/seg.nii p#/rater2/seg.nii",
        "p#/images/a.png p#/mask/a.png p#/manual/a.png",
    ],
)
def test_two_candidates_for_the_label_are_refused(tmp_path, files):
    with pytest.raises(DataError, match=r"could each be its label|or a label|no (image|label)"):
        read_cases(lay_out(tmp_path, each(files)))


def test_choosing_channels_does_not_make_a_brain_mask_the_label(tmp_path):
    lay_out(tmp_path, each("p#/t1.nii p#/brain_mask.nii p#/lesion.nii"))
    with pytest.raises(DataError, match="could each be its label"):
        read_cases(tmp_path, images="t1")


def test_other_parts_and_outputs_beside_the_masks_are_no_rivals(tmp_path):
    files = "images/#.png masks/#.png predictions/#.png test_images/#.png val_masks/#.png"
    assert len(read_cases(lay_out(tmp_path, each(files)))) == 3


@pytest.mark.parametrize(
    "files",
    [
        each("p#/CT/image/* p#/CT/mask/RS.dcm:RTSTRUCT p#/PET/image/* p#/PET/mask/RS.dcm:RTSTRUCT"),
        each("p#_t1.nii p#_t1_seg.nii p#_flair.nii p#_flair_seg.nii"),
        each("images/p#_ct.nii labels/p#_ct.nii images/p#_pet.nii labels/p#_pet.nii"),
        each("CT/p#/image.nii CT/p#/seg.nii MR/p#/image.nii MR/p#/seg.nii"),
        "p1/ct.nii p1/seg.nii p2/pet.nii p2/seg.nii",
    ],
    ids=range(5),
)
def test_modalities_are_not_mixed_in_one_channel(tmp_path, files):
    with pytest.raises(DataError, match="mix modalities"):
        read_cases(lay_out(tmp_path, files))


def test_the_tags_tell_the_modalities_of_series_with_other_names(tmp_path):
    lay_out(tmp_path, "p1/3/* p1/3/rs:RTSTRUCT p1/4/* p1/4/rs:RTSTRUCT")
    assert len(read_cases(tmp_path)) == 2
    for path in set((tmp_path / "p1/4").iterdir()) - {tmp_path / "p1/4/rs"}:
        header = pydicom.dcmread(path)
        header.Modality = "PT"
        header.save_as(path)
    with pytest.raises(DataError, match=r"mix modalities.*PT in"):
        read_cases(tmp_path)


@pytest.mark.parametrize(
    ("files", "spare", "count"),
    [
        ("c#/imaging.nii c#/seg.nii", "c#/parts/cyst-1_gt-1.nii c#/parts/cyst-1_gt-2.nii", 3),
        ("p#/p#_f1.nii p#/p#_f1_gt.nii p#/p#_f9.nii p#/p#_f9_gt.nii", "p#/p#_4d.nii", 6),
        ("p#_ED.nii p#_ED_gt.nii p#_ES.nii p#_ES_gt.nii", "p#_half_sequence.nii", 6),
        ("p#/t1.nii p#/t2.nii p#/seg.nii", "p21/screenshot.png", 3),
        ("images/#.nii labels/#.nii", "bodies/#.nii", 3),
    ],
)
def test_what_cannot_be_every_cases_label_or_channel_is_left_out(tmp_path, files, spare, count):
    cases = read_cases(lay_out(tmp_path, each(files)))
    first = spare.split()[0].replace("#", "21")
    with pytest.warns(DataWarning, match=f"{first}.* left out"):
        assert read_cases(lay_out(tmp_path, each(spare))) == cases and len(cases) == count


def test_a_frame_that_lost_its_label_is_not_left_out(tmp_path):
    lay_out(tmp_path, each("p#/p#_f1.nii p#/p#_f1_gt.nii p#/p#_f9.nii p#/p#_f9_gt.nii"))
    (tmp_path / "p22/p22_f9_gt.nii").unlink()
    with pytest.raises(DataError, match=r"p22_f9\.nii has no label"):
        read_cases(tmp_path)


@pytest.mark.parametrize(
    ("label", "images", "channels"),
    [
        ("labels/sub-#/ses-1/anat/sub-#_ses-1_T2w_label-lesion_seg.nii", None, ["T2w"]),
        ("labels/sub-#/ses-1/anat/sub-#_ses-1_T2w_seg-manual.nii", ["T2w", "T1w"], ["T2w", "T1w"]),
        ("manual/sub-#/ses-1/anat/sub-#_ses-1_space-T1w_desc-x_mask.nii", None, ["T1w"]),
        ("sub-#/ses-1/sub-#_ses-1_dseg.nii", None, ["T1w", "T2w"]),
    ],
)
def test_bids(tmp_path, label, images, channels):
    files = " ".join(
        f"sub-#/ses-1/{kind}/sub-#_ses-1_{suffix}.nii"
        for kind, suffix in (("anat", "T1w"), ("anat", "T2w"), ("func", "task-rest_bold"))
    )
    other = "derivatives/prep/sub-#/anat/sub-#_space-MNI_dseg.nii sourcedata/sub-#/sub-#_T1w.nii"
    lay_out(tmp_path, each(f"{files} {other} derivatives/{label} dataset_description.json"))
    with pytest.warns(DataWarning, match="space-MNI_dseg.nii.* left out"):
        cases = read_cases(tmp_path, images=images)
    assert [case.id for case in cases] == [f"sub-{n}_ses-1" for n in (21, 22, 23)]
    assert [path.stem.rpartition("_")[2] for path in cases[0].images] == channels
    assert cases[0].label == tmp_path / "derivatives" / label.replace("#", "21")
    lay_out(tmp_path, "derivatives/more/sub-21/ses-1/anat/sub-21_ses-1_T2w_label-cord_seg.nii")
    with pytest.raises(DataError, match="cord"):
        read_cases(tmp_path, images=images)


def test_bids_as_people_write_it(tmp_path):
    raw = "sub-#/anat/sub-#_space-MNI_T1w.nii sub-#/anat/sub-#_mod-T1w_defacemask.nii"
    drawn = "derivatives/a/sub-#/sub-#_space-MNI_T1w_lesion-manual.nii"
    cases = read_cases(lay_out(tmp_path, each(f"{raw} {drawn}")))
    assert (len(cases[0].images), cases[0].label) == (1, tmp_path / drawn.replace("#", "21"))
    with pytest.raises(DataError, match="could each be its label"):
        read_cases(lay_out(tmp_path, each("derivatives/b/sub-#/sub-#_desc-brain_mask.nii")))


def test_labelme_files_are_the_labels_if_there_are_no_others(tmp_path):
    lay_out(tmp_path, "images/a.png images/b.png images/notes.json")
    for name in "ab":
        (tmp_path / f"images/{name}.json").write_text('{"shapes": [], "imagePath": "x"}')
    assert described(tmp_path, read_cases(tmp_path))[1] == "b images/b.png images/b.json"
    lay_out(tmp_path, "masks/a.png masks/b.png")
    assert described(tmp_path, read_cases(tmp_path))[1] == "b images/b.png masks/b.png"


@pytest.mark.parametrize(
    ("name", "text", "kind"),
    [
        ("annotations/all.json", '{"images": [], "annotations": []}', "COCO"),
        ("rle.csv", "ImageId,EncodedPixels\na.png,1 3 10 5\n", "run.length"),
        ("rle.csv", "id,image,segmentation\na,images/a.png,1 3 10 5\n", "run.length"),
    ],
)
def test_coco_and_run_lengths_are_named(tmp_path, name, text, kind):
    lay_out(tmp_path, f"images/a.png {name}")
    (tmp_path / name).write_text(text)
    for source in (tmp_path, tmp_path / name):
        with pytest.raises(DataError, match=f"(?s){kind}.*reader"):
            TrainLoader(source, PatchSpec((4, 4), 2), cache=False)


def test_scans_in_another_format_are_not_lost_in_silence(tmp_path):
    with pytest.warns(DataWarning, match=r"b\.mnc and c\.img"):
        assert len(read_cases(lay_out(tmp_path, "a.nii b.mnc c.img"))) == 1


def test_links_are_followed_but_not_in_circles(tmp_path):
    root = lay_out(tmp_path / "data", "a/ct.nii")
    (root / "b").symlink_to(lay_out(tmp_path / "far", "ct.nii"))
    (root / "a" / "back").symlink_to(root)
    assert described(root, read_cases(root)) == ["a ct a/ct.nii -", "b ct b/ct.nii -"]


def test_a_dataset_json_still_decides(tmp_path):
    lay_out(tmp_path, "images/a.nii labels/a.nii x.nii y.nii")
    training = [{"image": "x.nii", "label": "y.nii"}]
    (tmp_path / "dataset.json").write_text(json.dumps({"training": training}))
    assert described(tmp_path, read_cases(tmp_path)) == ["x x.nii y.nii"]
