"""Sliding windows over whole scans, and the way back to a label file."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from segloader._core.checks import refusal, whole
from segloader._core.files import StrPath, user_path
from segloader.cache.store import Store
from segloader.cases.case import Case
from segloader.cases.reading import Cases, case_list
from segloader.decoding.preprocess import Preprocess
from segloader.errors import DataError
from segloader.images.geometry import sizes
from segloader.images.scan import MAX_VOXELS, Reader
from segloader.inference.predict.models import Decoder, Model, ModelIdentity, Predictor, main_output
from segloader.inference.predict.stitching import IN_MEMORY, Layout, Windows, checked_overlap
from segloader.loaders.base import AUTOTUNE, Loader, LoaderOptions, check_spec, open_cases
from segloader.loaders.batch_maker import BatchMaker, checked_shard
from segloader.loaders.feeds.batches import Batches, Framework
from segloader.loaders.feeds.lookahead import process_pool
from segloader.loaders.outputs import Slot
from segloader.loaders.patch_reader import PatchReader
from segloader.loaders.planners import SlidingWindows
from segloader.spec.classes import file_values
from segloader.spec.lattice import lattice_for
from segloader.spec.patch_spec import PatchSpec, per_axis
from segloader.spec.stores import Reading, anchors

if TYPE_CHECKING:
    import pandas as pd
    import SimpleITK as sitk
    import tensorflow as tf

    from segloader.inference.predict.pipeline import Prediction, Settings
    from segloader.loaders.feeds.workers.pool import ProcessPool

_LARGER = 16  # times max_voxels that a scan may have at the spec's spacing
_IN_PLACE = 4096  # the same for an array that is read in place
_ENLARGED = 1000  # times its own voxels that it may have, once that is over max_voxels / _LARGER
_STRETCHED = 100  # the same for one axis


class TestLoader(Loader):
    """Covers whole scans with windows, and turns a model's scores into label files.

    Args:
        cases: A CSV or `dataset.json` path, a DataFrame, or `Case` objects. Labels are optional.
        spec: The spec that the model was trained with. Its shape is the window's.
        overlap: The least share of a window that its neighbour covers too, from 0 to below 1.
        pad_to_multiple: Take each scan (in 2D, each slice) as one window, padded to a multiple of
            this many voxels: one number, or one per axis. For fully convolutional models.
        cache: As for `TrainLoader`, and so are `compress`, `engine`, `reader`, `resample`,
            `max_voxels`, `gpu_memory`, `missing_channels` and `roi_margin`.
        preprocess: As for `TrainLoader`. Each function may crop, pad and resample, or else set a
            new spacing, origin or direction. One that does both is refused.
        roi: A column of masks. Windows cover the box round each, and all else is background.
        labelled: As for `TrainLoader`. A case's scores are NaN for the classes that it lacks.

    Raises:
        DataError: One for all the cases that cannot be used.
    """

    __test__ = False  # or pytest would collect it
    _workers: "tuple[object, ProcessPool | None]" = (None, None)

    def __init__(
        self,
        cases: Cases,
        spec: PatchSpec,
        *,
        overlap: float = 0.5,
        pad_to_multiple: int | Sequence[int] | None = None,
        cache: bool | StrPath = True,
        compress: bool | None = None,
        engine: str = "numba",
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
        overlap = checked_overlap(overlap)
        check_spec(spec)
        multiples = None
        if pad_to_multiple is not None:
            if spec.resize:
                raise ValueError("with resize each scan is one window: drop pad_to_multiple")
            each = pad_to_multiple if np.ndim(pad_to_multiple) else [pad_to_multiple] * spec.ndim
            each = per_axis(spec, "pad_to_multiple", each)
            multiples = [whole("pad_to_multiple", number) for number in each]
        options = LoaderOptions(engine, gpu_memory, roi, roi_margin, labelled, compress)
        reading = Reading(cache, reader, preprocess, resample, max_voxels, missing_channels)
        self._listed = case_list(cases, missing_channels=missing_channels)
        listed = replace(self._listed, warnings=[*self._listed.warnings])
        store, made, boxes, self._labelled = open_cases(listed, spec, reading, options)
        _check_sizes(store, spec)
        self._layouts = []
        for summary, anchor, box in zip(store.summaries, anchors(store), boxes, strict=True):
            lattice, shape = lattice_for(spec, summary.grid, box), spec.shape
            if multiples:
                sides = zip(lattice.shape[-spec.ndim :], multiples, strict=True)
                shape = tuple(-(-side // multiple) * multiple for side, multiple in sides)
            windows = Windows.covering(lattice.shape, (1, *shape)[-3:], overlap)
            self._layouts.append(Layout(summary, lattice, windows, anchor))
        self._options = {"overlap": overlap, **reading._asdict(), **options._asdict()}
        self._coverage = roi, roi_margin if roi else None, multiples
        self._windows = SlidingWindows(store, self._layouts, spec.ndim)
        self._numbers = {case.id: number for number, case in enumerate(store.cases)}
        super().__init__(PatchReader(store, spec, made, self._windows, None))

    def dataset(
        self, batch_size: int, *, case: str | Case, read_threads: int = AUTOTUNE, processes: int = 0
    ) -> "tf.data.Dataset":
        """The windows of the case with this id, as images alone. The last batch may be short.

        Worker `processes` go on from one case to the next, and end with the loader.
        """
        from segloader.loaders.feeds.tensorflow import dataset as tf_data

        maker = self._maker(self._number(case), whole("batch_size", batch_size))
        return tf_data.dataset(maker, read_threads, self._processes(maker, "numpy", processes))

    def batches(
        self,
        batch_size: int,
        *,
        case: str | Case,
        framework: Framework = "numpy",
        read_threads: int = AUTOTUNE,
        processes: int = 0,
    ) -> Batches:
        """`dataset`'s batches without TensorFlow, as in `TrainLoader.batches` but never sharded."""
        maker_for = partial(self._maker, self._number(case), whole("batch_size", batch_size))
        pool_for = partial(self._processes, framework=framework, count=processes)
        return Batches(maker_for, (0, 1), framework, read_threads, pool_for)

    def stitch(
        self,
        case: str | Case,
        outputs: Any,
        *,
        probabilities: bool = False,
        from_logits: bool = False,
    ) -> "sitk.Image":
        """Blend a model's outputs for `dataset`'s windows into an image on the file's own grid.

        Args:
            case: The case's id.
            outputs: An array (windows, *shape, classes), or its batches in order. A generator of
                batches keeps memory small. Of several outputs the first counts, or the "label".
            probabilities: Return a float32 image with a component for each of the model's
                channels, in place of the label file's values.
            from_logits: Whether the model ends without its softmax or sigmoid.
        """
        from segloader.inference.predict.writing import must_stream

        number = self._number(case)
        layout, decoder = self._layouts[number], Decoder(self.spec, from_logits)
        if must_stream(layout.summary, self._reader.store):
            raise DataError(
                f"{self.cases[number].images[0]} is a large array, so its labels cannot be one "
                "image. Call predict, which writes them block by block."
            )
        stitcher, count, given, blocks = None, len(layout.windows), 0, []
        for batch in _batches(outputs, count):
            shape = (len(batch) if batch.ndim else 0, *self._windows.shape(number))
            scores = decoder.scores(batch, shape)
            if (given := given + len(scores)) > count:
                break
            allocate = IN_MEMORY if probabilities else None
            stitcher = stitcher or layout.sweep().stitcher(decoder, allocate)
            blocks += [block for window in scores for block in stitcher.add(window)]
        if given != count:
            raise ValueError(
                f"{self.cases[number].id} has {count} windows, but outputs holds "
                f"{'more' if given > count else given}. Pass one for each window of that case."
            )
        _, classes, voxels, _ = blocks[0]
        if voxels is None:
            voxels = file_values(classes, self.spec)
        return layout.summary.file_grid.to_image(voxels, layout.summary.file_ndim)

    def predict(
        self,
        model: "Model | Sequence[Model | tuple[PatchSpec | TestLoader, Model]]",
        out_dir: StrPath | None,
        *,
        batch_size: int = 2,
        mirror: bool | str = False,
        largest_component: bool | Collection[int] = False,
        probabilities: bool = False,
        from_logits: bool = False,
        skip_existing: bool = False,
        tolerance: float | None = 1.0,
        progress: bool = True,
        format: str | None = None,
        framework: Framework | None = None,
        shard: tuple[int, int] = (0, 1),
        min_volume: float | Mapping[Any, float] = 0.0,
        overwrite: bool = False,
    ) -> "pd.DataFrame":
        """Predict every case, write it to `out_dir` as `<id>` in its scan's format, and score it.

        Args:
            model: A Keras model, a torch module, any callable on a NumPy batch, or a list of them
                to average. One that has another spec stands in the list as `(spec, model)`,
                or as `(loader, model)` with a `TestLoader` of its own for the same cases.
            out_dir: The folder for the predictions. With None they are only scored.
            batch_size: Windows per call of the model.
            mirror: Also predict the windows mirrored along these axes ("x", "yx"; True for all),
                and average. Name only axes that the training flipped. If classes name a side,
                True leaves out the left-right axis, and its letter is refused.
            largest_component: Keep only the largest connected part of each class, or of these.
                With regions, that of the region which is painted as the class.
            probabilities: Also write `probabilities/<id>.nii.gz`, with a volume for each channel.
            from_logits: Whether the model ends without its softmax or sigmoid.
            skip_existing: Only score the cases that this model has predicted into `out_dir`.
            tolerance: The surface Dice's, in millimetres. None leaves out the slow measures, which
                are those of surfaces and lesions.
            progress: Whether to show a progress bar.
            format: "nifti", "seg.nrrd", "ome.zarr", or for DICOM scans "dicom-seg" or "rtstruct",
                in place of the scan's own format. OME-Zarr is written block by block and goes on
                after a kill. It is the only format for a large array, and has no probabilities.
            framework: What models other than Keras's take and give: "numpy" for arrays with their
                channels last, "torch" for tensors with their channels first. By default a torch
                module gets tensors, and other callables get arrays.
            shard: `(rank, count)`: predict only every `count`th case, from number `rank` on. All
                shards share each large array, which only the last to end scores.
            min_volume: Remove connected parts below this many ml, before `largest_component`: one
                number, or `{class: ml}` with classes by number or name.
            overwrite: Also replace files that were not predicted from the same scans, and remove
                another model's predictions from `out_dir`.

        Returns:
            A row for each case, with the index `id`. For each class k above 0 the columns are
            `dice_k`, `hd95_k` (mm), `nsd_k` (surface Dice), `volume_k` and `label_volume_k` (ml),
            `precision_k`, `recall_k`, `assd_k` (mean surface distance, mm), `lesions_found_k`,
            `lesions_missed_k`, `lesions_false_k` and `lesion_f1_k`.
            `confidence`, from 0 to 1, is the mean Dice that the probabilities expect. A case
            without a label has that and `volume_k` alone. The columns `in_pixels` and `in_2d` mark
            any cases whose files state no spacing, or no thickness.

        Raises:
            DataError: A prediction would replace another file or mix with another model's, or a
                scan cannot have that format. Nothing has been written then.
        """
        from segloader.inference.predict.outputs import OutputFolder
        from segloader.inference.predict.pipeline import Settings
        from segloader.inference.predict.writing import PredictionWriter

        given: Any = mirror, largest_component, min_volume, from_logits, self._options["overlap"]
        settings, shard = Settings(*given).checked(self.spec), checked_shard(shard)
        groups, decoding = self._by_loader(model), self._reader.store.options
        writer = PredictionWriter(self.spec, format, probabilities, decoding.max_voxels)
        prediction = prediction_of(self, groups, settings, batch_size, progress, framework)
        if out_dir is None:
            if probabilities or skip_existing or format is not None:
                raise ValueError("format, probabilities and skip_existing need an out_dir")
            return prediction.scored(None, tolerance, shard)
        deciding = settings.deciding(decoding.preprocess, decoding.reader)
        identity = ModelIdentity.of(
            [member.predictor for member in prediction.members],
            [loader.image_shape[-1] for loader, _ in groups],
            [*deciding, *(one._coverage for one, _ in groups if any(one._coverage))],
        )
        with OutputFolder(user_path(out_dir), identity, writer, skip_existing, overwrite) as out:
            return prediction.scored(out, tolerance, shard)

    def _by_loader(self, model: Any) -> list[tuple["TestLoader", Any]]:
        """The models of `predict`, grouped by the loader whose windows they take."""
        groups: dict[PatchSpec | TestLoader, list[Any]] = {}
        is_list = isinstance(model, list | tuple) and model and not _is_pair(model)
        for one in model if is_list else [model]:
            owner, one = one if _is_pair(one) else (self, one)
            groups.setdefault(self if owner == self.spec else owner, []).append(one)
        return [(self._beside(owner), models) for owner, models in groups.items()]

    def _beside(self, other: "PatchSpec | TestLoader") -> "TestLoader":
        """A loader of these cases for another member of an ensemble."""
        spec = other.spec if isinstance(other, TestLoader) else other
        for name in ("num_classes", "regions", "class_names", "label_map"):
            ours, theirs = getattr(self.spec, name), getattr(spec, name)
            if ours != theirs and not (name == "class_names" and None in (ours, theirs)):
                raise ValueError(
                    f"an ensemble's specs must agree in {name}, not {ours} and {theirs}"
                )
        if not isinstance(other, TestLoader):
            other = TestLoader(self._listed, spec, **self._options)
        grids = [[one.summary.file_grid for one in each._layouts] for each in (self, other)]
        if other._numbers != self._numbers or grids[0] != grids[1]:
            raise ValueError(
                "an ensemble's loaders must list the same cases, in the same order and with their "
                "first images on the same grids"
            )
        return other

    def _batch(self, case: int, windows: Sequence[int]) -> np.ndarray:
        numbers = self._windows.numbers(case)
        images = self._reader.read([numbers[window] for window in windows])[0]
        return self._reader.engine.to_numpy(images)

    def _maker(self, case: int, batch_size: int, shard: tuple[int, int] = (0, 1)) -> BatchMaker:
        slot = Slot((*self._windows.shape(case), self.image_shape[-1]), np.dtype(np.float32), True)
        numbers = self._windows.numbers(case)
        return BatchMaker(self._reader, batch_size, numbers, [slot], itemgetter(0), shard)

    def _processes(self, maker: BatchMaker, framework: str, count: int) -> "ProcessPool | None":
        """The last case's workers if they fit, as starting takes longer than most cases do."""
        key = id(self._reader), maker.batch_size, framework, whole("processes", count, 0)
        if count and self._workers[0] != key:
            largest = max(range(len(self.cases)), key=lambda n: math.prod(self._windows.shape(n)))
            roomy = self._maker(largest, maker.batch_size)
            self._workers = key, process_pool(roomy, framework, count)
        return self._workers[1] if count else None

    def _number(self, case: str | Case) -> int:
        name = case.id if isinstance(case, Case) else str(case)
        if name not in self._numbers:
            ids = ", ".join(repr(each.id) for each in self.cases[:3])
            raise ValueError(f"no case has the id {name!r}. The first ids are {ids}.")
        return self._numbers[name]


def prediction_of(
    loader: TestLoader,
    groups: Sequence[tuple[TestLoader, Sequence[Model]]],
    settings: "Settings",
    batch_size: int = 2,
    progress: bool = True,
    framework: str | None = None,
) -> "Prediction":
    """The prediction of a loader's cases. Each group of models takes its own loader's windows."""
    from segloader.inference.predict.pipeline import Member, Prediction

    batch_size = whole("batch_size", batch_size)
    members = [
        Member(
            own._layouts,
            own._batch,
            Predictor(models, own.spec, settings.mirror, settings.from_logits, framework),
        )
        for own, models in groups
    ]
    cases = loader._reader.store, loader.spec, loader._layouts, loader._labelled
    return Prediction(*cases, members, settings, batch_size, progress)


def _is_pair(one: Any) -> bool:
    return isinstance(one, tuple) and len(one) == 2 and isinstance(one[0], PatchSpec | TestLoader)


def _check_sizes(store: Store, spec: PatchSpec) -> None:
    """A spacing in the wrong unit would have windows made until the memory is full."""
    limit, problems = max(store.options.max_voxels, MAX_VOXELS), []
    for case, summary in zip(store.cases, store.summaries, strict=True):
        shape = lattice_for(spec, summary.grid).shape
        enlarged = max(_ENLARGED * math.prod(summary.grid.shape), limit // _LARGER)
        if max(np.divide(shape, summary.grid.shape)) > _STRETCHED:
            enlarged = limit // _LARGER
        larger = _IN_PLACE if summary.in_place else _LARGER
        if math.prod(shape) > (most := int(min(larger * limit, enlarged))):
            cause = (
                f"{case.images[0]} has a spacing of {sizes(summary.grid.spacing)} mm, so at the "
                f"spec's it would have {sizes(shape)} voxels, more than the limit of {most:,}. "
                "Check that both spacings are in millimetres; if they are, raise max_voxels."
            )
            problems.append((case.id, cause))
    if problems:
        raise refusal(problems, len(store.cases))


def _batches(outputs: Any, count: int) -> Iterator[np.ndarray]:
    """The batches in `stitch`'s `outputs`, for a case of `count` windows."""
    is_one = isinstance(outputs, Mapping) or hasattr(outputs, "shape")
    if is_one or not isinstance(outputs, Iterable):
        outputs = [outputs]
    elif isinstance(outputs, list | tuple) and len(outputs) > 1:
        first, second = (main_output(output).shape for output in outputs[:2])
        if first[:1] == second[:1] == (count,) and first != second:  # one model's several outputs
            outputs = outputs[:1]
    return map(main_output, outputs)
