"""Train a small nnU-Net on the hippocampus scans with either trainer, and print its Dice.

Set nnU-Net's three folder variables, then:

    python profiling/benchmarks/accuracy/nnunet_dice.py prepare HIPPOCAMPUS_FOLDER
    python profiling/benchmarks/accuracy/nnunet_dice.py train nnUNetTrainer --seed 0
    python profiling/benchmarks/accuracy/nnunet_dice.py train nnUNetTrainerSegloader --seed 0

The folder holds train.csv, validation.csv and test.csv. The cases of the last two are held out,
and nnU-Net's own validation scores them, without mirroring. A run uses one thread.
"""

import os

os.environ.update(
    OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", nnUNet_n_proc_DA="1", nnUNet_def_n_proc="1"
)

import argparse
import csv
import json
import shutil
import time
from pathlib import Path

DATASET = "Dataset004_Hippocampus"
STEPS_PER_EPOCH = 100


def prepare(source):
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api

    raw = Path(os.environ["nnUNet_raw"], DATASET)  # noqa: SIM112
    for folder in ("imagesTr", "labelsTr"):
        (raw / folder).mkdir(parents=True, exist_ok=True)
    split = {"train": [], "val": []}
    for name, part in [("train", "train"), ("validation", "val"), ("test", "val")]:
        for row in csv.DictReader((source / f"{name}.csv").read_text().splitlines()):
            shutil.copyfile(source / row["image"], raw / f"imagesTr/{row['id']}_0000.nii.gz")
            shutil.copyfile(source / row["label"], raw / f"labelsTr/{row['id']}.nii.gz")
            split[part].append(row["id"])
    description = {
        "channel_names": {"0": "MRI"},
        "labels": {"background": 0, "anterior": 1, "posterior": 2},
        "numTraining": len(split["train"]) + len(split["val"]),
        "file_ending": ".nii.gz",
    }
    (raw / "dataset.json").write_text(json.dumps(description))
    api.extract_fingerprints([4], num_processes=1, verbose=False)
    api.plan_experiments([4])
    api.preprocess([4], configurations=["3d_fullres", "2d"], num_processes=[1, 1])

    (preprocessed() / "splits_final.json").write_text(json.dumps([split]))
    plans = json.loads((preprocessed() / "nnUNetPlans.json").read_text())
    network = json.loads(json.dumps(plans["configurations"]["3d_fullres"]["architecture"]))
    network["arch_kwargs"]["features_per_stage"] = [8, 16, 32, 64]
    plans["configurations"]["small"] = {
        "inherits_from": "3d_fullres",
        "batch_size": 2,
        "patch_size": [24, 32, 24],
        "architecture": network,
    }
    (preprocessed() / "nnUNetPlans.json").write_text(json.dumps(plans, indent=1))


def preprocessed():
    return Path(os.environ["nnUNet_preprocessed"], DATASET)  # noqa: SIM112


def make_trainer(name, configuration):
    import torch

    os.environ.update(nnUNet_n_proc_DA="0")  # both loaders then work on the training thread
    if name == "nnUNetTrainer":
        from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer as trainer
    else:
        from segloader.integrations.nnunet.trainer import nnUNetTrainerSegloader as trainer
    plans = json.loads((preprocessed() / "nnUNetPlans.json").read_text())
    description = json.loads((preprocessed() / "dataset.json").read_text())
    plans["continue_training"] = False
    return trainer(plans, configuration, 0, description, torch.device("cpu"))


def train(name, seed, steps):
    import numpy as np
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    np.random.seed(seed)  # noqa: NPY002 - nnU-Net's loader draws from the global generator
    trainer = make_trainer(name, "small")
    trainer.num_epochs = steps // STEPS_PER_EPOCH
    trainer.num_iterations_per_epoch = STEPS_PER_EPOCH
    trainer.num_val_iterations_per_epoch = 2
    trainer.logger.plot_progress_png = lambda folder: None
    start = time.process_time()
    trainer.run_training()
    seconds = time.process_time() - start
    trainer.inference_allowed_mirroring_axes = None  # it would take half as long as the training
    trainer.perform_actual_validation()
    summary = json.loads(Path(trainer.output_folder, "validation/summary.json").read_text())
    dice = summary["foreground_mean"]["Dice"]
    print(f"RESULT {name}, seed {seed}, {steps} steps, {seconds:.0f} s of CPU: Dice {dice:.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("prepare").add_argument("source", type=Path)
    training = commands.add_parser("train")
    training.add_argument("trainer", choices=["nnUNetTrainer", "nnUNetTrainerSegloader"])
    training.add_argument("--seed", type=int, nargs="+", default=[0, 1, 2])
    training.add_argument("--steps", type=int, default=3200)
    arguments = parser.parse_args()
    if arguments.command == "prepare":
        prepare(arguments.source)
    else:
        for seed in arguments.seed:
            train(arguments.trainer, seed, arguments.steps)


if __name__ == "__main__":
    main()
