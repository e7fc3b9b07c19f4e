"""The loaders of labelled patches: an endless stream for training, a fixed set for validation."""

import operator
import sys
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from segloader._core.checks import one_of, real, whole
from segloader._core.files import StrPath
from segloader.augment.augmentation import (
    Augmentation,
    check_fits_channels,
)
from segloader.augment.colour import check_colours
from segloader.cases.reading import Cases
from segloader.decoding.preprocess import Preprocess
from segloader.images.scan import MAX_VOXELS, Reader
from segloader.loaders.base import (
    AUTOTUNE,
    Loader,
    LoaderOptions,
    check_spec,
    image_shape,
    open_cases,
)
from segloader.loaders.batch_maker import (
    BatchMaker,
    Position,
    Shard,
    checked_shard,
    job_shard,
    keras_shard,
)
from segloader.loaders.block_reader import BlockReader
from segloader.loaders.feeds.batches import (
    Batches,
    Framework,
    data_loader_error,
    in_data_loader_worker,
)
from segloader.loaders.feeds.lookahead import process_pool
from segloader.loaders.outputs import Outputs
from segloader.loaders.planners import RandomPatches
from segloader.loaders.sampling_options import (
    Sampling,
    check_labelled,
    check_masks_have_no_sides,
    checked_recipe,
    checked_weights,
    weights_of_cases,
)
from segloader.loaders.targets import Target
from segloader.sampling.order import Order, WeightedOrder
from segloader.sampling.plan import PatchPlan
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import Reading

if TYPE_CHECKING:
    import tensorflow as tf

_REPEATS = (
    "a whole epoch of this TrainLoader's patches has been repeated. Indexing or iterating it, as "
    "a DataLoader over any wrapper does, gives the same patches each time. To train, loop over "
    'loader.batches(batch_size), with framework="torch" for tensors.'
)


class PatchLoader(Loader):
    """What the train and validation loaders share: a numbered stream of labelled patches."""

    _endless = False

    def __init__(
        self,
        cases: Cases,
        spec: PatchSpec,
        sampling: Sampling,
        reading: Reading,
        options: LoaderOptions,
    ) -> None:
        samples = whole("samples_per_volume", sampling.samples_per_volume)
        share = real("foreground_fraction", sampling.foreground_fraction, 0, 1)
        seed = whole("seed", sampling.seed, None)
        check_spec(spec)
        weights = checked_weights(sampling.class_weights, spec.num_classes)
        recipe = checked_recipe(sampling, spec)
        if unlabelled := sampling.missing_labels is not None:
            one_of("missing_labels", sampling.missing_labels, ("ignore",))
        store, engine, boxes, known = open_cases(
            cases, spec, reading, options, require_labels=not unlabelled, recipe=recipe
        )
        if recipe is not None:
            check_fits_channels(recipe, store.summaries[0].channels)
            check_colours(recipe.array, spec, store)
            check_masks_have_no_sides(recipe, spec, store)
        self._order = Order(len(store.cases), samples, share, seed)
        if (column := sampling.case_weights) is not None:
            self._order = WeightedOrder(weights_of_cases(store, column), samples, share, seed)
        check_labelled(store, spec, known)
        shape = image_shape(spec, store)
        self._outputs = Outputs(
            spec, shape, store, sampling.targets, labelled=known, unlabelled_cases=unlabelled
        )
        planner = RandomPatches(store, spec, self._order, seed, weights, recipe, boxes, known)
        super().__init__(BlockReader(store, spec, engine, planner, self._outputs))

    def __len__(self) -> int:
        """The number of patches in an epoch."""
        return len(self._order)

    def __getitem__(self, number: int) -> tuple[Any, ...]:
        """Patch `number` as NumPy arrays, in the structure of a batch without its first axis."""
        arrays = self._reader.read([self._checked_number(number)])
        return self._outputs.packed([self._reader.engine.to_numpy(array)[0] for array in arrays])

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        """The patches of the first epoch."""
        return (self[number] for number in range(len(self)))

    def plan(self, number: int) -> PatchPlan:
        """The case, position and drawn parameters of patch `number`."""
        return self._reader.planned(self._checked_number(number)).plan

    def _maker(self, batch_size: int, patches: range | Position, shard: Shard) -> BatchMaker:
        outputs = self._outputs
        return BatchMaker(self._reader, batch_size, patches, outputs.slots, outputs.packed, shard)

    def _checked_number(self, number: int) -> int:
        number = operator.index(number)
        if number < -len(self) or (number >= len(self) and not self._endless):
            raise IndexError(f"there is no patch {number}: an epoch has {len(self)}")
        return number + len(self) if number < 0 else number


class TrainLoader(PatchLoader):
    """Random, augmented patches. Each is a pure function of the seed and its number.

    `loader[i]` is patch `i` of the endless stream; `len` and iteration cover its first epoch.
    Train on `dataset` or `batches`, which go on through the stream.

    Args:
        cases: A CSV file, folder or `dataset.json`, a DataFrame, or `Case` objects.
        spec: What the patches are.
        samples_per_volume: The patches that an epoch draws from each case.
        foreground_fraction: The share of patches that are placed on a voxel of some class.
        augment: The steps that each patch goes through.
        seed: Any whole number.
        cache: True for the user's cache folder, or `SEGLOADER_CACHE` if set; another folder; or
            False to keep the decoded cases in memory.
        compress: Whether the decoded cases are compressed, without loss. None compresses them if
            they would exceed half of memory, or the cache's limit.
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

    Examples:
        >>> train = sl.TrainLoader("train.csv", sl.PatchSpec((16, 32, 32), num_classes=3))
        >>> images, labels = next(iter(train.batches(4)))
        >>> images.shape, labels.shape
        ((4, 16, 32, 32, 2), (4, 16, 32, 32, 3))
    """

    _endless = True
    _indexed = 0  # how often a patch of the first epoch has been asked for by its number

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
        compress: bool | None = None,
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
        sampling = Sampling(
            samples_per_volume,
            foreground_fraction,
            seed,
            class_weights,
            targets,
            augment,
            case_weights,
            missing_labels,
        )
        reading = Reading(cache, reader, preprocess, resample, max_voxels, missing_channels)
        options = LoaderOptions(engine, gpu_memory, roi, roi_margin, labelled, compress)
        super().__init__(cases, spec, sampling, reading, options)

    def __getitem__(self, number: int) -> tuple[Any, ...]:
        """Patch `number` as NumPy arrays, in the structure of a batch without its first axis."""
        caller = sys._getframe(1).f_globals.get("__name__", "")  # all that tells its wrappers
        if caller.startswith("torch.utils.data.") or in_data_loader_worker():
            raise data_loader_error()
        if self._checked_number(number) < len(self):
            self._indexed += 1
            if self._indexed == 2 * len(self):  # a user's wrapper looks like anyone, until now
                warnings.warn(_REPEATS, stacklevel=2)
        return super().__getitem__(number)

    def __getitems__(self, numbers: object) -> NoReturn:
        """Refuses torch's `DataLoader`, which fetches its batches through this method."""
        raise data_loader_error()

    def dataset(
        self,
        batch_size: int,
        *,
        n_epochs: int = 1,
        read_threads: int = AUTOTUNE,
        start_step: int | None = None,
        shard: Shard | None = None,
        steps: int | None = None,
        processes: int = 0,
    ) -> "tf.data.Dataset":
        """Batches for `model.fit`. Each pass goes on where the loader's last pass ended.

        That holds across calls too, so a call inside the epoch loop gives new patches. A pass
        counts whole from its first batch on, even if its loop is left early.

        Args:
            batch_size: Patches in a batch.
            n_epochs: A pass has `n_epochs * (len(loader) // batch_size)` batches.
            read_threads: How many batches are made at once. It never changes them.
            start_step: The batch that the first pass starts with, wherever the loader stands.
                0 replays the stream from its beginning.
            shard: `(rank, count)`: take every `count`th batch, from number `rank` on. A pass is
                that much shorter, and `start_step` counts the shard's own batches. By default it
                is this process's own under `torch.distributed` or `jax.distributed`, and all
                batches otherwise, or if `keras.distribution` shares the dataset out itself.
            steps: An epoch's length in the shard's own batches, so that a pass has
                `n_epochs * steps`. It only cuts the stream, and may be any number.
            processes: Make the batches in this many worker processes, in place of threads. That
                never changes them either.
        """
        from segloader.loaders.feeds.tensorflow import dataset as tf_data

        if shard is None:
            shard = (0, 1) if keras_shard(only_if_automatic=True) else job_shard()
        maker = self._endless_maker(batch_size, n_epochs, start_step, steps, shard)
        return tf_data.dataset(maker, read_threads, process_pool(maker, "numpy", processes))

    def batches(
        self,
        batch_size: int,
        *,
        framework: Framework = "numpy",
        n_epochs: int = 1,
        read_threads: int = AUTOTUNE,
        start_step: int | None = None,
        shard: Shard | None = None,
        steps: int | None = None,
        processes: int = 0,
    ) -> Batches:
        """`dataset`'s batches without TensorFlow: for a loop, Lightning, or Keras on any backend.

        For Keras, import it before this call. The other arguments are `dataset`'s.

        Args:
            framework: "numpy" gives arrays with their channels last. "torch" gives tensors with
                their channels first, and sparse labels as int64.
            shard: By default this process's own in a job under `torch.distributed`,
                `jax.distributed` or `keras.distribution`, and otherwise `(0, 1)`.
        """
        maker_for = partial(self._endless_maker, batch_size, n_epochs, start_step, steps)
        pool_for = partial(process_pool, framework=framework, count=processes)
        return Batches(maker_for, shard, framework, read_threads, pool_for)

    def distribute(
        self,
        strategy: "tf.distribute.Strategy",
        batch_size: int,
        *,
        n_epochs: int = 1,
        read_threads: int = AUTOTUNE,
        start_step: int | None = None,
        steps: int | None = None,
        processes: int = 0,
    ) -> "tf.distribute.DistributedDataset":
        """`dataset` for a `tf.distribute` strategy, with `batch_size` over all its replicas.

        Each worker makes only its own patches, and all take the same number of steps. Together, a
        step's patches are those of that step in `dataset(batch_size)`.
        """
        from segloader.loaders.feeds.tensorflow import dataset as tf_data

        maker = self._endless_maker(batch_size, n_epochs, start_step, steps, (0, 1))
        return tf_data.distributed(maker, strategy, read_threads, whole("processes", processes, 0))

    def _endless_maker(
        self,
        batch_size: int,
        n_epochs: int,
        start_step: int | None,
        steps: int | None,
        shard: Shard,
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
        start = None if start_step is None else whole("start_step", start_step, 0)
        position = Position(self._progress, start, length, batch_size * count, (rank, count))
        return self._maker(batch_size, position, (rank, count))


class ValidationLoader(PatchLoader):
    """The same unaugmented patches on every pass. The arguments are `TrainLoader`'s.

    Examples:
        >>> valid = sl.ValidationLoader("train.csv", sl.PatchSpec((32, 32), num_classes=3))
        >>> len(valid), len(valid.batches(10))
        (64, 7)
    """

    def __init__(
        self,
        cases: Cases,
        spec: PatchSpec,
        *,
        samples_per_volume: int = 8,
        foreground_fraction: float = 1 / 3,
        seed: int = 0,
        cache: bool | StrPath = True,
        compress: bool | None = None,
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
        sampling = Sampling(samples_per_volume, foreground_fraction, seed, class_weights, targets)
        reading = Reading(cache, reader, preprocess, resample, max_voxels, missing_channels)
        options = LoaderOptions(engine, gpu_memory, roi, roi_margin, labelled, compress)
        super().__init__(cases, spec, sampling, reading, options)

    def dataset(
        self,
        batch_size: int,
        *,
        read_threads: int = AUTOTUNE,
        shard: Shard = (0, 1),
        processes: int = 0,
    ) -> "tf.data.Dataset":
        """Every patch once; the last batch may be short.

        With `shard=(rank, count)`, every `count`th batch from number `rank` on.
        """
        from segloader.loaders.feeds.tensorflow import dataset as tf_data

        maker = self._maker(whole("batch_size", batch_size), range(len(self)), checked_shard(shard))
        return tf_data.dataset(maker, read_threads, process_pool(maker, "numpy", processes))

    def batches(
        self,
        batch_size: int,
        *,
        framework: Framework = "numpy",
        read_threads: int = AUTOTUNE,
        shard: Shard | None = None,
        processes: int = 0,
    ) -> Batches:
        """`dataset`'s batches without TensorFlow, as in `TrainLoader.batches`."""
        maker_for = partial(self._maker, whole("batch_size", batch_size), range(len(self)))
        pool_for = partial(process_pool, framework=framework, count=processes)
        return Batches(maker_for, shard, framework, read_threads, pool_for)
