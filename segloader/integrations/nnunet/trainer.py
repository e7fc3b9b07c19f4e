"""nnU-Net's trainer, with segloader in place of its data loaders."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.default_n_proc_DA import get_allowed_n_proc_DA

from segloader import augment
from segloader._core.process import usable_cores
from segloader.augment.augmentation import Augmentation
from segloader.augment.spatial import ImageStep
from segloader.cache.eviction import cache_folder, format_size
from segloader.cache.store import Store
from segloader.integrations.nnunet.batches import Targets, TrainerBatches
from segloader.integrations.nnunet.patches import Oversampling, WindowPlanner, WindowReader
from segloader.integrations.nnunet.preprocessed import open_cases

_NOT_CALLED = "get_training_transforms", "get_validation_transforms", "get_tr_and_val_datasets"


class nnUNetTrainerSegloader(nnUNetTrainer):
    """Trains on patches that segloader makes from nnU-Net's preprocessed data.

    All else is nnU-Net's: the network, loss, schedule, splits, checkpoints and final validation.
    The patches follow `torch.initial_seed()`, and each rank has a stream of its own.
    """

    def initialize(self) -> None:
        if self.is_cascaded:
            raise NotImplementedError(
                f"{type(self).__name__} does not train the cascade, of which "
                f"{self.configuration_name} is the second stage. Train both stages with "
                "-tr nnUNetTrainer, or choose 3d_fullres."
            )
        methods = {name: getattr(type(self), name) for name in _NOT_CALLED}
        methods["get_dataloaders"] = super(nnUNetTrainerSegloader, type(self)).get_dataloaders
        for name, method in methods.items():
            if method is not getattr(nnUNetTrainer, name):
                raise NotImplementedError(
                    f"{type(self).__name__} has its own {name}, which segloader would not run. "
                    "Derive it from nnUNetTrainer instead, or leave that method out."
                )
        super().initialize()

    def get_dataloaders(self) -> tuple[TrainerBatches, TrainerBatches]:
        shape = tuple(map(int, self.configuration_manager.patch_size))
        radians, in_plane, window, mirror_axes = (
            self.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        )
        recipe = trainer_recipe(len(shape), radians, in_plane, mirror_axes)
        threads = min(get_allowed_n_proc_DA(), usable_cores())
        train, validation = self._stores()
        return (
            self._batches(train, tuple(map(int, window)), recipe, threads),
            self._batches(validation, shape, None, (threads + 1) // 2),
        )

    def on_train_end(self) -> None:
        for batches in (self.dataloader_train, self.dataloader_val):
            if isinstance(batches, TrainerBatches):
                batches.close()
        super().on_train_end()

    def _stores(self) -> list[Store]:
        folder = Path(self.preprocessed_dataset_folder)
        labels, ndim = self._labels(), len(self.configuration_manager.patch_size)
        stores = [open_cases(folder, sorted(names), labels, ndim) for names in self.do_split()]
        paths = {Path(path) for store in stores for path in store.paths().values()}
        size = format_size(sum(path.stat().st_size for path in paths))
        self.print_to_log_file(
            f"segloader: {len(paths)} cases take about {size} in {cache_folder()}"
        )
        return stores

    def _labels(self) -> list[int]:
        ignore = self.label_manager.ignore_label
        return [*map(int, self.label_manager.all_labels), *([] if ignore is None else [ignore])]

    def _batches(
        self, store: Store, window: tuple[int, ...], recipe: Augmentation | None, threads: int
    ) -> TrainerBatches:
        """The training batches, or without a recipe those for each epoch's validation."""
        plan, labels = self.configuration_manager, self.label_manager
        is_training = recipe is not None
        regions = None
        foreground = _groups(labels.foreground_labels)
        if labels.has_regions:
            foreground = _groups(labels.foreground_regions)
            regions = foreground + _groups([labels.ignore_label] * labels.has_ignore_label)
        planner = WindowPlanner(
            store,
            shape=tuple(map(int, plan.patch_size)),
            window=window,
            foreground=foreground,
            ignore_label=labels.ignore_label,
            oversampling=Oversampling(
                self.batch_size, self.oversample_foreground_percent, self.probabilistic_oversampling
            ),
            recipe=recipe,
            seed=torch.initial_seed(),
            stream=b"%b %d" % (b"train" if is_training else b"validation", self.local_rank),
        )
        scales = self._get_deep_supervision_scales()
        steps = self.num_iterations_per_epoch if is_training else self.num_val_iterations_per_epoch
        return TrainerBatches(
            WindowReader.of(planner, max(self._labels())),
            Targets(regions, [[1] * len(window)] if scales is None else scales),
            masked=np.flatnonzero(plan.use_mask_for_norm).tolist() if is_training else [],
            deep_supervision=scales is not None,
            first=self.current_epoch * steps,
            threads=threads,
            device=self.device,
        )


def _groups(labels_or_regions: Iterable[Any]) -> list[list[int]]:
    return [np.unique(entry).tolist() for entry in labels_or_regions]


def trainer_recipe(
    ndim: int, radians: Sequence[float], in_plane: bool, mirror_axes: Sequence[int] | None
) -> augment.Augmentation:
    """`in_plane` is for thin 3D patches, which are not turned, zoomed or coarsened along z."""
    low, high = map(math.degrees, radians)
    tilt = None if in_plane or ndim == 2 else (low, high)
    image: list[ImageStep] = [
        augment.Rotate(z=(low, high), y=tilt, x=tilt, inverse=True, p=0.2),
        augment.Scale((0.7, 1.4), z=1 if in_plane else None, inverse=True, p=0.2),
    ]
    if mirror_axes:
        axes = "".join("zyx"[axis - ndim] for axis in mirror_axes)
        image.append(augment.Flip(axes=axes, swap=()))  # as in nnU-Net, no classes are exchanged
    coarsened = "yx" if in_plane else "zyx"
    return augment.Augmentation(
        image=image,
        array=[
            augment.GaussianNoise((0, 0.1), same_sigma=True, p=0.1),
            augment.Blur((0.5, 1), p=0.2, p_channel=0.5),
            augment.Brightness((0.75, 1.25), p=0.15),
            augment.Contrast((0.75, 1.25), p=0.15),
            augment.LowResolution((0.5, 1), axes=coarsened, p=0.25, p_channel=0.5),
            augment.Gamma((0.7, 1.5), invert=True, keep_stats=True, balanced=True, p=0.1),
            augment.Gamma((0.7, 1.5), keep_stats=True, balanced=True, p=0.3),
        ],
    )
