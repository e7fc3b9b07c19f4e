"""A fixed set of unaugmented patches."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Literal

from segloader._core.checks import whole
from segloader._core.files import StrPath
from segloader.cases.reading import Cases
from segloader.decoding.preprocess import Preprocess
from segloader.images.scan import MAX_VOXELS, Reader
from segloader.loaders.base import AUTOTUNE
from segloader.loaders.batch_maker import checked_shard
from segloader.loaders.feeds.batches import Batches, Framework
from segloader.loaders.feeds.lookahead import processes_for
from segloader.loaders.patch_loader import PatchLoader
from segloader.loaders.targets import Target
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import Reading

if TYPE_CHECKING:
    import tensorflow as tf


class ValidationLoader(PatchLoader):
    """The same unaugmented patches on every pass. The arguments are `TrainLoader`'s."""

    def __init__(
        self,
        cases: Cases,
        spec: PatchSpec,
        *,
        samples_per_volume: int = 8,
        foreground_fraction: float = 1 / 3,
        seed: int = 0,
        cache: bool | StrPath = True,
        engine: str = "numba",
        class_weights: Mapping[int, float] | None = None,
        targets: Mapping[str, Target] | None = None,
        reader: Reader | None = None,
        preprocess: Preprocess = None,
        resample: bool = False,
        max_voxels: int = MAX_VOXELS,
        gpu_memory: float | None = None,
        missing_channels: Literal["zero"] | None = None,
        roi: str | None = None,
        roi_margin: float = 5.0,
        labelled: str | None = None,
    ) -> None:
        super().__init__(
            cases,
            spec,
            samples_per_volume=samples_per_volume,
            foreground_fraction=foreground_fraction,
            seed=seed,
            reading=Reading(cache, reader, preprocess, resample, max_voxels, missing_channels),
            engine=engine,
            class_weights=class_weights,
            targets=targets,
            gpu_memory=gpu_memory,
            roi=roi,
            roi_margin=roi_margin,
            labelled=labelled,
        )

    def dataset(
        self,
        batch_size: int,
        *,
        read_threads: int = AUTOTUNE,
        shard: tuple[int, int] = (0, 1),
        processes: int = 0,
    ) -> "tf.data.Dataset":
        """Every patch once; the last batch may be short.

        With `shard=(rank, count)`, every `count`th batch from number `rank` on.
        """
        from segloader.loaders.feeds import tf_data

        maker = self._maker(whole("batch_size", batch_size), range(len(self)), checked_shard(shard))
        return tf_data.dataset(maker, read_threads, processes_for(maker, "numpy", processes))

    def batches(
        self,
        batch_size: int,
        *,
        framework: Framework = "numpy",
        read_threads: int = AUTOTUNE,
        shard: tuple[int, int] | None = None,
        processes: int = 0,
    ) -> Batches:
        """`dataset`'s batches without TensorFlow, as in `TrainLoader.batches`."""
        maker_for = partial(self._maker, whole("batch_size", batch_size), range(len(self)))
        workers_for = partial(processes_for, framework=framework, count=processes)
        return Batches(maker_for, shard, framework, read_threads, workers_for)
