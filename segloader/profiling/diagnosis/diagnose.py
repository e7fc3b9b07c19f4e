"""Whether training waits for its data, and what would help."""

import gc
import math
import numbers
import sys
import time
from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from statistics import fmean
from time import perf_counter
from typing import Any

import pandas as pd

from segloader._core.checks import real
from segloader._core.process import usable_cores
from segloader.loaders.base import AUTOTUNE
from segloader.profiling.diagnosis import verdict
from segloader.profiling.diagnosis.trials import Clock, Trainer, Trial, gpu_in_use, losses
from segloader.profiling.diagnosis.verdict import BOUND, Cost, Diagnosis
from segloader.profiling.meters.stopwatch import Recording, spread
from segloader.profiling.meters.usage import MachineLoad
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
        >>> sl.profiling.diagnose(train, 0.01, batch_size=2, seconds=0.01).model_seconds
        0.01
    """
    trainer, seconds = _trainer_of(model), real("seconds", seconds, positive=True)
    source, load = source_of(loader, batch_size, read_threads, cold), MachineLoad()
    single, plain = source, []
    if isinstance(source, LoaderSource):
        source = replace(source, to_host=trainer.seconds is None)
        single = replace(source, read_threads=1)  # so no step waits for another thread's GIL
    # An untimed run on one thread gives the CPU time without the probe's own.
    has_plain = single is not source and not source.device
    with source.untouched():
        with closing(source.stream()) as stream:
            if (batch := next(stream, source)) is source:
                raise source.no_batches()
        if source.once:  # it may be short, and training needs batches too
            run = source.record(8, seconds)
            loader_seconds = fmean(run.batch_seconds())
        else:
            loader_seconds, _, _, count = _pace(source, seconds)
            run = single.record(min(max(4 * count, 32), 2048), seconds)
        steps = run.steps()
        plain += [_pace(single, seconds)] if has_plain else []
        with trainer.prepared(source, batch):
            alone = trainer.alone(batch, seconds)
            turns = _turns(source, trainer, alone, run, seconds)
        plain += [_pace(single, seconds)] if has_plain else []  # as the machine's speed drifts
    if any(name.startswith("processes=") for name in turns):
        gc.collect()  # worker processes end with their batches
    timed = Cost.of(steps)
    cost = timed.corrected(Trial.pooled(plain)) if plain else timed
    tried = {name: Trial.pooled(trials) for name, trials in turns.items()}
    now = tried.pop("")
    if source.cold_cases and timed.disk:  # estimated: to try it, the cache must fit in memory
        pace = max(alone.seconds, loader_seconds * (1 - timed.disk / timed.seconds))
        tried[verdict.WARM] = Trial(pace, pace - alone.seconds + alone.fetching, now.cpu)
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
    if source.cold_cases:
        notes += (
            f"Cases that were not in memory ({source.cold_cases}) were read from disk throughout. "
            "If the cache fits in memory, that cost ends after the first epochs.",
        )
    limit, busy = timed.limit(loader_seconds, lost.gil > lost.batch), load.share(patient=True)
    needed, cores = cost.cores_for(alone.seconds) if alone.seconds else None, usable_cores()
    is_short = lost.batch > BOUND and source.burst >= cores and limit in (verdict.CPU, verdict.GIL)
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
        scaling=verdict.scaling_table(cost, cores),
        spread=float(pd.Series(spreads).max()),
        busy=busy,
        cold_cases=source.cold_cases,
        notes=notes,
    )


def _pace(source: BatchSource, seconds: float) -> Trial:
    """The source's own speed, with no model."""
    if (trial := _turn(source, Trainer(lambda batch: None), seconds)) is None:
        raise source.no_batches()
    return trial


def _turn(source: BatchSource, trainer: Trainer, seconds: float) -> Trial | None:
    """One trial. None if the batches ran out before a step was timed."""
    settings = seconds, source.burst, source.burst + source.ahead
    return source.undisturbed(lambda: trainer.together(source, Clock(*settings)))


def _turns(
    source: BatchSource, trainer: Trainer, alone: Trial, run: Recording, seconds: float
) -> dict[str, list[Trial]]:
    """The trials of each setting by its name, which is "" for the present one."""
    start = perf_counter()
    if (first := _turn(source, trainer, seconds if source.once else seconds / _ROUNDS)) is None:
        raise source.no_batches()
    starting = perf_counter() - start - first.seconds * first.steps
    thorough = losses(first, alone, math.inf).wait_fraction > BOUND
    settings = [("", source), *source.changes(run.steps(), thorough)]
    turns: dict[str, list[Trial]] = defaultdict(list)
    # The settings are timed in alternation, so machine noise affects each equally.
    rounds = min(max(int(seconds / max(8 * first.seconds, 2 * starting)), 1), _ROUNDS)
    if source.once:
        turns[""], settings, rounds = [first], settings[1:], 1
    for _ in range(rounds):
        for name, setting in list(settings):
            try:
                trial = _turn(setting, trainer, seconds / rounds)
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
    if more > seconds / _ROUNDS and (trial := _turn(source, trainer, more)):
        turns[""].append(trial)
    return turns


def _noise(run: Recording, trial: Trial, loader_seconds: float) -> float:
    """The standard error of a trial's step, as a share of it, that its batches' draws cause."""
    each = run.batch_seconds()
    scale = min(loader_seconds, fmean(each)) / trial.seconds
    return spread(each) * math.sqrt(len(each) / trial.steps) * min(scale, 1)


def _trainer_of(model: Any) -> Trainer:
    keras, torch = sys.modules.get("keras"), sys.modules.get("torch")
    if keras and isinstance(model, keras.Model):
        from segloader.profiling.diagnosis.keras_training import KerasTrainer

        return KerasTrainer(model)
    if isinstance(model, numbers.Real):  # a busy GPU, for which this thread waits without the GIL
        seconds = real("a model's seconds per step", model, 0)
        return Trainer(lambda batch: time.sleep(seconds) if seconds else None, seconds)
    if callable(model) and not (torch and isinstance(model, torch.nn.Module)):
        return Trainer(lambda batch: _finish(model(batch)))
    raise TypeError(
        "diagnose needs a Keras model, a function that trains on a batch, or the seconds that a "
        f"step takes, not {type(model).__name__}"
    )


def _finish(result: Any) -> None:
    """Wait for the asynchronous work that a step has started."""
    torch, tf = sys.modules.get("torch"), sys.modules.get("tensorflow")
    if torch and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif tf and gpu_in_use():
        tf.test.experimental.sync_devices()
    if jax := sys.modules.get("jax"):
        jax.block_until_ready(result)
