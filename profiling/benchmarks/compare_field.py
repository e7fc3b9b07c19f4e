"""CPU time per patch on five workloads of the field, beside nnU-Net and another checkout.

    git worktree add ../earlier COMMIT
    python profiling/benchmarks/compare_field.py [--other ../earlier] [--rounds 7] [--only acdc ...]

All use nnU-Net's recipe and three lower levels of labels. segloader runs through tf.data on one
thread. The peer is nnU-Net's own loader and transforms, on its own preprocessed files. Each
contender has a process, and they take turns on one core.
Times are medians of the rounds, and ratios are medians of the rounds' ratios.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ[variable] = "1"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

from field_rows import ROWS, make_loader, write_cases
from workloads import time_loader

HERE = Path(__file__).parents[2]
CUBIC = ("totalsegmentator", "acdc")


def serve(who: str, folder: Path) -> None:
    """Answer each line "row interpolation round" with the CPU milliseconds of a patch."""

    @lru_cache(2)
    def loader(name, interpolation):
        if who == "nnU-Net":
            from field_nnunet import training_batches

            return training_batches(ROWS[name], folder / who / name)
        cases = write_cases(ROWS[name], folder / name)
        return make_loader(ROWS[name], cases, folder / who, interpolation=interpolation)

    for line in sys.stdin:
        name, interpolation, turn = line.split()
        row, source = ROWS[name], loader(name, interpolation)
        if who == "nnU-Net":
            start = time.process_time()
            made = sum(len(next(source)["data"]) for _ in range(row.batches[1]))
            taken = (time.process_time() - start) * 1e3 / made
        else:
            step = int(turn) * row.batches[0]
            taken = time_loader(source, row.batch, len(source), start_step=step)[0]
        print("ms", taken, flush=True)


@contextmanager
def contenders(script: str, roots: dict[str, Path | None], folder: Path | None = None):
    """For each name that has a checkout, a process that runs `script --serve`. All share a core."""
    if hasattr(os, "sched_setaffinity"):  # a virtual machine's cores need not be equally fast
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    with tempfile.TemporaryDirectory() as temporary:
        workers = {
            who: subprocess.Popen(
                [sys.executable, script, "--serve", who, folder or temporary],
                env={**os.environ, "PYTHONPATH": str(root.resolve())},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for who, root in roots.items()
            if root
        }
        yield workers
        for worker in workers.values():
            worker.communicate()


def ask(worker, *words) -> float:
    print(*words, file=worker.stdin, flush=True)
    for line in worker.stdout:
        if line.startswith("ms "):
            return float(line[3:])
    raise SystemExit(f"{worker.args[-2]} has failed")


def ratio(above, below) -> float:
    return statistics.median(a / b for a, b in zip(above, below, strict=True))


def compare(workers, names, rounds) -> None:
    gains = []
    for name in names:
        entries = [(who, who, "linear") for who in workers]
        entries += [("here, cubic", "here", "cubic")] * (name in CUBIC)
        times = {title: [] for title, _, _ in entries}
        for turn in range(rounds + 1):  # the first one compiles
            for title, who, interpolation in entries[:: 1 if turn % 2 else -1]:
                taken = ask(workers[who], name, interpolation, turn)
                times[title] += [taken] * (turn > 0)
        print(f"\n{name:20}{'CPU ms':>9}{'least':>9}{'most':>9}{'× here':>9}")
        for title, runs in times.items():
            figures = statistics.median(runs), min(runs), max(runs), ratio(runs, times["here"])
            print(f"{title:20}" + "".join(f"{figure:9.2f}" for figure in figures), flush=True)
        gains += [ratio(times["other"], times["here"])] if "other" in times else []
    if gains:
        print(f"\nThe geometric mean of other ÷ here is {statistics.geometric_mean(gains):.2f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--other", type=Path, help="another checkout")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--no-nnunet", action="store_true", help="leave the peer out")
    parser.add_argument("--folder", type=Path, help="keep the files here, for the next run")
    args = parser.parse_args()
    if args.other and not (args.other / "segloader").is_dir():
        parser.error(f"{args.other} has no folder segloader")
    roots = {"here": HERE, "other": args.other, "nnU-Net": None if args.no_nnunet else HERE}
    with contenders(__file__, roots, args.folder) as workers:
        compare(workers, args.only, args.rounds)


if __name__ == "__main__":
    serve(sys.argv[2], Path(sys.argv[3])) if sys.argv[1:2] == ["--serve"] else main()
