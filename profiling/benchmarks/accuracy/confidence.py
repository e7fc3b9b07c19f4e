"""How well `confidence` ranks predictions by their true Dice, when some scans are degraded.

    python profiling/benchmarks/accuracy/confidence.py MODEL TEST_CSV

Each test case is predicted once: in turn as it is, with noise, with a shifted contrast, and with
its field of view cut. Each degradation has a random strength. The label is cut with its scan.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
import SimpleITK as sitk

import segloader as sl

KINDS, TARGET = ("clean", "noise", "contrast", "cut"), 0.6


def degraded(image, kind, strength, rng):
    voxels = sitk.GetArrayFromImage(image).astype(np.float32)
    if kind == "noise":
        voxels += rng.normal(0, 1.5 * strength * voxels.std(), voxels.shape)
    elif kind == "contrast":  # a gamma of up to 6, or down to a sixth
        low, span = voxels.min(), np.ptp(voxels)
        voxels = low + span * ((voxels - low) / span) ** float(
            6 ** (strength * rng.choice([-1, 1]))
        )
    result = sitk.GetImageFromArray(voxels, isVector=image.GetNumberOfComponentsPerPixel() > 1)
    result.CopyInformation(image)
    return result


def written(case, kind, rng, folder):
    strength, label = rng.uniform(0.2, 1), sl.io.read_image(case.label)
    images = [
        *(degraded(sl.io.read_image(path), kind, strength, rng) for path in case.images),
        label,
    ]
    if kind == "cut":  # up to 60% of one axis
        box = [slice(None)] * label.GetDimension()
        axis = rng.integers(len(box))
        box[axis] = slice(round(0.6 * strength * label.GetSize()[axis]), None)
        images = [image[tuple(box)] for image in images]
    paths = [folder / f"{case.id}_{number}.nii.gz" for number in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        sitk.WriteImage(image, path)
    return sl.Case(case.id, paths[:-1], paths[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("cases")
    parser.add_argument("--seeds", type=int, default=3, help="how often to degrade and predict")
    args = parser.parse_args()
    warnings.simplefilter("ignore", sl.DataWarning)
    model, cases, found = sl.Segmenter.load(args.model), sl.read_cases(args.cases), []
    for seed in range(args.seeds):
        rng, kinds = np.random.default_rng(seed), np.resize(np.roll(KINDS, seed), len(cases))
        with tempfile.TemporaryDirectory() as folder:
            own = [written(*one, rng, Path(folder)) for one in zip(cases, kinds, strict=True)]
            table = model.predict(own, Path(folder, "out"), allow_unusual=True, progress=False)
        both = table[["confidence"]].assign(dice=table.filter(like="dice_").mean(axis=1))
        found.append(both.corr("spearman").iloc[0, 1])
        print(f"Seed {seed}: rank correlation {found[-1]:.3f} over {len(both)} cases")
        for kind, part in both.groupby(kinds):
            means = f"Dice {part['dice'].mean():.3f}, confidence {part['confidence'].mean():.3f}"
            print(f"  {kind:9}{means}, rank correlation {part.corr('spearman').iloc[0, 1]:.2f}")
    print(f"Mean rank correlation: {np.mean(found):.3f} (target {TARGET})")


if __name__ == "__main__":
    main()
