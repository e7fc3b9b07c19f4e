"""Train a small U-Net on generated phantoms or on your scans, predict, and print the Dice."""

import argparse
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from segloader._core.files import user_path
from segloader._core.tables import write_csv
from segloader.cli._arguments import at_least
from segloader.errors import DataError

if TYPE_CHECKING:
    import keras

    from segloader.loaders import TestLoader, TrainLoader
    from segloader.spec.patch_spec import PatchSpec

_BATCH = 2
_EPOCHS = 5
_VOXELS = 32 * 48 * 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        type=user_path,
        metavar="FOLDER",
        help="use this folder's train.csv, validation.csv and, if it has one, test.csv",
    )
    parser.add_argument(
        "--steps",
        type=at_least(1),
        default=1000,
        help="training steps (default: %(default)s, about two minutes on two cores)",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=user_path,
        default=Path("runs/demo"),
        metavar="FOLDER",
        help="where the model, its spec and the predictions go (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    import segloader as sl
    from segloader import augment
    from segloader.cli._phantoms import write_phantoms

    data = args.data or args.output / "phantoms"
    for name in ("train.csv", "validation.csv"):
        if args.data and not (data / name).is_file():
            raise DataError(f"{data} has no {name}. Pass the folder that holds the lists of cases.")
    try:
        args.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DataError(
            f"{args.output} cannot be made ({error.strerror}). Pass --output."
        ) from None
    if not args.data:
        print(f"Writing phantoms to {data}")
        write_phantoms(data, train=40, validation=6, test=6)

    cache = bool(args.data)  # the phantoms are new each time, and would only litter it
    spec = _spec(data / "train.csv", cache)
    print(spec)
    steps = augment.Augmentation(
        image=[augment.Rotate(10, p=0.5), augment.Scale((0.9, 1.1), p=0.5)],
        array=[augment.GaussianNoise(0.1, p=0.2)],
    )
    train = sl.TrainLoader(data / "train.csv", spec, augment=steps, cache=cache)
    validation = sl.TestLoader(data / "validation.csv", spec, cache=cache)
    test = None
    if (data / "test.csv").is_file():
        test = sl.TestLoader(data / "test.csv", spec, cache=cache)

    model = _train(train, validation, args.steps)
    _of_stock_layers(model).save(args.output / "model.keras")
    spec.save(args.output / "spec.json")
    print(f"The model and its spec are in {args.output}")
    _report("Validation", validation, model, args.output / "validation")
    if test is not None:
        _report("Test", test, model, args.output / "test")
    return 0


def _spec(cases: Path, cache: bool) -> "PatchSpec":
    from segloader.spec.patch_spec import PatchSpec

    spec = PatchSpec.from_cases(cases, voxel_budget=_VOXELS, verbose=False, cache=cache)
    return dataclasses.replace(spec, labels="sparse")


def _train(train: "TrainLoader", validation: "TestLoader", steps: int) -> "keras.Model":
    import keras

    from segloader.training import DiceCrossEntropy, VolumeDice, unet

    scores = VolumeDice(validation)
    epochs = min(_EPOCHS, steps)
    keras.utils.set_random_seed(0)
    model = unet(train.spec, train.image_shape[-1])
    warm_up = steps // 20
    rate = keras.optimizers.schedules.CosineDecay(
        5e-4, steps - warm_up, warmup_target=5e-3, warmup_steps=warm_up
    )
    model.compile(keras.optimizers.Adam(rate), DiceCrossEntropy())
    batches = train.dataset(_BATCH, n_epochs=-(-steps // (len(train) // _BATCH)))
    model.fit(
        batches,
        epochs=epochs,
        steps_per_epoch=steps // epochs,
        shuffle=False,
        callbacks=[scores],
        verbose=2,
    )
    return model


def _of_stock_layers(model: "keras.Model") -> "keras.Model":
    """The same model, which Keras alone can load with `compile=False`."""
    import keras

    def stock(layer: keras.Layer) -> keras.Layer:
        kind = keras.layers.Conv3D if isinstance(layer, keras.layers.Conv3D) else type(layer)
        return kind.from_config(layer.get_config())

    copy = keras.models.clone_model(model, clone_function=stock)
    copy.set_weights(model.get_weights())
    copy.compile_from_config(model.get_compile_config())
    return copy


def _report(title: str, loader: "TestLoader", model: "keras.Model", folder: Path) -> None:
    scores = loader.predict(model, folder)
    write_csv(scores, folder / "scores.csv")
    print(f"\n{title} predictions and scores.csv are in {folder}")
    dice = scores.filter(regex="^dice_")
    if not dice.empty:
        print(dice.to_string(float_format="{:.3f}".format, max_rows=10, max_cols=8))
        print(f"{title} Dice: {dice.mean().mean():.3f}")
