"""What the three loaders share: checked cases, and a reader of patches."""

import copy
from typing import TypeVar

from segloader._core.checks import warn
from segloader.cache.store import Store
from segloader.cases.case import Case
from segloader.cases.reading import Cases
from segloader.loaders.patch_reader import PatchReader
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import Reading, channel_normalisers, check_is_fitted, open_store

AUTOTUNE = -1
"""`tf.data.AUTOTUNE`, without importing TensorFlow."""


class Loader:
    def __init__(self, reader: PatchReader) -> None:
        self._reader = reader
        self._cases = tuple(reader.store.cases)

    @property
    def spec(self) -> PatchSpec:
        """What the patches are."""
        return self._reader.spec

    @property
    def cases(self) -> tuple[Case, ...]:
        """The cases, in the list's order."""
        return self._cases

    @property
    def image_shape(self) -> tuple[int, ...]:
        """`(*shape, channels)`: the shape of one image, for `keras.Input`."""
        return image_shape(self.spec, self._reader.store)


AnyLoader = TypeVar("AnyLoader", bound=Loader)


def reader_of(loader: Loader) -> PatchReader:
    return loader._reader


def with_reader(loader: AnyLoader, reader: PatchReader) -> AnyLoader:
    """A copy of the loader that takes its patches from this reader."""
    twin = copy.copy(loader)
    twin._reader = reader
    return twin


def image_shape(spec: PatchSpec, store: Store) -> tuple[int, ...]:
    return *spec.shape, store.summaries[0].channels * (2 * spec.context + 1)


def check_spec(spec: object) -> None:
    if not isinstance(spec, PatchSpec):
        raise TypeError(f"a loader's second argument is a PatchSpec, not {spec!r}")
    check_is_fitted(spec)


def checked_store(cases: Cases, spec: PatchSpec, reading: Reading, *, labelled: bool) -> Store:
    store = open_store(spec, cases, reading, require_labels=labelled)
    flat = all(summary.grid.shape[0] == 1 for summary in store.summaries)
    if flat and spec.ndim == 3 and spec.shape[0] > 1:
        warn(
            f"{store.cases[0].images[0]} and all other cases have one slice, so patches of "
            f"{spec.shape} are mostly padding. For 2D patches, give shape two entries."
        )
    channel_normalisers(spec, store)  # there must be one for each
    return store
