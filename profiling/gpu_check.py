"""Run the GPU tests, then time `grid_sample_3d` against torch's sampler on the GPU.

    python profiling/gpu_check.py

It needs torch with CUDA, Triton, NumPy, SciPy, numba, lazy-loader, pytest and Hypothesis. The tests
of the bridge run too where TensorFlow is installed, and those of the loaders with SimpleITK as
well. The exit status is 0 if the tests pass and the targets are met, 1 if not, and 2 without a GPU.

It changes no setting, so start it as you would a training. One test fails, and says what to set,
if TensorFlow would claim the whole GPU. Triton needs a C compiler and Python.h.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
SPEED_TARGET, MEMORY_TARGET = 2.0, 0.25  # of torch's sampler, for the uint8 volumes
WORKLOADS = [  # the volume's dtype and side, and the grid's side
    (torch.uint8, 256, 96),
    (torch.uint8, 512, 128),
    (torch.uint8, 1024, 256),
    (torch.float16, 512, 128),
    (torch.float32, 512, 128),
]


@dataclass
class Row:
    """One workload; each pair is (segloader, torch)."""

    dtype: torch.dtype
    side: int
    points: int
    task: str
    ms: tuple[float, float]
    megabytes: tuple[float, float] | None  # a call's peak, beyond its inputs; None off a GPU
    input_megabytes: float = 0.0  # the same for both

    @property
    def missed(self):
        slow = self.ms[1] < SPEED_TARGET * self.ms[0]
        large = self.megabytes is not None and self.megabytes[0] > MEMORY_TARGET * self.megabytes[1]
        return self.dtype == torch.uint8 and (slow or large)

    def __str__(self):
        text = f"{self.points}³ from {self.side}³ {str(self.dtype).removeprefix('torch.')}"
        text = f"{text:<26}{self.task:<20}{self.ms[0]:.3f} ms against {self.ms[1]:.3f}"
        text += f" ({self.ms[1] / self.ms[0]:.1f}× as fast)"
        if self.megabytes is not None:
            ours, theirs = self.megabytes
            text += f", {ours:.0f} MB against {theirs:.0f} ({ours / theirs:.0%})"
            text += f" beyond {self.input_megabytes:.0f} MB of inputs"
        return text + ("  MISSED" if self.missed else "")


def pytest_command():
    """The GPU tests whose packages are installed. Files that need TensorFlow skip themselves."""
    everything = find_spec("tensorflow") and find_spec("SimpleITK")
    return [sys.executable, "-m", "pytest", "-m", "gpu", "tests" if everything else "tests/ops"]


def benchmark(device, dtype, side, points, repeats):
    """Time a rotated patch, forward and then with the grid's gradient too."""
    from segloader.ops import grid_sample_3d

    generator = torch.Generator(device).manual_seed(0)
    shape = (1, 1, side, side, side)
    volume = torch.randint(256, shape, generator=generator, dtype=torch.uint8, device=device)
    volume = volume.to(dtype)
    turn = torch.linalg.matrix_exp(torch.tensor([[0, -0.5, 0.4], [0.5, 0, -0.3], [-0.4, 0.3, 0]]))
    line = torch.arange(points) - (points - 1) / 2
    patch = torch.stack(torch.meshgrid(line, line, line, indexing="ij")[::-1], dim=-1)
    grid = ((patch @ turn.T)[None] * (2 / (side - 1))).to(device).requires_grad_()  # in [-1, 1]
    offset = torch.full((3,), -1.0, device=device)
    inv_scale = torch.full((3,), (side - 1) / 2, device=device)
    upstream = torch.ones((1, 1, points, points, points), device=device)
    samplers = (
        lambda: grid_sample_3d(volume, grid, offset, inv_scale),
        lambda: torch.nn.functional.grid_sample(volume.float(), grid, align_corners=True),
    )

    def forward(sampler):
        with torch.no_grad():
            return sampler()

    def both(sampler):
        return torch.autograd.grad(sampler(), grid, upstream)[0]

    # The slope jumps at a voxel's centre, where a few points round to different sides.
    for task, scale in ((forward, 1.0), (both, (side - 1) / 2)):
        error = (task(samplers[0]) - task(samplers[1])).abs() / scale
        if not (error <= 0.25).float().mean() >= 0.999:
            raise AssertionError(f"The samplers disagree on {side}³ {dtype}, by {error.max()}.")
    for name, task, inputs in (
        ("forward", forward, [volume, grid]),
        ("forward + backward", both, [volume, grid, upstream]),
    ):
        ms = tuple(milliseconds(task, sampler, device, repeats) for sampler in samplers)
        memory = None
        if device == "cuda":
            memory = tuple(peak_bytes(task, sampler) / 1e6 for sampler in samplers)
        yield Row(dtype, side, points, name, ms, memory, sum(each.nbytes for each in inputs) / 1e6)


def milliseconds(task, sampler, device, repeats):
    """The median wall time of a call, with its launch and until the device has finished."""
    wait = torch.get_device_module(device).synchronize
    times = []
    for _ in range(repeats):
        wait()
        start = time.perf_counter()
        task(sampler)
        wait()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def peak_bytes(task, sampler):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    task(sampler)
    return torch.cuda.max_memory_allocated() - before


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=50)
    args = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        print(f"No GPU: torch {torch.__version__} finds no CUDA device.", file=sys.stderr)
        return 2
    if os.environ.get("TRITON_INTERPRET"):
        print("Unset TRITON_INTERPRET, or the kernels will not run on the GPU.", file=sys.stderr)
        return 2

    failed = subprocess.run(pytest_command(), cwd=ROOT).returncode != 0
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"Targets for uint8: {SPEED_TARGET:g}× as fast, in {MEMORY_TARGET:.0%} of the memory")
    for dtype, side, points in WORKLOADS:
        try:
            for row in benchmark("cuda", dtype, side, points, args.repeats):
                print(row)
                failed |= row.missed
        except torch.OutOfMemoryError:
            print(f"{points}³ from {side}³ {dtype}: not measured, the GPU's memory is too small")
    return int(failed)


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))  # a checkout is enough; installing it would bring TensorFlow
    raise SystemExit(main())
