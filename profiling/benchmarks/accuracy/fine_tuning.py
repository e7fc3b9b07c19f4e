"""One minute of fine-tuning on 10 cases of a new domain, against five minutes from nothing.

    python profiling/benchmarks/accuracy/fine_tuning.py HIPPOCAMPUS_FOLDER [--change CHANGE]

The first model is trained for five minutes on all but the last 10 cases of train.csv, as they are.
Those 10 and the cases of test.csv are changed into the new domain, which is simulated:

- scanner: slices three times as thick, a flatter contrast (gamma 0.5), a bias field that varies
  by about 30%, and noise of a quarter of the scan's standard deviation.
- sequence: the same, with the contrast inverted, roughly as from T1 to T2.

The first model's own Dice there shows how large the change is.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

import segloader as sl

CASES = 10


def changed(case, change, folder, rng):
    scan = sitk.ReadImage(case.images[0], sitk.sitkFloat32)
    values = sitk.GetArrayFromImage(scan)
    values = np.clip(values / np.percentile(values, 99.5), 0, 1) ** 0.5
    values = ndimage.uniform_filter1d(1 - values if change == "sequence" else values, 3, axis=1)
    field = ndimage.zoom(rng.normal(0, 0.15, (2, 2, 2)), np.divide(values.shape, 2), order=1)
    values = values * np.exp(field) + rng.normal(0, values.std() / 4, values.shape)
    image = sitk.GetImageFromArray((1000 * np.abs(values)).astype(np.float32))
    image.CopyInformation(scan)
    sitk.WriteImage(image, path := folder / f"{case.id}.nii.gz")
    return replace(case, images=[path])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--change", choices=["scanner", "sequence"], default="scanner")
    parser.add_argument("--minutes", type=float, default=1, help="of the fine-tuning")
    parser.add_argument(
        "--first", type=Path, help="keep the first model here, or take it from here"
    )
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    cases, test = (sl.read_cases(arguments.folder / name) for name in ("train.csv", "test.csv"))
    with tempfile.TemporaryDirectory() as scratch:
        work, minutes = Path(scratch), arguments.minutes
        new, test = (
            [changed(case, arguments.change, work, rng) for case in part]
            for part in (cases[-CASES:], test)
        )
        first = arguments.first or work / "first"
        if not first.exists():
            sl.train(cases[:-CASES], first, minutes=5 * minutes)
        models = {
            "the first model": sl.Segmenter.load(first),
            "fine-tuned": sl.train(new, work / "tuned", minutes=minutes, init=first).segmenter,
            "from nothing": sl.train(new, work / "anew", minutes=5 * minutes).segmenter,
        }
        dice = {}
        for name, model in models.items():
            scores = model.predict(test, work / name, allow_unusual=True)
            means = sl.inference.summary(scores, model.spec)["mean"]
            dice[name] = means.xs("dice", level="measure").mean()
            print(f"RESULT {arguments.change}, {name}: test Dice {dice[name]:.4f}")
    gain = dice["fine-tuned"] - dice["from nothing"]
    print(f"RESULT {minutes:g} minutes against {5 * minutes:g}: {gain:+.4f} (target: above 0)")


if __name__ == "__main__":
    main()
