"""Whether training waits for its data, and what would help."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING

import pandas as pd

from segloader._checks import real
from segloader.loaders.base import AUTOTUNE
from segloader.loaders.train import TrainLoader
from segloader.profiling.recipes import step_names, without
from segloader.profiling.recording import Recording, record
from segloader.profiling.running import compiled_first, thread_counts, watched

if TYPE_CHECKING:
    import keras

    from segloader.profiling.trials import Trial

BOUND = 0.1  # the share of waiting from which training counts as input-bound
_DEAREST = 3  # how many steps are tried without


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Diagnosis:
    """What `diagnose` found. Print it for a summary.

    Attributes:
        input_bound: Whether training waits for batches more than a tenth of its time.
        wait_fraction: The share of training time, from 0 to 1, spent waiting for batches.
        bottleneck: The name of the loader's dearest step, input-bound or not.
        what_if: A row for each change that was tried, such as "read_threads=4" or "without Blur",
            best first: `step` (seconds per training step), `speedup` and `wait_fraction`.
        loader_seconds: Seconds per batch of the loader alone.
        model_seconds: Seconds per training step on one repeated batch.
        step_seconds: Seconds per training step of both together.
        steps: Each `(stage, step)` on one thread, with the columns of `time_steps`.
    """

    input_bound: bool
    wait_fraction: float
    bottleneck: str
    what_if: pd.DataFrame
    loader_seconds: float
    model_seconds: float
    step_seconds: float
    steps: pd.DataFrame

    def __repr__(self) -> str:
        stage, share = self.steps.index[0][0], self.steps["share"].iloc[0]
        lines = [
            f"Training is {'' if self.input_bound else 'not '}input-bound: it waits for data "
            f"{self.wait_fraction:.0%} of the time.",
            f"A step takes {self.step_seconds * 1e3:.1f} ms. Alone, the model takes "
            f"{self.model_seconds * 1e3:.1f} ms and the loader {self.loader_seconds * 1e3:.1f} ms.",
            f"{self.bottleneck} ({stage}) costs most: {share:.0%} of the loader's time.",
        ]
        if not self.input_bound and self.step_seconds > 1.25 * self.model_seconds:
            lines.append("The loader still slows the model, by taking cores or the GIL from it.")
        width = max(map(len, self.what_if.index), default=0)
        lines += [
            f"  {change:{width}}  {row.step * 1e3:8.1f} ms a step, {row.speedup:.2f}× as fast"
            for change, row in self.what_if.iterrows()
        ]
        return "\n".join(lines)


def diagnose(
    loader: TrainLoader,
    model: "keras.Model",
    *,
    batch_size: int,
    read_threads: int = AUTOTUNE,
    seconds: float = 2.0,
) -> Diagnosis:
    """Time the loader alone, the model alone and both together, and then try out changes.

    Every figure comes from a short run of the real `model.fit` or dataset. Afterwards the model's
    weights, optimiser, metrics and history are as they were; an unbuilt model is built.

    Args:
        loader: The training loader.
        model: A compiled Keras model.
        batch_size: Patches in a batch.
        read_threads: As for `dataset`.
        seconds: How long each run lasts, if four steps fit in. There are about a dozen runs.
    """
    import keras
    import tensorflow as tf

    from segloader.profiling.trials import ENDLESS, preserved, train_briefly

    if not isinstance(loader, TrainLoader):
        raise TypeError(f"diagnose needs the TrainLoader itself, not {type(loader).__name__}")
    if not isinstance(model, keras.Model):
        raise TypeError(f"diagnose needs a Keras model, not {type(model).__name__}")
    if not model.compiled:
        raise ValueError("diagnose trains the model for a moment: call `model.compile` first")
    seconds = real("seconds", seconds, positive=True)
    twin, most = watched(loader, None), thread_counts(loader)[-1]

    single = _alone(twin, batch_size, 1, seconds)
    alone = single if read_threads == 1 else _alone(twin, batch_size, read_threads, seconds)
    steps = single.steps()
    batch = next(iter(twin.dataset(batch_size, read_threads=1)))
    if not model.built:
        with model.distribute_strategy.scope():
            model(batch[0])

    def together(source: TrainLoader, threads: int, number: int) -> "Trial":
        # Each run has its own patches, so that none profits from pages that another has read.
        data = partial(
            source.dataset,
            batch_size,
            n_epochs=ENDLESS,
            read_threads=threads,
            start_step=number * ENDLESS,
        )
        burst = most if threads == AUTOTUNE else threads
        return compiled_first(lambda: train_briefly(model, data(), seconds, burst), source)[0]

    with preserved(model):
        fed = train_briefly(model, tf.data.Dataset.from_tensors(batch).repeat(), seconds, 1)
        now = together(twin, read_threads, 1)
        bound = now.wait_fraction > BOUND
        tried = {
            name: together(source, threads, number)
            for number, (name, source, threads) in enumerate(
                _changes(twin, read_threads, steps, bound), 2
            )
        }
    what_if = pd.DataFrame(
        [(one.seconds, now.seconds / one.seconds, one.wait_fraction) for one in tried.values()],
        pd.Index(list(tried), name="change"),
        ["step", "speedup", "wait_fraction"],
    )
    return Diagnosis(
        input_bound=bound,
        wait_fraction=now.wait_fraction,
        bottleneck=steps.index[0][1],
        what_if=what_if.sort_values("step"),
        loader_seconds=fmean(alone.seconds),
        model_seconds=fed.seconds,
        step_seconds=now.seconds,
        steps=steps,
    )


def _alone(loader: TrainLoader, batch_size: int, threads: int, seconds: float) -> Recording:
    """A few batches, to see how many fill the time; then that many, in whole rounds."""
    few = 4 if threads == 1 else 2 * max(threads, thread_counts(loader)[-1])
    run = record(loader, batch_size, threads, few)
    rounds = int(seconds / sum(run.seconds))
    return record(loader, batch_size, threads, rounds * few) if rounds > 1 else run


def _changes(
    loader: TrainLoader, threads: int, steps: pd.DataFrame, thorough: bool
) -> Iterator[tuple[str, TrainLoader, int]]:
    """What to try. If training hardly waits there is little to gain, and two runs show that."""
    if not loader._engine.device:
        counts = [count for count in thread_counts(loader) if count != threads]
        for count in counts if thorough else counts[-1:]:
            yield f"read_threads={count}", loader, count
    if (recipe := loader._augment) is None:
        return
    spatial, own = step_names(recipe.image), step_names([*recipe.image, *recipe.array])
    dearest = [name for _, name in steps.index if name in own or name == "interpolate"]
    # An image step costs next to nothing itself, but decides what interpolating costs.
    names = [
        step
        for name in dearest[:_DEAREST]
        for step in (spatial if name == "interpolate" else [name])
    ]
    for name in list(dict.fromkeys(names))[: None if thorough else 1]:
        changed = watched(loader, None)
        changed._augment = without(recipe, name)
        yield f"without {name}", changed, threads
