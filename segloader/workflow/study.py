"""A whole training: from a list of cases to a model folder, scores and a report."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import keras
import pandas as pd

from segloader._core.tables import write_csv
from segloader.augment import Augmentation
from segloader.cases.case import Case, CaseList
from segloader.cases.splits import split
from segloader.decoding.preprocess import name_of, steps_of
from segloader.errors import DataError, DataWarning
from segloader.inference import summary
from segloader.inference.predict import writing
from segloader.inference.scores.summary import summary_text
from segloader.loaders import TestLoader, TrainLoader, ValidationLoader
from segloader.loaders.base import reader_of
from segloader.spec.classes import classes_of
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import Reading
from segloader.training import unet
from segloader.workflow import model_folder, progress, resume_check
from segloader.workflow.choices import (
    Tried,
    axes_to_mirror,
    batch_size_for,
    classes_in,
    mirrored_axes,
    proposed_patches,
    proposed_recipe,
    tried_model,
    tried_recipe,
)
from segloader.workflow.fold import Fold, Length
from segloader.workflow.hardware import Hardware
from segloader.workflow.postprocessing import Finish, chosen_finish, predicted
from segloader.workflow.predicting import tracing_in_silence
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
        self.seed = options.seed or 0
        functions = {"reader": reading.reader, "preprocess": steps_of(reading.preprocess)}
        flags = resume_check.as_flags(vars(options) | functions)
        folder.check_model_is_own()
        if begun := folder.begun():
            folder.check_options(begun[0], flags)
            self.spec, size, reasons = begun[1], begun[0].size, begun[0].reasons
        elif model_folder.is_model_folder(folder.model):
            raise DataError(f"{folder.model} holds a model already. {folder.way_out}")
        else:
            size = options.size or ("large" if hardware.gpus else "small")
            self.spec, reasons = self._spec(listed, size)
        spec, labelled = self.spec, options.labelled

        own = tried_recipe(options.augment, spec) if options.augment else None
        self.all = TrainLoader(listed, spec, augment=own, labelled=labelled, **reading._asdict())
        store, self.channels = reader_of(self.all).store, self.all.image_shape[-1]
        self.recipe = own or proposed_recipe(spec, size, axes_to_mirror(spec, store, size))
        cases, self.predictions = (
            sorted(store.cases, key=lambda c: c.id),
            folder.path / "predictions",
        )
        paths = [writing.label_path(case, self.predictions) for case in cases]
        writing.check_destinations(cases, paths, self.predictions, False)

        self.holds, name = classes_in(store, spec), classes_of(spec).name
        named = {case: set(map(name, numbers)) for case, numbers in self.holds.items()}
        self.split = split(cases, named, options.folds, options.patient, self.seed)
        if options.steps and options.steps < len(self.split.folds):
            raise DataError(f"--steps is the total over all folds, so {options.steps} is too few.")
        tried = tried_model(options.model, spec, self.channels) if options.model else Tried()
        self.from_logits = tried.from_logits

        pieces = {
            "split": resume_check.digest([[c.id for c in held] for _, held in self.split.folds]),
            "recipe": resume_check.digest(own and resume_check.steps_text(own)),
            "model": resume_check.digest(tried.outline),
        }
        batch_size = options.batch_size or batch_size_for(spec, size, len(hardware.gpus))
        digests = resume_check.case_digests(store, spec, labelled)
        plan = Plan(flags, digests, pieces, size, batch_size, reasons)
        self.plan = begun[0] if begun else plan
        if changed := resume_check.changes(self.plan, plan):
            raise DataError(
                f"{changed} since the training in {folder.path} began. {folder.way_out}"
            )
        self.hardware = hardware.for_batches_of(self.plan.batch_size)
        if not begun:
            folder.begin(plan, spec)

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

        predictions = self.predictions
        scores = predicted(folds, predictions, from_logits=self.from_logits, **finish.options)
        curves = pd.DataFrame(
            [{"fold": n, **row} for n, state in enumerate(states) for row in state.rows]
        ).astype({"dice": float, "wait": float})
        write_csv(scores, folder.path / "scores.csv")
        write_csv(summary(scores, self.spec), folder.path / "summary.csv")
        write_csv(curves, folder.path / "curves.csv", index=False)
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
        print(f"The model is in {folder.model}. It holds no scan, id or path, so hand it on.")
        print(f"The scores, the predictions and report.html are in {folder.path}.")

    def _spec(self, listed: CaseList, size: str) -> tuple[PatchSpec, list[str]]:
        options = self.options
        if options.spec is not None:
            return options.spec.fit(listed, **self.reading._asdict()), []
        own_model = options.model is not None
        return proposed_patches(listed, self.reading, size, options.shape, own_model=own_model)

    def _choices(self) -> list[str]:
        own, folds = self.options.model, len(self.split.folds)
        length, network = self._length(0), name_of(own) if own else f"the {self.plan.size} U-Net"
        time = f"{length.steps:,} steps" if length.steps else f"{length.seconds / 60:.3g} minutes"
        return [
            f"Patches: {self.spec}",
            *(f"  {reason}" for reason in self.plan.reasons),
            f"Augmentation: {resume_check.steps_text(self.recipe)}",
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
        held = sorted(held, key=lambda case: -len(self.holds[case.id]))
        held = held[:: -(-len(held) // patches)]
        share = length.share(state.step, state.seconds)
        with self.folder.keeping(number) as keep, progress.progress_bar(title, share) as bar:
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
                present={number for case in held for number in self.holds[case.id]},
                batch_size=self.plan.batch_size,
                length=length,
                hardware=self.hardware,
                keep=keep,
                show=partial(progress.show, bar),
            ).run(state)
            progress.show(bar, 1, state)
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
        size: Any = self.plan.size
        function = self.options.model or partial(unet, size=size)
        with self.hardware.precision():
            return function(self.spec, self.channels)

    def _best(self, state: State) -> keras.Model:
        model = self._build()
        model.set_weights(state.best)
        return model

    def _save(self, folds: Sequence[tuple[TestLoader, keras.Model]], finish: Finish) -> None:
        segmenter = Segmenter(
            [model for _, model in folds],
            self.spec,
            trained_on=self.all,
            from_logits=self.from_logits,
            missing_channels="zero" if self.reading.missing_channels else None,
            resample=self.reading.resample,
            **finish.options,
        )
        with self.folder.saving_model():
            segmenter.save(self.folder.model)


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
