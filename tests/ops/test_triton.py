"""The CUDA kernels without a GPU. Triton fixes its mode when imported, so each has a process."""

from importlib.util import find_spec

import pytest

from tests.ops.helpers import run_python

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")

# The op's part of the GPU check must do without these.
INTERPRET = """
import runpy, sys, types
sys.modules.update(dict.fromkeys(["tensorflow", "keras", "SimpleITK", "numba"]))
import pytest, torch
gpu_check = types.SimpleNamespace(**runpy.run_path("profiling/gpu_check.py"))
for row in gpu_check.benchmark("cpu", torch.uint8, side=12, points=6, repeats=1):
    print(row)
assert gpu_check.pytest_command()[-1] == "tests/ops"
tests = ["tests/ops", "-k", "test_sampler.py", "-m", "not gpu"]
sys.exit(pytest.main([*tests, "-q", "-p", "no:cacheprovider", "--basetemp", sys.argv[1]]))
"""


def test_the_sampler_tests_and_the_gpu_benchmark_pass_in_the_interpreter(tmp_path):
    output = run_python("-c", INTERPRET, tmp_path / "inner", TRITON_INTERPRET="1")
    assert output.count("× as fast") == 2
    assert " passed" in output


@pytest.mark.parametrize("imports", ["tensorflow numba triton", "triton numba tensorflow"])
def test_the_kernels_compile_for_sm_80_and_sm_90_beside_other_llvms(tmp_path, imports):
    names = [name for name in imports.split() if find_spec(name)]
    output = run_python("-m", "tests.ops.compile_kernels", *names, TRITON_CACHE_DIR=str(tmp_path))
    for target in ("sm_80", "sm_90"):
        for kernel in ("forward", "grid_gradient", "volume_gradient"):
            assert f"{kernel} {target} int32" in output
        assert names[0] == "triton" or f"grid_gradient {target} int64" in output
