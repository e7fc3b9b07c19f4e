"""The share of time that the GIL is held, and what a second thread gains, on each workload.

    python profiling/benchmarks/threads.py [--rounds 7] [--only acdc ...] [--folder FOLDER]

The rows are those of compare_field.py, and 64² pictures with the same recipe. Each is read through
tf.data and through `batches`, by a loop that does nothing else; that loop's own Python counts too.
Gains are medians of alternating rounds, by the wall clock, so the machine must be quiet.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import field_rows
from field_rows import Row, make_loader, write_cases
from scaling import gil_share

SMALL = Row(1, (96, 96), "uint8", (64, 64), 64, 2, 256, (256, 0), (1.0, 1.0))
ROWS = {**field_rows.ROWS, "pictures-64": SMALL}


def seconds(feed) -> float:
    """Of one pass."""
    batches = iter(feed)
    start = time.perf_counter()
    for _ in batches:
        pass
    return time.perf_counter() - start


def measure(loader, row: Row, method: str, rounds: int) -> tuple[float, float, float]:
    """Milliseconds a patch on one thread, the gain from two on the same patches, and the share."""
    feed = partial(getattr(loader, method), row.batch)
    times = {1: [], 2: []}
    for turn in range(rounds + 1):  # the first one compiles
        for threads in (1, 2)[:: 1 if turn % 2 else -1]:
            taken = seconds(feed(read_threads=threads, start_step=turn * row.batches[0]))
            times[threads] += [taken] * (turn > 0)
    gain = statistics.median(one / two for one, two in zip(*times.values(), strict=True))
    one, share = statistics.median(times[1]), float("nan")
    if sys.platform == "linux":
        share = gil_share(
            partial(seconds, feed(read_threads=1, n_epochs=int(rounds / 2 / one) + 1))
        )
    return one * 1e3 / len(loader), gain, share


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--folder", type=Path, help="keep the files here, for the next run")
    args = parser.parse_args()
    print(f"{'':28}{'ms a patch':>12}{'two threads':>13}{'GIL held':>10}")
    print(f"{'target':40}{'1.80×':>13}{'< 10%':>10}")
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.folder or Path(temporary)
        for name in args.only:
            row = ROWS[name]
            loader = make_loader(row, write_cases(row, folder / name), folder / "here")
            for method in ("dataset", "batches"):
                ms, gain, share = measure(loader, row, method, args.rounds)
                print(f"{name:18}{method:10}{ms:12.3f}{gain:12.2f}×{share:10.1%}", flush=True)


if __name__ == "__main__":
    main()
