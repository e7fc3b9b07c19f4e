"""Time and peak memory of predicting one large scan with many classes, beside MONAI.

Each library runs in a process of its own, with all cores, from the scan's .nii.gz to a label's:
read, resample, Gaussian-blended windows at overlap 0.5, scores back to the file's grid, argmax,
write. segloader starts with an empty cache, and also measures the volumes.
Imports and compilation are left out, by a first run on a tiny scan.

The model is one linear layer from the intensity to the classes, the same torch function for both,
in the layout that each library takes. MONAI resamples in float32, not its slower default of
float64, and takes the argmax with NumPy, which is faster at it than torch. At the default size it
needs about 10 GB of memory.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import SimpleITK as sitk

FILE_SPACING = (1.5, 0.8, 0.8)  # (z, y, x) in mm, as in an abdominal CT


def write_scan(path, shape, classes):
    """Nested shells, each with 100 times its class as its intensity, and some noise."""
    z, y, x = (np.linspace(-1, 1, n, dtype=np.float32) ** 2 for n in shape)
    rng, scan = np.random.default_rng(0), np.empty(shape, np.int16)
    for plane, height in zip(scan, z, strict=True):
        depth = np.clip(1 - np.sqrt(height + y[:, None] + x), 0, 0.999)
        plane[:] = 100 * np.floor(depth * classes) + rng.integers(-10, 11, plane.shape)
    image = sitk.GetImageFromArray(scan)
    image.SetSpacing(FILE_SPACING[::-1])
    sitk.WriteImage(image, path, True, 1)


def linear_model(classes, channels_last):
    """The class nearest to intensity / 100 gets the highest score."""
    import torch

    number = torch.arange(classes, dtype=torch.float32)
    weight, bias = number / 50, -(number**2)
    if channels_last:
        return lambda batch: torch.addcmul(bias, torch.from_numpy(batch), weight).numpy()
    return lambda batch: torch.addcmul(bias.view(-1, 1, 1, 1), batch, weight.view(-1, 1, 1, 1))


def with_segloader(scan, out, args):
    import segloader as sl

    spec = sl.PatchSpec((args.window,) * 3, args.classes, spacing=args.spacing, normalize=None)
    loader = sl.TestLoader([sl.Case("segloader", scan)], spec, cache=out / "cache")
    loader.predict(linear_model(args.classes, True), out, batch_size=1, progress=False)


def with_monai(scan, out, args):
    import nibabel
    import torch
    from monai.inferers import sliding_window_inference
    from monai.transforms import LoadImage, Spacing

    image = LoadImage(ensure_channel_first=True)(scan)
    affine = image.affine.numpy()
    spacing = Spacing(args.spacing[::-1], mode="bilinear", dtype=torch.float32, scale_extent=True)
    image = spacing(image)
    model = linear_model(args.classes, False)
    with torch.no_grad():
        scores = sliding_window_inference(
            image[None].as_tensor(), (args.window,) * 3, 1, model, overlap=0.5, mode="gaussian"
        )[0]
        scores = type(image)(scores).copy_meta_from(image)
        scores = spacing.inverse(scores).as_tensor().numpy()
    label = np.stack([plane.argmax(axis=0).astype(np.uint8) for plane in scores.swapaxes(0, 1)])
    nibabel.Nifti1Image(label, affine).to_filename(out / "monai.nii.gz")


LIBRARIES = {"segloader": with_segloader, "monai": with_monai}


def peak_gb():
    status = Path("/proc/self/status")
    if status.exists():  # Linux's ru_maxrss would start from the parent's
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def measure(args):
    """In the child process."""
    predict, folder = LIBRARIES[args.child], args.folder
    predict(folder / "tiny.nii.gz", folder, args)
    wall, cpu = time.perf_counter(), time.process_time()
    predict(folder / "scan.nii.gz", folder, args)
    print(json.dumps([time.perf_counter() - wall, time.process_time() - cpu, peak_gb()]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--shape", type=int, nargs=3, default=(300, 512, 512), help="z y x")
    parser.add_argument("--classes", type=int, default=20)
    parser.add_argument("--window", type=int, default=96, help="voxels a side")
    parser.add_argument(
        "--spacing", type=float, nargs=3, default=(1.5, 1.5, 1.5), help="the model's, z y x in mm"
    )
    parser.add_argument("--only", choices=LIBRARIES, help="run one library")
    parser.add_argument("--child", choices=LIBRARIES, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return measure(args)

    print(f"{args.shape} voxels of {FILE_SPACING} mm, {args.classes} classes")
    print(f"windows of {args.window}³ at {args.spacing} mm")
    print(f"{'':10}{'wall s':>8}{'CPU s':>8}{'peak GB':>9}")
    with tempfile.TemporaryDirectory() as name:
        folder, results = Path(name), {}
        write_scan(folder / "tiny.nii.gz", (12, 20, 20), args.classes)
        write_scan(folder / "scan.nii.gz", args.shape, args.classes)
        for library in [args.only] if args.only else LIBRARIES:
            command = [
                sys.executable,
                __file__,
                *sys.argv[1:],
                "--child",
                library,
                "--folder",
                name,
            ]
            output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
            wall, cpu, peak = results[library] = json.loads(output.splitlines()[-1])
            print(f"{library:10}{wall:8.1f}{cpu:8.1f}{peak:9.2f}", flush=True)
        if not args.only:
            ratios = np.divide(results["monai"], results["segloader"])
            print(f"{'ratio':10}{ratios[0]:7.1f}×{ratios[1]:7.1f}×{ratios[2]:8.1f}×")
            ours, theirs = (sitk.ReadImage(folder / f"{library}.nii.gz") for library in LIBRARIES)
            same = np.mean(sitk.GetArrayViewFromImage(ours) == sitk.GetArrayViewFromImage(theirs))
            print(f"The two labels agree in {same:.2%} of the voxels.")
            if same < 0.9:
                sys.exit("That is too few: the two did not do the same work.")


if __name__ == "__main__":
    main()
