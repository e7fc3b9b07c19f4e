import time
from pathlib import Path

import segloader as sl
from segloader import augment

ROOT = Path(__file__).parents[2]
DATA = ROOT / "test_data"
SPEC = sl.PatchSpec((8, 16, 16), 3)
FLAT = sl.PatchSpec((16, 16), 3)


def train_loader(*array, image=(), spec=SPEC, samples=1, **options):
    recipe = augment.Augmentation(image=image, array=array)
    return sl.TrainLoader(
        DATA / "train.csv", spec, samples_per_volume=samples, augment=recipe, **options
    )


def nap(image, label, rng):
    time.sleep(0.02)
    return image, label
