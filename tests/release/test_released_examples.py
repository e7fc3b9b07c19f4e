"""The examples in the release's manual run unchanged."""

import os
import re
import runpy
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((Path(__file__).parent / "recorded" / "examples").glob("*.txt"))
EXTRAS = {"ops": "torch", "profiling": "matplotlib"}


def code_today(name):
    page = ROOT / "README.md" if name == "README" else ROOT / "docs" / f"{name}.md"
    text = page.read_text("utf-8") if page.exists() else ""
    blocks = re.findall(r"(<!-- not run -->\s*)?```python\n(.*?)```", text, re.S)
    return "\n".join(code for skipped, code in blocks if not skipped)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.stem)
def test_a_released_pages_examples_run(example, tmp_path, monkeypatch):
    if example.read_text("utf-8") == code_today(example.stem):
        pytest.skip("today's page has the same code, which tests/test_examples.py runs")
    if example.stem in EXTRAS:
        pytest.importorskip(EXTRAS[example.stem])
    shutil.copytree(ROOT / "test_data", tmp_path, dirs_exist_ok=True)
    shutil.copy(example, tmp_path / "page.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    assert len(runpy.run_path("page.py")) > len(runpy.run_path(os.devnull))
