"""The endless stream of augmented training patches."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from segloader._core.checks import whole
from segloader._core.paths import StrPath
from segloader.augment.augmentation import Augmentation
from segloader.cases.reading import Cases
from segloader.decoding.preprocess import Preprocess
from segloader.images.scan import MAX_VOXELS, Reader
from segloader.loaders.base import AUTOTUNE
from segloader.loaders.patch_loader import PatchLoader, checked_shard, replica_batch_size
from segloader.loaders.targets import Column, Image
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import Reading

if TYPE_CHECKING:
    import tensorflow as tf

    from segloader.loaders.batch_maker import Stream


class TrainLoader(PatchLoader):
    """Random, augmented patches. Each is a pure function of the seed and its number.

    `loader[i]` is patch `i` of the endless stream; `len` and iteration cover its first epoch.

    Args:
        cases: A CSV or `dataset.json` path, a DataFrame, or `Case` objects.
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
        targets: Mapping[str, Column | Image] | None = None,
        reader: Reader | None = None,
        preprocess: Preprocess = None,
        resample: bool = False,
        max_voxels: int = MAX_VOXELS,
        gpu_memory: float | None = None,
    ) -> None:
        super().__init__(
            cases,
            spec,
            samples_per_volume=samples_per_volume,
            foreground_fraction=foreground_fraction,
            augment=augment,
            seed=seed,
            reading=Reading(cache, reader, preprocess, resample, max_voxels),
            engine=engine,
            class_weights=class_weights,
            targets=targets,
            gpu_memory=gpu_memory,
        )

    def dataset(
        self,
        batch_size: int,
        *,
        n_epochs: int = 1,
        read_threads: int = AUTOTUNE,
        start_step: int = 0,
        shard: tuple[int, int] = (0, 1),
    ) -> "tf.data.Dataset":
        """Batches for `model.fit`. Every pass over the dataset goes on where the last would end.

        Args:
            batch_size: Patches in a batch.
            n_epochs: A pass has `n_epochs * (len(loader) // batch_size)` batches.
            read_threads: How many batches are made at once. It never changes them.
            start_step: The batch that the first pass starts with.
            shard: `(rank, count)`: take every `count`th batch, from number `rank` on. A pass is
                that much shorter, and `start_step` counts the shard's own batches.
        """
        rank, count = checked_shard(shard)
        stream = self._stream(whole("batch_size", batch_size), count, n_epochs, start_step)
        return stream.attach(
            self._batches(stream.batches(rank, count, 1), batch_size, read_threads)
        )

    def distribute(
        self,
        strategy: "tf.distribute.Strategy",
        batch_size: int,
        *,
        n_epochs: int = 1,
        read_threads: int = AUTOTUNE,
        start_step: int = 0,
    ) -> "tf.distribute.DistributedDataset":
        """`dataset` for a `tf.distribute` strategy, with `batch_size` over all its replicas.

        Each worker makes only its own patches, and all take the same number of steps. Together, a
        step's patches are those of that step in `dataset(batch_size)`.
        """
        size = replica_batch_size(strategy, batch_size)
        stream = self._stream(batch_size, 1, n_epochs, start_step)

        def shard(context: "tf.distribute.InputContext") -> "tf.data.Dataset":
            workers = context.num_input_pipelines
            replicas = context.num_replicas_in_sync // workers
            return self._batches(
                stream.batches(context.input_pipeline_id, workers, replicas), size, read_threads
            )

        distributed = strategy.distribute_datasets_from_function(shard)
        # Keras takes this for the number of steps, but TensorFlow counts each replica's batch.
        distributed._cardinality = stream.length
        return stream.attach(distributed)

    def _stream(self, batch_size: int, shards: int, n_epochs: int, start_step: int) -> "Stream":
        from segloader.loaders.batch_maker import Stream

        length = whole("n_epochs", n_epochs) * (len(self) // batch_size) // shards
        if length == 0:
            raise ValueError(
                f"an epoch's {len(self)} patches are too few for a batch of {batch_size}"
                + f" in each of {shards} shards" * (shards > 1)
                + ". Raise samples_per_volume or lower batch_size."
            )
        return Stream(whole("start_step", start_step, 0), length)
