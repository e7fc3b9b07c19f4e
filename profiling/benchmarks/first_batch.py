"""How long a new process takes to start, as a share of another checkout's time.

    python profiling/benchmarks/first_batch.py [new] [warm] [--other CHECKOUT] [--rounds 3]

new: the first patch with an empty cache and nothing compiled on the machine, from generated CTs of
160×512×512 as .nii.gz, with nnU-Net's recipe. It is timed from this checkout, and from a wheel of
it, which holds compiled kernels. Rarer steps come later, so 32 patches are timed too.

warm: a list of many small cases, which are all in the cache.

Figures are medians of alternating rounds; ratios are taken within a round.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from workloads import make_scan

HERE = Path(__file__).parents[2]
START = """
import json, sys, time, warnings
launched, clock = float(sys.argv[2]), getattr(time, sys.argv[3])
import segloader as sl
warnings.simplefilter("ignore", sl.DataWarning)  # the scans are copies of one another
sl.TrainLoader
start = clock()
"""
NEW = """
spec = sl.PatchSpec((64,) * 3, 3, spacing=(1.5,) * 3)
loader = sl.TrainLoader(sys.argv[1], spec, augment=sl.augment.nnunet(spec))
times = {"loader": clock() - start}
loader[0]
times["first patch"] = clock() - start
for number in range(1, 32):
    loader[number]
print(json.dumps(times | {"32 patches": clock() - start}))
"""
WARM = """
loader = sl.TrainLoader(sys.argv[1], sl.PatchSpec((8,) * 3, 3))
times = {"loader": clock() - start}
next(iter(loader.batches(4)))
times["first batch"] = clock() - start
print(json.dumps(times | {"with Python and imports": clock() - launched}))
"""


def write_list(folder: Path, shape: tuple[int, int, int], count: int) -> Path:
    folder.mkdir()
    for kind, array in zip("ab", make_scan(shape, 0), strict=True):
        sitk.WriteImage(sitk.GetImageFromArray(array), folder / f"{kind}.nii.gz", True, 1)
        for number in range(count):
            os.link(folder / f"{kind}.nii.gz", folder / f"{kind}{number}.nii.gz")
    rows = (f"a{number}.nii.gz,b{number}.nii.gz" for number in range(count))
    (folder / "cases.csv").write_text("\n".join(["image,label", *rows]))
    return folder / "cases.csv"


def installed_wheel(folder: Path) -> Path:
    source, start = folder / "source", time.perf_counter()
    shutil.copytree(HERE / "segloader", source / "segloader", ignore=lambda *_: ["__pycache__"])
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(HERE / name, source)
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*install, "--target", folder / "wheel", source], check=True)
    count = len(list(folder.glob("wheel/**/*.nbc")))
    assert count, "the wheel holds no kernels: install it with pip -v to see why"
    print(f"Building the wheel took {time.perf_counter() - start:.0f} s, for {count} kernels.")
    return folder / "wheel"


def timed(program: str, table: Path, root: Path, clock: str, **variables: object) -> dict:
    variables |= {"PYTHONPATH": root.resolve(), "TQDM_DISABLE": 1}
    env = os.environ | {name: str(value) for name, value in variables.items()}
    launched = str(time.time() if clock == "time" else 0)
    command = [sys.executable, "-P", "-c", START + program, table, launched, clock]
    return json.loads(subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout)


def compare(roots: dict[str, Path], measure, rounds: int, target: str) -> None:
    runs = {name: [] for name in roots}
    for turn in range(rounds):
        for name in list(roots)[:: -1 if turn % 2 else 1]:
            runs[name].append(measure(name))
    print(f"{'seconds':26}{''.join(f'{name:>16}' for name in roots)}")
    for figure in runs["here"][0]:
        times = {name: np.array([run[figure] for run in own]) for name, own in runs.items()}
        print(f"{figure:26}", end="")
        for own in times.values():
            ratio = f" ({np.median(own / times['other']):.2f})" if "other" in times else ""
            print(f"{f'{np.median(own):.2f}{ratio}':>16}", end="")
        print()
    print(target, flush=True)


def new(folder: Path, roots: dict[str, Path], args: argparse.Namespace) -> None:
    table = write_list(folder / "scans", (160, 512, 512), args.scans)
    roots = roots | {"wheel": installed_wheel(folder)}

    def measure(name):
        with tempfile.TemporaryDirectory(dir=folder) as empty:
            caches = {"NUMBA_CACHE_DIR": empty, "SEGLOADER_CACHE": empty}
            return timed(NEW, table, roots[name], args.clock, **caches)

    compare(roots, measure, args.rounds, "The first patch should take 0.33 of the other's time.")


def warm(folder: Path, roots: dict[str, Path], args: argparse.Namespace) -> None:
    table = write_list(folder / "small", (12, 12, 12), args.cases)
    # An installed package has its bytecode.
    bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder / "bytecode"}

    def measure(name):
        caches = {"NUMBA_CACHE_DIR": folder / "numba", "SEGLOADER_CACHE": folder / name}
        return timed(WARM, table, roots[name], args.clock, **caches, **bytecode)

    for name in roots:
        measure(name)
    compare(roots, measure, args.rounds, "A warm start should take 0.20 of the other's time.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", default=["new", "warm"], metavar="new | warm")
    parser.add_argument("--other", type=Path, help="another checkout")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scans", type=int, default=24, help="for new")
    parser.add_argument("--cases", type=int, default=10_000, help="for warm")
    parser.add_argument("--clock", choices=["time", "process_time"], default="time")
    args = parser.parse_args()
    roots = ({"other": args.other} if args.other else {}) | {"here": HERE}
    for part in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            {"new": new, "warm": warm}[part](Path(folder), roots, args)


if __name__ == "__main__":
    main()
