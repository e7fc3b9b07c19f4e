import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]


def reference(volume, index, mode="bilinear"):
    """torch's sampler in float64, at voxel indices. A border of zeros lets an axis have size 1."""
    if volume.ndim == 4:
        return reference(volume[None], index[None], mode)[0]
    padded = torch.nn.functional.pad(volume.double(), [1] * 6)
    last = torch.tensor(padded.shape[:1:-1], device=index.device) - 1
    unit = (index.double() + 1) / last * 2 - 1
    return torch.nn.functional.grid_sample(padded, unit, mode, align_corners=True)


def random_volume(shape, dtype=torch.float32, seed=0):
    """Values over the whole range of an integer dtype, or within ±100."""
    values = torch.rand(shape, generator=torch.Generator().manual_seed(seed))
    if dtype.is_floating_point:
        return (200 * values - 100).to(dtype)
    info = torch.iinfo(dtype)
    return (info.min + values * (info.max - info.min)).long().to(dtype)


def random_index(shape, volume, seed=1):
    """Points in and around the volume, clear of voxels' centres and edges, where results jump."""
    generator = torch.Generator().manual_seed(seed)
    size = torch.tensor(volume.shape[:-4:-1])
    halves = (torch.rand((*shape, 3), generator=generator) * (2 * size + 4) - 3).floor()
    return (halves + 0.1 + 0.8 * torch.rand((*shape, 3), generator=generator)) / 2


def run_python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout
