"""nnU-Net's own training loader for a row of `field_rows`, on files that it has preprocessed."""

import contextlib
import io
import os
from pathlib import Path

import numpy as np
import torch
from field_rows import Row, make_scan
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer


class _FromArrays(DefaultPreprocessor):
    """Takes a row and a seed where nnU-Net takes the paths of an image and a label."""

    def run_case(self, row, seed, *plans):
        image, label = make_scan(row, seed)
        solid = (1, *row.scan)[-3:]
        spacing = [999.0, *row.file_spacing][-3:]  # as nnU-Net's reader of pictures gives it
        labels = label.reshape(1, *solid).astype(np.int16)
        return self.run_case_npy(image.reshape(-1, *solid), labels, {"spacing": spacing}, *plans)


def training_batches(row: Row, folder: Path):
    """An endless iterator that works on this thread. Preprocessed files that exist are kept."""
    os.environ.update(nnUNet_preprocessed=str(folder), nnUNet_results=str(folder))
    os.environ.update(nnUNet_n_proc_DA="0")
    torch.set_num_threads(1)
    description = _description(row)
    with contextlib.redirect_stdout(io.StringIO()):
        trainer = nnUNetTrainer(_plans(row), "row", "all", description, torch.device("cpu"))
        trainer.batch_size = row.batch
        files = Path(trainer.preprocessed_dataset_folder)
        files.mkdir(parents=True, exist_ok=True)
        plans = trainer.plans_manager, trainer.configuration_manager, description
        for seed in range(row.cases):
            if not (files / f"{seed}.pkl").exists():
                _FromArrays(verbose=False).run_case_save(str(files / str(seed)), row, seed, *plans)
        return trainer.get_dataloaders()[0]


def _description(row: Row) -> dict:
    named = enumerate(row.regions or range(1, row.classes))
    found = {
        "channel_names": {str(n): str(n) for n in range(row.channels)},
        "labels": {"background": 0} | {f"class {n}": value for n, value in named},
    }
    return found | ({"regions_class_order": list(range(1, row.classes))} if row.regions else {})


def _plans(row: Row) -> dict:
    """Resampling is not timed, so it takes the quickest orders."""
    ndim, scheme = len(row.patch), "CTNormalization" if row.is_ct else "ZScoreNormalization"
    configuration = {
        "data_identifier": "row",
        "batch_size": row.batch,
        "patch_size": list(row.patch),
        "spacing": list(row.spacing or row.file_spacing),
        "normalization_schemes": [scheme] * row.channels,
        "use_mask_for_norm": [False] * row.channels,
        "architecture": {"arch_kwargs": {"strides": [[1] * ndim] + [[2] * ndim] * 4}},
    }
    for name, order in (("data", 1), ("seg", 0)):
        configuration[f"resampling_fn_{name}"] = "resample_data_or_seg_to_shape"
        configuration[f"resampling_fn_{name}_kwargs"] = {"is_seg": name == "seg", "order": order}
    intensities = {"mean": 100, "std": 45, "percentile_00_5": 10, "percentile_99_5": 200}
    return {
        "dataset_name": "Dataset001_Row",
        "plans_name": "plans",
        "continue_training": False,
        "transpose_forward": [0, 1, 2],
        "label_manager": "LabelManager",
        "configurations": {"row": configuration},
        "foreground_intensity_properties_per_channel": dict.fromkeys("0123", intensities),
    }
