"""Time and peak memory of caching one CT whose label is a folder of masks, beside SimpleITK.

    python profiling/benchmarks/data/mask_folder.py [--masks 117] [--shape 300 512 512]

The masks are balls, one to a .nii.gz file, as TotalSegmentator writes its organs. segloader fills
an empty cache in a process of its own; SimpleITK only reads the same files.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np


def write(folder, shape, masks):
    rng = np.random.default_rng(0)
    (folder / "masks").mkdir()
    scan = rng.integers(-100, 100, shape, np.int16)
    nibabel.save(nibabel.Nifti1Image(scan.T, np.eye(4)), folder / "ct.nii.gz")
    cell = np.array(shape) // 5
    ball = sum((axis / n - 0.5) ** 2 for axis, n in zip(np.indices(cell), cell, strict=True)) < 0.2
    for number in range(masks):
        mask, corner = np.zeros(shape, np.uint8), np.unravel_index(number % 125, (5, 5, 5)) * cell
        mask[*map(slice, corner, corner + cell)] = ball
        nibabel.save(nibabel.Nifti1Image(mask.T, np.eye(4)), folder / f"masks/{number:03}.nii.gz")


def with_segloader(folder):
    import segloader as sl

    case = sl.Case("ct", folder / "ct.nii.gz", folder / "masks")
    spec = sl.PatchSpec((8, 8, 8), len(list(case.label.iterdir())) + 1, labels="sparse")
    return lambda: sl.TrainLoader([case], spec, cache=folder / "cache")


def with_simpleitk(folder):
    import SimpleITK as sitk

    return lambda: [sitk.ReadImage(path).GetSize() for path in folder.rglob("*.nii.gz")]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--masks", type=int, default=117)
    parser.add_argument("--shape", type=int, nargs=3, default=(300, 512, 512))
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.run:
        name, folder = args.run[0], Path(args.run[1])
        if name == "write":
            return write(folder, tuple(args.shape), args.masks)
        job = {"segloader": with_segloader, "SimpleITK": with_simpleitk}[name](folder)
        wall, cpu = time.perf_counter(), time.process_time()
        job()
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        return print(f"{name:10} {wall:6.1f} s, {cpu:6.1f} s of CPU, at most {peak:.2f} GB")
    with tempfile.TemporaryDirectory() as folder:
        for name in ("write", "segloader", "SimpleITK"):
            subprocess.run([sys.executable, *sys.argv, "--run", name, folder], check=True)


if __name__ == "__main__":
    main()
