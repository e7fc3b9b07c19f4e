"""Each command in the manual's table of public data sets, on a small imitation of the download."""

import argparse
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from segloader import PatchSpec, TrainLoader, load_case
from segloader.cases.splits import patients_of
from segloader.cli import train
from segloader.cli._arguments import class_names_from, list_from
from tests.files import write_series

PAGE = (Path(__file__).parents[2] / "docs/datasets.md").read_text("utf-8")
COMMANDS = dict(re.findall(r"^\| (.+?) \| `segloader train (.+?)` \|", PAGE, re.MULTILINE))
BRATS = "ASNR-MICCAI-BraTS2023-GLI-Challenge-TrainingData/BraTS-GLI-0000#-000/BraTS-GLI-0000#-000"
ISLES = "sub-strokecase000#/ses-0001/{}sub-strokecase000#_ses-0001"

# A folder, and in it the scans, the labels and the other files of patient #. A / ends a series.
DOWNLOADS = {
    "KiTS23": (
        "kits23/dataset/case_0000#/",
        "imaging.nii.gz",
        "segmentation.nii.gz",
        " ".join(f"instances/kidney_instance-1_annotation-{n}.nii.gz" for n in (1, 2, 3)),
    ),
    "ACDC": (
        "database/training/patient00#/",
        "patient00#_frame01.nii.gz patient00#_frame1#.nii.gz",
        "patient00#_frame01_gt.nii.gz patient00#_frame1#_gt.nii.gz",
        "patient00#_4d.nii.gz Info.cfg",
    ),
    "ISLES 2022 (BIDS)": (
        "ISLES-2022/",
        f"{ISLES.format('dwi/')}_dwi.nii.gz {ISLES.format('dwi/')}_adc.nii.gz",
        f"derivatives/{ISLES.format('')}_msk.nii.gz",
        f"{ISLES.format('anat/')}_FLAIR.nii.gz derivatives/{ISLES.format('')}_snp.png",
    ),
    "DRIVE": (
        "DRIVE/training/",
        "images/2#_training.tif",
        "1st_manual/2#_manual1.gif",
        "mask/2#_training_mask.gif",
    ),
    "CHAOS (CT)": ("Train_Sets/CT/#/", "DICOM_anon/", "Ground/", ""),
    "3D-IRCADb-01": (
        "3Dircadb1/3Dircadb1.#/",
        "PATIENT_DICOM/",
        "MASKS_DICOM/liver/",
        "MASKS_DICOM/skin/ LABELLED_DICOM/ MESHES_VTK/liver.vtk",
    ),
    "Medical Segmentation Decathlon": (
        "Task04_Hippocampus/",
        "imagesTr/hippocampus_00#.nii.gz",
        "labelsTr/hippocampus_00#.nii.gz",
        "imagesTs/hippocampus_01#.nii.gz",
    ),
    "BraTS 2023": (BRATS, "-t1c.nii.gz -t1n.nii.gz -t2f.nii.gz -t2w.nii.gz", "-seg.nii.gz", ""),
    "TotalSegmentator": (
        "Totalsegmentator_dataset_v201/s000#/",
        "ct.nii.gz",
        "segmentations/liver.nii.gz segmentations/spleen.nii.gz",
        "",
    ),
    "ISIC 2018": (
        "ISIC2018_Task1",
        "-2_Training_Input/ISIC_000000#.jpg",
        "_Training_GroundTruth/ISIC_000000#_segmentation.png",
        "-2_Training_Input/LICENSE.txt",
    ),
}
DRAWN = np.zeros((4, 16, 16), np.uint8)
DRAWN[:3, 2:9, 3:12] = 1  # unlike its mirror image along each axis


def write(name, voxels, patient):
    def edit(header, z):
        header.PatientID, header.SeriesInstanceUID = str(patient), f"1.2.{len(name)}.{patient}"

    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith("Ground/"):  # numbered like the slices' files, which run from the top down
        path.mkdir()
        for number, plane in enumerate(voxels[::-1]):
            Image.fromarray(plane * 255).save(path / f"liver_GT_{number:03}.png")
    elif name.endswith("/"):
        for number, file in enumerate(write_series(path, voxels.astype(np.int16), edit=edit)[::-1]):
            file.rename(path / f"i{number:04},0000b.dcm")
    elif name.endswith(".nii.gz"):
        sitk.WriteImage(sitk.GetImageFromArray(voxels), path)
    elif name.endswith((".png", ".gif")):
        Image.fromarray(voxels[0] * 255).save(path)
    elif name.endswith((".tif", ".jpg")):
        Image.fromarray(np.dstack(voxels[:3])).save(path)
    else:
        path.write_text("notes")
    return path.absolute()


def test_the_table_has_ten_data_sets():
    assert COMMANDS.keys() == DOWNLOADS.keys() and len(COMMANDS) == 10


@pytest.mark.parametrize("name", DOWNLOADS)
def test_the_command_pairs_and_reads_the_download(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder, *kinds = DOWNLOADS[name]
    rng, scans = np.random.default_rng(0), set()
    for patient in (1, 2, 3):
        for kind, files in enumerate(kinds):
            for file in files.split():
                voxels = [rng.integers(0, 255, DRAWN.shape, np.uint8), DRAWN, DRAWN | 1][kind]
                voxels = np.roll(voxels, 8, 1) if "spleen" in file else voxels
                path = write(f"{folder}{file}".replace("#", str(patient)), voxels, patient)
                scans |= {path} if kind == 0 else set()
    if "Decathlon" in name:
        row = json.dumps({"image": kinds[0], "label": kinds[1]})
        rows = [json.loads(row.replace("#", n)) for n in "123"]
        Path(folder, "dataset.json").write_text(json.dumps({"training": rows}))
    train.add_arguments(parser := argparse.ArgumentParser())
    args = parser.parse_args(shlex.split(COMMANDS[name]))
    listed = list_from(args, args.data)
    assert {path for case in listed.cases for path in case.images} == scans
    assert len(set(patients_of(listed.cases, None)[0].values())) == 3
    assert bool(listed.warnings) == (name in ("KiTS23", "ACDC"))
    listed.warnings.clear()
    given = {"class_names": names} if (names := class_names_from(args)) else {}
    spec = PatchSpec.from_cases(listed, cache=False, **given)
    assert spec.num_classes == len(names or "01")
    for case in TrainLoader(listed, spec, cache=False).cases:
        label = load_case(case).label
        np.testing.assert_array_equal(label == label[0, 2, 3], DRAWN[: len(label)])
