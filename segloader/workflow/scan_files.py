"""Predicting files one scan at a time, so that a bad one stops no other and memory stays flat."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from tqdm import tqdm

from segloader._core.checks import Finding, one_of, refusal, warn, warn_of_cases
from segloader._core.files import StrPath, user_path
from segloader._core.tables import write_csv
from segloader.cases.case import (
    Case,
    CaseList,
    as_read,
    details_of,
    is_an_input,
    label_files,
    series_of,
    with_details,
)
from segloader.cases.folders.contents import is_side_file
from segloader.cases.folders.scans import Expected, Scans, read_scans
from segloader.cases.reading import case_list
from segloader.errors import DataError
from segloader.inference.predict import writing
from segloader.inference.predict.models import class_values, value_table
from segloader.inference.scores.metrics import score_table
from segloader.loaders.batch_maker import checked_shard
from segloader.workflow.channel_order import arranged
from segloader.workflow.model_folder import is_model_folder
from segloader.workflow.predicting import Runner, collected_doubts, text_of, tracing_in_silence

Row = dict[str, float]


class SkippedScans(DataError):
    """Some scans were skipped. `scores` is the table of the others."""

    scores: pd.DataFrame


def scores_file(out: Path, shard: tuple[int, int]) -> Path:
    return out / ("scores.csv" if shard[1] == 1 else f"scores_{shard[0]}_of_{shard[1]}.csv")


def has_scores(table: pd.DataFrame) -> bool:
    """Whether any case had a label."""
    return any(name.startswith("label_volume") for name in table.columns)


@dataclass(frozen=True)
class Job:
    """One call of `Segmenter.predict` on files."""

    runner: Runner
    out: StrPath
    format: str | None
    probabilities: bool
    skip_existing: bool
    progress: bool

    def run(
        self,
        scans: Any,
        images: str | Sequence[str] | None,
        label: str | None,
        shard: tuple[int, int],
    ) -> pd.DataFrame:
        rank, count = shard = checked_shard(shard)
        if self.format is not None:
            one_of("format", self.format, tuple(writing.ENDINGS))
        listed, paths = self._listed(scans, images, label)
        table_file = scores_file(user_path(self.out), shard)
        self._check_destinations(listed, paths, table_file)
        skipped = [] if rank else list(listed.bad_rows)  # the first shard speaks for the list
        total = len(skipped) + len(listed.cases[rank::count])
        cases = self._arranged(listed, shard, skipped)
        rows, doubts = self._predicted(cases, skipped)
        table = score_table(rows)
        if has_scores(table):
            write_csv(table, table_file)
        if doubts:
            warn_of_cases(doubts, total, listed.name, listed.folder)
        if skipped:
            verdict = "could not be predicted"
            error = SkippedScans(
                *refusal(skipped, total, listed.name, listed.folder, verdict=verdict).args
            )
            error.findings, error.scores = tuple(skipped), table
            raise error
        return table

    def _listed(
        self, scans: Any, images: str | Sequence[str] | None, label: str | None
    ) -> tuple[CaseList, list[Path]]:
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
        lists = [path for path in paths if is_side_file(path) or (path / "dataset.json").is_file()]
        if len(paths) == 1 and not os.path.exists(paths[0]):
            raise DataError(f"{paths[0]} does not exist. Check the path.")
        if lists and len(paths) > 1:
            raise DataError(f"{lists[0]} is no scan. Pass either one list, or scans alone.")
        listed: CaseList
        if paths and not lists:
            if label:
                raise DataError(f"{label!r} names a column, which only a list has. Leave it out.")
            model, chosen = self.runner.description, [images] if isinstance(images, str) else images
            expected = Expected(
                model.channels,
                model.channel_names or (),
                chosen or (),
                self.runner.reader is not None,
                self.runner.holds,
            )
            listed = read_scans(paths, expected)
        else:
            source = lists[0] if lists else scans
            listed = case_list(source, images=images, label=label, missing_channels="zero")
        if not listed.cases and not listed.bad_rows:
            raise DataError("there are no scans. Pass at least one.")
        return listed, paths

    def _check_destinations(self, listed: CaseList, paths: list[Path], table_file: Path) -> None:
        """Against the whole list, as the loader of each scan sees only that one."""
        out = user_path(self.out)
        real = Path(os.path.realpath(out))
        if model := next(filter(is_model_folder, (real, *real.parents)), None):
            raise DataError(
                f"{out} would put patients' data in the model's folder, {model}. Choose an output "
                "folder outside it."
            )
        for path in paths if isinstance(listed, Scans) else ():
            if path.is_dir() and real.is_relative_to(os.path.realpath(path)):
                raise DataError(
                    f"Predictions in {out} would be taken for scans or labels whenever {path} is "
                    "read again. Choose an output folder outside it."
                )
        cases = listed.cases
        if cases and isinstance(listed, Scans):  # under an id that is taken, so it adds no output
            cases = [*cases, replace(cases[0], images=(*cases[0].images, *listed.others))]
        dtype = value_table(class_values(self.runner.description.spec)).dtype.name
        for by_reader in {False, self.runner.reader is not None}:
            files = [
                writing.label_path(as_read(case, by_reader=by_reader), out, self.format, dtype)
                for case in cases
            ]
            writing.check_destinations(cases, files, out, self.probabilities)
        if any(map(label_files, cases)) and is_an_input(table_file, cases, paths):
            raise DataError(
                f"The scores would overwrite {table_file}. Choose another output folder."
            )
        writing.make_folder(out)

    def _arranged(
        self, listed: CaseList, shard: tuple[int, int], skipped: list[Finding]
    ) -> list[Case]:
        """This shard's cases. What is doubtful about them all is said before any is predicted."""
        cases, doubts, repeats = [], list(listed.doubts), listed.duplicates()
        for index in range(shard[0], len(listed.cases), shard[1]):
            case = listed.cases[index]
            holds = partial(self.runner.holds, series=series_of(case))
            try:
                if index in repeats:
                    raise DataError(repeats[index])
                case, more = arranged(case, self.runner.description, holds)
            except DataError as error:
                skipped.append((case.id, str(error)))
            else:
                cases.append(case)
                doubts += more
        for doubt in dict.fromkeys(doubts):
            warn(doubt)
        return cases

    def _predicted(
        self, cases: list[Case], skipped: list[Finding]
    ) -> tuple[dict[str, Row], list[Finding]]:
        rows, found, is_lone = {}, [], len(cases) == 1  # whose bar counts its windows
        bar = tqdm(cases, "Predicting", unit="scan", delay=1, disable=is_lone or not self.progress)
        with bar, tracing_in_silence():
            for case in bar:
                try:
                    rows[case.id], doubts = self._with_any_label(case, self.progress and is_lone)
                except DataError as error:
                    skipped.append((case.id, text_of(error)))
                    bar.set_postfix(skipped=len(skipped), refresh=False)
                else:
                    found += [(case.id, "\n".join(dict.fromkeys(doubts)))] * bool(doubts)
        return rows, found

    def _with_any_label(self, case: Case, progress: bool) -> tuple[Row, list[str]]:
        """A fault that goes away without the label was the label's."""
        try:
            return self._one(case, progress)
        except DataError as error:
            if not label_files(case):
                raise
            fault = text_of(error)
        bare = with_details(replace(case, label=None), replace(details_of(case), masks=()))
        row, doubts = self._one(bare, progress)
        return row, [f"is predicted, but not scored: {fault}", *doubts]

    def _one(self, case: Case, progress: bool) -> tuple[Row, list[str]]:
        runner, settings = self.runner, self.runner.description.settings
        try:
            with collected_doubts() as doubts:
                table = runner.loader(case).predict(
                    runner.models,
                    self.out,
                    batch_size=runner.batch_size,
                    mirror=settings.mirror,
                    largest_component=settings.largest_component,
                    min_volume=settings.min_volume,
                    from_logits=settings.from_logits,
                    probabilities=self.probabilities,
                    skip_existing=self.skip_existing,
                    format=self.format,
                    progress=progress,
                )
        except MemoryError:
            raise DataError(f"{case.images[0]} needs more memory than is free. Crop it.") from None
        except ValueError as error:
            cause = str(error).removeprefix(f"{case.id}: ")
            if isinstance(error, DataError) or cause == str(error):
                raise
            raise DataError(f"{case.images[0]} gets no usable scores. {cause}") from None
        return table.iloc[0].to_dict(), doubts
