"""Test Dice after ten minutes of training, for `segloader.train` and nnU-Net's own trainer.

    python profiling/benchmarks/accuracy/ten_minutes.py FOLDER ... [--contender C] [--minutes M]

A FOLDER holds train.csv and test.csv. Neither contender is given a setting but the time, which
starts after its first step, and both use all cores. nnU-Net trains on all of train.csv with its
default plan (3d_fullres, or 2d for pictures), and its learning rate falls with the clock. Both get
later channels on the grid of the first. The figure is the mean over classes of the test cases'
mean Dice. Choose rules by the held-out Dice, which is printed beside it.

Mirroring makes nnU-Net's prediction up to eight times as long. The contender nnunet-unmirrored
leaves that out.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import SimpleITK as sitk

TARGETS = {"hippocampus": 0.895, "fetal_head": 0.97, "sarcoma": 0.75}
DATASET = "Dataset001_Benchmark"


def rows_of(path):
    """Each case's id, image files by their column, and label file."""
    for row in pd.read_csv(path, dtype=str).to_dict("records"):
        images = {name: path.parent / row[name] for name in row if name.startswith("image")}
        yield row["id"], images, path.parent / row["label"]


def classes_in(path):
    label = sitk.GetArrayFromImage(sitk.ReadImage(path))
    return (label > 0 if label.max() == 255 else label).astype(np.uint8)


def mean_dice(test, predictions):
    scores = []
    for name, _, label in rows_of(test):
        true, found = classes_in(label), classes_in(next(predictions.glob(f"{name}.*")))
        pairs = {n: (true == n, found == n) for n in np.union1d(true, found)[1:]}
        scores.append({n: 2 * (a & b).sum() / (a.sum() + b.sum()) for n, (a, b) in pairs.items()})
    return pd.DataFrame(scores).mean().mean()


def segloader(folder, minutes, work):
    import segloader as sl

    result = sl.train(folder / "train.csv", work / "model", minutes=minutes, log=print)
    result.segmenter.predict(folder / "test.csv", work / "predictions")
    steps = pd.read_csv(result.folder / "curves.csv")["step"].max()
    held_out = result.summary.xs("dice", level="measure")["mean"].mean()
    return f"{steps:,} steps, held-out Dice {held_out:.4f}"


def write_for_nnunet(folder, raw):
    highest = 0
    for part, suffix in (("train", "Tr"), ("test", "Ts")):
        for kind in ("images", "labels"):
            (raw / f"{kind}{suffix}").mkdir(parents=True)
        for name, images, label in rows_of(folder / f"{part}.csv"):
            ending, grid = "".join(label.suffixes), sitk.ReadImage(next(iter(images.values())))
            for channel, path in enumerate(images.values()):
                image = sitk.Resample(sitk.ReadImage(path), grid) if channel else grid
                sitk.WriteImage(image, raw / f"images{suffix}/{name}_{channel:04}{ending}")
            mask = sitk.GetImageFromArray(classes := classes_in(label))
            mask.CopyInformation(grid)
            sitk.WriteImage(mask, raw / f"labels{suffix}/{name}{ending}")
            highest = max(highest, int(classes.max()))
    description = {
        "channel_names": {n: name.removeprefix("image_").upper() for n, name in enumerate(images)},
        "labels": {"background": 0} | {f"class {n}": n for n in range(1, highest + 1)},
        "numTraining": len(list((raw / "labelsTr").iterdir())),
        "file_ending": ending,
    }
    (raw / "dataset.json").write_text(json.dumps(description))
    return description, "2d" if grid.GetDimension() == 2 else "3d_fullres"


def nnunet(folder, minutes, work, mirror=True):
    os.environ.update({f"nnUNet_{n}": str(work / n) for n in ("raw", "preprocessed", "results")})
    cores = len(os.sched_getaffinity(0))
    os.environ.update(nnUNet_n_proc_DA=str(cores - 1), nnUNet_def_n_proc=str(cores))
    import torch
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    description, configuration = write_for_nnunet(folder, raw := work / "raw" / DATASET)
    api.extract_fingerprints([1], num_processes=cores, verbose=False)
    api.plan_experiments([1])
    api.preprocess([1], configurations=[configuration], num_processes=[cores])
    plans = json.loads((work / "preprocessed" / DATASET / "nnUNetPlans.json").read_text())
    plans["continue_training"], cpu = False, torch.device("cpu")
    trainer = nnUNetTrainer(plans, configuration, "all", description, cpu)
    trainer.on_train_start()
    torch.set_num_threads(cores)
    trainer.network.train()
    trainer.train_step(next(trainer.dataloader_train))
    start, steps = time.monotonic(), 1
    while (share := (time.monotonic() - start) / (60 * minutes)) < 1:
        trainer.lr_scheduler.step(share * trainer.num_epochs)
        trainer.train_step(next(trainer.dataloader_train))
        steps += 1
    trainer.on_train_end()
    on_cpu = {"perform_everything_on_device": False, "device": cpu, "allow_tqdm": False}
    predictor = nnUNetPredictor(use_mirroring=mirror, **on_cpu)
    predictor.initialize_from_trained_model_folder(trainer.output_folder_base, ["all"])
    (work / "predictions").mkdir()
    predictor.predict_from_files_sequential(str(raw / "imagesTs"), str(work / "predictions"))
    return f"{steps:,} steps"


def run(contender, folder, minutes, work):
    (work / "facts.txt").write_text(CONTENDERS[contender](folder, minutes, work))


CONTENDERS = {
    "segloader": segloader,
    "nnunet": nnunet,
    "nnunet-unmirrored": partial(nnunet, mirror=False),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", type=Path, nargs="+", metavar="FOLDER")
    parser.add_argument("--contender", choices=CONTENDERS, nargs="+", default=list(CONTENDERS)[:2])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--keep", type=Path, help="a folder for segloader's models and reports")
    arguments, lines = parser.parse_args(), []
    for folder in (one.absolute() for one in arguments.folders):
        for contender in arguments.contender:
            with tempfile.TemporaryDirectory() as scratch:
                # A process each, so that one framework's threads do not slow the other.
                given = contender, folder, arguments.minutes, (work := Path(scratch))
                process = multiprocessing.get_context("spawn").Process(target=run, args=given)
                process.start()
                process.join()
                if process.exitcode:
                    raise SystemExit(f"{contender} failed on {folder}")
                dice = mean_dice(folder / "test.csv", work / "predictions")
                lines.append(
                    f"RESULT {folder.name}, {contender}, {arguments.minutes:g} minutes, "
                    f"{(work / 'facts.txt').read_text()}: test Dice {dice:.4f} "
                    f"(target {TARGETS.get(folder.name, 'none')})"
                )
                print(lines[-1], flush=True)
                if arguments.keep and contender == "segloader":
                    shutil.copytree(work, arguments.keep / folder.name)
    print("", *lines, sep="\n")


if __name__ == "__main__":
    main()
