"""Whether training waits for its data, and what would help."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING

import pandas as pd

from segloader._core.checks import real, whole
from segloader.loaders.base import AUTOTUNE
from segloader.loaders.train import TrainLoader
from segloader.profiling.recipe_edits import step_names, without
from segloader.profiling.recording import record
from segloader.profiling.running import (
    compiled_first,
    device_of,
    recipe_of,
    thread_counts,
    waits,
    watched,
    with_recipe,
)

if TYPE_CHECKING:
    import keras

BOUND = 0.1  # the share of waiting from which training counts as input-bound
_ROUNDS = 6  # the most turns into which a setting's time is cut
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
        seconds: How long each of about a dozen settings is timed, if four steps fit in.
    """
    import keras
    import tensorflow as tf

    from segloader.profiling.fit_trials import ENDLESS, Trial, preserved, train_briefly

    if not isinstance(loader, TrainLoader):
        raise TypeError(f"diagnose needs the TrainLoader itself, not {type(loader).__name__}")
    if not isinstance(model, keras.Model):
        raise TypeError(f"diagnose needs a Keras model, not {type(model).__name__}")
    if not model.compiled:
        raise ValueError("diagnose trains the model for a moment: call `model.compile` first")
    seconds = real("seconds", seconds, positive=True)
    twin = watched(loader)

    alone = _alone(twin, batch_size, read_threads, seconds)
    batches = max(int(seconds / (alone * _burst(twin, read_threads))), 4)
    steps = record(twin, batch_size, 1, batches).steps()
    batch = next(iter(twin.dataset(batch_size, read_threads=1)))
    if not model.built:
        with model.distribute_strategy.scope():
            model(batch[0])

    # Each run has its own patches, so that none profits from pages that another has read.
    starts = itertools.count(ENDLESS, ENDLESS)

    def together(source: TrainLoader, threads: int, length: float) -> Trial:
        data = partial(
            source.dataset,
            batch_size,
            n_epochs=ENDLESS,
            read_threads=threads,
            start_step=next(starts),
        )
        burst = _burst(source, threads)
        trial, _ = compiled_first(lambda: train_briefly(model, data(), length, burst), source)
        return trial.beyond(fed)

    with preserved(model):
        fed = train_briefly(model, tf.data.Dataset.from_tensors(batch).repeat(), seconds, 1)
        first = together(twin, read_threads, seconds / _ROUNDS)
        changes = list(_changes(twin, read_threads, steps, first.wait_fraction > BOUND))
        # Short turns, there and back, share out the machine's slow spells among the settings.
        rounds = min(max(int(seconds / (8 * first.seconds)), 1), _ROUNDS)
        settings = [("", twin, read_threads), *changes]
        runs = defaultdict(list)
        for _ in range(rounds):
            for name, source, threads in settings:
                runs[name].append(together(source, threads, seconds / rounds))
            settings.reverse()
    tried = {name: Trial.pooled(trials) for name, trials in runs.items()}
    now = tried.pop("")
    what_if = pd.DataFrame(
        [(one.seconds, now.seconds / one.seconds, one.wait_fraction) for one in tried.values()],
        pd.Index(list(tried), name="change"),
        ["step", "speedup", "wait_fraction"],
    )
    return Diagnosis(
        input_bound=now.wait_fraction > BOUND,
        wait_fraction=now.wait_fraction,
        bottleneck=steps.index[0][1],
        what_if=what_if.sort_values("step"),
        loader_seconds=alone,
        model_seconds=fed.seconds,
        step_seconds=now.seconds,
        steps=steps,
    )


def _burst(loader: TrainLoader, threads: int) -> int:
    """How many batches are made at once, and so tend to arrive together."""
    return thread_counts(loader)[-1] if threads == AUTOTUNE else whole("read_threads", threads)


def _alone(loader: TrainLoader, batch_size: int, threads: int, seconds: float) -> float:
    """The unwatched loader's seconds per batch once it is under way, over about that long."""
    burst = _burst(loader, threads)

    def pace(bursts: int) -> float:
        run = partial(waits, loader, batch_size, threads, bursts * burst)
        return fmean(came - asked for asked, came in compiled_first(run, loader)[0][burst:])

    rough = pace(4)
    bursts = int(seconds / (rough * burst))
    return pace(bursts) if bursts > 4 else rough


def _changes(
    loader: TrainLoader, threads: int, steps: pd.DataFrame, thorough: bool
) -> Iterator[tuple[str, TrainLoader, int]]:
    """What to try. If training hardly waits there is little to gain, and two runs show that."""
    if not device_of(loader):
        counts = [count for count in thread_counts(loader) if count != threads]
        for count in counts if thorough else counts[-1:]:
            yield f"read_threads={count}", loader, count
    if (recipe := recipe_of(loader)) is None:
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
        yield f"without {name}", with_recipe(loader, without(recipe, name)), threads
