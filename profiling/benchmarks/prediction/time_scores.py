"""Time the scoring of one large scan, and measure the memory that it takes beyond its two labels.

    python profiling/benchmarks/prediction/time_scores.py [--shape Z Y X] [--classes N]

Each class is a box. A good prediction is the label moved by a voxel, one with strays has ten wrong
voxels of each class anywhere, and a noisy one has one voxel in a hundred at random. To compare two
versions, run this file with each on PYTHONPATH.
"""

import argparse
import time
import tracemalloc

import numpy as np

from segloader.inference.scores.metrics import score_arrays


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--shape", type=int, nargs=3, default=(300, 512, 512), metavar="N")
    parser.add_argument("--classes", type=int, default=117, metavar="N")
    args = parser.parse_args()
    rng, label = np.random.default_rng(0), np.zeros(args.shape, np.uint8)
    for number in range(1, args.classes + 1):
        starts = rng.integers(np.multiply(args.shape, 7) // 8)
        sides = zip(starts, args.shape, strict=True)
        label[tuple(slice(start, start + size // 8) for start, size in sides)] = number
    structures = [(number,) for number in range(1, args.classes + 1)]
    for name, wrong in (("good", 0), ("strays", 10 * args.classes), ("noisy", label.size // 100)):
        prediction = np.roll(label, 1, axis=2)
        prediction.flat[rng.integers(label.size, size=wrong)] = 1 + np.arange(wrong) % args.classes
        for tolerance in (None, 1.0):
            tracemalloc.start()
            start = time.process_time()
            score_arrays(prediction, label, (1.5, 1, 1), structures, tolerance=tolerance)
            seconds, peak = time.process_time() - start, tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            print(
                f"{name:7}tolerance={tolerance!s:5}{seconds:7.2f} s of CPU"
                f"{peak / label.size:6.1f} bytes a voxel"
            )


if __name__ == "__main__":
    main()
