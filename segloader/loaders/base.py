"""What the three loaders share: checked cases, and turning plans into a batch of patches."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from segloader._core.messages import warn
from segloader._core.probe import CONVERT, LOAD, SAMPLE, Probe
from segloader.cases.case import Case
from segloader.cases.reading import Cases
from segloader.engines import make_engine
from segloader.engines.base import Array, Engine, Labels
from segloader.sampling.plan import PatchPlan
from segloader.spec.classes import classes_of
from segloader.spec.curve import Curve
from segloader.spec.lattice import Lattice
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import (
    Reading,
    channel_normalisers,
    check_is_fitted,
    curves_of,
    open_store,
)

if TYPE_CHECKING:
    import tensorflow as tf

AUTOTUNE = -1
"""`tf.data.AUTOTUNE`, without importing TensorFlow."""


class Loader:
    _needs_labels = True

    def __init__(
        self,
        cases: Cases,
        spec: PatchSpec,
        *,
        reading: Reading,
        engine: str,
        gpu_memory: float | None,
    ) -> None:
        if not isinstance(spec, PatchSpec):
            raise TypeError(f"a loader's second argument is a PatchSpec, not {spec!r}")
        check_is_fitted(spec)
        self._spec = spec
        self._engine = make_engine(engine, gpu_memory)
        self._store = open_store(spec, cases, reading, require_labels=self._needs_labels)
        self._cases = tuple(self._store.cases)
        flat = all(summary.grid.shape[0] == 1 for summary in self._store.summaries)
        if flat and spec.ndim == 3 and spec.shape[0] > 1:
            warn(
                f"{self.cases[0].images[0]} and all other cases have one slice, so patches of "
                f"{spec.shape} are mostly padding. For 2D patches, give shape two entries."
            )
        self._numbers = {case.id: number for number, case in enumerate(self.cases)}
        self._classes = classes_of(spec)
        self._channels = len(channel_normalisers(spec, self._store))
        self._curves: dict[int, tuple[Curve, ...]] = {}
        self._probe: Probe | None = None

    @property
    def spec(self) -> PatchSpec:
        """What the patches are."""
        return self._spec

    @property
    def cases(self) -> tuple[Case, ...]:
        """The cases, in the list's order."""
        return self._cases

    @property
    def image_shape(self) -> tuple[int, ...]:
        """`(*shape, channels)`: the shape of one image, for `keras.Input`."""
        return *self.spec.shape, self._channels * (2 * self.spec.context + 1)

    def _lattice(self, case: int) -> Lattice:
        return Lattice.of(self._store.summaries[case].grid, self.spec.spacing)

    def _empty_planes(self, count: int, shape: tuple[int, ...]) -> Array:
        """Room for patches as (patches, channels, z, y, x); in 2D, z holds the context."""
        solid = (2 * self.spec.context + 1, *shape)[-3:]
        return self._engine.empty((count, self._channels, *solid), np.float32)

    def _batch_engine(self) -> Engine:
        """A probe times each kernel, so then none is put off to be run with others."""
        return self._engine if self._probe else self._engine.for_one_batch()

    def _sample(
        self, engine: Engine, plan: PatchPlan, planes: Array, classes: Array | None = None
    ) -> None:
        """Interpolate one patch into `planes`, and its label into `classes`."""
        case, probe = self._numbers[plan.case], self._probe
        image, codes = engine.volumes(self._store, case)
        curves = self._curves.get(case)
        if curves is None:
            curves = self._curves[case] = curves_of(self.spec, self._store, case)
        if probe:
            probe.lap(LOAD, "open case")
        labels = None
        if classes is not None:
            summary, table = self._store.summaries[case], None
            if plan._swaps or self._classes.renumbers or summary.label_is_indexed:
                table = self._classes.table(summary)
                for a, b in plan._swaps:
                    table = np.where(table == a, b, np.where(table == b, a, table))
            labels = Labels(codes, table, classes, summary.label_box)
        cubic = self.spec.interpolation == "cubic"
        engine.sample(plan, image, curves, cubic, planes, labels)
        if probe:
            probe.lap(SAMPLE, "interpolate")

    def _image_batch(self, planes: Array) -> Array:
        """Planes as (patches, *shape, channels). A channel's neighbouring slices lie together."""
        shape = planes.shape[-self.spec.ndim :]
        image = self._engine.channels_last(planes.reshape(len(planes), -1, *shape))
        if self._probe:
            self._probe.lap(CONVERT, "channels last")
        return image

    def _images(self, plans: Sequence[PatchPlan]) -> Array:
        """The image batch for plans of one shape, without array steps."""
        planes = self._empty_planes(len(plans), plans[0].shape)
        engine = self._batch_engine()
        for plan, patch in zip(plans, planes, strict=True):
            self._sample(engine, plan, patch)
        engine.finish()
        return self._image_batch(planes)

    def _pipeline(
        self,
        steps: "tf.data.Dataset",
        make: Callable[[int], Sequence[Array]],
        specs: Any,
        read_threads: int,
    ) -> "tf.data.Dataset":
        """Yield a batch for each int64 of `steps`, in order.

        `specs` is a structure of `tf.TensorSpec`; `make(step)` gives the engine's arrays for it,
        in the order of `tf.nest.flatten`.
        """
        from segloader.loaders.feeds.tf_data import build

        def batch(step: int) -> Sequence[Array]:
            probe = self._probe
            return probe.batch(make, step) if probe else make(step)

        return build(steps, batch, specs, read_threads, self._engine)
