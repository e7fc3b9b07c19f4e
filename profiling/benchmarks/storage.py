"""Storage that is slow or small, against another checkout such as an earlier release.

    git worktree add ../earlier COMMIT
    python profiling/benchmarks/storage.py ../earlier [memory] [pictures] [--folder KEEP]

memory: epochs on CT scans from disk, with a cache that fits in memory and with one three times the
allowed memory, must not read or take over 10% more than in the other checkout. This part needs
root, to make a memory cgroup.

pictures: 20,000 pairs of 64² PNGs must take at most twice their raw pixels on disk, and a patch at
most half the time in which the quicker of SimpleITK and Pillow decodes its pair.

Each checkout has a process of its own, and they take turns. Batches come through tf.data, and
figures are medians of rounds. It needs Linux and 9 GB of disk. Exits with 1 if a limit is missed.
"""

import argparse
import gc
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import workloads
from PIL import Image

import segloader as sl

CT, CT_CASES, CT_SPACING = (300, 512, 512), 14, (1.5, 0.8, 0.8)
PICTURES = 20_000


class Jobs:
    """What a checkout's process does. It keeps its loaders by name."""

    def __init__(self, folder):
        self.folder, self.loaders, self.steps = Path(folder), {}, {}

    def build(self, name, table, shape, spacing=None, recipe=True, samples=8):
        self.loaders.pop(name, None)
        gc.collect()  # the system keeps a file's pages while an earlier loader maps them
        spec = sl.PatchSpec(tuple(shape), 3, spacing=spacing, labels="sparse")
        self.loaders[name], self.steps[name] = (
            sl.TrainLoader(
                table,
                spec,
                samples_per_volume=samples,
                augment=sl.augment.nnunet(spec) if recipe else None,
                cache=self.folder / Path(table).stem,
            ),
            0,
        )

    def on_disk(self, table):
        entries = (self.folder / Path(table).stem).glob("*.safetensors")
        return sum(path.stat().st_blocks * 512 for path in entries)

    def drop_pages(self, table):
        for path in (self.folder / Path(table).stem).glob("*.safetensors"):
            with open(path, "rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def run(self, name, batch, epochs=1, threads=-1, steps=None):
        """For a patch of the loader's next epochs: wall and CPU milliseconds, and MiB read."""
        options = {"n_epochs": epochs, "read_threads": threads, "start_step": self.steps[name]}
        dataset = self.loaders[name].dataset(batch, **options)
        count, batches = steps or len(dataset), iter(dataset)
        self.steps[name] += count
        before = meters()
        for _ in range(count):
            next(batches)
        return ((meters() - before) / (count * batch)).tolist()


def meters():
    read = resource.getrusage(resource.RUSAGE_SELF).ru_inblock / 2048
    return np.array([time.perf_counter() * 1e3, time.process_time() * 1e3, read])


def serve(folder):
    warnings.simplefilter("ignore", sl.DataWarning)  # the scans are copies of one another
    jobs = Jobs(folder)
    for line in sys.stdin:
        name, arguments, options = json.loads(line)
        print(json.dumps(getattr(jobs, name)(*arguments, **options)), flush=True)


class Checkout:
    def __init__(self, root, folder):
        variables = {"PYTHONPATH": str(root), "TF_CPP_MIN_LOG_LEVEL": "3", "TQDM_DISABLE": "1"}
        self.process = subprocess.Popen(
            [sys.executable, __file__, "--serve", folder],
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __call__(self, name, *arguments, **options):
        print(
            json.dumps([name, arguments, options], default=str), file=self.process.stdin, flush=True
        )
        return json.loads(self.process.stdout.readline())


@contextmanager
def checkouts(other, folder):
    roots = {"other": other.resolve(), "here": Path(__file__).resolve().parents[2]}
    both = [Checkout(root, folder / name) for name, root in roots.items()]
    with both[0].process, both[1].process:
        yield both


def in_turns(rounds, *timers):
    """(rounds, timers, figures), with every other round in reverse."""
    orders = [1 if turn % 2 else -1 for turn in range(rounds)]
    return np.array([[timer() for timer in timers[::order]][::order] for order in orders])


def verdict(is_met):
    return "" if is_met else "  MISSED"


def copies(folder, name, shape, count, spacing=(1, 1, 1)):
    """A list of scans that are links to one, whose classes lie throughout it."""
    table = folder / f"{name}.csv"
    if not table.exists():
        image = workloads.make_scan(shape, 0)[0]
        z, y, x = np.ix_(*(np.arange(size, dtype=np.uint16) // 40 for size in shape))
        for kind, array in (("image", image), ("label", ((z + y + x) % 3).astype(np.uint8))):
            scan = sitk.GetImageFromArray(array)
            scan.SetSpacing(spacing[::-1])
            sitk.WriteImage(scan, first := folder / f"{name}_{kind}0.mha")
            for number in range(1, count):
                os.link(first, folder / f"{name}_{kind}{number}.mha")
        rows = (f"{name}_image{n}.mha,{name}_label{n}.mha" for n in range(count))
        table.write_text("\n".join(["image,label", *rows]))
    return table


@contextmanager
def memory_limit(pid, size):
    """Only what the process takes from now on counts, so nearly all is left for the cache."""
    top, limit = Path("/sys/fs/cgroup"), "memory.max"
    if (top / "memory").is_dir():  # version 1
        lines = Path("/proc/self/cgroup").read_text().splitlines()
        own = next(line.split(":")[2] for line in lines if ":memory:" in line)
        top, limit = top / f"memory{own}", "memory.limit_in_bytes"
    (group := top / f"segloader-check-{pid}").mkdir()
    try:
        (group / limit).write_text(str(size))
        (group / "cgroup.procs").write_text(str(pid))
        yield
    finally:
        for left in (group / "cgroup.procs").read_text().split():
            (top / "cgroup.procs").write_text(left)
        group.rmdir()


def check_memory(other, folder):
    table = copies(folder, "ct", CT, CT_CASES, CT_SPACING)
    small, large = ((96,) * 3,), ((128,) * 3, (1.5,) * 3)

    def row(title, runs):
        (wall, _, read), (our_wall, _, our_read) = np.median(runs, axis=0)
        speed, share = np.median(runs[:, 0, 0] / runs[:, 1, 0]), our_read / read
        is_met = share <= 1.1 and speed >= 1 / 1.1
        print(
            f"{title:34}{read:7.1f}{our_read:7.1f}{share:7.2f}{wall:9.1f}{our_wall:7.1f}"
            f"{speed:7.1f}{verdict(is_met)}",
            flush=True,
        )
        return is_met

    def from_disk(checkout, patch):
        checkout("build", "ct", table, *patch)
        checkout("drop_pages", table)

    print(f"\n{'A patch of CT':34}{'MiB read':>21}{'ms':>23}")
    print(f"{'':34}{'other':>7}{'here':>7}{'share':>7}{'other':>9}{'here':>7}{'speed':>7}")
    with checkouts(other, folder) as both, ExitStack() as limits:
        for checkout in both:
            for patch in (small, large):  # to fill the cache and to compile
                checkout("build", "ct", table, *patch)
                checkout("run", "ct", 2, steps=16)
        firsts = [lambda c=c: from_disk(c, small) or c("run", "ct", 2) for c in both]
        met = row("96³, first epoch, all fits", in_turns(3, *firsts))
        for checkout in both:
            size = checkout("on_disk", table) // 3
            limits.enter_context(memory_limit(checkout.process.pid, size))
        epochs = [partial(checkout, "run", "ct", 2) for checkout in both]
        for title, patch, rounds in [
            ("96³, a third fits", small, 3),
            ("128³ at 1.5 mm, a third fits", large, 1),
        ]:
            for checkout in both:
                from_disk(checkout, patch)
            met &= row(title, in_turns(rounds, *epochs))
    return met


def pictures(folder, name, count, channels):
    table, rng, (y, x) = folder / f"{name}.csv", np.random.default_rng(0), np.ogrid[:64, :64]
    if not table.exists():
        (folder / name).mkdir()
        for number in range(count):
            at = rng.uniform(16, 48, 2)
            label = np.uint8((y - at[0]) ** 2 + (x - at[1]) ** 2 < rng.uniform(50, 250))
            image = (
                rng.integers(32, size=(64, 64, channels), dtype=np.uint8) + 99 * label[..., None]
            )
            Image.fromarray(image.squeeze()).save(folder / f"{name}/{number}.png")
            Image.fromarray(label).save(folder / f"{name}/{number}_label.png")
        rows = (f"{name}/{n}.png,{name}/{n}_label.png" for n in range(count))
        table.write_text("\n".join(["image,label", *rows]))
    return table


def check_pictures(other, folder):
    sets = [("grey", PICTURES, 1), ("rgb", 200, 3)]
    tables = {name: pictures(folder, name, count, channels) for name, count, channels in sets}

    def decoding(read, count):
        paths = [folder / f"grey/{n}{end}.png" for n in range(count) for end in ("", "_label")]
        before = meters()
        for path in paths:
            read(path)
        return (meters() - before) / count

    peers = [
        lambda: decoding(lambda path: sitk.GetArrayFromImage(sitk.ReadImage(path)), 50),
        lambda: decoding(lambda path: np.asarray(Image.open(path)), 1000),
    ]
    print(f"\n{'Pictures of 64²':44}{'other':>7}{'here':>7}")
    with checkouts(other, folder) as both, ThreadPoolExecutor() as pool:
        met = True
        for name, count, channels in sets[::-1]:
            options = {"table": tables[name], "shape": (64, 64), "recipe": False, "samples": 1}
            list(pool.map(lambda c, n=name, o=options: c("build", n, **o), both))
            raw = count * 64 * 64 * (channels + 1)
            theirs, ours = (checkout("on_disk", tables[name]) / raw for checkout in both)
            met &= ours <= 2
            title = f"{count:,} {name}: blocks on disk ÷ raw pixels"
            print(f"{title:44}{theirs:7.2f}{ours:7.2f}{verdict(ours <= 2)}", flush=True)
        for checkout in both:
            checkout("run", "rgb", 8)  # to compile
            checkout("build", "eight", tables["grey"], (64, 64), recipe=False)

        def timers(name, steps=None):
            return [partial(checkout, "run", name, 32, threads=1, steps=steps) for checkout in both]

        first = in_turns(1, *timers("grey"))[0, :, 1] * 1e3
        runs = in_turns(9, *timers("grey", 100), *timers("eight", 100), *peers)
    later, eight, (itk, pillow) = np.median(runs[..., 1], axis=0).reshape(3, 2) * 1e3
    rows = {"the first epoch": first, "later epochs": later, "8 from each picture": eight}
    for title, (theirs, ours) in rows.items():
        is_met = ours <= min(itk, pillow) / 2
        met &= is_met
        print(f"{'CPU µs a patch, ' + title:44}{theirs:7.0f}{ours:7.0f}{verdict(is_met)}")
    print(f"Decoding a pair takes {itk:.0f} µs with SimpleITK, and {pillow:.0f} with Pillow.")
    return met


def main() -> int:
    checks = {"memory": check_memory, "pictures": check_pictures}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("other", type=Path, help="the other checkout")
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=", ".join(checks))
    parser.add_argument("--folder", type=Path, help="keep the data and caches here, for next time")
    args = parser.parse_args()
    if not (args.other / "segloader").is_dir():
        parser.error(f"{args.other} has no folder segloader")
    if not set(args.checks) <= set(checks):
        parser.error(f"the checks are {', '.join(checks)}")
    with tempfile.TemporaryDirectory() as temporary:
        (folder := (args.folder or Path(temporary)).resolve()).mkdir(exist_ok=True)
        missed = [name for name in args.checks or checks if not checks[name](args.other, folder)]
    print(f"\nMissed: {', '.join(missed)}" if missed else "\nAll limits are met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(serve(sys.argv[2]) if sys.argv[1:2] == ["--serve"] else main())
