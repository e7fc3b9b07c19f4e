"""A whole training: from a list of cases to a model folder, scores and a report."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import keras
import pandas as pd

from segloader._core.checks import entries, one_of, real, whole
from segloader._core.files import StrPath, user_path
from segloader._core.files import real as real_path
from segloader._core.tables import unescaped, write_csv
from segloader.augment import Augmentation
from segloader.cache.store import Store
from segloader.cases.case import Case, CaseList
from segloader.cases.folders.patterns import Texts
from segloader.cases.reading import Cases, case_list
from segloader.cases.splits import split
from segloader.decoding.names import background_name
from segloader.decoding.options import AMONG_CHANNELS
from segloader.decoding.preprocess import Preprocess, name_of, steps_of
from segloader.errors import DataError, DataWarning
from segloader.images.scan import MAX_VOXELS, Reader
from segloader.inference import summary
from segloader.inference.predict.models import ModelIdentity
from segloader.inference.predict.outputs import OutputFolder
from segloader.inference.predict.pipeline import Settings
from segloader.inference.predict.writing import PredictionWriter, must_stream
from segloader.loaders.test import TestLoader, prediction_of
from segloader.loaders.train import TrainLoader, ValidationLoader
from segloader.spec.classes import classes_of, labelled_classes
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import Reading, classes_in, open_store
from segloader.training import unet
from segloader.workflow import model_folder, network_files, proposals, resume_check
from segloader.workflow.choices import recipe_sentence, spec_sentences
from segloader.workflow.fine_tuning import Builder, InitialModel
from segloader.workflow.fold import Fold, FoldLength, check_loss, checked_callbacks, set_variables
from segloader.workflow.hardware import Hardware
from segloader.workflow.postprocessing import Postprocessing, Trials, choose_postprocessing
from segloader.workflow.report import write_report
from segloader.workflow.resume_check import TrainingPlan, digest
from segloader.workflow.segmenter import Segmenter
from segloader.workflow.training_folder import FoldState, TrainingFolder

_STEPS = {"small": 5_000, "large": 50_000}  # of each fold, by default
_PEAK_RATE = {"small": 5e-3, "large": 1e-3}
_FINE_TUNING = 0.2  # of that rate, from the weights of another model
_LEAST = {"folds": 2, "steps": 1, "seed": 0, "batch_size": 1}
_VALIDATION_PATCHES = {"small": 48, "large": 192}
_FOREGROUND = 0.5
_TRIAL_CASES = 8  # training cases on which post-processing is tried, at least
_RESAMPLED = "The PET has a grid of its own, so all files are resampled onto the first image's."

T = TypeVar("T")


@dataclass(frozen=True)
class TrainingOptions:
    """The arguments of `train` that decide its result. None leaves one to the default."""

    folds: int | None
    steps: int | None
    minutes: float | None
    seed: int | None
    size: str | None
    batch_size: int | None
    shape: Sequence[int] | None
    spec: PatchSpec | None
    structures: Sequence[str] | None
    patient: str | None
    labelled: str | None
    model: Builder | None
    augment: Callable[[PatchSpec], Augmentation] | None
    init: Path | None
    loss: Any
    learning_rate: float | None

    def __post_init__(self) -> None:
        given = {name: value for name, value in vars(self).items() if value is not None}
        for name, value in given.items():
            if name in _LEAST:
                whole(name, value, _LEAST[name])
            elif name in ("minutes", "learning_rate"):
                real(name, value, positive=True)
            elif name in ("shape", "structures"):
                self.__dict__[name] = entries(name, value)
            elif name == "size":
                one_of(name, value, _STEPS)
        for one, other in (("steps", "minutes"), ("spec", "shape"), ("spec", "structures")):
            if one in given and other in given:
                raise ValueError(f"{one} decides that already, so leave out {other}=.")


@dataclass(frozen=True)
class TrainingResult:
    """A finished training, as `train` describes it."""

    segmenter: Segmenter
    scores: pd.DataFrame = field(repr=False)
    summary: pd.DataFrame = field(repr=False)
    held_out: bool
    folder: Path


def train(
    data: Cases,
    output: StrPath,
    *,
    folds: int | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    seed: int | None = None,
    patient: str | None = None,
    size: Literal["small", "large"] | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    init: StrPath | None = None,
    spec: PatchSpec | StrPath | None = None,
    shape: Sequence[int] | None = None,
    structures: Sequence[str] | None = None,
    model: Builder | None = None,
    augment: Callable[[PatchSpec], Augmentation] | None = None,
    loss: Any = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    log: Callable[[str], object] = lambda _: None,
    images: Texts = None,
    label: Texts = None,
    labelled: str | None = None,
    cache: bool | StrPath = True,
    reader: Reader | None = None,
    preprocess: Preprocess = None,
    resample: bool = False,
    max_voxels: int = MAX_VOXELS,
    missing_channels: Literal["zero"] | None = None,
) -> TrainingResult:
    """Train a model and write its folder, as `segloader train` does. The same call resumes it.

    Args:
        data: A folder, a CSV list, a dataset.json, a DataFrame or `Case` objects.
        output: The model's folder. Scores, report and state go to `<output>_training`.
        folds: Train so many models, and score every case. By default a fifth is held out.
        minutes, steps: One of them gives the length, over all folds.
        seed: Of the folds, the patches and the first weights.
        patient: The column that says whose scan a case is.
        size: Of the U-Net. By default it is large on a GPU.
        batch_size: Patches a step, over all GPUs.
        learning_rate: At its peak.
        init: A model's folder, whose spec, network and weights are the start.
        spec, shape: A spec, its file or a model's folder; or just the patch's size.
        structures: The names of the classes 1, 2 and so on.
        model: A function `(spec, channels)` that builds a Keras model.
        augment: A function `(spec)` that returns an `Augmentation`.
        loss: As for Keras's `compile`. Labels are one-hot, unless its name says sparse.
        callbacks: Keras's. Each fold is one `fit` of up to ten epochs, with `loss` and `val_dice`.
        log: Is given each choice as a sentence. The command passes `print`.
        images, label: As for `read_cases`.
        labelled, cache, reader, preprocess, resample, max_voxels, missing_channels: As for
            `TrainLoader`.

    Returns:
        The `segmenter`; the `scores` of each held-out case, with its `fold`; their `summary`;
        `held_out`, which is False if the model has seen those cases; and the report's `folder`.

    Raises:
        DataError: A case cannot be used, or the training in that folder began otherwise.

    Examples:
        >>> result = sl.train("train.csv", "model", steps=2, shape=(16, 16))
        >>> len(result.segmenter.predict("test.csv", "out"))
        2
    """
    output, init = user_path(output), None if init is None else user_path(init)
    if spec is not None and not isinstance(spec, PatchSpec):
        path = user_path(spec)
        spec = PatchSpec.load(path / model_folder.SPEC if path.is_dir() else path)
    given = locals()
    options = TrainingOptions(**{name: given[name] for name in TrainingOptions.__annotations__})
    callbacks = checked_callbacks(callbacks)
    listed = case_list(data, images=images, label=label, missing_channels=missing_channels)
    reading = Reading(cache, reader, preprocess, resample, max_voxels, missing_channels)
    if not resample and proposals.pet_has_own_grid(listed, reading):
        reading = reading._replace(resample=AMONG_CHANNELS)
    model_folder.check_replaceable(output)
    if init and real_path(init) == real_path(output):
        raise DataError(f"{init} would be lost. Choose another folder for the new model.")
    folder = TrainingFolder(output)
    with folder.claimed(), network_files.tracing_in_silence():
        study = _Study(listed, folder, options, reading, log)
        study.run(callbacks)
        with (folder.path / "scores.csv").open("rb") as file:
            scores = pd.read_csv(file, converters={"id": unescaped}).set_index("id")
        own = network_files.own_objects(study.own_model)
        saved = Segmenter.load(output, preprocess=preprocess, reader=reader, custom_objects=own)
    held_out = study.split.held_out
    return TrainingResult(saved, scores, summary(scores, study.spec), held_out, folder.path)


class _Study:
    """Building one makes every choice and check. `run` then does what is not yet done."""

    def __init__(
        self,
        listed: CaseList,
        folder: TrainingFolder,
        options: TrainingOptions,
        reading: Reading,
        log: Callable[[str], object],
    ) -> None:
        self.folder, self.options, self.reading, self.log = folder, options, reading, log
        self.seed, self.files, hardware = options.seed or 0, listed.files_text(), Hardware.found()
        functions = {"reader": reading.reader, "preprocess": steps_of(reading.preprocess)}
        moved = {"init": options.init and options.init.name}  # its content is one of the pieces
        flags = resume_check.as_flags(vars(options) | functions | moved)
        begun = folder.open()
        folder.has_model()  # which refuses another's
        if begun and (how := begun[0].other_option(flags)):
            raise DataError(
                f"the training in {folder.path} was started {how}. Give the same options to go "
                f"on with it. {folder.way_out}"
            )
        self.init = init = options.init and InitialModel(options.init, options.model)
        if init and init.size and options.size not in (None, init.size):
            raise DataError(f"{init.folder} is the {init.size} U-Net, so leave out size=.")
        if init and not init.size:
            self.options = options = replace(options, model=init.build)
        if begun is None:
            size = (init and init.size) or options.size or ("large" if hardware.gpus else "small")
            spec, reasons = (options.spec, []) if options.spec else self._proposal(listed, size)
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
            ids = {case.id for case in known}
            sided = proposals.sided_axes(spec, store, ids)
            scarce = not init and proposals.is_scarce(spec, store, ids)
            self.recipe = proposals.proposed_recipe(spec, size, sided, scarce)
        self.all = TrainLoader(
            listed, spec, augment=self.recipe, labelled=options.labelled, **reading._asdict()
        )
        self.channels = self.all.image_shape[-1]
        self.start = init and init.weights_for(spec, self.channels)
        self.own_model, self.from_logits = None, False
        if options.model:
            tried = proposals.tried_model(options.model, spec, self.channels)
            self.own_model, self.from_logits = tried
        rate = _PEAK_RATE["large" if options.model else size] * (_FINE_TUNING if init else 1)
        self.rate = options.learning_rate or rate

        batch_size = options.batch_size or proposals.batch_size_for(spec, size, len(hardware.gpus))
        digests = resume_check.case_digests(store, spec, options.labelled)
        self.plan = TrainingPlan(flags, digests, self._pieces(), size, batch_size, reasons)
        if options.loss:
            has = labelled_classes(spec, self.cases, options.labelled)
            is_partial, labels = has is not None, proposals.labels_for(options.loss, spec)
            check_loss(options.loss, labels, from_logits=self.from_logits, is_partial=is_partial)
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
        if self.init:
            return self.init.spec_for(listed, self.reading, given)
        is_own = options.model is not None
        return proposals.proposed_patches(listed, self.reading, size, given, own_model=is_own)

    def _split(self, store: Store, spec: PatchSpec) -> None:
        self.has_large_arrays = any(must_stream(one, store) for one in store.summaries)
        options = self.options
        self.writer = PredictionWriter(spec, None, False, self.reading.max_voxels)
        self.cases = cases = sorted(store.cases, key=lambda case: case.id)
        self.writer.check_inputs(cases, self.folder.predictions)
        self.holds, name = classes_in(store, spec), classes_of(spec).name
        named = {case: set(map(name, numbers)) for case, numbers in self.holds.items()}
        self.split = split(cases, named, options.folds, options.patient, self.seed)
        if options.steps and options.steps < len(self.split.folds):
            raise DataError(f"{options.steps} steps are too few, as the total over all folds.")
        self.scans, self.starts = resume_check.scan_digests(store), [0] * len(self.split.folds)
        if self.init:
            self.split, self.starts = self.init.starts(self.split, store, options.patient)

    def _pieces(self) -> dict[str, str]:
        """Version 1 of the plan has only the split, recipe and model."""
        options, own_model, network = self.options, self.own_model, ""
        outline: tuple[Any, ...] = ()
        if own_model is not None:
            outline = self.from_logits, *resume_check.outline(own_model)
            network = resume_check.network_digest(own_model, options.model)
        loss = options.loss and proposals.tried_loss(options.loss, self.spec, self.from_logits)
        return {
            **({"model that it starts from": self.init.digest} if self.init else {}),
            **({"loss": loss} if loss else {}),
            "split": digest([[case.id for case in held] for _, held in self.split.folds]),
            "recipe": digest(options.augment and resume_check.steps_text(self.recipe)),
            "model": digest(outline),
            "recipe or its code": resume_check.recipe_digest(self.recipe, options.augment),
            "model or its code": network,
        }

    def run(self, callbacks: Sequence[keras.callbacks.Callback]) -> None:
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
        kept = folder.written.postprocessing if is_trained else []
        folder.note(files={}, postprocessing=kept, trained_on=self._trained_on())
        for number, state in enumerate(states):
            self._train_fold(number, state, callbacks)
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

    def _trained_on(self) -> list[list[str]]:
        before = self.init.trained_on if self.init else []
        return [
            sorted(set().union(*before[start : start + 1], *(self.scans[one.id] for one in cases)))
            for (cases, _), start in zip(self.split.folds, self.starts, strict=True)
        ]

    def _choices(self) -> list[str]:
        own, folds = self.options.model, len(self.split.folds)
        length, network = self._length(0), name_of(own) if own else f"the {self.plan.size} U-Net"
        loss = self.options.loss
        loss = name_of(keras.losses.get(loss)) if loss else "Dice plus cross-entropy"
        time = f"{length.steps:,} steps" if length.steps else f"{length.seconds / 60:.3g} minutes"
        return [
            self.files,
            *[_RESAMPLED] * (self.reading.resample == AMONG_CHANNELS),
            *spec_sentences(self.spec),
            *(f"  {reason}" for reason in self.plan.reasons),
            recipe_sentence(self.recipe),
            f"Network: {network}, on {self.hardware}.",
            *([self.init.text] if self.init else []),
            f"Training: {time}{' a fold' * (folds > 1)}, in batches of {self.plan.batch_size}, "
            f"on {loss}, at a learning rate of up to {self.rate:.3g}.",
            self.split.text,
        ]

    def _length(self, fold: int) -> FoldLength:
        options, folds = self.options, len(self.split.folds)
        if options.minutes:
            return FoldLength(None, 60 * options.minutes / folds)
        total = options.steps or folds * _STEPS[self.plan.size]
        return FoldLength(total // folds + (fold < total % folds), 0)

    def _train_fold(self, number: int, state: FoldState, callbacks: Sequence[Any]) -> None:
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
        loss = self.options.loss
        spec = proposals.labels_for(loss, self.spec) if loss else self.spec
        fold = Fold(
            title=title,
            seed=seed,
            build=partial(self._build, self.starts[number]),
            from_logits=self.from_logits,
            peak_rate=self.rate,
            train=loader(TrainLoader, cases, spec, augment=self.recipe, seed=seed),
            validation=loader(ValidationLoader, held, one_label, samples_per_volume=each),
            present={number for case in held for number in self.holds[case.id]},
            batch_size=self.plan.batch_size,
            length=length,
            hardware=self.hardware,
            loss=loss,
            callbacks=callbacks,
            first_epoch=sum(self._length(n).validations for n in range(number)),
        )
        with self.folder.saving(number) as save:
            fold.run(state, save)

    def _postprocessing(self, trials: Trials) -> list[Postprocessing]:
        """The model's, and then one for each fold's held-out cases, chosen without them."""
        folds = self.split.folds
        if self.has_large_arrays or not self.split.held_out:
            cause = "there are large arrays" if self.has_large_arrays else "no case is held out"
            reasons = [f"Mirroring and post-processing: none, as {cause}."]
            return [Postprocessing(reasons=reasons)] * (1 + len(folds))
        if len(folds) > 1:
            subsets = [self.cases, *(cases for cases, _ in folds)]
            where = "all folds for the model, and on the other folds for each fold's scores"
        else:
            cases, held = folds[0]
            cases = cases[:: max(len(cases) // max(len(held), _TRIAL_CASES), 1)]
            trials, subsets = [(self._loader(TestLoader, cases), trials[0][1])], [cases, cases]
            where = f"{len(cases):,} of the training cases"
        tried = {case.id for loader, _ in trials for case in loader.cases}
        ids = [[case.id for case in subset if case.id in tried] for subset in subsets]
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
            resample=bool(self.reading.resample),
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

    def _build(self, start: int = 0) -> keras.Model:
        """A new network, with the weights of that one of `init`."""
        size: Any = self.plan.size
        function = self.options.model or partial(unet, size=size)
        with network_files.dtype_policy("mixed_float16" if self.hardware.gpus else "float32"):
            model = function(self.spec, self.channels)
        if self.start:
            self.start(model, start)
        return model

    def _loader(
        self, kind: Callable[..., T], cases: list[Case], spec: PatchSpec | None = None, **more: Any
    ) -> T:
        return self._quietly(kind, cases, spec or self.spec, labelled=self.options.labelled, **more)

    def _quietly(self, function: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Open some of the cases again. Opening all of them has given their warnings."""
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            return function(*arguments, **options, **self.reading._asdict())
