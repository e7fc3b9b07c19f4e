"""What predicting a file and an image in memory share: a loader of one scan, and its doubts."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segloader.cases.case import Case, details_of, series_of
from segloader.decoding.preprocess import Step
from segloader.errors import DataError, DataWarning
from segloader.images.reading import read_scan
from segloader.images.scan import Reader, Source
from segloader.loaders.base import reader_of
from segloader.loaders.test import TestLoader
from segloader.workflow.channel_order import miscount
from segloader.workflow.model_folder import Description


@dataclass(frozen=True)
class Runner:
    """A `Segmenter` with the options of one call of `predict`."""

    models: list[Any]
    description: Description
    preprocess: Sequence[Step]
    reader: Reader | None
    max_voxels: int
    batch_size: int

    def loader(self, case: Case) -> TestLoader:
        """Without the cache. It warns if the scan is far from the training data."""
        model, settings = self.description, self.description.settings
        try:
            loader = TestLoader(
                [case],
                model.spec,
                overlap=settings.overlap,
                cache=False,
                reader=self.reader,
                preprocess=self.preprocess or None,
                resample=settings.resample,
                max_voxels=self.max_voxels,
                missing_channels=settings.missing_channels,
            )
        except DataError as error:
            # A loader's advice on the number of channels is to change the spec or the list.
            if not error.findings and (count := self._count(case)) not in (None, model.channels):
                raise miscount(case, count, model) from None
            raise
        store = reader_of(loader).store
        if (count := store.summaries[0].channels) != model.channels:
            raise miscount(case, count, model)
        if model.seen is not None:
            for doubt in model.seen.doubts(store, model.spec, model.channel_names):
                warnings.warn(doubt, DataWarning, stacklevel=1)
        return loader

    def holds(self, path: Path, series: str | None = None) -> int:
        """The number of channels in a file."""
        return len(read_scan(Source(path, self.max_voxels, series=series), self.reader).voxels)

    def _count(self, case: Case) -> Any:
        if not self.preprocess:
            with suppress(DataError):
                held = sum(self.holds(path, series_of(case)) for path in case.images)
                return held + len(details_of(case).absent)
        return None


def text_of(trouble: Exception) -> str:
    """An error or warning about a list of one case, without the heading that counts the cases."""
    return "\n".join(text for _, text in getattr(trouble, "findings", ())) or str(trouble)


@contextmanager
def collected_doubts() -> Iterator[list[str]]:
    """The texts of the block's DataWarnings, from any thread. Other warnings show as ever."""
    doubts: list[str] = []
    show = warnings.showwarning

    def collect(message: Any, category: type[Warning], *place: Any, **more: Any) -> None:
        if issubclass(category, DataWarning):
            doubts.append(text_of(message))
        else:
            show(message, category, *place, **more)

    with warnings.catch_warnings(action="always", category=DataWarning):
        warnings.showwarning = collect
        yield doubts


@contextmanager
def tracing_in_silence() -> Iterator[None]:
    """TensorFlow mistakes five folds, each compiled once, for one that is compiled too often."""
    logger = logging.getLogger("tensorflow")

    def passes(record: logging.LogRecord) -> bool:
        return "triggered tf.function retracing" not in str(record.msg)

    logger.addFilter(passes)
    try:
        yield
    finally:
        logger.removeFilter(passes)
