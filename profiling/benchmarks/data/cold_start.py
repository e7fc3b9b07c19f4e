"""Time filling the cache from CT-sized .nii.gz files, beside SimpleITK's plain read of them.

    python profiling/benchmarks/data/cold_start.py [--cases 4] [--slices 160] [--list cases.csv]

Filling includes every check, reorienting, statistics, foreground locations, the checksum and
writing the entry. The peer only calls sitk.ReadImage on the same images and labels. All files
are in the page cache, imports and numba's compiled code are loaded beforehand, and each figure
is the median of alternating rounds; ratios are taken within a round. Exits with 1 if filling is
the slower.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from segloader.cache.store import Store
from segloader.io import Case, read_cases


def make_ct(folder: Path, name: str, shape: tuple[int, int, int], seed: int) -> Case:
    """A noisy body with twelve organs, in a round field of view, stored as RAS as most are."""
    rng = np.random.default_rng(seed)
    z, y, x = np.ix_(*(np.linspace(-1, 1, n, dtype=np.float32) for n in shape))
    label = np.zeros(shape, np.uint8)
    for organ in range(1, 13):
        (cz, cy, cx), radius = rng.uniform(-0.45, 0.45, 3).tolist(), rng.uniform(0.08, 0.3)
        label[(z - cz) ** 2 / 4 + (y - cy) ** 2 + (x - cx) ** 2 < radius**2] = organ
    body = np.where((y / 0.6) ** 2 + (x / 0.8) ** 2 < 1, np.float32(20), np.float32(-1000))
    image = body + label * np.float32(15) + 15 * rng.standard_normal(shape, np.float32)
    image = np.where(y**2 + x**2 < 1, image, -1024).astype(np.int16)
    case = Case(name, folder / f"{name}.nii.gz", folder / f"{name}_label.nii.gz")
    for array, path in ((image, case.images[0]), (label, case.label)):
        volume = sitk.GetImageFromArray(array)
        volume.SetSpacing((0.8, 0.8, 2.0))
        volume.SetDirection((-1, 0, 0, 0, -1, 0, 0, 0, 1))
        sitk.WriteImage(volume, str(path))
    return case


def timed(work, *args) -> tuple[float, float]:
    cpu, wall = time.process_time(), time.perf_counter()
    work(*args)
    return time.process_time() - cpu, time.perf_counter() - wall


def compare(cases: list[Case], folder: Path, rounds: int) -> bool:
    def read(case):
        for path in (*case.images, case.label):
            sitk.ReadImage(str(path))

    def plain(threads):
        with ThreadPoolExecutor(threads) as pool:
            return timed(lambda: list(pool.map(read, cases)))

    def fill():
        with tempfile.TemporaryDirectory(dir=folder) as cache:
            return timed(lambda: Store(cases, cache=cache))

    fill()
    cores = sorted(os.sched_getaffinity(0))
    faster = True
    print(f"{'ms per case':28}{'CPU':>8}{'wall':>8}")
    for count in sorted({1, min(len(cores), len(cases), 8)}):
        os.sched_setaffinity(0, cores[:count])  # the store starts one thread for each core
        runs = np.array([(plain(count), fill()) for _ in range(rounds)])
        theirs, ours = np.median(runs, axis=0) * 1000 / len(cases)
        print(f"{f'sitk.ReadImage, {count} core(s)':28}{theirs[0]:8.0f}{theirs[1]:8.0f}")
        print(f"{f'cache fill, {count} core(s)':28}{ours[0]:8.0f}{ours[1]:8.0f}")
        ratios = np.median(runs[:, 0] / runs[:, 1], axis=0)
        print(f"{'  times faster':28}{ratios[0]:8.2f}{ratios[1]:8.2f}")
        faster &= bool((ratios > 1).all())
    os.sched_setaffinity(0, cores)
    return faster


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", type=int, default=4)
    parser.add_argument("--slices", type=int, default=160, help="of 512×512 voxels")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--list", help="time the cases of this list instead")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if args.list:
            cases = read_cases(args.list)
        else:
            shape = (args.slices, 512, 512)
            cases = [make_ct(folder, f"ct{n}", shape, n) for n in range(args.cases)]
        size = sum(path.stat().st_size for case in cases for path in (*case.images, case.label))
        print(f"{len(cases)} cases of {size / len(cases) / 1e6:.2f} MB on disk")
        return 0 if compare(cases, folder, args.rounds) else 1


if __name__ == "__main__":
    raise SystemExit(main())
