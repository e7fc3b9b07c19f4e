"""A whole training: from a list of cases to a model folder, scores and a report."""

import hashlib
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import keras
import pandas as pd
from tqdm import tqdm

from segloader.augment import Augmentation
from segloader.cases.case import Case
from segloader.cases.case_list import CaseList
from segloader.decoding.preprocess import name_of, steps_of
from segloader.errors import DataError, DataWarning
from segloader.inference import summary
from segloader.inference.summary_text import summary_text
from segloader.loaders import TestLoader, TrainLoader, ValidationLoader
from segloader.loaders.base import reader_of
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import Reading
from segloader.training import unet
from segloader.workflow import model_folder
from segloader.workflow.finishing import Finish, chosen_finish, predicted
from segloader.workflow.fold import Fold, Length
from segloader.workflow.hardware import Hardware
from segloader.workflow.own_model import gives_logits
from segloader.workflow.patients import Split, split
from segloader.workflow.predicting import tracing_in_silence
from segloader.workflow.proposed_patches import batch_size_for, proposed_patches
from segloader.workflow.proposed_recipe import axes_to_mirror, mirrored_axes, proposed_recipe
from segloader.workflow.report import write_report
from segloader.workflow.segmenter import Segmenter
from segloader.workflow.training_folder import Plan, State, TrainingFolder

_STEPS = {"small": 5_000, "large": 50_000}  # of each fold, by default
_PEAK_RATE = {"small": 5e-3, "large": 1e-3}
_VALIDATION_PATCHES = {"small": 48, "large": 192}
_FOREGROUND = 0.5

AnyLoader = TypeVar("AnyLoader")


@dataclass(frozen=True)
class Options:
    """The flags of `segloader train` that decide the result. None is a flag left out."""

    folds: int | None = None
    steps: int | None = None
    minutes: float | None = None
    seed: int | None = None
    size: str | None = None
    batch_size: int | None = None
    shape: Sequence[int] | None = None
    spec: PatchSpec | None = None
    patient: str | None = None
    labelled: str | None = None
    model: Callable[[PatchSpec, int], keras.Model] | None = None
    augment: Callable[[PatchSpec], Augmentation] | None = None


def train(
    listed: CaseList, output: Path, options: Options, reading: Reading, hardware: Hardware
) -> None:
    """Start the training for the model folder `output`, or go on with it."""
    model_folder.check_replaceable(output)
    folder = TrainingFolder(output)
    with folder.claimed(), tracing_in_silence():
        _Study(listed, folder, options, reading, hardware).run()


class _Study:
    def __init__(
        self,
        listed: CaseList,
        folder: TrainingFolder,
        options: Options,
        reading: Reading,
        hardware: Hardware,
    ) -> None:
        self.folder, self.options, self.reading = folder, options, reading
        self.seed, flags = options.seed or 0, _flags(options, reading)
        if begun := folder.begun():
            folder.check_options(begun[0], flags)
            self.spec, size, reasons = begun[1], begun[0].size, begun[0].reasons
        elif model_folder.is_model_folder(folder.model):
            raise DataError(
                f"{folder.model} holds a model already. Remove it, or choose another -o."
            )
        else:
            size = options.size or ("large" if hardware.gpus else "small")
            self.spec, reasons = self._spec(listed, size)

        own = self._own_recipe()
        self.all = TrainLoader(
            listed, self.spec, augment=own, labelled=options.labelled, **reading._asdict()
        )
        store, self.channels = reader_of(self.all).store, self.all.image_shape[-1]
        self.recipe = own or proposed_recipe(
            self.spec, size, axes_to_mirror(self.spec, store, size)
        )
        cases = sorted(self.all.cases, key=lambda case: case.id)
        self.split = split(cases, options.folds, options.patient, self.seed)
        if options.steps and options.steps < len(self.split.folds):
            raise DataError(f"--steps is the total over all folds, so {options.steps} is too few.")
        self.from_logits = bool(
            options.model and gives_logits(options.model, self.spec, self.channels)
        )

        data = _digest(self.all, self.split, own)
        batch_size = options.batch_size or batch_size_for(self.spec, size, len(hardware.gpus))
        self.plan = begun[0] if begun else Plan(flags, data, size, batch_size, reasons)
        if self.plan.data != data:
            raise DataError(
                f"the cases, their voxels or the recipe have changed since the training in "
                f"{folder.path} was started. {folder.way_out}"
            )
        self.hardware = hardware.for_batches_of(self.plan.batch_size)
        if not begun:
            folder.begin(self.plan, self.spec)

    def run(self) -> None:
        folder, choices = self.folder, self._choices()
        report = folder.path / "report.html"
        if report.exists() and _is_whole(folder.model):
            print(f"This training is finished: see {folder.model} and {report}.")
            print(folder.way_out)
            return
        print(*choices, sep="\n", flush=True)
        states = [self._trained(number) for number in range(len(self.split.folds))]
        folds = [
            (self._loader(TestLoader, held), self._best(state))
            for (_, held), state in zip(self.split.folds, states, strict=True)
        ]
        self._save(folds, finish := Finish())  # so that nothing which follows can lose the model
        if self.split.held_out:
            axes = mirrored_axes(self.recipe, self.spec.ndim)
            finish = chosen_finish(folds, axes, self.from_logits, folder.path)
            if any(finish.options.values()):
                self._save(folds, finish)
            print(*finish.reasons, sep="\n")

        predictions = folder.path / "predictions"
        scores = predicted(folds, predictions, from_logits=self.from_logits, **finish.options)
        curves = pd.DataFrame(
            [{"fold": n, **row} for n, state in enumerate(states) for row in state.rows]
        ).astype({"dice": float, "wait": float})
        folder.write("scores.csv", scores.to_csv())
        folder.write("summary.csv", summary(scores, self.spec).to_csv())
        folder.write("curves.csv", curves.to_csv(index=False))
        write_report(
            report,
            spec=self.spec,
            choices=[*choices, *finish.reasons],
            curves=curves,
            scores=scores,
            cases=[case for loader, _ in folds for case in loader.cases],
            predictions=predictions,
            wait_fraction=_wait_fraction(curves),
            reader=self.reading.reader,
            preprocess=self.reading.preprocess,
        )
        whose = "held-out" if self.split.held_out else "training"
        print(f"\nScores of the {whose} cases:\n{summary_text(scores, self.spec)}\n")
        print(f"The model is in {folder.model}. It holds no patient data, and can be handed on.")
        print(f"The scores, the predictions and report.html are in {folder.path}.")

    def _spec(self, listed: CaseList, size: str) -> tuple[PatchSpec, list[str]]:
        options = self.options
        if options.spec is not None:
            return options.spec.fit(listed, **self.reading._asdict()), []
        own_model = options.model is not None
        return proposed_patches(listed, self.reading, size, options.shape, own_model=own_model)

    def _own_recipe(self) -> Augmentation | None:
        if (function := self.options.augment) is None:
            return None
        if not isinstance(recipe := function(self.spec), Augmentation):
            raise DataError(
                f"{name_of(function)}(spec) must return an Augmentation, not {recipe!r}."
            )
        return recipe

    def _choices(self) -> list[str]:
        own, folds = self.options.model, len(self.split.folds)
        length, network = self._length(0), name_of(own) if own else f"the {self.plan.size} U-Net"
        time = f"{length.steps:,} steps" if length.steps else f"{length.seconds / 60:.3g} minutes"
        return [
            f"Patches: {self.spec}",
            *(f"  {reason}" for reason in self.plan.reasons),
            f"Augmentation: {_steps_of(self.recipe)}",
            f"Network: {network}, on {self.hardware}.",
            f"Training: {time}{' a fold' * (folds > 1)}, in batches of {self.plan.batch_size}.",
            self.split.text,
        ]

    def _length(self, fold: int) -> Length:
        options, folds = self.options, len(self.split.folds)
        if options.minutes:
            return Length(None, 60 * options.minutes / folds)
        total = options.steps or folds * _STEPS[self.plan.size]
        return Length(total // folds + (fold < total % folds), 0)

    def _trained(self, number: int) -> State:
        state, count = self.folder.state(number), len(self.split.folds)
        title = f"Fold {number + 1} of {count}" if count > 1 else "Training"
        if state.finished:
            print(f"{title} was finished before.")
            return state
        if state.step:
            print(f"{title} goes on from step {state.step:,}.", flush=True)
        cases, held = self.split.folds[number]
        length, seed = self._length(number), self.seed * count + number
        patches = min(_VALIDATION_PATCHES[self.plan.size], max(length.rough_steps // 10, 4))
        held = held[:: -(-len(held) // patches)]
        share = length.share(state.step, state.seconds)
        with self.folder.keeping(number) as keep, _bar(title, share) as bar:
            keras.utils.set_random_seed(seed % 2**32)
            Fold(
                build=self._build,
                from_logits=self.from_logits,
                peak_rate=_PEAK_RATE["large" if self.options.model else self.plan.size],
                train=self._loader(
                    TrainLoader,
                    cases,
                    augment=self.recipe,
                    foreground_fraction=_FOREGROUND,
                    seed=seed,
                ),
                validation=self._loader(
                    ValidationLoader,
                    held,
                    replace(self.spec, deep_supervision=0),
                    samples_per_volume=patches // len(held),
                    foreground_fraction=_FOREGROUND,
                ),
                batch_size=self.plan.batch_size,
                length=length,
                hardware=self.hardware,
                keep=keep,
                show=partial(_show, bar),
            ).run(state)
            _show(bar, 1, state)
        return state

    def _loader(
        self,
        kind: Callable[..., AnyLoader],
        cases: Sequence[Case],
        spec: PatchSpec | None = None,
        **options: Any,
    ) -> AnyLoader:
        """The loader of all cases has warned of these already."""
        options |= {"labelled": self.options.labelled, **self.reading._asdict()}
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            return kind(cases, spec or self.spec, **options)

    def _build(self) -> keras.Model:
        function: Any = self.options.model or partial(unet, size=self.plan.size)  # type: ignore[arg-type]
        with self.hardware.precision():
            return function(self.spec, self.channels)

    def _best(self, state: State) -> keras.Model:
        model = self._build()
        model.set_weights(state.best)
        return model

    def _save(self, folds: Sequence[tuple[TestLoader, keras.Model]], finish: Finish) -> None:
        Segmenter(
            [model for _, model in folds],
            self.spec,
            trained_on=self.all,
            from_logits=self.from_logits,
            missing_channels="zero" if self.reading.missing_channels else None,
            resample=self.reading.resample,
            **finish.options,
        ).save(self.folder.model)


def _flags(options: Options, reading: Reading) -> dict[str, Any]:
    """The options as text, by their flags."""
    given = vars(options) | {"reader": reading.reader, "preprocess": steps_of(reading.preprocess)}

    def text(value: Any) -> str:
        if isinstance(value, list | tuple):
            return " ".join(map(text, value))
        return name_of(value) if callable(value) else str(value).removesuffix(".0")

    return {
        f"--{name.replace('_', '-')}": text(value) if value else None
        for name, value in given.items()
    }


def _digest(loader: TrainLoader, split: Split, recipe: Augmentation | None) -> str:
    """Of what the cases hold, and not of where their files are or when they were copied."""
    store = reader_of(loader).store
    facts = sorted(
        (case.id, s.grid.shape, s.minimum, s.maximum, [f"{v:.6g}" for v in s.mean], s.label_counts)
        for case, s in zip(store.cases, store.summaries, strict=True)
    )
    held = [[case.id for case in cases] for _, cases in split.folds]
    return hashlib.sha256(ascii((facts, held, recipe and _steps_of(recipe))).encode()).hexdigest()


def _steps_of(recipe: Augmentation) -> str:
    steps = ", ".join(map(repr, [*recipe.image, *recipe.array]))
    return re.sub(r" at 0x[0-9a-fA-F]+", "", steps) or "none"


def _is_whole(folder: Path) -> bool:
    try:
        return bool(model_folder.read(folder))
    except DataError:
        return False


def _wait_fraction(curves: pd.DataFrame) -> float | None:
    steps = (
        curves.groupby("fold")["step"].diff().fillna(curves["step"]).where(curves["wait"].notna())
    )
    return float((curves["wait"] * steps).sum() / steps.sum()) if steps.sum() else None


def _bar(title: str, share: float) -> tqdm:
    return tqdm(
        desc=title,
        total=1,
        initial=share,
        bar_format="{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}",
        mininterval=0.5 if sys.stderr.isatty() else 30,  # a log file needs few lines
        miniters=0,
    )


def _show(bar: tqdm, share: float, state: State) -> None:
    loss = f", loss {state.rows[-1]['loss']:.3f}" if state.rows else ""
    dice = f", best Dice {state.best_dice:.3f}" if state.best else ""
    bar.set_postfix_str(f"step {state.step:,}{loss}{dice}", refresh=False)
    bar.update(share - bar.n)
