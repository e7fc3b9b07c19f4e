"""Predict a list of cases, with reading, the model, stitching and writing side by side."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from tqdm import tqdm

from segloader._core.probe import PREDICT, span
from segloader.cache.store import Store
from segloader.errors import DataError
from segloader.images.scan import Scan
from segloader.inference import prediction_files
from segloader.inference._threads import Background, read_ahead
from segloader.inference.assembly import Assembly, Layout
from segloader.inference.components import cleaned
from segloader.inference.ensemble import Averaged, Member, averaged
from segloader.inference.metrics import score_table
from segloader.inference.prediction_writer import PredictionWriter
from segloader.inference.scoring import Scorer
from segloader.inference.stitching import ScoreError
from segloader.spec.patch_spec import PatchSpec

Scores = dict[str, float]


@dataclass(frozen=True)
class Prediction:
    """One call of `TestLoader.predict`. Cases go by their number in the store.

    `layouts` are those of the store's spec, and `labelled` says which classes each case has, if
    some lack any.
    """

    store: Store
    spec: PatchSpec
    layouts: Sequence[Layout]
    members: Sequence[Member]
    batch_size: int
    labelled: np.ndarray | None
    scorer: Scorer
    folder: Path | None
    writer: PredictionWriter
    largest: Collection[int]
    min_volume: Mapping[int, float]
    probabilities: bool

    def run(
        self, skip_existing: bool, progress: bool, shard: tuple[int, int] = (0, 1)
    ) -> pd.DataFrame:
        """The whole list's files are checked, as other shards write to the same folder."""
        cases = self.store.cases
        own = range(shard[0], len(cases), shard[1])
        if self.folder is not None:
            paths = [self.writer.path(case, self.folder) for case in cases]
            prediction_files.check_destinations(cases, paths, self.folder, self.probabilities)
            self.writer.check_scans()
            prediction_files.make_folder(self.folder)
        rows: dict[int, Scores] = {}
        if skip_existing:
            for case in tqdm(own, "Scoring", delay=1, leave=False, disable=not progress):
                if (scores := self._existing(case)) is not None:
                    rows[case] = scores
        self._predict([case for case in own if case not in rows], rows, progress)
        if self.labelled is not None:
            rows = {n: self.scorer.only(scores, self.labelled[n]) for n, scores in rows.items()}
        return score_table({cases[number].id: rows[number] for number in own})

    def _predict(self, cases: list[int], rows: dict[int, Scores], progress: bool) -> None:
        if len(self.members) > 1:
            self._predict_ensemble(cases, rows, progress)
            return
        layouts, read, predictor, decoder, _ = self.members[0]
        counts = {case: len(layouts[case].windows) for case in cases}
        steps = [
            (case, step) for case in cases for step in range(-(-counts[case] // self.batch_size))
        ]
        allocate = None
        if self.probabilities and self.folder is not None:
            allocate = partial(prediction_files.array_on_disk, self.folder)

        def windows(case: int, step: int) -> np.ndarray:
            with span(PREDICT, "windows"):
                return read(case, step)

        def stitch(case: int, assembly: Assembly, scores: np.ndarray) -> None:
            with self._naming(case), span(PREDICT, "stitching"):
                assembly.add(scores)
            if not assembly.missing:
                writer.start(lambda: rows.update({case: self._finish(case, assembly)}))

        total = sum(counts.values())
        with (
            tqdm(
                desc="Predicting", total=total, unit="window", delay=1, disable=not progress
            ) as bar,
            closing(Background("write")) as writer,
            closing(Background("stitch")) as stitcher,
            closing(read_ahead(partial(windows, *step) for step in steps)) as batches,
        ):
            for (case, step), images in zip(steps, batches, strict=True):
                if step == 0:
                    assembly = Assembly(layouts[case], decoder, allocate)
                    bar.set_postfix_str(self.store.cases[case].id, refresh=False)
                with self._naming(case), span(PREDICT, "model"):
                    scores = predictor(images)
                stitcher.start(stitch, case, assembly, scores)
                if not predictor.owns_scores:
                    stitcher.wait()
                del scores
                bar.update(len(images))
            stitcher.wait()
            writer.wait()

    def _predict_ensemble(self, cases: list[int], rows: dict[int, Scores], progress: bool) -> None:
        allocate = partial(prediction_files.array_on_disk, self.folder) if self.folder else None
        for case in tqdm(cases, "Predicting", unit="case", delay=1, disable=not progress):
            with self._naming(case), span(PREDICT, "stitching"):
                result = averaged(self.members, case, allocate)
            rows[case] = self._finish(
                case, result if self.probabilities else result._replace(probabilities=None)
            )

    @contextmanager
    def _naming(self, case: int) -> Iterator[None]:
        name = self.store.cases[case].id
        try:
            yield
        except ScoreError as error:
            raise ValueError(f"{name}: {error}") from None
        except Exception as error:
            error.add_note(f"while predicting the case {name}")
            raise

    def _finish(self, number: int, assembly: Assembly | Averaged) -> Scores:
        case, summary = self.store.cases[number], self.store.summaries[number]
        classes, grid = assembly.classes, summary.file_grid
        if self.largest or self.min_volume:
            with span(PREDICT, "removing parts"):
                classes = cleaned(
                    classes,
                    self.spec,
                    voxel_ml=math.prod(grid.spacing) / 1000,
                    largest=self.largest,
                    min_volume=self.min_volume,
                )
        if self.folder is not None:  # the label file comes last, as it marks the case as finished
            with span(PREDICT, "writing"):
                if assembly.probabilities is not None:
                    prediction_files.write_probabilities(
                        assembly.probabilities, case, grid, summary.file_ndim, self.folder
                    )
                self.writer.write(classes, number, self.folder)
        with span(PREDICT, "scoring"):
            return self.scorer.score(Scan(classes[None], grid), self._truth(number))

    def _truth(self, number: int) -> Scan | None:
        return self.scorer.truth(self.store, number, self.layouts[number].anchor)

    def _existing(self, number: int) -> Scores | None:
        """The scores of a case's earlier prediction, if that is whole and fits the scan."""
        assert self.folder is not None
        case, summary = self.store.cases[number], self.store.summaries[number]
        if (
            self.probabilities
            and not prediction_files.probabilities_path(case, self.folder).exists()
        ):
            return None
        path, recipe = (
            self.writer.path(case, self.folder),
            replace(self.store.recipe, resample=False),
        )
        if not path.exists():
            return None
        try:
            classes = self.scorer.read(path, case, summary.file_grid, summary.file_ndim, recipe)
        except DataError:
            return None
        return self.scorer.score(classes, self._truth(number))
