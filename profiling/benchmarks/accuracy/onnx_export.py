"""Whether exported models give Keras's labels where TensorFlow cannot be imported, and how fast.

    python profiling/benchmarks/accuracy/onnx_export.py MODEL TEST_CSV [MODEL TEST_CSV ...]

Give it a 2D and a 3D model. Each side predicts in a process of its own. The first scan's time
counts from the process's start. The time per scan is that of a second pass, without scoring.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk

TARGET = 0.999
PREDICT = """import dataclasses, json, sys, time
start, (model, listed, count, out) = time.perf_counter(), sys.argv[1:]
if model.endswith("exported"):
    sys.modules.update(tensorflow=None, keras=None)
import segloader as sl
cases = [dataclasses.replace(case, label=None) for case in sl.read_cases(listed)[: int(count)]]
model, options = sl.Segmenter.load(model), {"format": "nifti", "progress": False}
model.predict(cases[:1], out, **options)
first, wall, cpu = time.perf_counter() - start, time.perf_counter(), time.process_time()
model.predict(cases, out, **options)
each = (time.perf_counter() - wall) / len(cases), (time.process_time() - cpu) / len(cases)
print(json.dumps([first, *each]))"""


def run(*arguments):
    return subprocess.check_output([sys.executable, *map(str, arguments)], text=True)


def labels(folder):
    images = map(sitk.ReadImage, sorted(folder.glob("*.nii.gz")))
    return np.concatenate([sitk.GetArrayFromImage(image).ravel() for image in images])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="+", metavar="MODEL TEST_CSV")
    parser.add_argument("--cases", type=int, default=20)
    args = parser.parse_args()
    for model, listed in zip(args.pairs[::2], args.pairs[1::2], strict=True):
        with tempfile.TemporaryDirectory() as name:
            run("-m", "segloader", "export", model, "-o", exported := Path(name, "exported"))
            print(model)
            for side, folder in (("Keras", model), ("ONNX", exported)):
                said = run("-c", PREDICT, folder, listed, args.cases, Path(name, side))
                first, wall, cpu = json.loads(said.splitlines()[-1])
                print(
                    f"  {side:6}first scan {first:.1f} s, then {wall:.3f} s each ({cpu:.3f} s CPU)"
                )
            ours, theirs = labels(Path(name, "ONNX")), labels(Path(name, "Keras"))
        print(
            f"  The same label in {np.mean(ours == theirs):.5%} of {ours.size:,} voxels (target "
            f"{TARGET:.1%}), of which {np.mean(theirs > 0):.1%} are foreground"
        )


if __name__ == "__main__":
    main()
