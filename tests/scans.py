"""Small scans written to disk, for tests of the loaders."""

import numpy as np
import SimpleITK as sitk

import segloader as sl


def write_case(folder, name, image, label, spacing=(1, 1, 1), direction=None, **columns):
    """`image` is (z, y, x) or (z, y, x, c); `spacing` and `direction` are in (z, y, x) order."""
    paths = []
    channels = [image] if image.ndim == 3 else np.moveaxis(image, -1, 0)
    for part, array in [*enumerate(channels), ("label", label)]:
        volume = sitk.GetImageFromArray(np.ascontiguousarray(array))
        volume.SetSpacing([float(size) for size in spacing[::-1]])
        if direction is not None:
            volume.SetDirection(np.asarray(direction, float)[::-1, ::-1].ravel().tolist())
        paths.append(folder / f"{name}_{part}.mha")
        sitk.WriteImage(volume, paths[-1])
    return sl.Case(name, tuple(paths[:-1]), paths[-1], columns=columns)


def noise_case(
    folder, name="a", shape=(12, 20, 22), dtype=np.float32, channels=1, seed=0, **options
):
    """Random intensities, and random labels 0 to 2."""
    rng = np.random.default_rng(seed)
    image = rng.uniform(0, 200, (*shape, channels)).astype(dtype)
    return write_case(folder, name, image, rng.integers(0, 3, shape, np.uint8), **options)


def raw_spec(shape, num_classes=3, **options):
    """A spec that leaves intensities and labels as they are."""
    return sl.PatchSpec(shape, num_classes, **{"normalize": None, "labels": "sparse", **options})


def train_loader(cases, spec, image=(), array=(), **options):
    cases = [cases] if isinstance(cases, sl.Case) else cases
    augment = sl.augment.Augmentation(image=image, array=array)
    return sl.TrainLoader(cases, spec, **{"augment": augment, "cache": False, **options})


def same_bits(first, second):
    """Whether two equally long lists of tuples of arrays are identical."""
    pairs = [pair for a, b in zip(first, second, strict=True) for pair in zip(a, b, strict=True)]
    return bool(pairs) and all(a.dtype == b.dtype and np.array_equal(a, b) for a, b in pairs)
