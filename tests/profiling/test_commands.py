import argparse
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import segloader as sl
from segloader.cli import preview, profile
from segloader.profiling.report import baseline
from segloader.sampling.placement import Placement
from tests.profiling.helpers import DATA, FLAT, spin

LIST = DATA / "validation.csv"


def run(command, *arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(parser.parse_args(map(str, arguments)))


QUICK = "--batches", 1, "--seconds", 0.005, "--no-augment"


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(baseline, "_BATCHES", 2)
    monkeypatch.setattr(baseline, "_TURNS", 5)
    monkeypatch.setattr(
        "segloader.profiling.sources.loaders._is_worth_processes", lambda steps: False
    )


def test_profile_opens_with_a_verdict_and_writes_everything(tmp_path, capsys):
    out = tmp_path / "my results"
    assert run(profile, LIST, "-o", out, "--step-ms", 0.001, *QUICK) == 0
    stems = [f"{name}-{dim}" for dim in ("3D", "2D") for name in ("train", "validation", "test")]
    assert {path.name for path in out.iterdir()} == {
        *(stem + end for stem in stems for end in (".prof", ".csv", ".trace.json")),
        *("stages.csv", "steps.csv", "threads.csv", "memory.csv", "stages.png", "threads.png"),
        *("per-case.prof", "per-case.csv", "per-case-steps.csv", "baseline.json", "report.html"),
    }
    stages = pd.read_csv(out / "stages.csv")
    assert (stages["loader"] + "-" + stages["dim"]).tolist() == stems
    text = capsys.readouterr().out
    assert text.startswith("A GPU that takes 0.001 ms a step will wait for data")
    assert all(words in text for words in ("cores", "The limit is", f"snakeviz '{out}"))
    assert len(text.splitlines()) <= 24


def test_a_slowdown_is_named_and_the_report_holds_only_text(tmp_path, capsys, monkeypatch):
    listed = pd.read_csv(LIST).head(1).map(lambda cell: DATA / cell).assign(id="<img src=x>")
    listed.to_csv(tmp_path / "list.csv", index=False)
    names = "air", "</svg><script>alert(1)</script>", "a & b"
    sl.PatchSpec(FLAT.shape, 3, class_names=names).save(tmp_path / "spec.json")
    arguments = tmp_path / "list.csv", "-o", tmp_path, "--spec", tmp_path / "spec.json", *QUICK
    arguments += "--batch-size", 16
    keras.Sequential([keras.Input((16, 16, 2)), keras.layers.Dense(3, "softmax")]).save(
        tmp_path / "model.keras"
    )
    assert run(profile, *arguments, "--verbose", "--model", tmp_path / "model.keras") == 0
    assert "stitching" in (tmp_path / "per-case-steps.csv").read_text()
    text = capsys.readouterr().out
    assert text.startswith("This machine can feed a GPU whose step takes")
    assert text.count("the top 15 functions") == 4

    first, draw = (tmp_path / "baseline.json").read_bytes(), Placement.voxel
    monkeypatch.setattr(Placement, "voxel", lambda *given: (spin(0.0015), draw(*given))[1])
    assert run(profile, *arguments, "--baseline", tmp_path) == 1
    assert "of which place patch (get sample) adds" in " ".join(capsys.readouterr().out.split())
    assert (tmp_path / "baseline.json").read_bytes() == first

    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda name, _: tags.add(name), texts.append
    parser.feed(page := (tmp_path / "report.html").read_text("utf-8"))
    assert not tags & {"script", "link"} and "<img src=x>" not in page
    assert "http" not in re.sub('http-equiv|base64,[^"]*', "", page)
    titles = "Against the baseline", "Stages", "Cores against throughput", "Timeline", "Patches"
    assert {*titles, "Top functions", "<img src=x>"} <= set(texts)
    assert all(any(text.startswith(start) for text in texts) for start in (*names[1:], "snakeviz "))


def test_figures_that_do_not_count_give_no_verdict(tmp_path, capsys, monkeypatch, busy_machine):
    """The machine is busy, and the baseline's own turns differ too much to judge by."""
    monkeypatch.setattr(baseline, "measure", lambda *_: {"train-2D": {"a": [1.5] * 5}})
    baseline.save(tmp_path, {"train-2D": {"a": [0.1, 0.5, 1, 2, 4]}}, {})
    before = (tmp_path / "baseline.json").read_bytes()
    arguments = LIST, "--shape", 16, 16, "-o", tmp_path, "--step-ms", 0.001, *QUICK
    assert run(profile, *arguments, "--baseline", tmp_path) == 3
    assert (tmp_path / "baseline.json").read_bytes() == before
    screen, page = capsys.readouterr().out, (tmp_path / "report.html").read_text("utf-8")
    assert screen.startswith("No verdict: the machine was too busy")
    for text in (screen, page):
        assert "No verdict against" in text and "too busy" in text
        assert not re.search(
            "will (not )?wait|GPU waits|limit|cores needed|best change|slower", text
        )
    assert not re.search('class="(good|bad)"', page)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("stages.csv", "loader,dim", "Write a new one"),
        ("baseline.json", '{"format": "segloader-baseline", "version": 4}', "of version 4"),
        ("baseline.json", '{"format": "segloader-baseline", "version": 1, "costs": 3}', "damaged"),
        ("baseline.json", "[", "damaged"),
    ],
)
def test_what_cannot_be_a_baseline_is_explained(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(sl.DataError, match=message):
        run(profile, LIST, "-o", tmp_path / "out", "--baseline", tmp_path)
    assert not (tmp_path / "out").exists()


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
        (profile, ["--cold", "--no-cache"], "cannot go with"),
        (profile, ["--model", "missing.keras"], "cannot be loaded"),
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
for name in set(profiling.__all__) - {"WaitLogger", "Pipeline"}:
    assert getattr(profiling, name).__doc__
print(sorted({"tensorflow", "torch", "matplotlib"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_our_loaders_are_profiled_without_tensorflow(tmp_path):
    code = f"""
import sys
sys.modules["tensorflow"] = sys.modules["keras"] = None
import segloader as sl
from segloader import cli, profiling
from segloader.profiling.report import baseline
baseline._BATCHES = baseline._TURNS = 2
arguments = ["profile", {str(LIST)!r}, "--shape", "16", "16", "--batches", "1", "--seconds", "0.01"]
assert cli.main([*arguments, "--no-augment"]) == 0
test = sl.TestLoader({str(LIST)!r}, sl.PatchSpec((16, 16), 3))
assert profiling.diagnose(test, lambda batch: batch.sum(), batch_size=2, seconds=0.005).step_seconds
assert profiling.preview_grid(test).any()
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert (tmp_path / "profiles/report.html").exists()
