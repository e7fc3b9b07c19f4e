"""Generated scans and the recipe that the loader benchmarks share."""

import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

import segloader as sl
from segloader import augment


class Workload(NamedTuple):
    volume: tuple[int, int, int]
    patch: tuple[int, ...]
    batch: int


VOLUMES = Workload((160, 320, 320), (96, 96, 96), 2)
SLICES = Workload((40, 512, 512), (256, 256), 16)

RECIPE = augment.Augmentation(
    image=[augment.Rotate(30), augment.Scale((0.8, 1.25)), augment.Flip()],
    array=[augment.GaussianNoise(0.1), augment.Gamma((0.7, 1.5))],
)


def make_scan(shape, seed):
    """A noisy int16 image with two round organs, and their label."""
    rng = np.random.default_rng(seed)
    z, y, x = np.ix_(*(np.linspace(-1, 1, n, dtype=np.float32) for n in shape))
    label = np.zeros(shape, np.uint8)
    for organ in (1, 2):
        cz, cy, cx = rng.uniform(-0.4, 0.4, 3).tolist()
        label[(z - cz) ** 2 + (y - cy) ** 2 < 0.1 - (x - cx) ** 2] = organ
    return rng.integers(-100, 100, shape, dtype=np.int16) + label * np.int16(150), label


def write_cases(scans, folder: Path, dtype) -> list[sl.Case]:
    folder.mkdir(parents=True, exist_ok=True)
    cases = []
    for number, (image, label) in enumerate(scans):
        case = sl.Case(str(number), folder / f"{number}.mha", folder / f"{number}_label.mha")
        sitk.WriteImage(sitk.GetImageFromArray(image.astype(dtype)), case.images[0])
        sitk.WriteImage(sitk.GetImageFromArray(label), case.label)
        cases.append(case)
    return cases


def make_loader(cases, patch, cache, recipe=RECIPE, **options) -> sl.TrainLoader:
    spec = sl.PatchSpec(patch, 3, **{"labels": "sparse", **options})
    return sl.TrainLoader(cases, spec, augment=recipe, cache=cache)


def time_loader(loader, batch, patches, threads=1, start_step=0) -> tuple[float, float]:
    """CPU and wall milliseconds per patch, over one whole pass through tf.data.

    The CPU time is the process's, so it includes TensorFlow's threads and the consumer.
    """
    epochs = -(-patches // len(loader))
    dataset = loader.dataset(batch, n_epochs=epochs, read_threads=threads, start_step=start_step)
    iterator = iter(dataset)
    cpu, wall = time.process_time(), time.perf_counter()
    made = sum(batch for _ in iterator)
    return (time.process_time() - cpu) * 1e3 / made, (time.perf_counter() - wall) * 1e3 / made
