"""Time `segloader.ops.grid_sample_3d` on the CPU against torch's sampler and Keras's.

    python profiling/benchmarks/compare_ops.py

96³ points are sampled from a 256³ uint8 volume: a rotated patch, and scattered points. Each peer
gets its coordinates ready-made in its own convention, so only the volume's conversion and the
sampling are timed. The contenders take turns, and their results are checked against each other.
"""

import argparse
import os
import statistics
import time

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from segloader import ops

TARGETS = {"torch": 4.0, "keras": 1.0}  # the least speed-up over each peer


def grids(side, points):
    """Voxel indices (points, points, points, 3), by name."""
    line = np.arange(points) - (points - 1) / 2
    patch = np.stack(np.meshgrid(line, line, line, indexing="ij")[::-1], axis=-1)
    rotation = Rotation.from_euler("xyz", [20, 25, 30], degrees=True).as_matrix()
    found = {
        "rotated": patch @ rotation.T + (side - 1) / 2,
        "scattered": np.random.default_rng(0).uniform(0, side - 1, patch.shape),
    }
    return {name: torch.tensor(grid, dtype=torch.float32) for name, grid in found.items()}


def contenders(volume, grid):
    """Functions that give the same samples, by name."""
    import keras
    import tensorflow as tf

    unit_grid = (grid * (2 / (volume.shape[-1] - 1)) - 1)[None]
    tf_volume, tf_grid = ops.to_tensorflow(volume), ops.to_tensorflow(grid)
    tf_zyx = ops.to_tensorflow(grid.flip(-1).movedim(-1, 0))
    tf_scalars = tf_volume[0]

    def with_torch():
        return torch.nn.functional.grid_sample(volume[None].float(), unit_grid, align_corners=True)

    def with_keras(volume, zyx):
        return keras.ops.image.map_coordinates(tf.cast(volume, "float32"), zyx, 1, "constant")

    graph, compiled = tf.function(with_keras), tf.function(with_keras, jit_compile=True)
    return {
        "segloader": lambda: ops.grid_sample_3d(volume, grid),
        "segloader, TensorFlow tensors": lambda: ops.grid_sample_3d(tf_volume, tf_grid),
        "torch": with_torch,
        "keras": lambda: with_keras(tf_scalars, tf_zyx),
        "keras, tf.function": lambda: graph(tf_scalars, tf_zyx),
        "keras, XLA": lambda: compiled(tf_scalars, tf_zyx),
    }


def measure(functions, repeats):
    """Each function's median time in milliseconds, after a first call whose result is checked."""
    first, *others = (np.asarray(function()).ravel() for function in functions.values())
    for other in others:
        np.testing.assert_allclose(other, first, atol=0.05)
    times = {name: [] for name in functions}
    for _ in range(repeats):
        for name, function in functions.items():
            start = time.perf_counter()
            np.asarray(function())  # waits, if the work is asynchronous
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(each) for name, each in times.items()}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--side", type=int, default=256, help="voxels along the volume's side")
    parser.add_argument("--points", type=int, default=96, help="points along the grid's side")
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args(arguments)

    shape = (1, *[args.side] * 3)
    volume = torch.tensor(np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8))
    print(f"{args.points}³ points, {args.side}³ uint8, {torch.get_num_threads()} torch threads")
    missed = False
    for layout, grid in grids(args.side, args.points).items():
        times = measure(contenders(volume, grid), args.repeats)
        print(f"\n{layout:<32}{'ms':>8}{'× segloader':>13}")
        for name, ms in times.items():
            ratio, target = ms / times["segloader"], TARGETS.get(name)
            verdict = ""
            if target:
                verdict = f"  target {target:g}: {'met' if ratio >= target else 'MISSED'}"
                missed |= ratio < target
            print(f"{name:<32}{ms:8.1f}{ratio:13.1f}{verdict}")
    return int(missed)


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or TensorFlow would take a GPU
    raise SystemExit(main())
