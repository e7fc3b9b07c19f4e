"""CPU time per patch on one thread: segloader through tf.data, beside other libraries.

    python profiling/benchmarks/compare_peers.py [3d] [2d] [nnunet] [elastic] [--rounds 5]

3d and 2d use one recipe, every step on every patch: rotate ±30°, scale 0.8 to 1.25, flip, noise,
gamma, sparse labels. nnunet is nnU-Net's whole recipe on 128³ patches, and elastic the same with
an elastic deformation on every patch.

The peers get normalised float32 volumes in RAM and nearest-voxel labels. Each is timed twice.
"With margin" cuts enough round the patch for its turned corners to show the scan, as ours do, and
as nnU-Net's loader does. "Bare" cuts the patch alone, which is less work but leaves them empty.
segloader reads its memory-mapped cache and normalises as it goes. Figures are medians over
rounds in which all contenders take turns.
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ[variable] = "1"
os.environ["ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"] = "1"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import peers
import torch
from workloads import (
    RECIPE,
    SLICES,
    VOLUMES,
    Workload,
    make_loader,
    make_scan,
    time_loader,
    write_cases,
)

import segloader as sl
from segloader import augment

LARGE = Workload(VOLUMES.volume, (128, 128, 128), 2)
MARGIN = 1.6  # nnU-Net cuts 205³ for a patch of 128³
CASES = 4


def time_peer(transform, volumes, workload, margin, patches, rng) -> float:
    cut = [round(n * margin) for n in workload.patch]
    start = time.process_time()
    for _ in range(patches // workload.batch):
        batch = []
        for _ in range(workload.batch):
            image, label = volumes[rng.integers(len(volumes))]
            if len(cut) == 2:
                z = rng.integers(len(image))
                image, label = image[z], label[z]
            corner = [
                rng.integers(max(n - c, 0) + 1) for n, c in zip(image.shape, cut, strict=True)
            ]
            box = tuple(slice(a, a + c) for a, c in zip(corner, cut, strict=True))
            batch.append(transform(image[box][None].clone(), label[box][None].clone()))
        images, labels = (torch.stack(part) for part in zip(*batch, strict=True))
        assert images.numel() == labels.numel() == workload.batch * np.prod(workload.patch)
    return (time.process_time() - start) * 1e3 / patches


def contenders(name):
    """The workload, our recipe, the peers as (name, transform, margin), and patches per round."""
    if name in ("3d", "2d"):
        workload = VOLUMES if name == "3d" else SLICES
        patch = workload.patch
        others = [
            (f"{title}, {'bare' if margin == 1 else 'with margin'}", make(patch), margin)
            for title, make in (
                ("batchgeneratorsv2", peers.batchgenerators),
                ("MONAI", peers.monai),
            )
            for margin in (MARGIN, 1)
        ]
        others.append(("TorchIO, bare", peers.torchio(patch), 1))  # it cannot crop as it resamples
        others.append(("SimpleITK by hand, with margin", peers.simpleitk(patch), MARGIN))
        return workload, RECIPE, others, (256, 12) if name == "3d" else (2048, 96)
    recipe = augment.nnunet(sl.PatchSpec(LARGE.patch, 3))
    if name == "elastic":
        recipe = augment.Augmentation(
            image=[*recipe.image, augment.Elastic(10)], array=recipe.array
        )
    make = partial(peers.nnunet, LARGE.patch, elastic=name == "elastic")
    others = [
        ("batchgeneratorsv2 as in nnU-Net", make(labels="bilinear"), MARGIN),
        ("batchgeneratorsv2, nearest labels, bare", make(labels="nearest"), 1),
    ]
    return LARGE, recipe, others, (96, 40) if name == "nnunet" else (64, 4)


def compare(name, rounds, folder):
    workload, recipe, others, (our_patches, their_patches) = contenders(name)
    scans = [make_scan(workload.volume, seed) for seed in range(CASES)]
    volumes = [
        (torch.from_numpy((image - image.mean()) / image.std()).float(), torch.from_numpy(label))
        for image, label in scans
    ]
    timers = {}
    for dtype in ("float32", "int16"):
        loader = make_loader(
            write_cases(scans, folder / dtype, dtype), workload.patch, folder, recipe
        )
        timers[f"segloader, {dtype} scans"] = lambda turn, loader=loader: time_loader(
            loader, workload.batch, our_patches, start_step=turn * our_patches
        )[0]
    for title, transform, margin in others:
        timers[title] = lambda turn, t=transform, m=margin: time_peer(
            t, volumes, workload, m, their_patches, np.random.default_rng(turn)
        )
    times = {title: [] for title in timers}
    for turn in range(rounds + 1):  # the first warms up
        for title, timer in timers.items():
            np.random.seed(turn)  # noqa: NPY002 (the peers draw from it)
            torch.manual_seed(turn)
            times[title].append(timer(turn))
    medians = {title: statistics.median(runs[1:]) for title, runs in times.items()}
    ours = medians["segloader, float32 scans"]
    print(f"\n{name}: {workload.patch} from {workload.volume}, in batches of {workload.batch}")
    print(f"{'':42}{'CPU ms':>9}{'least':>9}{'most':>9}{'× ours':>9}")
    for title, runs in times.items():
        figures = (medians[title], min(runs[1:]), max(runs[1:]))
        print(f"{title:42}{''.join(f'{ms:9.3f}' for ms in figures)}{medians[title] / ours:9.1f}")


def main():
    names = ("3d", "2d", "nnunet", "elastic")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(names)}; by default all")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(names):
        parser.error(f"there is no workload {unknown.pop()}")
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="torchio")  # it warns of gamma on negative values
    for name in args.workloads or names:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, args.rounds, Path(folder))


if __name__ == "__main__":
    main()
