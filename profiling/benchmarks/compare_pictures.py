"""CPU time per 2D patch, beside Albumentations, hand-written OpenCV and another checkout.

    python profiling/benchmarks/compare_pictures.py [--other ../earlier] [--rounds 7] [--only 64]

Each patch is cropped, turned, zoomed and flipped, gets a brightness and a gamma, and is normalised:
from uint8 pictures in memory to a float32 batch, channels last, with uint8 labels.

The peers take their quickest way. Albumentations crops before it turns, which leaves blank corners.
OpenCV has one `warpAffine` for each array and one lookup table, and writes straight into a batch
that it reuses. Both round to bytes after interpolating, and take gamma on a fixed scale. segloader
keeps floats, draws for each channel, and first finds each channel's extremes.

Each contender has a process with one thread, and they take turns on one core.
Times are medians of the rounds, and ratios are medians of the rounds' ratios.
"""

import argparse
import math
import os
import statistics
import sys
import time
from functools import cache
from itertools import count, cycle
from pathlib import Path

for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ[variable] = "1"
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

import numpy as np
from compare_field import HERE, ask, contenders, ratio
from field_rows import Row, make_scan, write_cases

import segloader as sl
from segloader import augment

ROWS = {
    "512": Row(3, (1000, 1000), "uint8", (512, 512), 12, 2, 16, (8, 8), (1.0, 1.0)),
    "256": Row(3, (320, 320), "uint8", (256, 256), 32, 2, 64, (12, 12), (1.0, 1.0)),
    "64": Row(1, (96, 96), "uint8", (64, 64), 64, 2, 256, (32, 32), (1.0, 1.0)),
}
TARGETS = {"Albumentations": (3, 3, 3), "OpenCV": (2, 2, 1)}  # times our cost, for each row
DEGREES, ZOOM, BRIGHTNESS, GAMMA = 30, (0.8, 1.25), (0.75, 1.25), (0.7, 1.5)
MEAN, STD = 0.35, 0.2  # on a scale from 0 to 1


def ours(row: Row, folder: Path):
    recipe = augment.Augmentation(
        image=[augment.Rotate(DEGREES), augment.Scale(ZOOM), augment.Flip()],
        array=[augment.Brightness(BRIGHTNESS), augment.Gamma(GAMMA)],
    )
    loader = sl.TrainLoader(
        write_cases(row, folder),
        sl.PatchSpec(row.patch, row.classes, labels="sparse"),
        samples_per_volume=row.batches[0] * row.batch // row.cases,
        foreground_fraction=0,
        augment=recipe,
        cache=False,
    )
    batches = loader.batches(row.batch, read_threads=1)
    return lambda: batches


def pictures(row: Row):
    """The same as ours, in turn, with channels last."""
    scans = (make_scan(row, number) for number in range(row.cases))
    return cycle([(np.moveaxis(image, 0, -1).copy(), label) for image, label in scans])


def empty_batch(row: Row):
    shape = row.batch, *row.patch
    return np.empty((*shape, row.channels), np.float32), np.empty(shape, np.uint8)


def albumentations(row: Row, _):
    import albumentations as alb
    import cv2

    cv2.setNumThreads(1)
    steps = [
        alb.RandomCrop(*row.patch),
        alb.Affine(scale=ZOOM, keep_ratio=True, rotate=(-DEGREES, DEGREES), p=1),
        alb.HorizontalFlip(),
        alb.VerticalFlip(),
        alb.RandomBrightnessContrast(0, [factor - 1 for factor in BRIGHTNESS], p=1),
        alb.RandomGamma([100 * gamma for gamma in GAMMA], p=1),
        alb.Normalize([MEAN] * row.channels, [STD] * row.channels),
    ]
    transform, source, batch = alb.Compose(steps, seed=0), pictures(row), empty_batch(row)

    def batches():
        for _ in range(row.batches[1]):
            for place, (image, label) in zip(range(row.batch), source, strict=False):
                made = transform(image=image, mask=label)
                batch[0][place], batch[1][place] = made["image"], made["mask"]
            yield batch

    return batches


def opencv(row: Row, _):
    import cv2

    cv2.setNumThreads(1)
    rng, source, (images, labels) = np.random.default_rng(0), pictures(row), empty_batch(row)
    turned, size = np.empty(images.shape[1:], np.uint8), row.patch[::-1]
    half, slack = (row.patch[0] - 1) / 2, row.scan[0] - row.patch[0]
    levels = np.arange(256, dtype=np.float32) / 255
    linear, nearest = (way | cv2.WARP_INVERSE_MAP for way in (cv2.INTER_LINEAR, cv2.INTER_NEAREST))

    def between(ends, *shape):
        return rng.uniform(*ends, (row.batch, *shape))

    def batches():
        for _ in range(row.batches[1]):  # a whole batch's matrices and tables at once
            angle = between((-DEGREES, DEGREES)) * math.pi / 180
            cos, sin = (np.cos(angle), np.sin(angle)) / between(ZOOM)
            turn = np.stack([cos, sin, -sin, cos], axis=1).reshape(-1, 2, 2)
            turn *= rng.choice([-1, 1], (row.batch, 1, 2))
            start = half + between((0, slack), 2) - half * turn.sum(axis=2)
            matrices = np.concatenate([turn, start[..., None]], axis=2)
            factor, gamma = (between(ends, 1).astype(np.float32) for ends in (BRIGHTNESS, GAMMA))
            tables = (np.minimum(levels * factor, 1) ** gamma - MEAN) / STD
            for place, (image, label) in zip(range(row.batch), source, strict=False):
                cv2.warpAffine(image, matrices[place], size, turned, linear)
                cv2.warpAffine(label, matrices[place], size, labels[place], nearest)
                cv2.LUT(turned, tables[place], images[place])
            yield images, labels

    return batches


PEERS = {"Albumentations": albumentations, "OpenCV": opencv}


def cpu_once_idle() -> float:
    """The process's CPU time when it has stopped reading ahead, which the next round gains from."""
    while True:
        before = time.process_time()
        time.sleep(0.2)
        if time.process_time() - before < 0.001:
            return before


def serve(who: str, folder: Path) -> None:
    """Answer each line, a row's name, with the CPU milliseconds of a patch."""
    contender = cache(lambda name: PEERS.get(who, ours)(ROWS[name], folder / name))
    for name in map(str.strip, sys.stdin):
        row, batches, made = ROWS[name], contender(name), count()
        start = time.process_time()
        for (images, labels), _ in zip(batches(), made, strict=False):  # noqa: B007
            pass
        taken = (cpu_once_idle() - start) * 1e3 / (next(made) * row.batch)
        assert (
            images.shape == (row.batch, *row.patch, row.channels) == (*labels.shape, row.channels)
        )
        assert images.dtype == np.float32 and 0.3 < images.std() < 3 and labels.max() == 1
        print("ms", taken, flush=True)


def compare(workers, names, rounds) -> None:
    for name in names:
        row, times = ROWS[name], {who: [] for who in workers}
        for turn in range(rounds + 1):  # the first one compiles
            for who in list(workers)[:: 1 if turn % 2 else -1]:
                times[who] += [ask(workers[who], name)] * (turn > 0)
        title = f"{row.channels}×{name}² × {row.batch}"
        print(f"\n{title:20}{'CPU ms':>9}{'least':>9}{'most':>9}{'× here':>9}{'target':>9}")
        for who, runs in times.items():
            figures = "".join(f"{n:9.3f}" for n in (statistics.median(runs), min(runs), max(runs)))
            target = TARGETS[who][list(ROWS).index(name)] if who in TARGETS else ""
            print(f"{who:20}{figures}{ratio(runs, times['here']):9.2f}{target:9}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--other", type=Path, help="another checkout")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    args = parser.parse_args()
    if args.other and not (args.other / "segloader").is_dir():
        parser.error(f"{args.other} has no folder segloader")
    roots = {"here": HERE, "other": args.other, **dict.fromkeys(PEERS, HERE)}
    with contenders(__file__, roots) as workers:
        compare(workers, args.only, args.rounds)


if __name__ == "__main__":
    serve(sys.argv[2], Path(sys.argv[3])) if sys.argv[1:2] == ["--serve"] else main()
