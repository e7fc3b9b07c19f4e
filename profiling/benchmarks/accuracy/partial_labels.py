"""What partial labels cost in Dice, on a data set with two classes.

    python profiling/benchmarks/accuracy/partial_labels.py FOLDER [--steps 1000]

FOLDER holds train.csv and test.csv. The small U-Net is trained three times with the same seed: on
the full labels; with every other case labelled for class 1 alone and the rest for class 2 alone;
and on those same files with their gaps taken for background.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import keras

import segloader as sl
from segloader import augment


def halved(cases, folder):
    for number, case in enumerate(cases):
        kept, path = 1 + number % 2, folder / f"{case.id}.nii.gz"
        sl.io.write_image((sl.io.read_image(case.label) == kept) * kept, path)
        yield replace(case, label=path, columns={"has": kept})


def trained(loader, steps):
    keras.utils.set_random_seed(0)
    model = sl.training.unet(loader.spec, loader.image_shape[-1])
    rate = keras.optimizers.schedules.CosineDecay(
        5e-4, steps - steps // 20, warmup_target=5e-3, warmup_steps=steps // 20
    )
    model.compile(keras.optimizers.Adam(rate), sl.training.DiceCrossEntropy())
    batches = loader.dataset(2, n_epochs=-(-2 * steps // len(loader)))
    model.fit(batches, steps_per_epoch=steps, shuffle=False, verbose=0)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()
    full = sl.read_cases(args.folder / "train.csv")
    spec = sl.PatchSpec((32, 48, 32), 3, labels="sparse")
    test = sl.TestLoader(args.folder / "test.csv", spec)
    recipe = augment.Augmentation(
        image=[augment.Rotate(10, p=0.5), augment.Scale((0.9, 1.1), p=0.5)],
        array=[augment.GaussianNoise(0.1, p=0.2)],
    )
    with tempfile.TemporaryDirectory() as folder:
        partial = list(halved(full, Path(folder)))
        for name, cases, column in (
            ("full labels", full, None),
            ("partial labels", partial, "has"),
            ("gaps as background", partial, None),
        ):
            loader = sl.TrainLoader(cases, spec, augment=recipe, labelled=column, cache=False)
            scores = test.predict(trained(loader, args.steps), None, tolerance=None, progress=False)
            dice = scores[["dice_1", "dice_2"]].mean()
            print(
                f"{name:20}{dice.mean():.3f} ({dice.iloc[0]:.3f}, {dice.iloc[1]:.3f})", flush=True
            )


if __name__ == "__main__":
    main()
