"""nnU-Net's trainer, with segloader in place of its data loaders."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.default_n_proc_DA import get_allowed_n_proc_DA

from segloader._core.process import usable_cores
from segloader.augment.augmentation import Augmentation
from segloader.cache.eviction import cache_folder, format_size
from segloader.cache.store import Store
from segloader.integrations.nnunet.batches import Batches
from segloader.integrations.nnunet.planner import Oversampling, WindowPlanner
from segloader.integrations.nnunet.preprocessed import bytes_in_cache, open_cases
from segloader.integrations.nnunet.reader import WindowReader
from segloader.integrations.nnunet.recipe import trainer_recipe
from segloader.integrations.nnunet.targets import Targets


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
        for name in ("get_training_transforms", "get_validation_transforms"):
            if getattr(type(self), name) is not getattr(nnUNetTrainer, name):
                raise NotImplementedError(
                    f"{type(self).__name__} has its own {name}, which segloader would not run. "
                    "Derive it from nnUNetTrainer instead, or leave that method out."
                )
        super().initialize()

    def get_dataloaders(self) -> tuple[Batches, Batches]:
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
            if isinstance(batches, Batches):
                batches.close()
        super().on_train_end()

    def _stores(self) -> list[Store]:
        folder = Path(self.preprocessed_dataset_folder)
        labels, ndim = self._labels(), len(self.configuration_manager.patch_size)
        stores = [open_cases(folder, sorted(names), labels, ndim) for names in self.do_split()]
        sizes = {
            case.id: bytes_in_cache(summary)
            for store in stores
            for case, summary in zip(store.cases, store.summaries, strict=True)
        }
        self.print_to_log_file(
            f"segloader: {len(sizes)} cases take about {format_size(sum(sizes.values()))} "
            f"in {cache_folder()}"
        )
        return stores

    def _labels(self) -> list[int]:
        ignore = self.label_manager.ignore_label
        return [*map(int, self.label_manager.all_labels), *([] if ignore is None else [ignore])]

    def _batches(
        self, store: Store, window: tuple[int, ...], recipe: Augmentation | None, threads: int
    ) -> Batches:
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
        return Batches(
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
