"""Five workloads in the shape of well-known data sets, on generated scans.

It uses only long-standing public names, so that any checkout can run it.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

import segloader as sl

CELL = 12  # voxels along a side of the cubes that each hold one class


class Row(NamedTuple):
    channels: int
    scan: tuple[int, ...]
    dtype: str
    patch: tuple[int, ...]
    batch: int
    classes: int
    cases: int
    batches: tuple[int, int]  # in a round: segloader's, and nnU-Net's
    file_spacing: tuple[float, ...] = (1.0, 1.0, 1.0)
    spacing: tuple[float, ...] | None = None
    regions: tuple[tuple[int, ...], ...] | None = None
    is_ct: bool = False


CUBE, TUMOUR = (128, 128, 128), ((1, 2, 3), (2, 3), (3,))
ROWS = {
    "brats": Row(4, (155, 240, 240), "int16", CUBE, 2, 4, 4, (24, 8), regions=TUMOUR),
    "totalsegmentator": Row(
        1,
        (300, 512, 512),
        "int16",
        CUBE,
        2,
        118,
        4,
        (48, 3),
        (1.5, 0.8, 0.8),
        (1.5,) * 3,
        is_ct=True,
    ),
    "acdc": Row(
        1,
        (18, 256, 216),
        "float32",
        (16, 256, 224),
        4,
        4,
        16,
        (64, 16),
        (5, 1.4, 1.4),
        (5, 1.56, 1.56),
    ),
    "hippocampus": Row(1, (36, 50, 35), "float32", (40, 56, 40), 9, 3, 32, (256, 16)),
    "photographs": Row(3, (1000, 1000), "uint8", (512, 512), 12, 2, 16, (48, 16), (1.0, 1.0)),
}


def make_scan(row: Row, seed: int):
    """A noisy image, (channels, *scan), and a label whose classes lie throughout it."""
    rng = np.random.default_rng(seed)
    cells = rng.integers(row.classes, size=[-(-n // CELL) for n in row.scan], dtype=np.uint8)
    label = cells[np.ix_(*(np.arange(n) // CELL for n in row.scan))]
    image = rng.integers(1, 100, (row.channels, *row.scan), dtype=np.uint8)
    image += label * np.uint8(150 // row.classes)
    return image.astype(row.dtype), label


def write_cases(row: Row, folder: Path) -> list[sl.Case]:
    """Files that are already there are kept."""
    folder.mkdir(parents=True, exist_ok=True)
    cases = []
    for number in range(row.cases):
        paths = [folder / f"{number}_{name}.mha" for name in (*range(row.channels), "label")]
        if not paths[-1].exists():
            image, label = make_scan(row, number)
            for array, path in zip((*image, label), paths, strict=True):
                made = sitk.GetImageFromArray(array)
                made.SetSpacing(row.file_spacing[::-1])
                sitk.WriteImage(made, path)
        cases.append(sl.Case(str(number), paths[:-1], paths[-1]))
    return cases


def make_loader(row: Row, cases, cache, compress=None, **options) -> sl.TrainLoader:
    """An epoch is one round's patches."""
    options |= {"regions": row.regions} if row.regions else {"labels": "sparse"}
    if row.is_ct:
        options["normalize"] = sl.normalize.CT(low=10, high=200, mean=100, std=45)
    spec = sl.PatchSpec(row.patch, row.classes, spacing=row.spacing, deep_supervision=3, **options)
    return sl.TrainLoader(
        cases,
        spec,
        samples_per_volume=row.batches[0] * row.batch // row.cases,
        augment=sl.augment.nnunet(spec),
        cache=cache,
        **({} if compress is None else {"compress": compress}),
    )
