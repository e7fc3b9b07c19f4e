"""Check the profiler's figures against plain measurements of the same loaders.

    python tests/system/check_profiler.py [stages] [what-if]

stages: the five stages must add up to the time per batch of an unwatched one-thread loop
within 15%, and timing must add under 3% to them. It costs more than that, but leaves its own calls
to the system out of the figures. All are medians over alternating rounds.

what-if: each of `diagnose`'s what-ifs must be within 25% of a plain `model.fit` on a loader that
was built with that change. A shared machine's speed drifts by more than that within a minute, so
`diagnose` and the fits alternate, and the median of three rounds counts. All three are printed.

Exits with 1 if a limit is missed. SEGLOADER_QUICK=1 only checks that the script runs.
"""

import argparse
import os
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from time import perf_counter, thread_time

import keras
import numpy as np
from scipy import ndimage

import segloader as sl
from segloader import augment, profiling
from segloader._core.probe import STAGES
from segloader.augment.step import name_of
from segloader.loaders.base import reader_of
from segloader.profiling.meters.stopwatch import Stopwatch

DATA = Path(__file__).resolve().parents[2] / "test_data"
QUICK = os.environ.get("SEGLOADER_QUICK") == "1"
BATCH = 4
LARGE = sl.PatchSpec((16,) * 3 if QUICK else (64,) * 3, 3, spacing=(0.5,) * 3)
SMALL = sl.PatchSpec((32, 48, 32), 3, spacing=(1, 1, 1))
FLAT = sl.PatchSpec((256, 256), 3, spacing=(0.125, 0.125))


def plain_seconds(loader) -> float:
    """Per batch, on one thread, with no part of the profiler."""
    came = [perf_counter() for _ in loader.batches(BATCH, read_threads=1, start_step=0)]
    return (came[-1] - came[0]) / (len(came) - 1)


def overhead(loader, rounds: int) -> tuple[float, float]:
    """What timing adds to the steps' figures, and to the whole batch, as shares of CPU time.

    Each batch is made with and without the probe, back to back and in either order.
    """
    reader, ratios = reader_of(loader), ([], [])
    for turn in range(rounds):
        watched = replace(reader, probe=(stopwatch := Stopwatch()))
        numbers = range(turn // 2 * BATCH, (turn // 2 + 1) * BATCH)
        reader.read(numbers)
        seconds = {}
        for timed in (True, False) if turn % 2 else (False, True):
            start = thread_time()
            (watched if timed else reader).read(numbers)
            seconds[timed] = thread_time() - start
        said = stopwatch.laps()["cpu"].sum()
        ratios[turn % 2].append(np.divide([said, seconds[True]], seconds[False]))
    first, second = (np.median(each, axis=0) for each in ratios)
    return tuple(np.sqrt(first * second) - 1)  # which cancels the gain of going second


def check_stages() -> bool:
    heading = f"{'nnU-Net recipe':16}{'batch ms':>10}{'stages ms':>11}{'apart':>8}"
    print(f"{heading}{'timing adds':>13}{'and costs':>11}")
    met = True
    for spec in (LARGE,) if QUICK else (LARGE, SMALL, FLAT):
        recipe = augment.nnunet(spec)
        loader = sl.TrainLoader(DATA / "train.csv", spec, samples_per_volume=24, augment=recipe)
        plain, stages = [], []
        for _ in range(1 if QUICK else 9):
            row = profiling.time_loaders(loader, batch_size=BATCH, read_threads=1).iloc[0]
            stages.append(row[list(STAGES)].sum())
            plain.append(plain_seconds(loader))
        apart = median(np.divide(stages, plain)) - 1
        added, cost = overhead(loader, 4 if QUICK else 192)
        met &= abs(apart) <= 0.15 and added < 0.03
        print(
            f"{'×'.join(map(str, spec.shape)):16}{median(plain) * 1e3:10.2f}"
            f"{median(stages) * 1e3:11.2f}{apart:+8.1%}{added:+13.1%}{cost:+11.1%}"
        )
    return met


def scipy_smooth(image, label, rng):
    return ndimage.gaussian_filter(image, (2, 2, 2, 0)), label


def fit_seconds(model, loader, threads: int, steps: int) -> float:
    """Per step, from the end of one step to the end of a later one, so starting is left out."""
    ends, skipped = [], 2 * threads + 4  # more batches than can be ready before the first step
    steps += -steps % threads  # they arrive in groups of that many
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: ends.append(perf_counter())
    )
    dataset = loader.dataset(BATCH, n_epochs=10_000, read_threads=threads)
    model.fit(dataset, steps_per_epoch=skipped + steps, shuffle=False, verbose=0, callbacks=[clock])
    return (ends[-1] - ends[skipped - 1]) / steps


def check_what_if() -> bool:
    image = [augment.Rotate(30), augment.Elastic(4)]
    array = [scipy_smooth, augment.Blur((0.5, 1)), augment.Gamma((0.7, 1.5))]

    def loader(dropped: str = ""):
        recipe = augment.Augmentation(
            image=[step for step in image if name_of(step) != dropped],
            array=[step for step in array if name_of(step) != dropped],
        )
        return sl.TrainLoader(DATA / "train.csv", SMALL, augment=recipe)

    # The model must be lighter than the loader, as a real one is on a GPU.
    inputs = keras.Input(loader().image_shape)
    pooled = keras.layers.GlobalAveragePooling3D(keepdims=True)(inputs)
    model = keras.Model(inputs, keras.layers.Dense(3)(pooled))
    model.compile("adam", "mse")
    seconds = 0.05 if QUICK else 1.5
    met, rounds = True, defaultdict(list)
    for _ in range(1 if QUICK else 3):
        found = profiling.diagnose(
            loader(), model, batch_size=BATCH, read_threads=1, seconds=seconds
        )
        met &= found.input_bound
        said, fits = found.what_if["step"], defaultdict(list)
        said = said[~said.index.str.startswith("processes")]
        for change in [*said.index, *([] if QUICK else said.index[::-1])]:
            threads = int(change.partition("=")[2] or 1)
            steps = max(int(seconds / 2 / said[change]), 4)
            changed = loader(change.removeprefix("without "))
            fits[change].append(fit_seconds(model, changed, threads, steps))
        for change, took in fits.items():
            rounds[change].append((said[change], fmean(took)))
    print(f"\n{found}\n\n{'what if':24}{'said ms':>10}{'fit ms':>10}{'apart':>8}  in each round")
    for change, pairs in rounds.items():
        said, measured = np.transpose(pairs)
        apart = said / measured - 1
        met &= abs(median(apart)) <= 0.25
        print(
            f"{change:24}{median(said) * 1e3:10.2f}{median(measured) * 1e3:10.2f}"
            f"{median(apart):+8.1%}  {' '.join(f'{each:+.0%}' for each in apart)}"
        )
    return met


def main() -> int:
    checks = {"stages": check_stages, "what-if": check_what_if}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checks", nargs="*", metavar="CHECK", help="stages or what-if")
    names = parser.parse_args().checks or list(checks)
    if not set(names) <= set(checks):
        parser.error("the checks are stages and what-if")
    missed = [name for name in names if not checks[name]()]
    if QUICK:
        print("\nToo short a run to judge.")
        return 0
    print(f"\nMissed: {', '.join(missed)}" if missed else "\nAll limits are met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
