"""Train a small U-Net on generated phantoms or on your scans, predict, and print the Dice."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import segloader as sl
from segloader import augment
from segloader._core.files import drafted, user_path
from segloader._core.tables import write_csv
from segloader.cli._arguments import at_least
from segloader.errors import DataError

if TYPE_CHECKING:
    import keras
    import SimpleITK as sitk

_BATCH = 2
_EPOCHS = 5
_VOXELS = 32 * 48 * 32
_ORIENTATIONS = ("LPS", "RAS", "LPS", "LAI")
_MARK = ".segloader-demo"  # in a folder whose files a demo may replace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    lists = "use this folder's train.csv, validation.csv and, if it has one, test.csv"
    add("--data", type=user_path, metavar="FOLDER", help=lists)
    add("--steps", type=at_least(1), default=1000, help="training steps (default: %(default)s)")
    goes = "where the model, its spec and the predictions go (default: %(default)s)"
    add("-o", "--output", type=user_path, default=Path("runs/demo"), metavar="FOLDER", help=goes)


def run(args: argparse.Namespace) -> int:
    data = args.data or args.output / "phantoms"
    for name in ("train.csv", "validation.csv"):
        if args.data and not (data / name).is_file():
            raise DataError(f"{data} has no {name}. Pass the folder that holds the lists of cases.")
    args.output.mkdir(parents=True, exist_ok=True)
    if any(args.output.glob("[!.]*")) and not (args.output / _MARK).exists():
        raise DataError(f"{args.output} holds files that could be lost. Pass another --output.")
    (args.output / _MARK).touch()
    if not args.data:
        print(f"Writing phantoms to {data}")
        write_phantoms(data, train=40, validation=6, test=6)

    cache = bool(args.data)  # the phantoms are new each time, and would only litter it
    spec = sl.PatchSpec.from_cases(
        data / "train.csv", voxel_budget=_VOXELS, verbose=False, cache=cache, labels="sparse"
    )
    print(spec)
    steps = augment.Augmentation(
        image=[augment.Rotate(10, p=0.5), augment.Scale((0.9, 1.1), p=0.5)],
        array=[augment.GaussianNoise(0.1, p=0.2)],
    )
    train = sl.TrainLoader(data / "train.csv", spec, augment=steps, cache=cache)
    lists = [path for name in ("validation", "test") if (path := data / f"{name}.csv").is_file()]
    loaders = {path.stem: sl.TestLoader(path, spec, cache=cache) for path in lists}

    model = _train(train, loaders["validation"], args.steps)
    with drafted(args.output / "model.keras", "model.keras") as draft:
        _of_stock_layers(model).save(draft)
    spec.save(args.output / "spec.json")
    print(f"The model and its spec are in {args.output}")
    for name, loader in loaders.items():
        _report(name.title(), loader, model, args.output / name)
    return 0


def _train(train: "sl.TrainLoader", validation: "sl.TestLoader", steps: int) -> "keras.Model":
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
    batches = train.dataset(_BATCH, steps=steps // epochs)
    model.fit(batches, epochs=epochs, shuffle=False, callbacks=[scores], verbose=2)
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


def _report(title: str, loader: "sl.TestLoader", model: "keras.Model", folder: Path) -> None:
    scores = loader.predict(model, folder, overwrite=True)
    write_csv(scores, folder / "scores.csv")
    print(f"\n{title} predictions and scores.csv are in {folder}")
    dice = scores.filter(regex="^dice_")
    if not dice.empty:
        print(dice.to_string(float_format="{:.3f}".format, max_rows=10, max_cols=8))
        print(f"{title} Dice: {dice.mean().mean():.3f}")


def write_phantoms(folder: Path, *, train: int, validation: int, test: int, seed: int = 0) -> None:
    """Write that many phantoms under `folder`, with train.csv, validation.csv and test.csv."""
    import SimpleITK as sitk

    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    number = 0
    for split, count in (("train", train), ("validation", validation), ("test", test)):
        rows = ["id,image_t1,image_t2,label"]
        for _ in range(count):
            case = f"phantom_{number:02d}"
            paths = f"images/{case}_t1.nii.gz", f"images/{case}_t2.nii.gz", f"labels/{case}.nii.gz"
            orientation = _ORIENTATIONS[number % len(_ORIENTATIONS)]
            for path, image in zip(paths, _phantom([seed, number]), strict=True):
                with drafted(folder / path, "phantom.nii.gz") as draft:
                    sitk.WriteImage(sitk.DICOMOrient(image, orientation), draft)
            rows.append(",".join([case, *paths]))
            number += 1
        (folder / f"{split}.csv").write_text("\n".join(rows) + "\n")


def _phantom(seed: list[int]) -> list["sitk.Image"]:
    """One case's t1 (int16), t2 (uint8) and label, on an anisotropic grid.

    A body holds an organ (class 1) with a lesion (class 2) inside it. t1 shows the organ but hardly
    the lesion. t2 shows the lesion, and a decoy outside the organ. So a model needs both.
    """
    import SimpleITK as sitk
    from scipy.spatial.transform import Rotation

    rng = np.random.default_rng(seed)
    in_plane = rng.choice([0.9, 1.0, 1.1])
    spacing = np.array([rng.choice([2.0, 2.5]), in_plane, in_plane])
    shape = np.round(rng.uniform(46, 56, 3) / spacing).astype(int)
    half_extent = shape * spacing / 2
    points = (np.moveaxis(np.indices(tuple(shape)), 0, -1) + 0.5) * spacing - half_extent

    def ellipsoid(centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
        axes = Rotation.from_rotvec(rng.uniform(-1, 1, 3)).as_matrix()
        return np.square((points - centre) @ axes / radii).sum(axis=-1) <= 1

    def direction() -> np.ndarray:
        vector = rng.normal(size=3)
        return vector / np.linalg.norm(vector)

    body = np.power(points / (half_extent - 1), 4).sum(axis=-1) <= 1
    side = direction()
    organ = ellipsoid(6 * side, rng.uniform(11, 15, 3)) & body
    lesion = ellipsoid(6 * side + 4 * direction(), rng.uniform(5, 7.5, 3)) & organ
    decoy = ellipsoid(-16 * side, rng.uniform(4, 6, 3)) & body & ~organ
    tissue = np.select([lesion, organ, decoy, body], [3, 2, 4, 1], 0)

    def channel(means: list[int], noise: float, dtype: type) -> np.ndarray:
        bias = 1 + 0.1 * (points / half_extent) @ direction()
        values = np.take(means, tissue) * bias * rng.uniform(0.85, 1.15)
        values += rng.normal(0, noise, tissue.shape) * body
        return np.clip(np.round(values), 0, np.iinfo(dtype).max).astype(dtype)

    arrays = [
        channel([0, 200, 330, 315, 200], 25, np.int16),
        channel([0, 70, 80, 150, 150], 10, np.uint8),
        np.take([0, 0, 1, 2, 0], tissue).astype(np.uint8),
    ]
    origin = np.round(rng.uniform(-40, 0, 3))
    images = [sitk.GetImageFromArray(array) for array in arrays]
    for image in images:
        image.SetSpacing(spacing[::-1].tolist())
        image.SetOrigin(origin.tolist())
    return images
