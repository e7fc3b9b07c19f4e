"""One set of data options serves every command."""

import numpy as np
import pytest

from segloader import PatchSpec, TrainLoader, read_cases
from segloader.cli import main
from tests.files import classes, noise, save

PATTERNS = ["--images", "t2={id}/b.nii", "t1={id}/a.nii", "--label", "{id}/drawn.nii"]
READER = """
import numpy as np, SimpleITK as sitk
def read(path):
    return sitk.GetImageFromArray(np.loadtxt(path, "i2")) if str(path).endswith(".dat") else None
def kept(path):
    return read(path)
kept.version = 1
"""


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SEGLOADER_CACHE", str(tmp_path / "cache"))
    for n in range(3):
        (folder := tmp_path / f"data/p{n}").mkdir(parents=True)
        save(noise(seed=n), folder / "a.nii")
        save(noise(seed=n + 9), folder / "b.nii")
        save(classes(), folder / "drawn.nii")


def test_check_offers_patterns_and_then_says_which_files_it_took(capsys):
    assert main(["check", "data"]) == 1
    assert '--images "{id}/a.nii" --label "{id}/drawn.nii"' in capsys.readouterr().out
    assert main(["check", "data", *PATTERNS, "--write-list", "cases.csv"]) == 0
    assert "as for p0: t2 p0/b.nii, t1 p0/a.nii, label p0/drawn.nii" in capsys.readouterr().out
    assert [path.name for path in read_cases("cases.csv")[0].images] == ["b.nii", "a.nii"]


def test_cache_fill_makes_the_entries_that_a_loader_of_the_patterns_uses(tmp_path):
    assert main(["cache", "fill", "data", *PATTERNS]) == 0
    entries = set((tmp_path / "cache").glob("*.safetensors"))
    cases = read_cases("data", images=PATTERNS[1:3], label=PATTERNS[4])
    TrainLoader(cases, PatchSpec((4, 4), 3))
    assert len(entries) == 3 and set((tmp_path / "cache").glob("*.safetensors")) == entries


def test_cache_fill_warns_without_a_line_of_source(capsys):
    masks = ["--label", "liver={id}/drawn.nii", "--label", "cyst={id}/drawn.nii"]
    assert main(["cache", "fill", "data", *PATTERNS[:3], *masks, "--structures", "cyst"]) == 0
    assert "warning: These segments" in capsys.readouterr().err


def test_structures_choose_among_named_masks(capsys):
    masks = ["--label", "liver={id}/drawn.nii", "--label", "cyst={id}/drawn.nii"]
    assert main(["check", "data", *PATTERNS[:3], *masks, "--structures", "cyst"]) == 0
    shares = [line.split() for line in capsys.readouterr().out.splitlines() if "share_" in line]
    assert [(line[0], line[-1]) for line in shares[1:]] == [("share_1", "cyst")]


def test_a_reader_serves_check_and_cache_fill(tmp_path, capsys):
    (tmp_path / "own_reader.py").write_text(READER)
    np.savetxt("data/p0/x.dat", np.arange(20).reshape(4, 5), "%d")
    given = ["data", "--images", "{id}/x.dat", "--reader"]
    assert main(["check", *given, "own_reader.py:read"]) == 0
    assert ["maximum_0", "19", "19", "19", "1"] in map(
        str.split, capsys.readouterr().out.split("\n")
    )
    assert main(["cache", "fill", *given, "own_reader.py:read"]) == 1
    assert "`version`" in capsys.readouterr().err
    assert main(["cache", "fill", *given, "own_reader.py:kept"]) == 0


def test_a_refusal_advises_flags_and_not_arguments_of_python(capsys):
    save(noise(), "data/p1/a.nii", spacing=(1, 1, 1))
    for command in (["check"], ["cache", "fill"]):
        assert main([*command, "data", *PATTERNS]) == 1
        assert "pass --resample." in "".join(capsys.readouterr())
    assert main(["check", "data", *PATTERNS, "--resample"]) == 0
