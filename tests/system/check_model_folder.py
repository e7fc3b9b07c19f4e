"""Does a copy of a model's folder predict the same voxels from a wheel in a new environment?

    python tests/system/check_model_folder.py model scans/

It predicts with this checkout, builds a wheel, installs that with its dependencies in a new virtual
environment, and predicts there with a copy of the folder. Other options go to `segloader predict`.
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import numpy as np
import SimpleITK as sitk

ROOT = Path(__file__).resolve().parents[2]


def run(*command, **options):
    print("$", *command, flush=True)
    subprocess.run(list(map(str, command)), check=True, **options)


def install(work, borrow):
    """The Python of a new environment that has a wheel of this checkout."""
    source = work / "source"  # as building leaves files behind
    shutil.copytree(
        ROOT / "segloader", source / "segloader", ignore=shutil.ignore_patterns("__pycache__")
    )
    for path in filter(Path.is_file, ROOT.iterdir()):
        shutil.copy(path, source)
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", work, source)
    shutil.rmtree(source)
    venv.create(home := work / "environment")
    paths = sysconfig.get_paths("venv", {"base": home, "platbase": home})
    python = Path(paths["scripts"], "python.exe" if os.name == "nt" else "python")
    pip = sys.executable, "-m", "pip", "--python", python, "install", "-q"
    run(*pip, *["--no-deps"] * borrow, *work.glob("*.whl"), cwd=work, env=bare_environment(work))
    if borrow:
        Path(paths["purelib"], "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return python


def bare_environment(work):
    kept = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return {**kept, "SEGLOADER_CACHE": str(work / "cache")}


def differences(first, second):
    """For each prediction, how many of its voxels differ, and how many are no background."""
    names = [sorted(path.name for path in folder.glob("*.nii.gz")) for folder in (first, second)]
    if not names[0] or names[0] != names[1]:
        sys.exit(f"FAILED: the predictions are {names[0]} and {names[1]}")
    for name in names[0]:
        a, b = (sitk.ReadImage(folder / name) for folder in (first, second))
        if not a.IsSameImageGeometryAs(b):
            sys.exit(f"FAILED: {name} lies on two grids")
        a, b = map(sitk.GetArrayFromImage, (a, b))
        yield np.count_nonzero(a != b), np.count_nonzero(a)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("model", type=Path)
    parser.add_argument("scans", type=Path, nargs="+")
    parser.add_argument(
        "--borrow-libraries",
        action="store_true",
        help="install only the wheel, and take its dependencies from this environment",
    )
    parser.add_argument(
        "--backend", action="append", help="the copy's Keras backend; repeat for more"
    )
    args, further = parser.parse_known_args()
    scans, failed = [path.absolute() for path in args.scans], False
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)

        def predict(python, model, out, **options):
            command = "-m", "segloader", "predict", model, *scans, work / out
            run(python, "-P", *command, "--format", "nifti", *further, **options)

        bare = bare_environment(work)
        predict(sys.executable, args.model, "here", env={**bare, "PYTHONPATH": str(ROOT)})
        python = install(work, args.borrow_libraries)
        where = f"import segloader; assert segloader.__file__.startswith({name!r}), segloader"
        run(python, "-P", "-c", where, env=bare)
        copy = shutil.copytree(args.model, work / "elsewhere" / "a copy")
        for backend in args.backend or ["tensorflow"]:
            predict(python, copy, backend, env={**bare, "KERAS_BACKEND": backend})
            counts = list(differences(work / "here", work / backend))
            differing, marked = np.sum(counts, axis=0)
            print(
                f"{backend}: {differing:,} voxels differ in {len(counts)} predictions, which mark "
                f"{marked:,}"
            )
            failed |= differing > 0 or marked == 0  # two empty predictions would show nothing
        if (work / "cache").exists():
            sys.exit("FAILED: predicting filled a cache")
    sys.exit("FAILED" if failed else 0)


if __name__ == "__main__":
    main()
