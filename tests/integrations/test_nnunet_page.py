"""The commands of docs/nnunet.md plan, train, validate and predict with the real nnU-Net."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

ROOT = Path(__file__).parents[2]
SHAPE = (8, 16, 16)


def write_data_set(folder):
    raw = folder / "raw" / "Dataset004_Boxes"
    for part in (raw / "imagesTr", raw / "labelsTr", folder / "scans"):
        part.mkdir(parents=True)
    for n in range(5):
        label = np.zeros(SHAPE, np.uint8)
        label[2:6, 3 + n : 9 + n, 4:10] = 1
        image = sitk.GetImageFromArray(np.random.default_rng(n).normal(3.0 * label))
        sitk.WriteImage(image, raw / f"imagesTr/box{n}_0000.nii.gz")
        sitk.WriteImage(sitk.GetImageFromArray(label), raw / f"labelsTr/box{n}.nii.gz")
    sitk.WriteImage(image, folder / "scans/new_0000.nii.gz")
    description = {
        "channel_names": {"0": "MRI"},
        "labels": {"background": 0, "box": 1},
        "numTraining": 5,
        "file_ending": ".nii.gz",
    }
    (raw / "dataset.json").write_text(json.dumps(description))


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.strip()


@pytest.mark.skipif(not importlib.util.find_spec("nnunetv2"), reason="needs nnunetv2")
def test_the_pages_example_runs(tmp_path):
    example = re.search(r"```sh\n(.*?)```", (ROOT / "docs/nnunet.md").read_text("utf-8"), re.S)[1]
    variable, module = re.search(r'export (\w+)="\$\(python -m (\S+)\)"', example).groups()
    commands = re.findall(r"(?m)^nnUNetv2_.*", example)
    commands += [line.replace("3d_fullres", "2d") for line in commands[1:]]
    write_data_set(tmp_path)
    environment = os.environ | {
        variable: python("-m", module),
        **{f"nnUNet_{name}": str(tmp_path / name) for name in ("raw", "preprocessed", "results")},
        **dict.fromkeys(["nnUNet_n_proc_DA", "nnUNet_def_n_proc", "OMP_NUM_THREADS"], "1"),
    }
    runner = Path(__file__).with_name("run_nnunet_commands.py")
    output = python(runner, input="\n".join(commands), cwd=tmp_path, env=environment, timeout=600)

    assert output.count("segloader: 5 cases take about") == 2
    for configuration in ("3d_fullres", "2d"):
        model = f"Dataset004_Boxes/nnUNetTrainerSegloader__nnUNetPlans__{configuration}/fold_0"
        summary = json.loads((tmp_path / "results" / model / "validation/summary.json").read_text())
        assert len(summary["metric_per_case"]) == 1
    assert output.count("done with new") == 2
    assert sitk.ReadImage(tmp_path / "predictions/new.nii.gz").GetSize() == SHAPE[::-1]
