"""The benchmark scripts, at toy size. test_triton.py runs the GPU benchmark's code."""

import runpy

import pytest
import torch

from tests.ops.helpers import ROOT


def script(name):
    return runpy.run_path(str(ROOT / "profiling" / f"{name}.py"))


def test_the_gpu_check_fails_without_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert script("gpu_check")["main"]([]) == 2
    assert "No GPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    "ms, megabytes, missed",
    [((1, 2), (1, 4), False), ((1, 1.9), (1, 4), True), ((1, 2), (1, 3.9), True)],
)
def test_the_gpu_check_reports_a_missed_target(ms, megabytes, missed):
    row = script("gpu_check")["Row"](torch.uint8, 256, 96, "forward", ms, megabytes)
    assert row.missed == missed == ("MISSED" in str(row))


def test_the_cpu_benchmarks_contenders_agree():
    pytest.importorskip("tensorflow")
    compare = script("benchmarks/compare_ops")
    volume = torch.arange(12**3).view(1, 12, 12, 12).to(torch.uint8)
    functions = compare["contenders"](volume, compare["grids"](12, 4)["rotated"])
    assert compare["measure"](functions, repeats=1).keys() >= {"segloader", "torch", "keras"}
    with pytest.raises(AssertionError):
        compare["measure"](functions | {"wrong": lambda: torch.zeros(4**3)}, repeats=1)
