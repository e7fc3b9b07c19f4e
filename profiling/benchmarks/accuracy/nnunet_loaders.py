"""Compare the training patches of nnU-Net's trainer and ours: their statistics and CPU time.

    python profiling/benchmarks/accuracy/nnunet_loaders.py Dataset004_Hippocampus 3d_fullres 2d

Any preprocessed data set will do. Both loaders run on one thread of this process, batch by batch
in turn. Each statistic is taken for every patch. The table gives its mean from each loader, their
difference in standard errors, and the p-value of a Kolmogorov-Smirnov test of the distributions.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", nnUNet_n_proc_DA="0")

import argparse
import contextlib
import io
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from nnunetv2.paths import nnUNet_preprocessed
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from scipy import stats

from segloader.integrations.nnunet.trainer import nnUNetTrainerSegloader

WARM_UP = 100  # patches, in which nnU-Net times its blurs and we map the cases


def training_batches(kind, dataset, configuration):
    folder = Path(nnUNet_preprocessed, dataset)
    plans = json.loads((folder / "nnUNetPlans.json").read_text()) | {"continue_training": False}
    description = json.loads((folder / "dataset.json").read_text())
    with contextlib.redirect_stdout(io.StringIO()):
        trainer = kind(plans, configuration, "all", description, torch.device("cpu"))
        trainer.batch_size = trainer.configuration_manager.batch_size
        return trainer.get_dataloaders()[0], trainer.label_manager


def statistics(image, levels, labels):
    """Of one patch, (channels, *shape), and its targets."""
    found = {}
    for channel, x in enumerate(image):
        scaled = (x - x.mean()) / max(x.std(), 1e-6)
        found |= {
            f"channel {channel}: mean": x.mean(),
            f"channel {channel}: SD": x.std(),
            f"channel {channel}: skew": (scaled * scaled * scaled).mean(),
            f"channel {channel}: minimum": x.min(),
            f"channel {channel}: maximum": x.max(),
            f"channel {channel}: share of zeros": (x == 0).mean(),
        }
        for axis, name in enumerate("zyx"[-x.ndim :]):
            found[f"channel {channel}: step along {name}"] = np.abs(np.diff(x, axis=axis)).mean()
    target = levels[0]
    masks = target if labels.has_regions else [target[0] == n for n in labels.foreground_labels]
    for number, mask in enumerate(masks, start=1):
        found[f"class {number}: share"] = mask.mean()
        found[f"class {number}: present"] = mask.any()
    foreground = target.any(axis=0)
    found["foreground: intensity × share"] = (image[0] * foreground).mean()
    found["foreground: in the middle"] = foreground[tuple(n // 2 for n in foreground.shape)]
    found["foreground: border"] = (np.diff(foreground, axis=-1)).mean()
    found["foreground: share at the last level"] = levels[-1].any(axis=0).mean()
    return found


def compare(dataset, configuration, patches):
    loaders = [
        training_batches(kind, dataset, configuration)
        for kind in (nnUNetTrainer, nnUNetTrainerSegloader)
    ]
    rows, seconds, made, timed = ([], []), [0.0, 0.0], 0, 0
    while len(rows[0]) < patches:
        for side, (batches, labels) in enumerate(loaders):
            start = time.process_time()
            batch = next(batches)
            if made >= WARM_UP:
                seconds[side] += time.process_time() - start
                for place, image in enumerate(batch["data"].numpy()):
                    levels = [level[place].numpy() for level in batch["target"]]
                    rows[side].append(statistics(image, levels, labels))
        made, timed = made + len(batch["data"]), len(rows[0])

    print(
        f"\n{dataset}, {configuration}: {timed} patches in batches of {tuple(batch['data'].shape)}"
    )
    print(f"{'':38}{'nnU-Net':>10}{'segloader':>10}{'apart':>8}{'p':>8}")
    for name in rows[0][0]:
        theirs, ours = (np.array([row[name] for row in side], float) for side in rows)
        error = np.sqrt((theirs.var() + ours.var()) / timed)
        apart = (ours.mean() - theirs.mean()) / error if error else ours[0] - theirs[0]
        # Many patches hold a whole scan, and so have the same mean but for rounding.
        p = stats.ks_2samp(theirs.round(4), ours.round(4), method="asymp").pvalue
        print(f"{name:38}{theirs.mean():10.4f}{ours.mean():10.4f}{apart:8.1f}{p:8.3f}")
    theirs, ours = (1000 * total / timed for total in seconds)
    print(f"{'CPU ms a patch':38}{theirs:10.3f}{ours:10.3f}   1/{theirs / ours:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset")
    parser.add_argument("configurations", nargs="+")
    parser.add_argument("--patches", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(arguments.seed)
    np.random.seed(arguments.seed)  # noqa: NPY002 - nnU-Net's loader draws from this generator
    with tempfile.TemporaryDirectory() as results:
        os.environ.update(nnUNet_results=results)  # a trainer starts a log
        for configuration in arguments.configurations:
            compare(arguments.dataset, configuration, arguments.patches)


if __name__ == "__main__":
    main()
