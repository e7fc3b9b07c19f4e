"""One call of `Segmenter.predict`: a scan at a time, so a bad one stops no other."""

import math
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import SimpleITK as sitk
from tqdm import tqdm

from segloader._core.checks import Finding, counted, refusal, some, warn, warn_of_cases
from segloader._core.files import exists, real, user_path
from segloader.cases.case import (
    Case,
    CaseList,
    as_read,
    details_of,
    is_an_input,
    label_files,
    squashed,
    with_details,
)
from segloader.cases.folders.contents import is_side_file
from segloader.cases.folders.patterns import Texts, has_patterns
from segloader.cases.folders.scans import Expected, Scans, read_scans
from segloader.cases.reading import case_list
from segloader.decoding.preprocess import Step
from segloader.errors import DataError
from segloader.images.large import hdf5_file, open_pyramid
from segloader.images.reading import read_scan
from segloader.images.scan import Reader
from segloader.inference.predict.models import ModelIdentity, Predictor, ScoreError
from segloader.inference.predict.outputs import OutputFolder
from segloader.inference.predict.pipeline import Prediction
from segloader.inference.prediction_files import TABLE, FolderRefused
from segloader.inference.scores.large import is_large
from segloader.inference.scores.metrics import score_table
from segloader.inference.scores.reading import image_source
from segloader.loaders.base import reader_of
from segloader.loaders.test import TestLoader, prediction_of
from segloader.spec.classes import file_values
from segloader.workflow.model_folder import Description, is_model_folder
from segloader.workflow.network_files import tracing_in_silence
from segloader.workflow.new_scans.channel_files import arranged, miscount, takes

Rows = dict[Any, dict[Any, Any]]  # scores, by the case's id


class SkippedScans(DataError):
    """Some scans were skipped. `scores` is the table of the others."""

    scores: pd.DataFrame


@dataclass(frozen=True)
class ScanPredictor:
    """A `Segmenter` with the options of one call of `predict`."""

    models: Sequence[Any]
    model: Description
    preprocess: Sequence[Step]
    reader: Reader | None
    max_voxels: int
    batch_size: int
    allow_unusual: bool
    progress: bool

    @tracing_in_silence()
    def image(self, scans: Any) -> sitk.Image:
        """The label files' values on a SimpleITK image's grid, as its file would get them."""
        image, found = _composed(scans, self.model), []
        count = image.GetNumberOfComponentsPerPixel() * math.prod(image.GetSize()[3:])
        if count != self.model.channels and not self.preprocess:
            raise DataError(
                f"The image has {counted(count, 'channel')}, but the model takes "
                f"{takes(self.model)}. Pass a list with one image for each, of a single scan."
            )
        with tempfile.TemporaryDirectory() as folder:  # a case needs a file, though none is read
            (path := Path(folder, "image")).write_text("in memory")
            try:
                own = replace(self, reader=lambda _: image)
                prediction = own._prediction(Case("image", path), "The image")
            except DataError as error:
                raise DataError(_cause(error).replace(str(path), "The image")) from None
            prediction.run([0], lambda _, classes, __: found.append(classes))
        summary = prediction.store.summaries[0]
        return summary.file_grid.to_image(file_values(found[0], self.model.spec), summary.file_ndim)

    def identity(self) -> ModelIdentity:
        """The same as `TestLoader.predict` finds for these models and settings."""
        spec, deciding = self.model.spec, self.model.settings.deciding(self.preprocess, self.reader)
        channels = self.model.channels * (2 * spec.context + 1)
        return ModelIdentity.of([Predictor(self.models, spec)], [channels], deciding)

    def listed(self, scans: Any, images: Texts, label: Texts) -> tuple[CaseList, list[Path]]:
        """The cases, with any channel allowed to be absent, and the paths that were given."""
        if isinstance(scans, str | os.PathLike):
            scans = [scans]
        elif isinstance(scans, Iterable) and not hasattr(scans, "shape"):
            scans = list(scans)
        elif not isinstance(scans, Case | pd.DataFrame):
            raise TypeError(
                f"scans must be paths, a list of cases or a SimpleITK image, not {type(scans)}. "
                "For an array, make an image with its spacing."
            )
        are_paths = isinstance(scans, list) and all(isinstance(s, str | os.PathLike) for s in scans)
        paths = list(map(user_path, scans)) if are_paths else []
        lists = [path for path in paths if is_side_file(path) or _is_data_set(path)]
        if len(paths) == 1 and not exists(hdf5_file(paths[0]) or paths[0]):
            raise DataError(f"{paths[0]} does not exist. Check the path.")
        if lists and len(paths) > 1:
            raise DataError(f"{lists[0]} is no scan. Pass either one list, or scans alone.")
        listed: CaseList
        if has_patterns(images, label):
            given: Any = {"images": images, "label": label, "missing_channels": "zero"}
            listed = case_list(paths[0] if len(paths) == 1 else scans, **given, unlabelled=True)
        elif paths and not lists:
            if label:
                raise DataError("A label is a list's column, or a pattern with {id}. Leave it out.")
            chosen = [images] if isinstance(images, str) else list(images or ())
            names, any_format = self.model.channel_names or (), self.reader is not None
            holds = lambda path: self._holds(Case("", path))  # noqa: E731
            expected = Expected(self.model.channels, names, chosen, any_format, holds)
            listed = read_scans(paths, expected)
        else:
            source = lists[0] if lists else scans
            listed = case_list(source, images=images, label=label, missing_channels="zero")
        if not listed.cases and not listed.bad_rows:
            raise DataError("there are no scans. Pass at least one.")
        return listed, paths

    @tracing_in_silence()
    def files(
        self, listed: CaseList, paths: list[Path], to: OutputFolder, shard: tuple[int, int]
    ) -> pd.DataFrame:
        """Predict, write and score a shard of what `listed` gave."""
        self._check_inputs(listed, paths, to)
        skipped = [] if shard[0] else list(listed.bad_rows)  # the first shard speaks for the list
        shared = to.writer.shared(listed.cases, shard[1])
        own = sorted({*range(shard[0], len(listed.cases), shard[1]), *shared})
        shards, total = {listed.cases[n].id: shard for n in shared}, len(skipped) + len(own)
        cases = self._arranged(listed, paths, own, skipped)
        to.check(cases, has_reader=self.reader is not None)
        rows, unscored = Rows(), list[Finding]()
        counts_windows = len(cases) == 1 or any(map(to.writer.streams, cases))
        each = replace(self, progress=self.progress and counts_windows)
        is_quiet = each.progress or not self.progress
        with to, tqdm(cases, "Predicting", unit="scan", delay=1, disable=is_quiet) as bar:
            for case in bar:
                try:
                    rows |= each._any_row(case, to, shards.get(case.id, (0, 1)), unscored)
                except FolderRefused:
                    raise
                except DataError as error:
                    skipped.append((case.id, _cause(error)))
                    bar.set_postfix(skipped=len(skipped), refresh=False)
        if unscored:
            warn_of_cases(unscored, total, listed.name, listed.folder)
        if skipped:
            verdict = "could not be predicted"
            told = refusal(skipped, total, listed.name, listed.folder, verdict=verdict)
            failure = SkippedScans(*told.args)
            failure.findings, failure.scores = told.findings, score_table(rows)
            raise failure
        return score_table(rows)

    def _check_inputs(self, listed: CaseList, paths: list[Path], to: OutputFolder) -> None:
        """Against the whole list, as the loader of each scan sees only that one."""
        out, cases = to.path, listed.cases
        above = real(out), *real(out).parents
        if model := next(filter(is_model_folder, above), None):
            raise DataError(
                f"{out} would put patients' data in the model's folder, {model}. Choose an output "
                "folder outside it."
            )
        for path in paths:
            if real(path) in above and path.is_dir() and not _is_data_set(path):
                raise DataError(
                    f"Predictions in {out} would be taken for scans or labels whenever {path} is "
                    "read again. Choose an output folder outside it."
                )
        if cases and isinstance(listed, Scans):  # under an id that is taken, so it adds no output
            cases = [*cases, replace(cases[0], images=(*cases[0].images, *listed.others))]
        for by_reader in {False, self.reader is not None}:
            to.writer.check_inputs([as_read(case, by_reader=by_reader) for case in cases], out)
        if is_an_input(out / TABLE, cases, paths):
            raise DataError(f"The scores would overwrite {out / TABLE}. Choose another folder.")

    def _arranged(
        self, listed: CaseList, paths: list[Path], own: list[int], skipped: list[Finding]
    ) -> list[Case]:
        """This shard's cases. What is unusual about them all is said before any is predicted."""
        cases, warnings, repeats = [], list(listed.warnings), listed.duplicates()
        typed = {path.absolute() for path in paths}
        for index in own:
            case = listed.cases[index]
            try:
                if index in repeats:
                    raise DataError(repeats[index])
                case, left = arranged(case, self.model, self._holds, typed >= {*case.images})
            except DataError as error:
                skipped.append((case.id, str(error)))
                continue
            cases.append(case)
            if left:
                warnings.append(
                    f"The model takes {takes(self.model)}, and leaves out {some(left)}."
                )
        for warning in dict.fromkeys(warnings):
            warn(warning)
        return cases

    def _any_row(
        self, case: Case, to: OutputFolder, shard: tuple[int, int], unscored: list[Finding]
    ) -> Rows:
        """A fault that goes away without the label was the label's."""
        try:
            return self._row(case, to, shard)
        except DataError as error:
            if not label_files(case) or isinstance(error, FolderRefused):
                raise
            fault = _cause(error)
        bare = with_details(replace(case, label=None), replace(details_of(case), masks=()))
        row = self._row(bare, to, shard)
        unscored.append((case.id, f"is predicted, but not scored: {fault}"))
        return row

    def _row(self, case: Case, to: OutputFolder, shard: tuple[int, int]) -> Rows:
        """The case's row; none while other shards have yet to write their blocks."""
        try:
            return self._prediction(case).scored(to, 1.0, shard).to_dict("index")
        except MemoryError:
            raise DataError(f"{case.images[0]} needs more memory than is free. Crop it.") from None
        except ScoreError as error:
            cause = str(error).removeprefix(f"{case.id}: ")
            raise DataError(f"{case.images[0]} gets no usable scores. {cause}") from None

    def _prediction(self, case: Case, title: str = "") -> Prediction:
        """Of one scan, which is read without the cache and compared with the training data."""
        model, settings = self.model, self.model.settings
        scan = title or " + ".join(map(str, case.images))
        try:
            loader = TestLoader(
                [case],
                model.spec,
                overlap=settings.overlap,
                cache=False,
                reader=self.reader,
                preprocess=self.preprocess or None,
                resample=settings.resample,
                max_voxels=self.max_voxels,
                missing_channels=settings.missing_channels,
            )
        except DataError:  # a loader's advice on the number of channels is to change the spec
            count = model.channels
            with suppress(DataError):
                count = count if self.preprocess else self._holds(case)
            if count != model.channels:
                raise miscount(scan, count, model, len(case.images)) from None
            raise
        store = reader_of(loader).store
        if (count := store.summaries[0].channels) != model.channels:
            raise miscount(scan, count, model, len(case.images))
        if model.seen is not None:
            model.seen.check(store, model.spec, scan, self.allow_unusual)
        groups = [(loader, self.models)]
        return prediction_of(loader, groups, settings, self.batch_size, self.progress)

    def _holds(self, case: Case) -> int:
        """The number of channels in a case's files, with one for each absent file."""
        held = len(details_of(case).absent)
        for source in (image_source(case, n, self.max_voxels) for n in range(len(case.images))):
            pyramid = open_pyramid(source) if is_large(source.path, self.max_voxels) else None
            held += len((pyramid.header if pyramid else read_scan(source, self.reader)).voxels)
        return held


def _is_data_set(path: Path) -> bool:
    return path.is_dir() and (path / "dataset.json").is_file()


def is_in_memory(scans: Any) -> bool:
    """Whether these are a SimpleITK image, or one for each channel."""
    if isinstance(scans, Mapping):
        scans = list(scans.values())
    images = scans if isinstance(scans, list | tuple) else [scans]
    return bool(images) and all(isinstance(image, sitk.Image) for image in images)


def _composed(scans: Any, model: Description) -> sitk.Image:
    if isinstance(scans, sitk.Image):
        return scans
    if isinstance(scans, Mapping):
        given = {squashed(str(name)): image for name, image in scans.items()}
        if not model.channel_names or not given.keys() >= set(map(squashed, model.channel_names)):
            raise DataError(
                f"The images are called {', '.join(map(str, scans))}, but the model takes "
                f"{takes(model)}. Use its names, or pass a list in its order."
            )
        scans = [given[squashed(name)] for name in model.channel_names]
    if len(scans) == 1:
        return scans[0]
    if len({image.GetPixelID() for image in scans}) > 1:
        scans = [sitk.Cast(image, sitk.sitkFloat32) for image in scans]
    try:
        return sitk.Compose(list(scans))
    except RuntimeError:
        raise DataError(
            "The images are not each one channel on the same grid. Put them on the first one's "
            "with sitk.Resample(image, first)."
        ) from None


def _cause(error: DataError) -> str:
    """An error about a list of one case, without the heading that counts the cases."""
    return "\n".join(text for _, text in error.findings) or str(error)
