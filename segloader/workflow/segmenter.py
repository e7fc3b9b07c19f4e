"""A trained model with all that it needs to predict."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from segloader._core.checks import whole
from segloader._core.files import StrPath, downloading, user_path
from segloader.cache.store import Store
from segloader.cases.case import details_of
from segloader.cases.folders.patterns import Texts
from segloader.decoding.names import distinct
from segloader.decoding.preprocess import Preprocess, name_of, steps_of
from segloader.errors import DataError
from segloader.images.reading import check_reader
from segloader.images.scan import MAX_VOXELS, Reader
from segloader.inference.predict.onnx_network import OnnxNetwork
from segloader.inference.predict.outputs import OutputFolder
from segloader.inference.predict.pipeline import Settings
from segloader.inference.predict.writing import PredictionWriter
from segloader.loaders.base import Loader, reader_of
from segloader.loaders.batch_maker import checked_shard
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import check_is_fitted
from segloader.workflow import model_folder
from segloader.workflow.model_folder import Description
from segloader.workflow.new_scans.predicting import ScanPredictor, is_in_memory
from segloader.workflow.seen_ranges import SeenRanges


class Segmenter:
    """A trained model with its spec and settings, which is saved as a folder and predicts scans.

    Args:
        models: A Keras model, or the path of an ONNX file with its channels first; or a list of
            them to average, such as a cross-validation's folds.
        spec: The spec that they were trained with.
        trained_on: A loader of the training cases. Only the range of their spacings and
            intensities is kept, to notice scans far from it. Its `preprocess` and `reader` count
            unless others are given.
        mirror, largest_component, min_volume, from_logits: As for `TestLoader.predict`.
        overlap, missing_channels, resample: As for `TestLoader`.
        preprocess, reader: As for a loader. The folder keeps only their names, so `load` must be
            given them again.

    Example:
        >>> spec = sl.PatchSpec((16, 32, 32), 3, channel_names=("t1", "t2"))
        >>> model = sl.Segmenter(lambda images: images[..., [0, 1, 1]], spec)
        >>> len(model.predict("test.csv", "example"))
        2
    """

    def __init__(
        self,
        models: Any,
        spec: PatchSpec,
        *,
        trained_on: Loader | None = None,
        mirror: bool | str = False,
        largest_component: bool | Collection[int] = False,
        min_volume: float | Mapping[Any, float] = 0.0,
        from_logits: bool = False,
        overlap: float = 0.5,
        preprocess: Preprocess = None,
        reader: Reader | None = None,
        missing_channels: Literal["zero"] | None = None,
        resample: bool = False,
    ) -> None:
        listed = models if isinstance(models, list | tuple) else [models]
        self._models = tuple(map(_network, listed))
        if not self._models or not all(map(callable, self._models)):
            raise TypeError(
                f"models must be a Keras model, an ONNX file or a list of them, not {models!r}. "
                "For a model's folder, call Segmenter.load."
            )
        if not isinstance(spec, PatchSpec):
            raise TypeError(f"Segmenter's second argument is a PatchSpec, not {spec!r}")
        if not isinstance(trained_on, Loader | None):
            raise TypeError(f"trained_on must be a loader of segloader's, not {trained_on!r}")
        check_is_fitted(spec)
        check_reader(reader)
        given: Any = mirror, largest_component, min_volume, from_logits, overlap, missing_channels
        settings = replace(Settings(*given), resample=resample).checked(spec)
        store, names, seen = None, None, None
        if trained_on is not None:
            store = reader_of(trained_on).store
            names, seen = _column_names(store), SeenRanges.of(store)
            preprocess = store.options.preprocess if preprocess is None else preprocess
            reader = store.options.reader if reader is None else reader
        self._preprocess, self._reader = steps_of(preprocess), reader
        channels = _channel_count(self._models, spec, store)
        names = tuple(spec.channel_names) if spec.channel_names else names
        needs = tuple(map(name_of, self._preprocess)), None if reader is None else name_of(reader)
        self._description = Description(spec, settings, channels, names, *needs, seen)

    @property
    def models(self) -> tuple[Any, ...]:
        """The Keras models. An ONNX file's is a function of batches with their channels last."""
        return self._models

    @property
    def spec(self) -> PatchSpec:
        """The spec that they were trained with."""
        return self._description.spec

    def save(self, folder: StrPath) -> None:
        """Write the model's folder, whole or not at all. An earlier model there is replaced.

        Raises:
            DataError: The folder holds anything else, or cannot be written.
            ValueError: A model does not fit the spec, or could not be loaded again, as one with a
                `Lambda` layer.
        """
        model_folder.write(folder, self._description, self._models)

    def export(self, folder: StrPath) -> None:
        """`save`, with the networks as ONNX and a README, for use without TensorFlow.

        Raises:
            DataError: A network cannot be converted, or then gives other scores. Or the folder
                holds anything but an earlier export.
        """
        model_folder.export(folder, self._description, self._models)

    @classmethod
    @downloading()
    def load(
        cls,
        folder: StrPath,
        *,
        preprocess: Preprocess = None,
        reader: Reader | None = None,
        custom_objects: Mapping[str, Any] | None = None,
    ) -> "Segmenter":
        """Read a model's folder, on any Keras backend. No code from the folder is run.

        Args:
            folder: What `save`, `export` or `segloader train` wrote.
            preprocess, reader: The functions that the model was trained with, if any.
            custom_objects: By name, the model's own layers, unless they are registered with Keras.

        Raises:
            DataError: The folder is damaged, incomplete or of a newer format, or the model needs
                a function or a layer that it was not given.
        """
        steps = steps_of(preprocess)
        check_reader(reader)
        needs, networks = model_folder.read(folder)
        _check_given(folder, "preprocess", needs.preprocess, steps)
        if needs.reader:
            _check_given(folder, "reader", [needs.reader], [reader] * bool(reader))
        self = cls.__new__(cls)
        self._models = tuple(load(custom_objects or {}) for load in networks)
        self._description, self._preprocess, self._reader = needs, steps, reader
        return self

    def predict(
        self,
        scans: Any,
        out: StrPath | None = None,
        *,
        format: str | None = None,
        shard: tuple[int, int] = (0, 1),
        images: Texts = None,
        label: Texts = None,
        probabilities: bool = False,
        skip_existing: bool = False,
        batch_size: int = 2,
        resample: bool = False,
        missing_channels: Literal["zero"] | None = None,
        max_voxels: int = MAX_VOXELS,
        progress: bool = True,
        overwrite: bool = False,
        allow_unusual: bool = False,
        postprocess: bool = True,
    ) -> Any:
        """Predict scans one at a time, write each to `out`, and score those that have a label.

        Nothing enters the cache. A bad label gives a `DataWarning`, and its scan is predicted.

        Args:
            scans: A file, a DICOM series, a folder, a CSV list, a DataFrame or `Case` objects; or
                several files, which may be one scan's channels. Or else a SimpleITK image, or a
                list or dict by name of one for each channel.
            out: The folder for the predictions, and for `scores.csv`. A SimpleITK image takes none.
            format, shard, probabilities, skip_existing, overwrite, batch_size, progress: As for
                `TestLoader.predict`.
            images, label: As for `read_cases`.
            resample, missing_channels: As for a loader, where the model does not allow it already.
            max_voxels: As for a loader.
            allow_unusual: Also predict scans whose values are far from the training scans'.
            postprocess: False leaves out the model's `largest_component` and `min_volume`, which
                a large array cannot have.

        Returns:
            `TestLoader.predict`'s table of scores; or for a SimpleITK image, its label image.

        Raises:
            DataError: Before anything is written, if a prediction would replace another file. Or
                at the end, for the scans that were skipped: its `findings` list them, and its
                `scores` are the table of the others.
        """
        own = self._description.settings
        missing = missing_channels or own.missing_channels
        settings = replace(own, resample=own.resample or resample, missing_channels=missing)
        if not postprocess:
            settings = replace(settings, largest_component=(), min_volume={})
        predictor = ScanPredictor(
            self._models,
            replace(self._description, settings=settings.checked(self.spec)),
            self._preprocess,
            self._reader,
            whole("max_voxels", max_voxels),
            whole("batch_size", batch_size),
            allow_unusual,
            progress,
        )
        if is_in_memory(scans):
            if out is not None or format or probabilities or skip_existing or images or label:
                raise ValueError(
                    "a SimpleITK image gives an image and writes nothing, so it takes no "
                    "options for files. Write the result with segloader.io.write_image."
                )
            return predictor.image(scans)
        if out is None:
            raise ValueError('give a folder for the predictions, as in predict(scans, "out")')
        writer = PredictionWriter(self.spec, format, probabilities, max_voxels)
        shard = checked_shard(shard)
        listed, paths = predictor.listed(scans, images, label)
        identity = predictor.identity()
        to = OutputFolder(user_path(out), identity, writer, skip_existing, overwrite, table=True)
        return predictor.files(listed, paths, to, shard)


def _network(model: Any) -> Any:
    is_file = isinstance(model, str | os.PathLike) and str(model).lower().endswith(".onnx")
    return OnnxNetwork.read(user_path(model)) if is_file else model


def _check_given(folder: StrPath, role: str, needed: Sequence[str], given: Sequence[Any]) -> None:
    if needed and (names := list(map(name_of, given))) != list(needed):
        raise DataError(
            f"{folder} was trained with the {role} function {' and '.join(needed)}, but is given "
            f"{' and '.join(names) or 'none'}. Get it from the model's author, and pass it under "
            f"that name: as {role}= to Segmenter.load, or as --{role} FILE.py:{needed[0]}."
        )


def _channel_count(models: Sequence[Any], spec: PatchSpec, store: Store | None) -> int:
    """Of a scan. With `context`, a model takes each channel from several slices."""
    counts: dict[str, float] = {}
    if store is not None:
        counts["trained_on"] = store.summaries[0].channels
    if spec.channel_names:
        counts["the spec's channel_names"] = len(spec.channel_names)
    if isinstance(spec.normalize, Sequence):
        counts["the spec's normalize"] = len(spec.normalize)
    for number, model in enumerate(models):
        shape = getattr(model, "input_shape", None)
        if shape is None and hasattr(model, "get_build_config"):
            shape = (model.get_build_config() or {}).get("input_shape")
        if isinstance(model, OnnxNetwork):
            pairs = zip(sides := model.input_shape[1:-1], spec.shape, strict=False)
            if len(sides) != spec.ndim or any(a not in (None, b) for a, b in pairs):
                raise ValueError(
                    f"model {number} takes windows of {sides}, but the spec's are {spec.shape}. An "
                    "ONNX file's input must be (batch, channels, *window)."
                )
        if isinstance(shape, list | tuple) and shape and isinstance(shape[-1], int):
            counts[f"the input of model {number}"] = shape[-1] / (2 * spec.context + 1)
    if not counts:
        raise ValueError(
            "the number of channels is not known. Pass trained_on, or a model that has been built."
        )
    if len(set(counts.values())) > 1 or max(counts.values()) % 1:
        told = ", ".join(f"{count:g} by {source}" for source, count in counts.items())
        raise ValueError(f"the model does not fit the spec: a scan's channels would be {told}")
    return int(max(counts.values()))


def _column_names(store: Store) -> tuple[str, ...] | None:
    """So that a spec without names still gets its channels in the order of the training."""
    columns = {details_of(case).channels for case in store.cases}
    names = columns.pop() if len(columns) == 1 else ()
    return names if len(distinct(list(names))) == store.summaries[0].channels else None
