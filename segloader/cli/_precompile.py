"""Compile the usual kernels into this copy of the package, by making patches of tiny scans.

setup.py runs this while a wheel is built. Any other kernel is compiled when it is first needed.
"""

import itertools
import logging
import os
import shutil
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Literal

import nibabel
import numpy as np
from llvmlite import binding

from segloader import augment
from segloader._core.process import usable_cores
from segloader._kernels.code_cache import SHIPPED, portable_cpu
from segloader.cases.case import Case
from segloader.loaders.train import TrainLoader
from segloader.spec.normalisers import CT, ZScore
from segloader.spec.patch_spec import PatchSpec

# Voxel type, channels and dimensions. Neighbours share few kernels, since they run side by side.
_KINDS = [("int16", 1, 3), ("uint8", 3, 2), ("uint8", 1, 2), ("float32", 1, 3), ("uint16", 1, 3)]
_KINDS += [("uint8", 1, 3), ("int16", 1, 2), ("float32", 1, 2)]
_NORMALISERS = ZScore(), CT(low=9, high=99, mean=5, std=2)
_LABELS: tuple[Literal["one_hot", "sparse"], ...] = "one_hot", "sparse"


def make_patches(folder: Path, kind: tuple[str, int, int]) -> None:
    warnings.simplefilter("ignore")
    logging.disable()
    (dtype, channels, ndim), rng = kind, np.random.default_rng(0)
    size = (72, 72, 72 if ndim == 3 else 1)
    paths = [folder / f"{dtype}-{channels}-{ndim}-{n}.nii.gz" for n in range(channels + 1)]
    for n, path in enumerate(paths):
        voxels = rng.integers(0, 200 if n else 3, size).astype(dtype if n else np.uint8)
        nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), path)
    cases = [Case("a", paths[1:], paths[0])]
    options = itertools.product((None, (1.5,) * ndim), _NORMALISERS, _LABELS)
    for spacing, normaliser, labels in options:
        spec = PatchSpec((32,) * ndim, 3, spacing=spacing, normalize=normaliser, labels=labels)
        for recipe in (None, augment.nnunet(spec)):
            loader = TrainLoader(cases, spec, augment=recipe, cache=folder / "cache")
            list(loader)
            list(loader.batches(8, steps=8, read_threads=1))


def main() -> None:
    name, features = portable_cpu(
        binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    )
    with tempfile.TemporaryDirectory() as work:
        os.environ.update(NUMBA_CACHE_DIR=work, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)
        with ProcessPoolExecutor(min(usable_cores(), 4), get_context("spawn")) as pool:
            list(pool.map(partial(make_patches, Path(work)), _KINDS))
        shutil.rmtree(SHIPPED, ignore_errors=True)
        SHIPPED.mkdir()
        for path in Path(work).rglob("*.nbc"):
            shutil.copyfile(path, SHIPPED / path.name)


if __name__ == "__main__":
    main()
