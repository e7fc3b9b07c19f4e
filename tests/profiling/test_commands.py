import argparse
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import segloader as sl
from segloader.cli import preview, profile
from tests.profiling.helpers import DATA, FLAT

LIST = DATA / "validation.csv"


def run(command, *arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(parser.parse_args(map(str, arguments)))


def test_profile_writes_everything_in_2d_and_3d(tmp_path, capsys):
    out = tmp_path / "my results"
    assert run(profile, LIST, "-o", out, "--batches", 2, "--no-augment") == 0
    stems = [f"{name}-{dim}" for dim in ("3D", "2D") for name in ("train", "validation", "test")]
    assert {path.name for path in out.iterdir()} == {
        *(stem + end for stem in stems for end in (".prof", ".csv", ".trace.json")),
        *("stages.csv", "steps.csv", "threads.csv", "memory.csv", "stages.png", "threads.png"),
    }
    stages = pd.read_csv(out / "stages.csv")
    assert (stages["loader"] + "-" + stages["dim"]).tolist() == stems
    text = capsys.readouterr().out
    assert all(f"snakeviz '{out / stem}.prof'" in text for stem in stems)
    assert text.count("the top 15 functions") == 6


def test_profile_works_without_the_extra(tmp_path, capsys, monkeypatch):
    for name in ("matplotlib", "matplotlib.figure", "psutil"):
        monkeypatch.setitem(sys.modules, name, None)
    FLAT.save(tmp_path / "spec.json")
    arguments = "--spec", tmp_path / "spec.json", "--batches", 1, "--no-augment"
    assert run(profile, LIST, "-o", tmp_path, *arguments) == 0
    assert len(list(tmp_path.glob("*.prof"))) == 3
    assert capsys.readouterr().out.count("segloader[profiling]") == 2
    with pytest.raises(sl.DataError, match="profiling extra"):
        run(preview, LIST)


def test_preview_writes_a_picture(tmp_path):
    path = tmp_path / "new/look.png"
    assert run(preview, LIST, "--shape", 32, 32, "--count", 4, "--no-augment", "-o", path) == 0
    pixels = np.asarray(Image.open(path).convert("RGB"))
    assert (pixels == (0xE6, 0x9F, 0)).all(axis=-1).any()  # class 1


def test_inputs_are_never_overwritten(tmp_path):
    for name, top in [("scan.png", 200), ("stages.png", 1)]:
        Image.fromarray(np.eye(16, dtype=np.uint8) * top).save(tmp_path / name)
    (tmp_path / "list.csv").write_text("id,image,label\na,scan.png,stages.png\n")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for command, out in [(preview, tmp_path / "scan.png"), (profile, tmp_path)]:
        with pytest.raises(sl.DataError, match="one of the inputs"):
            run(command, tmp_path / "list.csv", "-o", out)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}

    shutil.copytree(DATA, tmp_path / "data")
    listed = shutil.copy(LIST, tmp_path / "data/train-3D.csv")
    with pytest.raises(sl.DataError, match="one of the inputs"):
        run(profile, listed, "-o", tmp_path / "data")


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [
        (preview, ["--shape", 8], "Z Y X"),
        (preview, ["--channel", 2], "channel must be from 0 to 1"),
        (preview, ["-o", "look.txt"], r"end in \.png"),
        (profile, ["--engine", "steam"], "engine must be"),
        (profile, ["--spec", "missing.json"], r"missing\.json"),
    ],
)
def test_bad_arguments(command, arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(sl.DataError, match=message):
        run(command, LIST, *arguments)
    assert not list(tmp_path.iterdir())


def test_importing_is_light():
    code = """
import sys, segloader.cli.preview, segloader.cli.profile
from segloader import profiling
assert not {"pandas", "numba"} & set(sys.modules)
for name in set(profiling.__all__) - {"WaitLogger"}:
    assert getattr(profiling, name).__doc__
print(sorted({"tensorflow", "torch", "matplotlib", "psutil"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
