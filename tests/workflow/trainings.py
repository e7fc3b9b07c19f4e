"""Tiny data sets and networks, on which `segloader train` takes seconds."""

import sys

import numpy as np

from segloader.cli import main
from tests.inference.scans import write_case

OWN = """
import keras
from segloader import augment

def tiny(spec, channels):
    layers = [keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dropout(0.1)]
    image = keras.Input((*spec.shape, channels))
    return keras.Sequential([image, *layers, keras.layers.Dense(spec.num_classes)])

def with_lambda(spec, channels):
    image = keras.Input((*spec.shape, channels))
    return keras.Sequential([image, keras.layers.Dense(2), keras.layers.Lambda(lambda x: x)])

def with_sigmoid(spec, channels):
    image = keras.Input((*spec.shape, channels))
    return keras.Sequential([image, keras.layers.Dense(2, "sigmoid")])

HEAD = keras.layers.Dense(2)

def sharing(spec, channels):
    return keras.Sequential([keras.Input((*spec.shape, channels)), HEAD])

def recipe(spec):
    return augment.Augmentation(image=[augment.Flip(axes="y")])
"""


def write_data(folder):
    """Bright boxes in noise, as data/images and data/labels, beside own.py."""
    (data := folder / "data").mkdir()
    rng = np.random.default_rng(0)
    for number in range(4):
        label = np.zeros((16, 16), np.uint8)
        label[2 + number : 9 + number, 4:12] = 1
        image = (100 * label + rng.integers(0, 40, label.shape)).astype(np.uint8)
        write_case(data, f"case{number}", label, image=image, ending=".png")
    (folder / "own.py").write_text(OWN)
    return data


def train(*flags, to="model"):
    """As a new process would, it imports the user's files as they are now."""
    path, writes = list(sys.path), sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        return main(["train", "data", "-o", to, *flags])
    finally:
        sys.path[:], sys.dont_write_bytecode = path, writes
        for name in ("own", "own_helper"):
            sys.modules.pop(name, None)
