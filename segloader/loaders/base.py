"""What the three loaders share: checked cases, a reader of patches, and an early compile."""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from segloader import augment
from segloader._core.checks import warn
from segloader._core.probe import observer
from segloader.augment.array_step import BuiltInStep
from segloader.augment.step import flattened
from segloader.cache.store import Store
from segloader.cases.case import Case
from segloader.cases.reading import Cases
from segloader.engines import make_engine
from segloader.engines.base import Engine, Labels
from segloader.engines.numba_engine import NumbaEngine
from segloader.loaders.batch_maker import LoaderProgress
from segloader.loaders.patch_reader import PatchReader
from segloader.loaders.side_files import region_boxes
from segloader.sampling.plan import VoxelMap
from segloader.spec.classes import labelled_classes
from segloader.spec.lattice import Box
from segloader.spec.normalisers import Curve
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import Reading, channel_normalisers, check_is_fitted, open_store

AUTOTUNE = -1
"""`tf.data.AUTOTUNE`, without importing TensorFlow."""


class LoaderOptions(NamedTuple):
    """The arguments that all loaders take, beside those that say how files are read."""

    engine: str
    gpu_memory: float | None
    roi: str | None
    roi_margin: float
    labelled: str | None
    compress: bool | None


class Loader:
    def __init__(self, reader: PatchReader) -> None:
        self._reader = reader
        self._cases = tuple(reader.store.cases)
        self._progress = LoaderProgress()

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
    """A copy of the loader that takes its patches from this reader, from the beginning."""
    twin = copy.copy(loader)
    twin._reader, twin._progress = reader, LoaderProgress()
    return twin


def image_shape(spec: PatchSpec, store: Store) -> tuple[int, ...]:
    return *spec.shape, store.summaries[0].channels * (2 * spec.context + 1)


def check_spec(spec: object) -> None:
    if not isinstance(spec, PatchSpec):
        raise TypeError(f"a loader's second argument is a PatchSpec, not {spec!r}")
    check_is_fitted(spec)


def open_cases(
    cases: Cases,
    spec: PatchSpec,
    reading: Reading,
    options: LoaderOptions,
    *,
    require_labels: bool = False,
    recipe: augment.Augmentation | None = None,
) -> tuple[Store, Engine, list[Box | None], np.ndarray | None]:
    """Check and cache the cases. Also returns each one's `roi` box, and its labelled classes."""
    engine = make_engine(options.engine, options.gpu_memory)
    with warming_up(engine, spec, recipe):
        store = open_store(
            spec, cases, reading, require_labels=require_labels, compress=options.compress
        )
    flat = all(summary.grid.shape[0] == 1 for summary in store.summaries)
    if flat and spec.ndim == 3 and spec.shape[0] > 1:
        warn(
            f"{store.cases[0].images[0]} and all other cases have one slice, so patches of "
            f"{spec.shape} are mostly padding. For 2D patches, give shape two entries."
        )
    channel_normalisers(spec, store)  # there must be one for each
    boxes = region_boxes(store, spec, options.roi, options.roi_margin)
    return store, engine, boxes, labelled_classes(spec, store.cases, options.labelled)


PATIENCE = 0.5  # seconds of reading before the warm-up starts; a warm cache takes less
_SHAPE = 4, 4, 4


@contextlib.contextmanager
def warming_up(
    engine: Engine, spec: PatchSpec, recipe: augment.Augmentation | None = None
) -> Iterator[None]:
    """Compile the kernels on another thread while the block reads cases, by making tiny patches.

    That thread ends with the block, so that no later fork finds the compiler's lock taken.
    """
    if not isinstance(engine, NumbaEngine) or observer.get() is not None:
        yield
        return
    done = threading.Event()

    def warm_up() -> None:
        if done.wait(PATIENCE):
            return
        with contextlib.suppress(Exception):  # a real patch raises it again, naming its case
            for piece in _pieces(spec, recipe or augment.Augmentation()):
                if done.is_set():
                    return
                piece()

    thread = threading.Thread(target=warm_up, name="segloader-compile")
    with contextlib.suppress(RuntimeError):  # no thread can be started
        thread.start()
    try:
        yield
    finally:
        done.set()
    if thread.is_alive():
        thread.join()


def _pieces(spec: PatchSpec, recipe: augment.Augmentation) -> Iterator[Callable[[], object]]:
    """Calls that compile one kernel each, the most useful first. They run none of a user's code."""
    moves = [step for step in flattened(recipe.image) if not isinstance(step, augment.Flip)]
    matrices = [np.eye(3)]
    if moves or spec.spacing is not None or spec.resize is not None:
        matrices.append(np.eye(3) * 0.9)
    if moves:
        matrices.append(np.eye(3) + 0.1)
    for matrix in matrices:
        yield partial(_sample, spec, matrix, np.int16)
    for step in flattened(recipe.array):
        if isinstance(step, BuiltInStep) and type(step).__module__.startswith("segloader."):
            parameters = step.draw(np.random.default_rng(0), _SHAPE[-spec.ndim :])
            yield partial(step.apply, np.indices(_SHAPE[-spec.ndim :]).sum(axis=0), parameters)
    for dtype in (np.float32, np.uint8):
        yield partial(_sample, spec, matrices[-1], dtype)
        yield partial(_sample, spec, matrices[0], dtype)


def _sample(spec: PatchSpec, matrix: np.ndarray, dtype: DTypeLike) -> None:
    engine, shape = NumbaEngine(), _SHAPE[-spec.ndim :]
    affine = np.column_stack([matrix, np.zeros(3)])
    if spec.ndim == 2:
        affine[0], affine[:, 0] = 0, 0
    scan, out = np.zeros((1, *_SHAPE), dtype), np.empty((1, *(1, *shape)[-3:]), np.float32)
    labels = Labels(np.zeros(_SHAPE, np.uint8), None, np.empty(shape, np.uint8), (0, 4) * 3)
    middle, cubic = 0 if spec.ndim == 2 else None, spec.interpolation == "cubic"
    engine.sample(VoxelMap(affine, ()), middle, scan, (Curve(),), cubic, out, labels)
    engine.finish()
