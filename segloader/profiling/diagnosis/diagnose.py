"""Whether training waits for its data, and what would help."""

import gc
import itertools
import math
import numbers
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from statistics import fmean
from time import perf_counter
from typing import Any

import pandas as pd

from segloader._core.checks import real
from segloader._core.process import usable_cores
from segloader.loaders.base import AUTOTUNE
from segloader.profiling.diagnosis.trials import Clock, Trial, gpu_in_use, loop, losses
from segloader.profiling.diagnosis.verdict import (
    BOUND,
    CPU,
    GIL,
    WARM,
    Cost,
    Diagnosis,
    scaling_table,
)
from segloader.profiling.meters.stopwatch import Recording, spread
from segloader.profiling.meters.usage import MachineLoad, no_full_collections
from segloader.profiling.sources import source_of
from segloader.profiling.sources.base import BatchSource
from segloader.profiling.sources.loaders import LoaderSource

_ROUNDS = 6  # the most turns into which a setting's time is cut
_PRECISION = 0.025  # the standard error that `wait_fraction` should have
_LONGEST = 8  # how many times `seconds` that may take


def diagnose(
    loader: Any,
    model: Any,
    *,
    batch_size: int | None = None,
    read_threads: int = AUTOTUNE,
    seconds: float = 2.0,
    cold: bool = False,
) -> Diagnosis:
    """Time the loader alone, the model alone and both together, and then try out changes.

    Afterwards a Keras model's weights, optimiser, metrics and history are as they were; an
    unbuilt one is built. The loader is as it was too, unless it can be read only once.

    If other programs take more than 15% of the cores meanwhile, the result holds no verdict.

    Args:
        loader: One of our loaders, a tf.data dataset or `Pipeline`, a torch `DataLoader`, or any
            iterable of batches. It is read as a training loop would read it.
        model: A compiled Keras model, on any backend. Or a function that takes a batch and trains
            on it, whose effects stay; our loaders give it NumPy arrays. Or the seconds for which a
            step keeps the GPU busy.
        batch_size: For what gives single patches: our loaders, and a torch `Dataset`.
        read_threads: For our loaders, as in `batches`.
        seconds: How long each of about a dozen settings is timed, if four steps fit in. The
            present one gets up to eight times that if its batches differ much in cost.
        cold: For our loaders, as in `time_loaders`.

    Examples:
        >>> train = sl.TrainLoader("train.csv", sl.PatchSpec((8, 16, 16), num_classes=3))
        >>> diagnose(train, 0.01, batch_size=2, seconds=0.01).model_seconds
        0.01
    """
    trainer = _step_of(model)
    seconds = real("seconds", seconds, positive=True)
    source, load = source_of(loader, batch_size, read_threads, cold), MachineLoad()
    if isinstance(source, LoaderSource) and not isinstance(trainer, IdleStep):
        source = replace(source, to_host=True)
    with source.untouched(), no_full_collections():
        with closing(source.stream()) as stream:
            batch = next(stream, source)
        if batch is source:
            raise source.no_batches()
        run, loader_seconds = _loader_alone(source, seconds)
        steps, plain = run.steps(), _plain(source, seconds)
        with trainer.prepared(source, batch):
            alone = trainer.alone(source, batch, seconds)
            turns = _turns(source, trainer, alone, run, steps, seconds)
        plain += _plain(source, seconds)  # at both ends, since the machine's speed drifts
    if any(name.startswith("processes=") for name in turns):
        gc.collect()  # worker processes end with their batches
    timed = Cost.of(steps)
    cost = timed.corrected(Trial.pooled(plain)) if plain else timed
    tried = {name: Trial.pooled(trials) for name, trials in turns.items()}
    now = tried.pop("")
    if source.cold_cases and timed.disk:  # estimated: to try it, the cache must fit in memory
        pace = max(alone.seconds, loader_seconds * (1 - timed.disk / timed.seconds))
        tried[WARM] = Trial(pace, pace - alone.seconds + alone.fetching, now.cpu)
    lost = losses(now, alone, cost.gil)
    bound = lost.wait_fraction > BOUND
    rows = [
        (one.seconds, now.seconds / one.seconds, losses(one, alone, cost.gil).wait_fraction)
        for one in tried.values()
    ]
    changes = pd.Index(list(tried), name="change", dtype=str)
    what_if = pd.DataFrame(rows, changes, ["step", "speedup", "wait_fraction"], float)
    # The machine's noise shows between turns, and that of random steps between batches.
    spreads = spread([one.seconds for one in turns[""]]), _noise(run, now, loader_seconds)
    notes, (less, more) = source.notes, sorted([loader_seconds, alone.seconds])
    if bound and not source.ahead and less and now.seconds > more + less / 2:
        notes += ("Nothing is read ahead: the loader runs only between steps, whatever the cores.",)
    limit, busy = timed.limit(loader_seconds, lost.gil > lost.batch), load.share()
    needed, cores = cost.cores_for(alone.seconds) if alone.seconds else None, usable_cores()
    is_short = lost.batch > BOUND and source.burst >= cores and limit in (CPU, GIL)
    if needed and is_short:  # the measurement overrules the prediction
        needed = max(needed, cores + 1)
    return Diagnosis(
        input_bound=bound,
        wait_fraction=lost.wait_fraction,
        bottleneck=steps.index[0][1],
        what_if=what_if.sort_values("step"),
        loader_seconds=loader_seconds,
        model_seconds=alone.seconds,
        step_seconds=now.seconds,
        steps=steps,
        limit=limit if bound else None,
        gil_fraction=lost.gil,
        sharing_fraction=lost.sharing,
        cores_needed=needed,
        scaling=scaling_table(cost, cores),
        spread=float(pd.Series(spreads).max()),
        busy=busy,
        cold_cases=source.cold_cases,
        notes=notes,
    )


def _loader_alone(source: BatchSource, seconds: float) -> tuple[Recording, float]:
    """Its steps on one thread, and its seconds per batch as it is set up."""
    if source.once:  # it may be short, and training needs batches too
        run = source.record(8, seconds)
        return run, fmean(run.batch_seconds())
    if (trial := _pace(source, seconds)) is None:
        raise source.no_batches()
    count = min(max(4 * trial.steps, 32), 2048)
    return source.on_one_thread().record(count, seconds), trial.seconds


def _pace(source: BatchSource, seconds: float) -> Trial | None:
    def run() -> Trial | None:
        with closing(source.stream()) as batches:
            return loop(batches, lambda batch: None, _clock(source, seconds))

    return source.compiled(run)


def _plain(source: BatchSource, seconds: float) -> list[Trial]:
    """A run on one thread with no probe, if the source allows one."""
    single = source.plain()
    trial = single and _pace(single, seconds)
    return [trial] if trial else []


def _clock(source: BatchSource, seconds: float) -> Clock:
    return Clock(seconds, source.burst, source.burst + source.ahead)


def _turns(
    source: BatchSource,
    model: "TrainingStep",
    alone: Trial,
    run: Recording,
    steps: pd.DataFrame,
    seconds: float,
) -> dict[str, list[Trial]]:
    """The trials of each setting by its name, which is "" for the present one."""

    def turn(setting: BatchSource, length: float) -> Trial | None:
        return setting.compiled(lambda: model.together(setting, _clock(setting, length)))

    start = perf_counter()
    if (first := turn(source, seconds if source.once else seconds / _ROUNDS)) is None:
        raise source.no_batches()
    starting = perf_counter() - start - first.seconds * first.steps
    thorough = losses(first, alone, math.inf).wait_fraction > BOUND
    settings = [("", source), *source.changes(steps, thorough)]
    turns: dict[str, list[Trial]] = defaultdict(list)
    # The settings are timed in alternation, so machine noise affects each equally.
    rounds = min(max(int(seconds / max(8 * first.seconds, 2 * starting)), 1), _ROUNDS)
    if source.once:
        turns[""], settings, rounds = [first], settings[1:], 1
    for _ in range(rounds):
        for name, setting in list(settings):
            try:
                trial = turn(setting, seconds / rounds)
            except Exception:
                if not name:
                    raise
                trial = None  # not every change suits every pipeline
            if trial is None:
                settings.remove((name, setting))
            else:
                turns[name].append(trial)
        settings.reverse()
    turns[""] = turns[""] or [first]
    now = Trial.pooled(turns[""])
    # A costly step that is rare needs many batches to show its true cost.
    error = _noise(run, now, math.inf) * alone.seconds / now.seconds
    more = min(((error / _PRECISION) ** 2 - 1) * now.steps * now.seconds, (_LONGEST - 1) * seconds)
    if more > seconds / _ROUNDS and (trial := turn(source, more)):
        turns[""].append(trial)
    return turns


def _noise(run: Recording, trial: Trial, loader_seconds: float) -> float:
    """The standard error of a trial's step, as a share of it, that its batches' draws cause."""
    each = run.batch_seconds()
    scale = min(loader_seconds, fmean(each)) / trial.seconds
    return spread(each) * math.sqrt(len(each) / trial.steps) * min(scale, 1)


_SETTLE = 3  # steps in which a model is traced, and takes its memory


class TrainingStep:
    """A function of a batch, called in a plain loop."""

    def __init__(self, step: Callable[[Any], object]) -> None:
        self._step = step

    @contextmanager
    def prepared(self, source: BatchSource, batch: Any) -> Iterator[None]:
        """Trials are run inside this block."""
        yield

    def alone(self, source: BatchSource, batch: Any, seconds: float) -> Trial:
        trial = loop(itertools.repeat(batch), self._step, Clock(seconds, 1, _SETTLE))
        assert trial is not None
        return trial

    def together(self, source: BatchSource, clock: Clock) -> Trial | None:
        with closing(source.stream()) as batches:
            return loop(batches, self._step, clock)


class IdleStep(TrainingStep):
    """Stands for a GPU that is busy for so many seconds, while this thread frees the GIL."""

    def __init__(self, seconds: float) -> None:
        super().__init__(lambda batch: time.sleep(seconds) if seconds else None)
        self._seconds = seconds

    def alone(self, source: BatchSource, batch: Any, seconds: float) -> Trial:
        return Trial(self._seconds, 0)


class KerasStep(TrainingStep):
    """Trains by `fit` on tf.data. `fit` would prefetch any other source, so those go one by one."""

    def __init__(self, model: Any) -> None:
        if not model.compiled:
            raise ValueError("diagnose trains the model for a moment: call `model.compile` first")
        super().__init__(lambda batch: model.train_on_batch(*_converted(batch)))
        self._model, self._fits = model, False

    @contextmanager
    def prepared(self, source: BatchSource, batch: Any) -> Iterator[None]:
        from segloader.profiling.diagnosis.keras_training import preserved, scope_of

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

    def alone(self, source: BatchSource, batch: Any, seconds: float) -> Trial:
        if not self._fits:
            return super().alone(source, batch, seconds)
        from segloader.profiling.diagnosis.keras_training import fit_briefly

        repeated = sys.modules["tensorflow"].data.Dataset.from_tensors(batch).repeat()
        return fit_briefly(self._model, repeated, Clock(seconds, 1, _SETTLE))

    def together(self, source: BatchSource, clock: Clock) -> Trial | None:
        from segloader.profiling.diagnosis.keras_training import fit_briefly

        if not self._fits:
            return super().together(source, clock)
        return fit_briefly(self._model, source.dataset(), clock)


def _step_of(model: Any) -> TrainingStep:
    keras = sys.modules.get("keras")
    if keras and isinstance(model, keras.Model):
        return KerasStep(model)
    if isinstance(model, numbers.Real):
        return IdleStep(real("a model's seconds per step", model, 0))
    torch = sys.modules.get("torch")
    if callable(model) and not (torch and isinstance(model, torch.nn.Module)):
        return TrainingStep(lambda batch: _finish(model(batch)))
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
    """Wait for the asynchronous work that a step has started."""
    torch, tf = sys.modules.get("torch"), sys.modules.get("tensorflow")
    if torch and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif tf and gpu_in_use():
        tf.test.experimental.sync_devices()
    if jax := sys.modules.get("jax"):
        jax.block_until_ready(result)
