"""Seconds until the first batches on a new machine: with an empty cache, and nothing compiled.

    python profiling/benchmarks/first_batch.py [OTHER_CHECKOUT] [--cases 24]

The scans are generated CTs of 160×512×512 as .nii.gz, and the recipe is nnU-Net's. Its rarer steps
are compiled when a patch first needs them, so the time for 32 patches is given too.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import SimpleITK as sitk
from workloads import make_scan

import segloader as sl


def measure(folder: Path) -> None:
    warnings.simplefilter("ignore", sl.DataWarning)  # the scans are copies of one another
    spec, start = sl.PatchSpec((64,) * 3, 3, spacing=(1.5,) * 3), time.perf_counter()
    loader = sl.TrainLoader(folder / "cases.csv", spec, augment=sl.augment.nnunet(spec))
    times = [time.perf_counter() - start]
    for number in range(32):
        loader[number]
        times.append(time.perf_counter() - start)
    print(f"loader {times[0]:5.1f}   first patch {times[1]:5.1f}   32 patches {times[-1]:5.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("other", type=Path, nargs="?", help="another checkout")
    parser.add_argument("--cases", type=int, default=24)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), ["image,label"]
        for kind, array in zip("ab", make_scan((160, 512, 512), 0), strict=True):
            sitk.WriteImage(sitk.GetImageFromArray(array), folder / f"{kind}.nii.gz", True, 1)
            for number in range(args.cases):
                os.link(folder / f"{kind}.nii.gz", folder / f"{kind}{number}.nii.gz")
        rows += [f"a{number}.nii.gz,b{number}.nii.gz" for number in range(args.cases)]
        (folder / "cases.csv").write_text("\n".join(rows))
        for title, root in (("other", args.other), ("here", Path(__file__).parents[2])):
            if root:
                print(f"{title:7}", end="", flush=True)
                with tempfile.TemporaryDirectory() as empty:
                    own = {"NUMBA_CACHE_DIR": empty, "SEGLOADER_CACHE": empty, "TQDM_DISABLE": "1"}
                    env = os.environ | own | {"PYTHONPATH": str(root.resolve())}
                    subprocess.run(
                        [sys.executable, __file__, "--measure", name], env=env, check=True
                    )


if __name__ == "__main__":
    measure(Path(sys.argv[2])) if sys.argv[1:2] == ["--measure"] else main()
