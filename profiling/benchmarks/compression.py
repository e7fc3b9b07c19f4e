"""Compressed cache entries, against nnU-Net's files and against plain entries.

    python profiling/benchmarks/compression.py [disk] [patches] [--shared FOLDER] [--folder KEEP]

disk: for the real CT, entries must take no more than the blosc2 files that nnU-Net's own planning
and preprocessing write. It needs the extra `nnunet`.

patches: on the CT and BraTS rows, a patch must take at most twice the CPU of one from a plain
entry, and read at most half the bytes from a cold disk. The two are timed in alternation on one
thread, and figures are medians of rounds. It needs Linux and 3 GB of disk.

Exits with 1 if a limit is missed.
"""

import argparse
import contextlib
import gc
import io
import json
import os
import resource
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from field_rows import ROWS, make_loader, write_cases

import segloader as sl
from segloader.loaders.base import reader_of

LISTS = "ct.csv", "ct_dicom.csv"


def verdict(is_met):
    return "" if is_met else "  MISSED"


def size_of(folder, pattern):
    return sum(path.stat().st_size for path in folder.rglob(pattern))


def nnunet_size(case, folder):
    """The bytes of the case's blosc2 files, as a data set of its own, so at its own spacing."""
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api
    from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    number = len(list((folder / "raw").glob("Dataset*"))) + 1
    raw, made = (folder / part / f"Dataset{number:03}_CT" for part in ("raw", "preprocessed"))
    scan = sl.io.load_case(case, orientation=None)
    files = raw / "imagesTr/a_0000.nii.gz", raw / "labelsTr/a.nii.gz"
    for array, path in zip((scan.image[..., 0], scan.label), files, strict=True):
        path.parent.mkdir(parents=True)
        image = sitk.GetImageFromArray(array)
        image.SetSpacing(scan.spacing[::-1])
        sitk.WriteImage(image, path)
    labels = {"background": 0} | {str(n): n for n in range(1, int(scan.label.max()) + 1)}
    about = {"channel_names": {"0": "CT"}, "labels": labels, "numTraining": 1}
    (raw / "dataset.json").write_text(json.dumps(about := about | {"file_ending": ".nii.gz"}))
    with contextlib.redirect_stdout(io.StringIO()):
        api.extract_fingerprints([number], num_processes=1, verbose=True)
        plans = PlansManager(api.plan_experiment_dataset(number)[0])
        DefaultPreprocessor(verbose=False).run_case_save(
            str(made / "a"),
            files[:1],
            files[1],
            plans,
            plans.get_configuration("3d_fullres"),
            about,
        )
    return size_of(made, "*.b2nd")


def check_disk(args, folder):
    print(f"\n{'kB on disk':20}{'plain':>9}{'bricks':>9}{'nnU-Net':>9}{'share':>7}")
    met, scans = True, args.shared / "data/clinical/totalsegmentator"
    with tempfile.TemporaryDirectory(dir=folder) as own:
        os.environ.update({f"nnUNet_{n}": f"{own}/{n}" for n in ("raw", "preprocessed", "results")})
        for case in (case for name in LISTS for case in sl.read_cases(scans / name)):
            sizes = []
            for compress in (False, True):
                cache, spec = Path(own, f"{case.id} {compress}"), sl.PatchSpec((8, 8, 8), 118)
                sl.TestLoader([case], spec, cache=cache, compress=compress)
                sizes.append(size_of(cache, "*.safetensors"))
            sizes.append(nnunet_size(case, Path(own)))
            met &= (share := sizes[1] / sizes[2]) <= 1
            figures = "".join(f"{size / 1000:9.0f}" for size in sizes)
            print(f"{case.id:20}{figures}{share:7.2f}{verdict(share <= 1)}", flush=True)
    return met


def cpu_of(loader, numbers):
    """Milliseconds for each patch of a batch."""
    start = time.process_time()
    reader_of(loader).read(numbers)
    return (time.process_time() - start) * 1e3 / len(numbers)


def median_cpu(loaders, batches, rounds):
    times = [
        [[cpu_of(loader, numbers) for loader in loaders] for numbers in batches]
        for _ in range(rounds + 1)  # the first one compiles
    ]
    return np.median(np.mean(times[1:], axis=1), axis=0)


def cold_bytes(make, cache, batches):
    """Megabytes read for each patch, when no batch finds anything in memory."""
    read = 0
    for numbers in batches:
        gc.collect()  # the system keeps a file's pages while an earlier loader maps them
        reader = reader_of(make())
        for path in cache.glob("*.safetensors"):
            with open(path, "rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        reader.pager.is_on = True  # as it is once a batch has read from disk
        before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        reader.read(numbers)
        read += resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before
        del reader
    return read * 512 / 1e6 / sum(map(len, batches))


def check_patches(args, folder):
    print(f"\n{'A patch':32}{'plain':>9}{'bricks':>9}{'ratio':>7}{'limit':>7}")
    met = True
    for name in ("totalsegmentator", "brats"):
        row = ROWS[name]._replace(cases=args.cases)
        cases, caches = write_cases(row, folder / name), [folder / f"{name} {n}" for n in "01"]
        makers = [partial(make_loader, row, cases, caches[n], compress=bool(n)) for n in (0, 1)]
        batches = [range(n * row.batch, (n + 1) * row.batch) for n in range(args.batches)]
        cpu = median_cpu([make() for make in makers], batches, args.rounds)
        read = [cold_bytes(*each, batches[:8]) for each in zip(makers, caches, strict=True)]
        for title, (plain, bricks), limit in [("CPU ms", cpu, 2), ("MB read", read, 0.5)]:
            met &= (ratio := bricks / plain) <= limit
            figures = f"{plain:9.1f}{bricks:9.1f}{ratio:7.2f}{limit:7.2f}"
            print(f"{f'{name}, {title}':32}{figures}{verdict(ratio <= limit)}", flush=True)
    return met


def main() -> int:
    checks = {"disk": check_disk, "patches": check_patches}
    shared = os.environ.get("SEGLOADER_SHARED", Path(__file__).parents[3] / "shared")
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=", ".join(checks))
    parser.add_argument("--shared", type=Path, default=shared, help="the folder of real scans")
    parser.add_argument("--folder", type=Path, help="keep the data and caches here, for next time")
    parser.add_argument("--cases", type=int, default=4)
    parser.add_argument("--batches", type=int, default=24, help="in a round")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if not set(args.checks) <= set(checks):
        parser.error(f"the checks are {', '.join(checks)}")
    warnings.simplefilter("ignore", sl.DataWarning)
    with tempfile.TemporaryDirectory() as temporary:
        (folder := (args.folder or Path(temporary)).resolve()).mkdir(exist_ok=True)
        missed = [name for name in args.checks or checks if not checks[name](args, folder)]
    print(f"\nMissed: {', '.join(missed)}" if missed else "\nAll limits are met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
