"""The manual's examples, the notebooks and the profiling script run as they are written."""

import doctest
import inspect
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import segloader as sl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    blocks = re.findall(r"(<!-- not run -->\s*)?```python\n(.*?)```", page.read_text("utf-8"), re.S)
    return [code for skipped, code in blocks if not skipped]


def run(arguments, folder):
    environment = {**os.environ, "SEGLOADER_QUICK": "1", "MPLBACKEND": "Agg"}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda page: page.name
)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    if page.name == "pytorch.md":
        pytest.importorskip("torch")
    shutil.copytree(ROOT / "test_data", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    (tmp_path / "page.py").write_text("\n".join(examples(page)), "utf-8")
    assert len(runpy.run_path("page.py")) > len(runpy.run_path(os.devnull))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def public_names():
    """Each public thing once, by its shortest path."""
    found = {}
    for module in [sl, *(getattr(sl, name) for name in sl.__all__)]:
        for name in getattr(module, "__all__", ()) if inspect.ismodule(module) else ():
            if not inspect.ismodule(thing := getattr(module, name)):
                found.setdefault(id(thing), (f"{module.__name__}.{name}", thing))
    return dict(found.values())


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: (\S+)", (ROOT / "docs" / "reference.md").read_text("utf-8"), re.M)
    assert sorted(listed) == sorted(public_names())


def test_the_docstrings_examples_run(tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for name, thing in public_names().items():
        if not (inspect.isclass(thing) or inspect.isfunction(thing)):
            continue
        for test in doctest.DocTestFinder().find(thing, name, globs={"sl": sl, "np": np}):
            if test.examples:
                monkeypatch.chdir(shutil.copytree(ROOT / "test_data", tmp_path / test.name))
                runner.run(test)
    assert runner.tries > 20 and not runner.failures


@pytest.mark.parametrize(
    ("script", "product"),
    [
        ("profiling/time_loaders.py", "train-3D.prof"),
        ("notebooks/profile_loaders.py", "*.prof"),
    ],
)
def test_the_profiling_examples_run_at_a_small_size(script, product, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SEGLOADER_QUICK", "1")
    monkeypatch.setenv("MPLBACKEND", "Agg")
    monkeypatch.setattr(sys, "argv", [script])
    runpy.run_path(str(ROOT / script), run_name="__main__")
    assert capsys.readouterr().out
    assert list(tmp_path.rglob(product))


@pytest.mark.parametrize(("script", "product"), [("notebooks/train_unet.py", "*.keras")])
def test_scripts_and_notebooks_run_at_a_small_size(script, product, tmp_path):
    assert run([ROOT / script], tmp_path)
    assert list(tmp_path.rglob(product))


def test_importing_segloader_loads_nothing_heavy(tmp_path):
    loaded = run(["-c", "import segloader, sys; print(*sys.modules)"], tmp_path).split()
    assert "segloader" in loaded
    assert not {"tensorflow", "torch", "numba", "SimpleITK", "pandas", "numpy"} & set(loaded)
