import hashlib
import sys
import time
from pathlib import Path

import pytest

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


def spin(seconds):
    """Use that much CPU time, holding the GIL."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(500))


def crunch(seconds, block=bytes(2**21)):
    """Use that much CPU time, without the GIL."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        hashlib.md5(block, usedforsecurity=False)


linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's counters")
