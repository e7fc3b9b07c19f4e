"""Time the train, validation and test loaders, in 3D and 2D, on the phantoms in test_data/.

    python profiling/time_loaders.py [-o profiles] [--batch-size 4] [--threads 1]

Prints the stage table and each profile's top functions, and saves tables, plots, timelines and
profiles. SEGLOADER_QUICK=1 runs a few small batches. For your own data, use `segloader profile`.
"""

import argparse
import os
from pathlib import Path

import segloader as sl
from segloader import augment
from segloader.cli._arguments import at_least
from segloader.profiling.report.command import ProfileOptions, report

DATA = Path(__file__).resolve().parents[1] / "test_data"
QUICK = os.environ.get("SEGLOADER_QUICK") == "1"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("-o", "--output", type=Path, default=Path("profiles"))
    parser.add_argument("--batch-size", type=at_least(1), default=4)
    parser.add_argument("--threads", type=at_least(1), default=1, help="read_threads")
    args = parser.parse_args()

    side, size = (16, 2.0) if QUICK else (64, 0.5)  # voxels and millimetres
    loaders = []
    for spec in (
        sl.PatchSpec((side,) * 3, num_classes=3, spacing=(size,) * 3),
        sl.PatchSpec((4 * side,) * 2, num_classes=3, spacing=(size / 4,) * 2),
    ):
        loaders += [
            sl.TrainLoader(DATA / "train.csv", spec, augment=augment.nnunet(spec)),
            sl.ValidationLoader(DATA / "validation.csv", spec, samples_per_volume=32),
            sl.TestLoader(DATA / "test.csv", spec),
        ]
    request = ProfileOptions(
        folder=args.output,
        batch_size=args.batch_size,
        read_threads=args.threads,
        batches=2 if QUICK else None,
        seconds=0.01 if QUICK else 1.0,
        verbose=True,
        title="Profile of the phantoms",
    )
    report(loaders, request)


if __name__ == "__main__":
    main()
