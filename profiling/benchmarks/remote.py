"""Training from S3, with 30 ms added to every request, against the same files on the local disk.

    python profiling/benchmarks/remote.py [nifti] [zarr] [--weed PATH] [--quick]

The server is SeaweedFS (`weed`, from conda-forge), or else moto's, which is far slower. It runs on
the loopback address behind a proxy that delays each request, and both share this machine's cores.

Batches of two 96³ patches, with nnU-Net's augmentation, are taken as fast as they come: a network
would only hide the waiting. Each run is a process of its own, and the two places take turns.

nifti: a list of .nii.gz. The time includes building the loader, from an empty or full cache.
zarr: an OME-Zarr volume that is read in place, and is over three times the chunks kept in memory.
    The time is that of the batches, and the start, with an empty cache, is shown beside it.

Exits with 1 if the pace from S3 is below half of the local one.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import SimpleITK as sitk
import workloads

import segloader as sl

HOST, DELAY, TARGET = "127.0.0.1", 0.03, 0.5
SPAWN = multiprocessing.get_context("spawn")


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in held]


def start_server(weed, folder, port):
    command = [sys.executable, "-m", "moto.server", "-H", HOST, "-p", str(port)]
    if weed:
        keys = [{"accessKey": "test", "secretKey": "test"}]
        user = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))
        names = [f"{a}.port{b}" for a in ("master", "volume", "filer") for b in ("", ".grpc")]
        flags = dict(zip([*names, "s3.port.grpc"], free_ports(7), strict=True))
        flags |= {"ip": HOST, "ip.bind": HOST, "master.telemetry": "false", "dir": folder}
        flags |= {"s3.port": port, "s3.port.iceberg": 0, "s3.config": folder / "users.json"}
        flags |= {"volume.max": 100, "master.volumeSizeLimitMB": 1000}
        flags |= {f"{part}.localSocket": folder / f"{part}.sock" for part in ("s3", "filer")}
        command = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def delay_requests(port, server):
    async def copy(reader, writer, delay):
        with suppress(ConnectionError), closing(writer):
            while data := await reader.read(2**20):
                await asyncio.sleep(delay)
                writer.write(data)
                await writer.drain()

    async def relay(reader, writer):
        answers, requests = await asyncio.open_connection(HOST, server, limit=2**20)
        await asyncio.gather(copy(reader, requests, DELAY), copy(answers, writer, 0))

    async def serve():
        await (await asyncio.start_server(relay, HOST, port)).serve_forever()

    asyncio.run(serve())


def connect(port):
    """The bucket's file system, once the server is up."""
    import s3fs

    system = s3fs.S3FileSystem(endpoint_url=f"http://{HOST}:{port}")
    for _ in range(60):
        with suppress(Exception):
            if not system.exists("data"):
                system.mkdir("data")
            system.pipe_file("data/ready", b"yes")
            return system
        time.sleep(1)
    sys.exit("The S3 server did not start.")


def write_nifti(folder, count):
    rows = ["id,image,label"]
    for number in range(count):
        names = f"{number}.nii.gz", f"{number}_label.nii.gz"
        for name, array in zip(names, workloads.make_scan((128, 256, 256), number), strict=True):
            sl.io.write_image(sitk.GetImageFromArray(array), folder / name)
        rows.append(",".join([str(number), *names]))
    (folder / "train.csv").write_text("\n".join(rows))


def write_zarr(folder, side, chunk):
    """Two levels of an image, and a label whose empty chunks are not stored, as is usual."""
    import zarr

    axes = [{"name": name, "type": "space", "unit": "millimeter"} for name in "zyx"]
    steps = [[{"type": "scale", "scale": [2.0**n] * 3}] for n in range(2)]
    levels = [{"path": str(n), "coordinateTransformations": steps[n]} for n in range(2)]
    about = {"ome": {"version": "0.5", "multiscales": [{"axes": axes, "datasets": levels}]}}
    paths = "scan.ome.zarr", "scan.ome.zarr/labels/organs"
    for path, array in zip(paths, workloads.make_scan((side,) * 3, 0), strict=True):
        group, blosc = zarr.create_group(folder / path, attributes=about), zarr.codecs.BloscCodec
        for n, level in enumerate((array, array[::2, ::2, ::2])):
            group.create_array(
                str(n), data=level, chunks=(chunk,) * 3, compressors=blosc(cname="zstd", clevel=1)
            )
    (folder / "train.csv").write_text(f"id,image,label\nscan,{','.join(paths)}")


def train(table, cache, steps):
    """Seconds to build the loader and to take the batches, and the batches' CPU seconds."""
    spec = sl.PatchSpec((96, 96, 96), 3, labels="sparse")
    began = time.perf_counter()
    loader = sl.TrainLoader(table, spec, augment=sl.augment.nnunet(spec), cache=cache)
    built, cpu = time.perf_counter(), time.process_time()
    total = sum(float(images.flat[::997].sum()) for images, _ in loader.batches(2, steps=steps))
    return built - began, time.perf_counter() - built, time.process_time() - cpu, total


def run(*arguments):
    with ProcessPoolExecutor(1, SPAWN) as process:
        return process.submit(train, *arguments).result()


def compare(title, folder, steps, rounds, *, keeps_cache, counts_start):
    places = {"disk": folder / "train.csv", "S3": f"s3://data/{folder.name}/train.csv"}
    runs = {name: [] for name in places}
    for _ in range(rounds):
        for name, table in places.items():
            cache = folder.with_name(f"{folder.name}-{name}")
            if not keeps_cache:
                shutil.rmtree(cache, ignore_errors=True)
            runs[name].append(run(table, cache, steps))
    assert len({one[-1] for each in runs.values() for one in each}) == 1, "the patches differ"
    seconds = {}
    for name, each in runs.items():
        start, batches, cpu, _ = map(statistics.median, zip(*each, strict=True))
        seconds[name] = batches + start * counts_start
        print(f"{title:28}{name:5}start {start:5.1f} s, {steps} batches {batches:5.1f} s", end="")
        print(f" ({cpu:.1f} s of CPU)")
    pace = seconds["disk"] / seconds["S3"]
    print(f"{title:28}S3 keeps {pace:.2f} of the pace; the target is {TARGET}\n", flush=True)
    return pace >= TARGET


def measure(args, top, system):
    rounds, met = 1 if args.quick else args.rounds, []
    if "nifti" in args.parts:
        write_nifti(folder := top / "nifti", 3 if args.quick else 24)
        system.put(str(folder), "data/nifti", recursive=True)
        run(folder / "train.csv", False, 50)  # compiles the kernels
        for state in ("empty", "full"):
            how = {"keeps_cache": state == "full", "counts_start": True}
            steps = 20 if args.quick else 250
            met.append(compare(f"NIfTI, {state} cache", folder, steps, rounds, **how))
    for chunk in args.chunks if "zarr" in args.parts else ():
        write_zarr(folder := top / f"zarr{chunk}", 512 if args.quick else 768, chunk)
        system.put(str(folder), f"data/{folder.name}", recursive=True, batch_size=8)
        run(folder / "train.csv", top / "unused", 20)
        how = {"keeps_cache": False, "counts_start": False}
        steps = 20 if args.quick else 100
        met.append(compare(f"OME-Zarr, chunks of {chunk}³", folder, steps, rounds, **how))
        shutil.rmtree(folder)
    return all(met)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", default=["nifti", "zarr"])
    parser.add_argument("--weed", default=shutil.which("weed"), help="SeaweedFS's program")
    parser.add_argument("--chunks", type=int, nargs="+", default=[128, 64], help="their sides")
    parser.add_argument("--rounds", type=int, default=1, help="figures are medians of these")
    parser.add_argument("--quick", action="store_true", help="small sizes, to try the script")
    args = parser.parse_args()
    server_port, port = free_ports(2)
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(AWS_ENDPOINT_URL=f"http://{HOST}:{port}", AWS_EC2_METADATA_DISABLED="true")
    os.environ.update(AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test")
    os.environ.update(AWS_DEFAULT_REGION="us-east-1", AWS_CONFIG_FILE=os.devnull)
    with ExitStack() as stack:
        top = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (top / "server").mkdir()
        server = stack.enter_context(start_server(args.weed, top / "server", server_port))
        stack.callback(server.kill)
        SPAWN.Process(target=delay_requests, args=(port, server_port), daemon=True).start()
        print(f"The server is {'SeaweedFS' if args.weed else 'moto'}.\n", flush=True)
        return 0 if measure(args, top, connect(server_port)) else 1


if __name__ == "__main__":
    sys.exit(main())
