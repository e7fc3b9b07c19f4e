"""What can stand at the end of a pipeline in `diagnose`, and how each is timed."""

import itertools
import numbers
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from segloader._core.checks import real
from segloader.profiling.sources.base import Source
from segloader.profiling.trials import Clock, Trial, gpu_in_use, loop

_SETTLE = 3  # steps in which a model is traced, and takes its memory


class Model:
    """A function of a batch, called in a plain loop."""

    def __init__(self, step: Callable[[Any], object]) -> None:
        self._step = step

    @contextmanager
    def prepared(self, source: Source, batch: Any) -> Iterator[None]:
        """Trials are run inside this block."""
        yield

    def alone(self, source: Source, batch: Any, seconds: float) -> Trial:
        trial = loop(itertools.repeat(batch), self._step, Clock(seconds, 1, _SETTLE))
        assert trial is not None
        return trial

    def together(self, source: Source, clock: Clock) -> Trial | None:
        with closing(source.stream()) as batches:
            return loop(batches, self._step, clock)


class Device(Model):
    """Is busy for so many seconds, while the training thread waits without the GIL."""

    def __init__(self, seconds: float) -> None:
        super().__init__(lambda batch: time.sleep(seconds) if seconds else None)
        self._seconds = seconds

    def alone(self, source: Source, batch: Any, seconds: float) -> Trial:
        return Trial(self._seconds, 0)


class KerasModel(Model):
    """Trains by `fit` on tf.data. `fit` would prefetch any other source, so those go one by one."""

    def __init__(self, model: Any) -> None:
        if not model.compiled:
            raise ValueError("diagnose trains the model for a moment: call `model.compile` first")
        super().__init__(lambda batch: model.train_on_batch(*_converted(batch)))
        self._model, self._fits = model, False

    @contextmanager
    def prepared(self, source: Source, batch: Any) -> Iterator[None]:
        from segloader.profiling.fit_trials import preserved, scope_of

        self._fits = source.dataset() is not None
        if not self._fits and not (isinstance(batch, tuple | list) and len(batch) <= 3):
            raise TypeError(
                f"a Keras model needs batches of (x, y), not a {type(batch).__name__}. Pass a "
                "function of a batch in its place, or the seconds that its step takes."
            )
        if not self._model.built:
            with scope_of(self._model):
                self._model(_converted(batch)[0])
        with preserved(self._model):
            yield

    def alone(self, source: Source, batch: Any, seconds: float) -> Trial:
        if not self._fits:
            return super().alone(source, batch, seconds)
        from segloader.profiling.fit_trials import fit_briefly

        repeated = sys.modules["tensorflow"].data.Dataset.from_tensors(batch).repeat()
        return fit_briefly(self._model, repeated, Clock(seconds, 1, _SETTLE))

    def together(self, source: Source, clock: Clock) -> Trial | None:
        from segloader.profiling.fit_trials import fit_briefly

        if not self._fits:
            return super().together(source, clock)
        return fit_briefly(self._model, source.dataset(), clock)


def model_of(model: Any) -> Model:
    keras = sys.modules.get("keras")
    if keras and isinstance(model, keras.Model):
        return KerasModel(model)
    if isinstance(model, numbers.Real):
        return Device(real("a model's seconds per step", model, 0))
    torch = sys.modules.get("torch")
    if callable(model) and not (torch and isinstance(model, torch.nn.Module)):
        return Model(lambda batch: _finish(model(batch)))
    raise TypeError(
        "diagnose needs a Keras model, a function that trains on a batch, or the seconds that a "
        f"step takes, not {type(model).__name__}"
    )


def _converted(batch: Any) -> tuple[Any, ...]:
    """A batch's parts, with another framework's tensors as arrays."""
    import keras

    def convert(part: Any) -> Any:
        foreign = hasattr(part, "numpy") and not keras.ops.is_tensor(part)
        return (part.cpu() if hasattr(part, "detach") else part).numpy() if foreign else part

    parts = batch if isinstance(batch, tuple | list) else [batch]
    return tuple(keras.tree.map_structure(convert, part) for part in parts)


def _finish(result: Any) -> None:
    """Wait for the work that a step has only set going."""
    torch, tf = sys.modules.get("torch"), sys.modules.get("tensorflow")
    if torch and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif tf and gpu_in_use():
        tf.test.experimental.sync_devices()
    if jax := sys.modules.get("jax"):
        jax.block_until_ready(result)
