"""The loaders whose output is pinned, and what is kept of it. Public names only."""

import json
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk

import segloader as sl
from segloader import augment as a
from segloader import normalize, targets

DATA = Path(__file__).parents[2] / "test_data"
TRAIN = DATA / "train.csv"
SOLID = {"shape": (7, 12, 19), "spacing": (2.2, 1.3, 1.2)}  # rows longer than a SIMD vector
THIN = {"shape": (4, 14, 19), "spacing": (2.2, 1.3, 1.2)}
FLAT = {"shape": (17, 20), "spacing": (1.3, 1.2)}
TIE = -1  # in a recorded label: halfway between two voxels, where either may be taken


@dataclass(frozen=True)
class Swap(a.ImageStep):
    p: float = field(default=1.0, kw_only=True)

    def draw(self, rng):
        return a.uniform((-3, 3), rng)

    def apply(self, plan, distance):
        return plan.transformed(np.eye(plan.ndim)[::-1]).shifted([distance] * plan.ndim)


def speckle(image, label, rng):
    return image + rng.random(image.shape, np.float32), np.where(label == 2, 1, label)


def median(image):
    return sitk.Median(image, [1, 1, 0])


IMAGE_STEPS = {
    "Elastic": a.Elastic((2, 4.5), spacing=12),
    "Flip": a.Flip(swap=[(1, 2)]),
    "QuarterTurn": a.QuarterTurn(),
    "Rotate": a.Rotate(30),
    "Rotate by axis": a.Rotate(z=(10, 80)),
    "Scale": a.Scale((0.7, 1.4), x=(0.9, 1.1)),
    "Shear": a.Shear((-15, 15)),
    "Translate": a.Translate((-4, 4), y=2),
    "OneOf image steps": a.OneOf([a.Rotate(20), a.Scale((0.8, 1.2))], weights=[2, 1], p=0.9),
    "own image step": Swap(p=0.9),
}
ARRAY_STEPS = {
    "BiasField": a.BiasField((0.2, 0.6)),
    "Blur": a.Blur((0.5, 1.2), p_channel=0.8),
    "Brightness": a.Brightness((0.7, 1.3), shift=(-0.2, 0.2), p=0.9),
    "ChannelDropout": a.ChannelDropout(),
    "Contrast": a.Contrast((0.6, 1.4)),
    "CutOut": a.CutOut((0.3, 0.7), boxes=(1, 3)),
    "Gamma": a.Gamma((0.7, 1.5)),
    "Gamma inverted": a.Gamma((0.7, 1.5), invert=True, keep_stats=True),
    "GaussianNoise": a.GaussianNoise((0.05, 0.3)),
    "Ghosting": a.Ghosting((0.2, 0.6)),
    "LowResolution": a.LowResolution((0.4, 0.9)),
    "PoissonNoise": a.PoissonNoise((20, 80)),
    "RicianNoise": a.RicianNoise((0.05, 0.3)),
    "OneOf array steps": a.OneOf([a.Blur(0.8), a.Contrast((0.6, 1.4)), speckle]),
    "own function": speckle,
}
NNUNET = {"3D": SOLID, "thin 3D": THIN, "2D": FLAT, "narrow 2D": FLAT | {"shape": (10, 20)}}
NNUNET_PATCHES = 24  # in which, with the seed below, each step acts at least twice
TURN = a.Augmentation(image=[a.Rotate(30), a.Scale((0.8, 1.2))])


def spec_of(grid, **options):
    return sl.PatchSpec(**{"num_classes": 3, "labels": "sparse", **grid, **options})


def train(grid, *, spec=None, count=3, seed=1, **options):
    """A loader, and how many of its patches are pinned."""
    fitted = spec_of(grid, **spec or {}).fit(TRAIN)
    return sl.TrainLoader(TRAIN, fitted, seed=seed, **options), count


def nnunet(grid):
    return train(grid, augment=a.nnunet(spec_of(grid)), count=NNUNET_PATCHES, seed=7)


def streams():
    """For each name, a function that gives a loader and a count."""
    found = {}
    for ndim, grid in {"3D": SOLID, "2D": FLAT}.items():
        make = partial(train, grid, foreground_fraction=0.7)
        for name, step in IMAGE_STEPS.items():
            found[f"{name}, {ndim}"] = partial(make, augment=a.Augmentation(image=[step]))
        for name, step in ARRAY_STEPS.items():
            found[f"{name}, {ndim}"] = partial(make, augment=a.Augmentation(array=[step]))
        found[f"cubic, {ndim}"] = partial(make, spec={"interpolation": "cubic"}, augment=TURN)
        found[f"validation, {ndim}"] = lambda grid=grid: (
            sl.ValidationLoader(DATA / "validation.csv", spec_of(grid)),
            6,
        )
    for name, grid in NNUNET.items():
        found[f"nnunet, {name}"] = partial(nnunet, grid)
    normalisers = {
        "no normaliser": None,
        "ZScore of nonzero voxels": normalize.ZScore(nonzero=True),
        "CT": normalize.CT(),
        "HistogramMatch": normalize.HistogramMatch(),
        "Quantiles": normalize.Quantiles(0.05, 0.98),
        "Window and ZScore": [normalize.Window(50, 400), normalize.ZScore()],
    }
    for name, normaliser in normalisers.items():
        found[name] = partial(train, SOLID, spec={"normalize": normaliser})
    own = {"shape": (4, 12, 16)}
    blurred = a.Augmentation(image=TURN.image, array=[a.Blur(0.8), a.GaussianNoise(0.1)])
    return found | {
        "defaults": lambda: (sl.TrainLoader(TRAIN, sl.PatchSpec((4, 12, 16), 3)), 6),
        "past the scan's edge": partial(train, SOLID | {"spacing": (11.0, 7.0, 5.0)}, augment=TURN),
        "file's orientation": partial(train, own, spec={"orientation": None}, count=6),
        "2.5D": partial(train, FLAT, spec={"context": 2}, augment=blurred),
        "ignore label": partial(train, SOLID, spec={"num_classes": 2, "ignore_label": 2}, count=6),
        "label map": partial(train, SOLID, spec={"label_map": {1: 2, 2: 1}}),
        "regions": partial(train, own, spec={"labels": "one_hot", "regions": [(1, 2), (2,)]}),
        "deep supervision": partial(train, own, spec={"deep_supervision": 2}),
        "class weights": partial(
            train, SOLID, class_weights={1: 0.2, 2: 3}, foreground_fraction=1, count=8
        ),
        "clean image": partial(
            train, FLAT, augment=blurred, targets={"clean": targets.Image(clean=True)}
        ),
        "preprocess": partial(train, SOLID, preprocess=median),
    }


def plain(value):
    """As it comes back from JSON. An internal object, such as a bias field, is pinned by voxels."""

    def convert(thing):
        return thing.tolist() if isinstance(thing, np.ndarray | np.generic) else "internal"

    return json.loads(json.dumps(value, default=convert))


def describe(plan):
    names = ("case", "shape", "spacing", "centre", "matrix", "foreground")
    steps = {
        kind: [
            [getattr(step, "__name__", type(step).__name__), parameters]
            for step, parameters in getattr(plan, kind)
        ]
        for kind in ("image_steps", "array_steps")
    }
    return plain({name: getattr(plan, name) for name in names} | steps)


def some(array, count=150):
    """Values from all over an array, which keep the recording small."""
    return np.ravel(array)[np.arange(count) * 7919 % np.size(array)]


def named(structure, name=""):
    """The arrays of a patch or batch, by their place in it."""
    if not isinstance(structure, tuple | list | dict):
        return {name: np.asarray(structure)}
    items = structure.items() if isinstance(structure, dict) else enumerate(structure)
    return {k: v for key, item in items for k, v in named(item, f"{name}/{key}").items()}


def is_image(name):
    return name in ("/0", "/1/clean")


def observe(loader, count):
    """Of the first patches: their plans and array types, their labels and some of their voxels."""
    patches = [named(loader[number]) for number in range(count)]
    facts = {
        "arrays": {name: [array.dtype.name, *array.shape] for name, array in patches[0].items()},
        "plans": [describe(loader.plan(number)) for number in range(count)],
    }
    arrays = {
        name: np.stack([some(patch[name]) if is_image(name) else patch[name] for patch in patches])
        for name in patches[0]
    }
    return facts, arrays


ORDERS = {"60 cases": (60, 3, 0), "17 cases": (17, 2, -5), "70 patches a case": (3, 70, 2**40)}


def order(cases, samples, seed):
    """The case of each patch in two epochs, with a star for a foreground patch."""
    first = sl.read_cases(TRAIN)[0]
    listed = [sl.Case(str(number), first.images, first.label) for number in range(cases)]
    loader = sl.TrainLoader(listed, spec_of(SOLID), samples_per_volume=samples, seed=seed)
    plans = map(loader.plan, range(2 * len(loader)))
    return " ".join(plan.case + "*" * (plan.foreground is not None) for plan in plans)


WINDOWS = {
    "3D": ({"shape": (16, 32, 32), "spacing": (2.2, 1.3, 1.2)}, {}),
    "2.5D": ({"shape": (40, 40), "context": 1}, {"overlap": 0.25}),
    "whole scans": ({"shape": (16, 32, 32)}, {"pad_to_multiple": 8}),
}


def windows(grid, options):
    """Some voxels of each window of a scan, and of the scores that are stitched from them."""
    loader = sl.TestLoader(DATA / "test.csv", spec_of(grid), **options)
    case = loader.cases[0].id
    images = np.concatenate(list(loader.dataset(5, case=case).as_numpy_iterator()))
    ramp = np.linspace(-1, 1, images.shape[-2], dtype=np.float32)  # makes the blending matter
    logits = np.stack([images[..., 0], images[..., -1] + ramp, -images[..., 0]], axis=-1)
    scores = loader.stitch(case, logits, probabilities=True, from_logits=True)
    return {
        "shape": np.array(images.shape),
        "windows": np.stack([some(image, 20) for image in images]),
        "scores": some(sitk.GetArrayFromImage(scores), 600),
    }
