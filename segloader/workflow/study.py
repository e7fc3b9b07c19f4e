"""A whole training: from a list of cases to a model folder, scores and a report."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import keras
import pandas as pd

from segloader._core.tables import unescaped, write_csv
from segloader.augment import Augmentation
from segloader.cache.store import Store
from segloader.cases.case import Case, CaseList
from segloader.cases.splits import split
from segloader.decoding.names import background_name
from segloader.decoding.preprocess import name_of, steps_of
from segloader.errors import DataError, DataWarning
from segloader.inference import summary
from segloader.inference.predict.models import ModelIdentity
from segloader.inference.predict.outputs import OutputFolder
from segloader.inference.predict.pipeline import Settings
from segloader.inference.predict.writing import PredictionWriter, must_stream
from segloader.loaders.test import TestLoader, prediction_of
from segloader.loaders.train import TrainLoader, ValidationLoader
from segloader.spec.classes import classes_of
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import Reading, open_store
from segloader.training import unet
from segloader.workflow import model_folder, network_files, proposals, resume_check
from segloader.workflow.fold import Fold, FoldLength, set_variables
from segloader.workflow.hardware import Hardware
from segloader.workflow.postprocessing import Postprocessing, Trials, choose_postprocessing
from segloader.workflow.report import write_report
from segloader.workflow.resume_check import TrainingPlan, digest
from segloader.workflow.segmenter import Segmenter
from segloader.workflow.training_folder import FoldState, TrainingFolder

_STEPS = {"small": 5_000, "large": 50_000}  # of each fold, by default
_PEAK_RATE = {"small": 5e-3, "large": 1e-3}
_VALIDATION_PATCHES = {"small": 48, "large": 192}
_FOREGROUND = 0.5
_TRIAL_CASES = 8  # training cases on which post-processing is tried, at least

T = TypeVar("T")


@dataclass(frozen=True)
class TrainingOptions:
    """What decides a training's result, as in `segloader train`. None leaves it to the default."""

    folds: int | None = None
    steps: int | None = None
    minutes: float | None = None
    seed: int | None = None
    size: str | None = None
    batch_size: int | None = None
    shape: Sequence[int] | None = None
    spec: PatchSpec | None = None
    structures: Sequence[str] | None = None
    patient: str | None = None
    labelled: str | None = None
    model: Callable[[PatchSpec, int], keras.Model] | None = None
    augment: Callable[[PatchSpec], Augmentation] | None = None


@dataclass(frozen=True)
class TrainingResult:
    """A finished training.

    Attributes:
        model: The model's folder.
        folder: The folder of the report, the scores and the predictions.
        scores: A row for each held-out case, as `TestLoader.predict` gives it, with its `fold`.
        held_out: False if the patients were too few, so that the scores are the training cases'.
    """

    model: Path
    folder: Path
    spec: PatchSpec
    scores: pd.DataFrame
    held_out: bool


def train(
    listed: CaseList,
    output: Path,
    options: TrainingOptions,
    reading: Reading,
    log: Callable[[str], None] = lambda _: None,
) -> TrainingResult:
    """Start the training for the model folder `output`, or go on with it.

    `log` is given a sentence on each choice that the training makes.
    """
    model_folder.check_replaceable(output)
    folder = TrainingFolder(output)
    with folder.claimed():
        study = _Study(listed, folder, options, reading, log)
        study.run()
        with (folder.path / "scores.csv").open("rb") as file:
            scores = pd.read_csv(file, converters={"id": unescaped})
    scores = scores.set_index("id")
    return TrainingResult(output, folder.path, study.spec, scores, study.split.held_out)


class _Study:
    """Building one makes every choice and check. `run` then does what is not yet done."""

    def __init__(
        self,
        listed: CaseList,
        folder: TrainingFolder,
        options: TrainingOptions,
        reading: Reading,
        log: Callable[[str], None],
    ) -> None:
        self.folder, self.options, self.reading, self.log = folder, options, reading, log
        self.seed, self.files, hardware = options.seed or 0, listed.files_text(), Hardware.found()
        functions = {"reader": reading.reader, "preprocess": steps_of(reading.preprocess)}
        flags = resume_check.as_flags(vars(options) | functions)
        begun = folder.open()
        folder.has_model()  # which refuses another's
        if begun is None:
            size = options.size or ("large" if hardware.gpus else "small")
            spec, reasons = (options.spec, []) if options.spec else self._proposal(listed, size)
        elif how := begun[0].other_option(flags):
            raise DataError(
                f"the training in {folder.path} was started {how}. Give the same options to go "
                f"on with it. {folder.way_out}"
            )
        else:
            spec, size, reasons = begun[1], begun[0].size, begun[0].reasons

        store = open_store(spec, listed, reading)
        self._split(store, spec)
        # Folds share one spec and one recipe. A single model's come from its training cases alone.
        known = self.split.folds[0][0] if len(self.split.folds) == 1 else self.cases
        self.spec = spec = spec if begun else self._quietly(spec.fit, known)
        if options.augment:
            self.recipe = proposals.tried_recipe(options.augment, spec)
        else:
            sided = proposals.sided_axes(spec, store, {case.id for case in known})
            self.recipe = proposals.proposed_recipe(spec, size, sided)
        self.all = TrainLoader(
            listed, spec, augment=self.recipe, labelled=options.labelled, **reading._asdict()
        )
        self.channels = self.all.image_shape[-1]
        own_model, self.from_logits = None, False
        if options.model:
            own_model, self.from_logits = proposals.tried_model(options.model, spec, self.channels)

        batch_size = options.batch_size or proposals.batch_size_for(spec, size, len(hardware.gpus))
        digests = resume_check.case_digests(store, spec, options.labelled)
        self.plan = TrainingPlan(flags, digests, self._pieces(own_model), size, batch_size, reasons)
        if begun is None:
            folder.begin(self.plan, spec)
        elif change := begun[0].change(self.plan):
            raise DataError(
                f"{change} since the training in {folder.path} began. Undo that to go on with it. "
                f"{folder.way_out}"
            )
        else:
            self.plan = replace(begun[0], pieces=self.plan.pieces)
            if folder.checksum is None:
                folder.upgrade(self.plan, len(self.split.folds))
        self.hardware = hardware.for_batches_of(self.plan.batch_size)

    def _proposal(self, listed: CaseList, size: str) -> tuple[PatchSpec, list[str]]:
        options = self.options
        given: dict[str, Any] = {"shape": tuple(options.shape)} if options.shape else {}
        if names := tuple(options.structures or ()):
            given["class_names"] = (background_name(names), *names)
        is_own = options.model is not None
        return proposals.proposed_patches(listed, self.reading, size, given, own_model=is_own)

    def _split(self, store: Store, spec: PatchSpec) -> None:
        self.has_large_arrays = any(must_stream(one, store) for one in store.summaries)
        options, self.writer = self.options, PredictionWriter(spec, None, False)
        self.cases = cases = sorted(store.cases, key=lambda case: case.id)
        self.writer.check_inputs(cases, self.folder.predictions)
        self.holds, name = proposals.classes_in(store, spec), classes_of(spec).name
        named = {case: set(map(name, numbers)) for case, numbers in self.holds.items()}
        self.split = split(cases, named, options.folds, options.patient, self.seed)
        if options.steps and options.steps < len(self.split.folds):
            raise DataError(f"--steps is the total over all folds, so {options.steps} is too few.")

    def _pieces(self, own_model: keras.Model | None) -> dict[str, str]:
        """Version 1 of the plan has only the first three."""
        options, network = self.options, ""
        outline: tuple[Any, ...] = ()
        if own_model is not None:
            kinds = [type(layer).__name__ for layer in own_model.layers]
            outline = self.from_logits, kinds, [tuple(one.shape) for one in own_model.weights]
            network = resume_check.network_digest(own_model, options.model)
        return {
            "split": digest([[case.id for case in held] for _, held in self.split.folds]),
            "recipe": digest(options.augment and resume_check.steps_text(self.recipe)),
            "model": digest(outline),
            "recipe or its code": resume_check.recipe_digest(self.recipe, options.augment),
            "model or its code": network,
        }

    def run(self) -> None:
        folder = self.folder
        has_results, has_model = folder.has_results(), folder.has_model()
        if has_results and has_model:
            self.log(f"This training is finished. {folder.way_out}")
            return
        states = [folder.state(number) for number in range(len(self.split.folds))]
        is_trained = all(state.finished for state in states)
        if has_model and not is_trained:
            raise DataError(
                f"{folder.path} lacks some results, and the states to write them from. To train "
                f"those folds anew, move {folder.model} away."
            )
        self.log("\n".join(self._choices()))
        folder.note(files={}, postprocessing=folder.written.postprocessing if is_trained else [])
        for number, state in enumerate(states):
            self._train_fold(number, state)
        models = [self._build() for _ in states]
        for model, state in zip(models, states, strict=True):
            set_variables(model.weights, state.arrays)
        held = [self._loader(TestLoader, cases) for _, cases in self.split.folds]
        trials = list(zip(held, models, strict=True))

        noted = [Postprocessing(**one) for one in folder.written.postprocessing]
        own, *each = chosen = noted or self._postprocessing(trials)
        self.log("\n".join(own.reasons))
        if not (noted and has_model):
            self._save(models, own)
            folder.note(postprocessing=list(map(asdict, chosen)))
        weights = digest([one.options for one in each], *(a for s in states for a in s.arrays))
        identity, scores = ModelIdentity(f"the training {folder.checksum} {weights}"), []
        keeping = {"skip_existing": True, "overwrite": True}
        with OutputFolder(folder.predictions, identity, self.writer, **keeping) as out:
            for n, (loader, model) in enumerate(trials):
                settings = Settings(**each[n].options, from_logits=self.from_logits, overlap=0.5)
                prediction = prediction_of(loader, [(loader, [model])], settings.checked(self.spec))
                scores.append(prediction.scored(out, 1.0).assign(fold=n))
        self._report(pd.concat(scores), states, [*self._choices(), *own.reasons])
        folder.note(files=folder.result_digests())

    def _choices(self) -> list[str]:
        own, folds = self.options.model, len(self.split.folds)
        length, network = self._length(0), name_of(own) if own else f"the {self.plan.size} U-Net"
        time = f"{length.steps:,} steps" if length.steps else f"{length.seconds / 60:.3g} minutes"
        return [
            self.files,
            f"Patches: {self.spec}",
            *(f"  {reason}" for reason in self.plan.reasons),
            f"Augmentation: {resume_check.steps_text(self.recipe)}",
            f"Network: {network}, on {self.hardware}.",
            f"Training: {time}{' a fold' * (folds > 1)}, in batches of {self.plan.batch_size}.",
            self.split.text,
        ]

    def _length(self, fold: int) -> FoldLength:
        options, folds = self.options, len(self.split.folds)
        if options.minutes:
            return FoldLength(None, 60 * options.minutes / folds)
        total = options.steps or folds * _STEPS[self.plan.size]
        return FoldLength(total // folds + (fold < total % folds), 0)

    def _train_fold(self, number: int, state: FoldState) -> None:
        count = len(self.split.folds)
        title = f"Fold {number + 1} of {count}" if count > 1 else "Training"
        if state.finished:
            self.log(f"{title} was finished before.")
            return
        if state.step:
            self.log(f"{title} goes on from step {state.step:,}.")
        cases, held = self.split.folds[number]
        length, seed = self._length(number), self.seed * count + number
        patches = min(_VALIDATION_PATCHES[self.plan.size], max(length.rough_steps // 10, 4))
        held = sorted(held, key=lambda case: -len(self.holds[case.id]))
        held = held[:: -(-len(held) // patches)]
        loader = partial(self._loader, foreground_fraction=_FOREGROUND)
        one_label, each = replace(self.spec, deep_supervision=0), patches // len(held)
        fold = Fold(
            title=title,
            seed=seed,
            build=self._build,
            from_logits=self.from_logits,
            peak_rate=_PEAK_RATE["large" if self.options.model else self.plan.size],
            train=loader(TrainLoader, cases, augment=self.recipe, seed=seed),
            validation=loader(ValidationLoader, held, one_label, samples_per_volume=each),
            present={number for case in held for number in self.holds[case.id]},
            batch_size=self.plan.batch_size,
            length=length,
            hardware=self.hardware,
        )
        with self.folder.saving(number) as save:
            fold.run(state, save)

    def _postprocessing(self, trials: Trials) -> list[Postprocessing]:
        """The model's, and then one for each fold's held-out cases, chosen without them."""
        folds = self.split.folds
        if self.has_large_arrays:
            reasons = ["Mirroring and post-processing: none, as there are large arrays."]
            return [Postprocessing(reasons=reasons)] * (1 + len(folds))
        if len(folds) > 1:
            subsets = [self.cases, *(cases for cases, _ in folds)]
            where = "all folds for the model, and on the other folds for each fold's scores"
        else:
            cases, held = folds[0]
            cases = cases[:: max(len(cases) // max(len(held), _TRIAL_CASES), 1)]
            trials, subsets = [(self._loader(TestLoader, cases), trials[0][1])], [cases, cases]
            where = f"{len(cases):,} of the training cases"
        if not self.split.held_out:
            return [Postprocessing(reasons=["Post-processing: none, as no case is held out."])] * 2
        ids = [[case.id for case in subset] for subset in subsets]
        axes = proposals.mirrored_axes(self.recipe, self.spec)
        chosen = choose_postprocessing(trials, ids, axes, self.from_logits)
        chosen[0].reasons.insert(0, f"Mirroring and post-processing are chosen on {where}.")
        return chosen

    def _save(self, models: list[keras.Model], postprocessing: Postprocessing) -> None:
        segmenter = Segmenter(
            models,
            self.spec,
            trained_on=self.all,
            from_logits=self.from_logits,
            missing_channels="zero" if self.reading.missing_channels else None,
            resample=self.reading.resample,
            **postprocessing.options,
        )
        model_folder.write(self.folder.model, segmenter._description, models, self.folder.adopt)

    def _report(self, scores: pd.DataFrame, states: list[FoldState], told: list[str]) -> None:
        path = self.folder.path
        rows = [{"fold": n, **row} for n, state in enumerate(states) for row in state.rows]
        curves = pd.DataFrame(rows).astype({"dice": float, "wait": float})
        write_csv(scores, path / "scores.csv")
        write_csv(summary(scores, self.spec), path / "summary.csv")
        write_csv(curves, path / "curves.csv", index=False)
        write_report(path / "report.html", self.all, told, curves, scores, self.folder.predictions)

    def _build(self) -> keras.Model:
        size: Any = self.plan.size
        function = self.options.model or partial(unet, size=size)
        with network_files.dtype_policy("mixed_float16" if self.hardware.gpus else "float32"):
            return function(self.spec, self.channels)

    def _loader(
        self, kind: Callable[..., T], cases: list[Case], spec: PatchSpec | None = None, **more: Any
    ) -> T:
        return self._quietly(kind, cases, spec or self.spec, labelled=self.options.labelled, **more)

    def _quietly(self, function: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Open some of the cases again. Opening all of them has given their warnings."""
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            return function(*arguments, **options, **self.reading._asdict())
