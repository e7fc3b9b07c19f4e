"""The endless stream of augmented training patches."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Literal

from segloader._core.checks import whole
from segloader._core.files import StrPath
from segloader.augment.augmentation import Augmentation
from segloader.cases.reading import Cases
from segloader.decoding.preprocess import Preprocess
from segloader.images.scan import MAX_VOXELS, Reader
from segloader.loaders.base import AUTOTUNE
from segloader.loaders.batch_maker import BatchMaker, Position, checked_shard
from segloader.loaders.feeds.batches import Batches, Framework
from segloader.loaders.feeds.lookahead import processes_for
from segloader.loaders.feeds.torch_misuse import warn_if_torch_asks
from segloader.loaders.patch_loader import PatchLoader
from segloader.loaders.targets import Target
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import Reading

if TYPE_CHECKING:
    import tensorflow as tf


class TrainLoader(PatchLoader):
    """Random, augmented patches. Each is a pure function of the seed and its number.

    `loader[i]` is patch `i` of the endless stream; `len` and iteration cover its first epoch.

    Args:
        cases: A CSV file, folder or `dataset.json`, a DataFrame, or `Case` objects.
        spec: What the patches are.
        samples_per_volume: The patches that an epoch draws from each case.
        foreground_fraction: The share of patches that are placed on a voxel of some class.
        augment: The steps that each patch goes through.
        seed: Any whole number.
        cache: True for the user's cache folder, or `SEGLOADER_CACHE` if set; another folder; or
            False to keep the decoded cases in memory.
        engine: "numba", "sitk" (the slow reference), "torch", "cuda" or "cuda:1".
        class_weights: `{class: weight}`: how often each class is the one that a foreground patch
            is placed on. Unlisted classes weigh 1.
        targets: `{output name: target}` for a model's further heads; see `segloader.targets`.
        reader: For formats of your own: a function that takes a file's path, and returns a
            SimpleITK image, or None to leave the file to segloader.
        preprocess: SimpleITK functions to run once on each case, before the cache.
        resample: Whether to put channels and labels from other grids onto the first image's.
        max_voxels: Files that claim more voxels are refused.
        gpu_memory: For "cuda", the GiB that volumes may take on the GPU; by default a quarter of
            what is free.
        missing_channels: "zero" gives a channel of zeros for an empty image cell, which is
            otherwise refused.
        roi: A column of masks. Patches are placed in the box round each.
        roi_margin: Millimetres by which that box is widened.
        labelled: A column that lists the classes which each case's label has, such as "1;3" or
            "liver;kidney". Batches then carry weights with a last axis of classes.
        missing_labels: "ignore" takes cases with an empty label cell. Batches then carry weights,
            which are 0 for those.
        case_weights: A column of numbers, in proportion to which cases are drawn.

    Raises:
        DataError: One for all the cases that cannot be used.
    """

    _endless = True

    def __init__(
        self,
        cases: Cases,
        spec: PatchSpec,
        *,
        samples_per_volume: int = 8,
        foreground_fraction: float = 1 / 3,
        augment: Augmentation | None = None,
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
        missing_labels: Literal["ignore"] | None = None,
        case_weights: str | None = None,
    ) -> None:
        super().__init__(
            cases,
            spec,
            samples_per_volume=samples_per_volume,
            foreground_fraction=foreground_fraction,
            augment=augment,
            seed=seed,
            reading=Reading(cache, reader, preprocess, resample, max_voxels, missing_channels),
            engine=engine,
            class_weights=class_weights,
            targets=targets,
            gpu_memory=gpu_memory,
            roi=roi,
            roi_margin=roi_margin,
            labelled=labelled,
            missing_labels=missing_labels,
            case_weights=case_weights,
        )

    def __len__(self) -> int:
        """The number of patches in an epoch."""
        warn_if_torch_asks()
        return super().__len__()

    def dataset(
        self,
        batch_size: int,
        *,
        n_epochs: int = 1,
        read_threads: int = AUTOTUNE,
        start_step: int = 0,
        shard: tuple[int, int] = (0, 1),
        steps: int | None = None,
        processes: int = 0,
    ) -> "tf.data.Dataset":
        """Batches for `model.fit`. Every pass over the dataset goes on where the last would end.

        Args:
            batch_size: Patches in a batch.
            n_epochs: A pass has `n_epochs * (len(loader) // batch_size)` batches.
            read_threads: How many batches are made at once. It never changes them.
            start_step: The batch that the first pass starts with.
            shard: `(rank, count)`: take every `count`th batch, from number `rank` on. A pass is
                that much shorter, and `start_step` counts the shard's own batches.
            steps: An epoch's length in the shard's own batches, so that a pass has
                `n_epochs * steps`. It only cuts the stream, and may be any number.
            processes: Make the batches in this many worker processes, in place of threads. That
                never changes them either.
        """
        from segloader.loaders.feeds import tf_data

        maker = self._endless_maker(batch_size, n_epochs, start_step, steps, shard)
        return tf_data.dataset(maker, read_threads, processes_for(maker, "numpy", processes))

    def batches(
        self,
        batch_size: int,
        *,
        framework: Framework = "numpy",
        n_epochs: int = 1,
        read_threads: int = AUTOTUNE,
        start_step: int = 0,
        shard: tuple[int, int] | None = None,
        steps: int | None = None,
        processes: int = 0,
    ) -> Batches:
        """`dataset`'s batches without TensorFlow: for a loop, Lightning, or Keras on any backend.

        Each pass goes on where the last would end. The other arguments are `dataset`'s.

        Args:
            framework: "numpy" gives arrays with their channels last. "torch" gives tensors with
                their channels first, and sparse labels as int64.
            shard: By default this process's own in a job under `torch.distributed`,
                `jax.distributed` or `keras.distribution`, and otherwise `(0, 1)`.
        """
        maker_for = partial(self._endless_maker, batch_size, n_epochs, start_step, steps)
        workers_for = partial(processes_for, framework=framework, count=processes)
        return Batches(maker_for, shard, framework, read_threads, workers_for)

    def distribute(
        self,
        strategy: "tf.distribute.Strategy",
        batch_size: int,
        *,
        n_epochs: int = 1,
        read_threads: int = AUTOTUNE,
        start_step: int = 0,
        steps: int | None = None,
        processes: int = 0,
    ) -> "tf.distribute.DistributedDataset":
        """`dataset` for a `tf.distribute` strategy, with `batch_size` over all its replicas.

        Each worker makes only its own patches, and all take the same number of steps. Together, a
        step's patches are those of that step in `dataset(batch_size)`.
        """
        from segloader.loaders.feeds import tf_data

        maker = self._endless_maker(batch_size, n_epochs, start_step, steps, (0, 1))
        return tf_data.distributed(maker, strategy, read_threads, whole("processes", processes, 0))

    def _endless_maker(
        self,
        batch_size: int,
        n_epochs: int,
        start_step: int,
        steps: int | None,
        shard: tuple[int, int],
    ) -> BatchMaker:
        batch_size, (rank, count) = whole("batch_size", batch_size), checked_shard(shard)
        length = whole("n_epochs", n_epochs) * (len(self) // batch_size) // count
        if steps is not None:
            length = whole("n_epochs", n_epochs) * whole("steps", steps)
        if length == 0:
            raise ValueError(
                f"an epoch's {len(self)} patches are too few for a batch of {batch_size}"
                + f" in each of {count} shards" * (count > 1)
                + ". Raise samples_per_volume or lower batch_size, or pass steps."
            )
        position = Position(whole("start_step", start_step, 0), length)
        return self._maker(batch_size, position, (rank, count))
