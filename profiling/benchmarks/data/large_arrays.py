"""Training on a Zarr volume of 30 GB of voxels, and on a slide of 50,000² pixels.

    python profiling/benchmarks/data/large_arrays.py [volume] [slide] [--gigabytes N] [--side N]

Each must train in under 2 GB of peak memory beyond the framework's own, which is that of the same
model fitted to one batch in memory. The run includes `from_cases` and the scan of the label. Once
that is done, the first patch must take no longer than from a volume of 1/16 the size. A slide's is
shown too, and grows by the time to read its table of tiles.

Every chunk and tile exists, in the label too, but they repeat a few encoded ones. The volume's are
hard links, and the slide takes 1 GB of disk. It needs Linux. Exits with 1 if a limit is missed.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from scipy import ndimage

import segloader as sl

CHUNK, TILE, KINDS = 128, 256, 8
SHAPES = {"volume": (64, 64, 64), "slide": (256, 256)}
MOST_BYTES, MOST_GROWTH = 2e9, 1.25  # the second allows for noise


def texture(shape, seed):
    """Values about 0, which are smooth but for some noise, and the label of their peaks."""
    rng = np.random.default_rng(seed)
    field = ndimage.zoom(rng.normal(size=[n // 32 for n in shape]), 32, order=1)
    label = np.digitize(field, [1.0, 1.5]).astype(np.uint8)
    return field + rng.normal(0, 0.1, shape), label


def make_volume(folder, gigabytes):
    import zarr  # not before the framework's own memory is measured

    count = max(round((gigabytes * 1e9 / 2) ** (1 / 3) / CHUNK), 2)
    counts = max(int(np.ceil(gigabytes * 1e9 / 2 / CHUNK**3 / count**2)), 1), count, count
    fields, labels = zip(*(texture((CHUNK,) * 3, seed) for seed in range(KINDS)), strict=True)
    images = [(2000 + 300 * field).astype(np.uint16) for field in fields]
    kinds = np.random.default_rng(0).integers(KINDS, size=counts)
    for name, chunks in (("image.zarr", images), ("label.zarr", labels)):
        how = {"chunks": (CHUNK,) * 3, "compressors": zarr.codecs.BloscCodec(shuffle="shuffle")}
        zarr.create_array(few := folder / f"few-{name}", data=np.concatenate(chunks), **how)
        shape = [CHUNK * n for n in counts]
        zarr.create_array(folder / name, shape=shape, dtype=chunks[0].dtype, **how)
        for (z, y, x), kind in np.ndenumerate(kinds):
            (row := folder / f"{name}/c/{z}/{y}").mkdir(parents=True, exist_ok=True)
            os.link(few / f"c/{kind}/0/0", row / str(x))
    (folder / "cases.csv").write_text("id,image,label\na,image.zarr,label.zarr\n")
    return f"{'×'.join(map(str, shape))} uint16, {2 * np.prod(shape) / 1e9:.1f} GB"


def make_slide(folder, side):
    fields, labels = zip(*(texture((TILE, TILE), seed) for seed in range(KINDS)), strict=True)
    colours = [
        (170 + field[..., None] * [30, 45, 20]).clip(0, 255).astype("u1") for field in fields
    ]
    jpegs = [imagecodecs.jpeg_encode(one, level=80) for one in colours]
    masks = [imagecodecs.zlib_encode(one.tobytes()) for one in labels]
    slide = {"compression": "jpeg", "photometric": "rgb"}
    files = ("image.ome.tif", jpegs, (3,), slide), ("label.ome.tif", masks, (), {"compression": 8})
    for name, tiles, samples, how in files:
        with tifffile.TiffWriter(folder / name, bigtiff=True) as tiff:
            for size in (side, side // 4, side // 16):
                kinds = np.random.default_rng(0).integers(KINDS, size=(-(-size // TILE)) ** 2)
                first = {"subifds": 2, "metadata": {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.25}}
                own = first if size == side else {"subfiletype": 1, "metadata": None}
                own |= {"shape": (size, size, *samples), "dtype": "u1", "tile": (TILE, TILE)}
                tiff.write((tiles[kind] for kind in kinds), **how, **own)
    (folder / "cases.csv").write_text("id,image,label\na,image.ome.tif,label.ome.tif\n")
    return f"{side:,}² RGB"


def peak():
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def train(kind, folder):
    """The framework's own peak is taken first, in the same process."""
    blank = sl.PatchSpec(SHAPES[kind], 3)
    model = sl.training.unet(blank, channels := 3 if kind == "slide" else 1)
    model.compile("adam", sl.training.DiceCrossEntropy())
    batch = [np.zeros((2, *blank.shape, n), np.float32) for n in (channels, 3)]
    batch[1][..., 0] = 1
    model.fit(*batch, epochs=2, verbose=0)
    own, start = peak(), time.perf_counter()
    spec = sl.PatchSpec.from_cases(folder / "cases.csv", shape=blank.shape)
    scan = time.perf_counter() - start
    how = {"augment": sl.augment.nnunet(spec), "samples_per_volume": 64}
    loader = sl.TrainLoader(folder / "cases.csv", spec, **how)
    losses = model.fit(loader.dataset(2), epochs=2, shuffle=False, verbose=0).history["loss"]
    for _ in loader.batches(2, n_epochs=4):  # enough patches to fill the cache of chunks
        pass
    return {"own": own, "beyond": peak() - own, "scan": scan, "losses": losses}


def first_patch(kind, folder):
    """Median seconds from the list to a patch, with new loaders and so without decoded chunks."""
    spec, times = sl.PatchSpec(SHAPES[kind], 3), {"small": [], "large": []}
    for seed, size in itertools.product(range(32), times):
        start = time.perf_counter()
        sl.TrainLoader(folder / size / "cases.csv", spec, seed=seed)[0]
        times[size].append(time.perf_counter() - start)
    return {size: np.median(own[1:]) for size, own in times.items()}  # the first round scans


def run(job, kind, folder, cache):
    command = [sys.executable, __file__, "--job", job, kind, str(folder)]
    environment = {**os.environ, "SEGLOADER_CACHE": str(cache)}
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("kinds", nargs="*", default=list(SHAPES), help="volume, slide or both")
    parser.add_argument("--gigabytes", type=float, default=30)
    parser.add_argument("--side", type=int, default=50_000)
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    args, missed = parser.parse_args(), False
    if args.job:
        job, kind, folder = args.job
        return print(json.dumps(globals()[job](kind, Path(folder))))
    for kind in args.kinds:
        make, size, less = (
            (make_volume, args.gigabytes, max(args.gigabytes / 16, 0.3))  # a smaller one is cached
            if kind == "volume"
            else (make_slide, args.side, args.side // 4)
        )
        with tempfile.TemporaryDirectory() as name:
            for folder in (small := Path(name, "small"), large := Path(name, "large")):
                folder.mkdir()
            print(f"{kind}: {make(large, size)}, against {make(small, less)}", flush=True)
            found = run("train", kind, large, cache := Path(name, "cache"))
            print(f"  from_cases, with the scan  {found['scan']:.1f} s")
            print(f"  loss by epoch              {' '.join(f'{n:.3f}' for n in found['losses'])}")
            print(f"  the framework's own peak   {found['own'] / 1e9:.2f} GB")
            print(f"  beyond that                {found['beyond'] / 1e9:.2f} GB (limit 2)")
            times = run("first_patch", kind, name, cache)
            growth = times["large"] / times["small"]
            both = f"{1000 * times['large']:.0f} ms against {1000 * times['small']:.0f} ms"
            limit = MOST_GROWTH if kind == "volume" else np.inf
            print(f"  first patch                {both}: {growth:.2f}× (limit {limit})")
            missed |= found["beyond"] > MOST_BYTES or growth > limit
    sys.exit(missed)


if __name__ == "__main__":
    main()
