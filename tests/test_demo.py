import json
import re
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from segloader import PatchSpec, load_case, read_cases
from segloader.cli import main
from segloader.inference import score_folder
from tests.inference.scans import write_case

TEST_DATA = Path(__file__).parents[1] / "test_data"
WITHOUT_EXTRAS = """
import sys
from importlib.machinery import PathFinder

class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, *args):
        return None if name == "torch" else PathFinder.find_spec(name, *args)

sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
from segloader import *
from segloader.cli import main
sys.exit(main())
"""


def test_demo_learns_the_phantoms_without_torch(tmp_path):
    command = [sys.executable, "-c", WITHOUT_EXTRAS, "demo", "--steps", "120"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    out = tmp_path / "runs/demo"
    spec = PatchSpec.load(out / "spec.json")
    with zipfile.ZipFile(out / "model.keras") as saved:
        assert "segloader" not in str(json.loads(saved.read("config.json"))["config"])
    for name in ("validation", "test"):
        printed = float(re.search(rf"{name.title()} Dice: (\S+)", done.stdout)[1])
        scores = score_folder(out / f"phantoms/{name}.csv", spec, out / name)
        assert printed == pytest.approx(scores[["dice_1", "dice_2"]].mean().mean(), abs=1e-3)
        assert printed > 0.6


def test_demo_takes_a_folder_of_pictures_without_a_test_list(tmp_path, capsys):
    mask = np.zeros((21, 30), np.uint8)
    mask[5:15, 8:20] = 255
    for name in ("train", "validation"):
        write_case(tmp_path, name, mask, ending=".png")
        row = f"{name},images/{name}.png,labels/{name}.png"
        (tmp_path / f"{name}.csv").write_text(f"id,image,label\n{row}\n")
    out = tmp_path / "out"
    assert main(["demo", "--data", str(tmp_path), "--steps", "2", "--output", str(out)]) == 0
    assert "Validation Dice" in capsys.readouterr().out
    assert list(pd.read_csv(out / "validation/scores.csv")["id"]) == ["validation"]
    assert (out / "validation/validation.png").exists()


def test_demo_names_a_missing_list(tmp_path, capsys):
    assert main(["demo", "--data", str(tmp_path), "--output", str(tmp_path / "out")]) == 1
    assert "has no train.csv" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_demo_replaces_no_files_but_its_own(tmp_path, capsys):
    (tmp_path / "model.keras").write_text("mine")
    assert main(["demo", "--output", str(tmp_path)]) == 1
    assert "could be lost" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_test_data_is_small_and_is_what_its_script_makes(tmp_path, monkeypatch):
    assert sum(path.stat().st_size for path in TEST_DATA.rglob("*")) < 2_000_000
    monkeypatch.setattr(sys, "argv", ["make_phantoms.py", str(tmp_path)])
    runpy.run_path(str(TEST_DATA / "make_phantoms.py"), run_name="__main__")
    for name in ("train.csv", "validation.csv", "test.csv"):
        for kept, made in zip(
            read_cases(TEST_DATA / name), read_cases(tmp_path / name), strict=True
        ):
            kept, made = load_case(kept), load_case(made)
            np.testing.assert_array_equal(kept.image, made.image)
            np.testing.assert_array_equal(kept.label, made.label)
            assert np.unique(kept.label).tolist() == [0, 1, 2]
