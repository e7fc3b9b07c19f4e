"""Predict and score a large OME-Zarr, and measure the peak memory.

    python profiling/benchmarks/prediction/large_volume.py [--shape Z Y X] [--overlap 0.5]

The scan and its label repeat a few encoded chunks of noisy blobs, as hard links, and every chunk is
read and decoded like any other. The model is a threshold that gives the label back, so the Dice
must be 1. It needs no framework, so all of the memory counts. A first size of 1 makes a slide.
"""

import argparse
import itertools
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import zarr
from scipy import ndimage

import segloader as sl

KINDS, TARGET_GB = 5, 2


def write(path, shape, chunks):
    """An OME-Zarr of one level, whose chunks are those given, over and over."""
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 1]}]}
    about = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": [level]}]}
    size = chunks[0].shape
    group = zarr.create_group(path, attributes={"ome": about})
    array = group.create_array("0", shape=shape, chunks=size, dtype="uint8")
    few = zarr.create_array(path.with_suffix(".few"), data=np.concatenate(chunks), chunks=size)
    for number, index in enumerate(itertools.product(*map(range, array.cdata_shape))):
        link = path.joinpath("0", "c", *map(str, index))
        link.parent.mkdir(parents=True, exist_ok=True)
        os.link(few.store.root / "c" / str(number % KINDS) / "0" / "0", link)


def make(folder, shape):
    rng, size = np.random.default_rng(0), (128, 128, 128) if shape[0] > 1 else (1, 1024, 1024)
    fields = (ndimage.gaussian_filter(rng.random(size, np.float32), 4) for _ in range(KINDS))
    labels = [(field > np.quantile(field, 0.9)).astype(np.uint8) for field in fields]
    images = [128 * label + rng.integers(0, 100, size, np.uint8) for label in labels]
    write(folder / "scan.ome.zarr", shape, images)
    write(folder / "label.ome.zarr", shape, labels)


def peak_gb():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--shape", type=int, nargs=3, default=(2000, 2000, 2000), help="z y x")
    parser.add_argument("--window", type=int, default=128, help="voxels a side")
    parser.add_argument("--overlap", type=float, default=0.5)
    parser.add_argument("--no-label", action="store_true", help="leave out the label and its Dice")
    args, seen = parser.parse_args(), []
    shape = tuple(args.shape)

    def model(images):
        seen.append(len(images))
        # Two channels, -x and x, as one complex number: several times faster than stacking them.
        return ((images - 127.5) * np.complex64(-1 + 1j)).view(np.float32)

    model.version = 1
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        maker = multiprocessing.get_context("spawn").Process(target=make, args=(folder, shape))
        maker.start()
        maker.join()
        label = None if args.no_label else folder / "label.ome.zarr"
        case = sl.Case("large", folder / "scan.ome.zarr", label)
        spec = sl.PatchSpec((args.window,) * (2 + (shape[0] > 1)), 2, normalize=None)
        before, wall, cpu = peak_gb(), time.perf_counter(), time.process_time()
        loader = sl.TestLoader([case], spec, overlap=args.overlap, cache=False)
        scores = loader.predict(model, folder / "out", tolerance=None)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        written = sum(path.stat().st_size for path in (folder / "out").rglob("*") if path.is_file())
        needed = len(loader.batches(1, case="large"))

    print(f"{np.prod(shape) / 1e9:.2f} GB of voxels, {shape}: {wall:.0f} s, {cpu:.0f} s of CPU")
    print(f"{sum(seen):,} windows, {sum(seen) / needed:.2f} times those of the whole volume")
    print(f"Dice {scores.iloc[0].get('dice_1')}, {written / 1e6:,.0f} MB written")
    print(f"peak memory {peak_gb():.2f} GB, of which {before:.2f} GB before the loader was built")
    print(f"target: under {TARGET_GB} GB, {'met' if peak_gb() < TARGET_GB else 'MISSED'}")


if __name__ == "__main__":
    main()
