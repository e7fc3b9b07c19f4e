"""Making the array of each further target for a batch."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from segloader.augment.running import checked_image
from segloader.augment.step import step_failure
from segloader.cache.store import Store
from segloader.engines.base import Array, Engine
from segloader.loaders.side_files import map_files
from segloader.loaders.targets import Column, FromLabel, Image, Map, SignedDistance, Target, View
from segloader.sampling.plan import PatchPlan, VoxelMap
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import check_is_fitted, curves_of


class Slot(NamedTuple):
    """One array of a batch, without the batch axis.

    `has_channels` says that it has a patch's axes, and then one of channels or classes.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    has_channels: bool = False


class Made(NamedTuple):
    """A batch so far. `view(name, aligned)` makes its images again, augmented anew."""

    cases: list[int]
    plans: list[PatchPlan]
    image: Array
    clean: Array
    classes: Array
    engine: Engine
    view: Callable[[str, bool], Array]


class Head(Protocol):
    slot: Slot

    def make(self, made: Made) -> Array: ...


REAL = np.dtype(np.float32)


def checked_targets(targets: Any, taken: Sequence[str]) -> dict[str, Target]:
    if targets is None:
        return {}
    if not isinstance(targets, Mapping) or not all(
        isinstance(name, str) and isinstance(target, Target) for name, target in targets.items()
    ):
        raise ValueError(
            f"targets must be a dict such as {{'age': segloader.targets.Column('age')}}, "
            f"not {targets!r}"
        )
    if clash := set(targets) & set(taken):
        raise ValueError(f"{clash.pop()!r} is the label's name: give that target another")
    return dict(targets)


def head_for(name: str, target: Target, spec: PatchSpec, store: Store, image: Slot) -> Head:
    if isinstance(target, Column):
        return _Values(target._values(store.cases, spec.labels == "one_hot"))
    if isinstance(target, Image | View):
        return _Images(name, target, image)
    if isinstance(target, Map):
        return _Maps(target, spec, store)
    if isinstance(target, SignedDistance):
        return _Computed(partial(signed_distance, count=spec.num_classes, limit=target.limit), spec)
    assert isinstance(target, FromLabel)
    return _Computed(target.function, spec)


class _Values:
    def __init__(self, values: np.ndarray) -> None:
        self._values, self.slot = values, Slot(values.shape[1:], values.dtype)

    def make(self, made: Made) -> Array:
        return made.engine.from_numpy(self._values[made.cases])


class _Images:
    def __init__(self, name: str, target: Image | View, slot: Slot) -> None:
        self._name, self._target, self.slot = name, target, slot

    def make(self, made: Made) -> Array:
        if isinstance(self._target, View):
            return made.view(self._name, self._target.aligned)
        return made.clean if self._target.clean else made.image


class _Maps:
    def __init__(self, target: Map, spec: PatchSpec, scans: Store) -> None:
        self._spec = own = replace(spec, normalize=target.normalize)
        check_is_fitted(own)
        self._files = map_files(scans, target.column, own)
        self.slot = Slot((*spec.shape, self._files.store.summaries[0].channels), REAL, True)

    def make(self, made: Made) -> Array:
        (*shape, channels), engine, store = self.slot.shape, made.engine, self._files.store
        planes = engine.empty((len(made.cases), channels, *(1, *shape)[-3:]), np.float32)
        for case, plan, out in zip(made.cases, made.plans, planes, strict=True):
            middle = round(plan.centre[0]) if plan.ndim == 2 else None
            mapping = VoxelMap.of(plan).through(self._files.matrices[case], middle)
            volume = engine.volumes(store.open(case), (id(store), case))[0]
            cubic = self._spec.interpolation == "cubic"
            engine.sample(
                mapping, None, volume, curves_of(self._spec, store, case), cubic, out, None
            )
        maps = engine.channels_last(planes.reshape(len(planes), channels, *shape))
        engine.finish()
        return maps


class _Computed:
    def __init__(self, function: Callable[..., Any], spec: PatchSpec) -> None:
        self._function = function
        try:
            inspect.signature(function).bind(None)
            self._arguments = 1
        except TypeError:
            self._arguments = 2
        except ValueError:  # compiled code need not have a signature
            self._arguments = 1
        trial = np.zeros(spec.shape, np.uint8 if spec.num_classes <= 255 else np.int32)
        trial.flat[: spec.num_classes] = range(min(spec.num_classes, trial.size))
        shape = self._call(trial, (1.0,) * spec.ndim, "(a trial, to find its shape)").shape
        self.slot = Slot(shape, REAL, shape[:-1] == spec.shape)

    def _call(
        self, label: np.ndarray, spacing: tuple[float, ...], case: str, shape: Any = None
    ) -> np.ndarray:
        try:
            result = checked_image(self._function(*(label, spacing)[: self._arguments]))
            if shape not in (None, result.shape):
                raise ValueError(f"it must always return the shape {shape}, not {result.shape}")
        except Exception as error:
            raise step_failure(self._function, case, error) from error
        return result

    def make(self, made: Made) -> Array:
        labels = zip(made.engine.to_numpy(made.classes), made.plans, strict=True)
        results = [
            self._call(label.copy(), plan.spacing, plan.case, self.slot.shape)
            for label, plan in labels
        ]
        return made.engine.from_numpy(np.stack(results))


def signed_distance(
    label: np.ndarray, spacing: Sequence[float], *, count: int, limit: float
) -> np.ndarray:
    from scipy.ndimage import distance_transform_edt as distance

    result = np.full((*label.shape, count - 1), limit, np.float32)
    for number in range(1, count):
        if (inside := label == number).all():
            result[..., number - 1] = -limit
        elif inside.any():
            signed = distance(~inside, spacing) - distance(inside, spacing)
            result[..., number - 1] = signed.clip(-limit, limit)
    return result
