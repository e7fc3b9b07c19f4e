"""This checkout's speed against another's, such as an earlier release.

    git worktree add ../earlier COMMIT
    python profiling/benchmarks/compare_checkouts.py ../earlier [--rounds 9] [--only NAME ...]

Each checkout has a process of its own, and they take turns. A figure is the median of the rounds'
ratios of CPU time; for two threads, of wall time. Exits with 1 if any is over 10% slower here.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path

LIMIT = 1.1
NAMES = [
    *("3d", "2d", "nnunet", "elastic", "plain", "one-hot", "cubic", "3d-threads", "2d-threads"),
    *("fill", "start", "predict", "op"),
]


def benchmarks(folder):
    """For each name, a function of the round's number that returns milliseconds."""
    import numpy as np
    import SimpleITK as sitk
    import workloads as w

    import segloader as sl

    @cache
    def cases(volume, count=2):
        scans = [w.make_scan(volume, seed) for seed in range(count)]
        return w.write_cases(scans, folder / "×".join(map(str, volume)), np.int16)

    @cache
    def packed():
        for number, scan in enumerate(w.make_scan((96, 512, 512), 0)):
            sitk.WriteImage(sitk.GetImageFromArray(scan), folder / f"{number}.nii.gz", True, 1)
        return [sl.Case("a", folder / "0.nii.gz", folder / "1.nii.gz")]

    def patches(workload, count, recipe=w.RECIPE, threads=1, **options):
        @cache
        def loader():
            listed = cases(workload.volume)
            return w.make_loader(listed, workload.patch, folder / "cache", recipe, **options)

        return lambda turn: w.time_loader(loader(), workload.batch, count, threads, turn * count)[
            threads > 1
        ]

    def cpu(job):
        def timed(turn):
            start = time.process_time()
            job()
            return (time.process_time() - start) * 1e3

        return timed

    def fill():
        sl.TestLoader(packed(), sl.PatchSpec((8, 8, 8), 3), cache=folder / "filled")
        shutil.rmtree(folder / "filled")

    def start():
        sl.TrainLoader(cases((8, 16, 16), 500), sl.PatchSpec((8, 8, 8), 3), cache=folder / "cache")

    def predict():
        spec = sl.PatchSpec((64,) * 3, 8, spacing=(1.5,) * 3)
        loader = sl.TestLoader(packed(), spec, cache=folder / "cache")
        weights = np.arange(8, dtype=np.float32)
        loader.predict(lambda x: x * weights, folder / "out", tolerance=None, progress=False)

    @cache
    def points():
        import torch

        generator = torch.Generator().manual_seed(0)
        volume = torch.randint(256, (1, 256, 256, 256), generator=generator, dtype=torch.uint8)
        return volume, torch.rand((96, 96, 96, 3), generator=generator) * 255

    large = w.VOLUMES._replace(patch=(128,) * 3)
    nnunet = sl.augment.nnunet(sl.PatchSpec(large.patch, 3))
    bent = sl.augment.Augmentation(
        image=[*nnunet.image, sl.augment.Elastic(10)], array=nnunet.array
    )
    return {
        "3d": patches(w.VOLUMES, 64),
        "2d": patches(w.SLICES, 1024),
        "nnunet": patches(large, 48, nnunet),
        "elastic": patches(large, 16, bent),
        "plain": patches(w.SLICES, 2048, None),
        "one-hot": patches(w.VOLUMES, 48, labels="one_hot"),
        "cubic": patches(w.SLICES, 192, interpolation="cubic"),
        "3d-threads": patches(w.VOLUMES, 128, threads=2),
        "2d-threads": patches(w.SLICES, 2048, threads=2),
        "fill": cpu(fill),
        "start": cpu(start),
        "predict": cpu(predict),
        "op": cpu(lambda: [sl.ops.grid_sample_3d(*points()) for _ in range(8)]),
    }


def serve(folder):
    Path(folder).mkdir()
    jobs = benchmarks(Path(folder))
    for line in sys.stdin:
        name, turn = line.split()
        print(jobs[name](int(turn)), flush=True)


def ask(worker, name, turn):
    print(name, turn, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("other", type=Path, help="the other checkout")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    args = parser.parse_args()
    if not (args.other / "segloader").is_dir():
        parser.error(f"{args.other} has no folder segloader")
    worst = 0.0
    with tempfile.TemporaryDirectory() as folder:
        launch = partial(subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        workers = [
            launch(
                [sys.executable, __file__, "--serve", f"{folder}/{number}"],
                env={**os.environ, "PYTHONPATH": str(root.resolve()), "TF_CPP_MIN_LOG_LEVEL": "3"},
            )
            for number, root in enumerate([args.other, Path(__file__).parents[2]])
        ]
        print(f"{'':12}{'other ms':>10}{'here ms':>10}{'ratio':>8}")
        for name in args.only:
            rounds = []
            for turn in range(args.rounds + 1):  # the first one compiles
                order = 1 if turn % 2 else -1
                rounds.append([ask(worker, name, turn) for worker in workers[::order]][::order])
            other, here = map(statistics.median, zip(*rounds[1:], strict=True))
            ratio = statistics.median(b / a for a, b in rounds[1:])
            worst = max(worst, ratio)
            print(f"{name:12}{other:10.3f}{here:10.3f}{ratio:8.2f}", flush=True)
        for worker in workers:
            worker.communicate()
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(serve(sys.argv[2]) if sys.argv[1:2] == ["--serve"] else main())
