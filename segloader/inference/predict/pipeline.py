"""Predict a list of cases, with reading, the model, stitching and writing side by side."""

import math
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
from tqdm import tqdm

from segloader._core.probe import PREDICT, observer, span
from segloader.cache.store import Store
from segloader.errors import DataError
from segloader.images.scan import Scan
from segloader.inference.predict import writing
from segloader.inference.predict.models import Decoder, Predictor, ScoreError
from segloader.inference.predict.postprocessing import cleaned
from segloader.inference.predict.stitching import IN_MEMORY, Allocate, Assembly, Layout
from segloader.inference.predict.writing import PredictionWriter
from segloader.inference.scores.metrics import score_table
from segloader.inference.scores.scoring import Scorer
from segloader.spec.patch_spec import PatchSpec

T = TypeVar("T")


def read_ahead(jobs: Iterable[Callable[[], T]], depth: int = 2) -> Generator[T, None, None]:
    """Yield the jobs' results in order, while the next `depth` are being made."""
    if observer.get():
        yield from (job() for job in jobs)
        return
    pool = ThreadPoolExecutor(depth, "segloader-read")
    waiting: deque[Future[T]] = deque()
    try:
        for job in jobs:
            waiting.append(pool.submit(job))
            if len(waiting) > depth:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class Background:
    """Runs one job at a time on another thread. Its error is raised by the next call."""

    def __init__(self, name: str) -> None:
        self._pool = ThreadPoolExecutor(1, f"segloader-{name}")
        self._running: Future[Any] | None = None

    def start(self, job: Callable[..., Any], *args: Any) -> None:
        """Wait for the last job, then start this one."""
        self.wait()
        if observer.get():  # the profiler times each job on its own
            job(*args)
        else:
            self._running = self._pool.submit(job, *args)

    def wait(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            running.result()

    def close(self) -> None:
        """Let the running job finish, so that a finished case is not lost to a later error."""
        self._pool.shutdown()


class Member(NamedTuple):
    """The models that share one spec, and how many they are.

    `read(case, step)` gives batch number `step` of a case's windows.
    """

    layouts: Sequence[Layout]
    read: Callable[[int, int], np.ndarray]
    predictor: Predictor
    decoder: Decoder
    models: int


class Averaged(NamedTuple):
    classes: np.ndarray
    probabilities: np.ndarray | None


def averaged(members: Sequence[Member], case: int, allocate: Allocate | None) -> Averaged:
    """One case's classes, from the mean of all models' probabilities.

    Two volumes of probabilities are held at a time, where `allocate` puts them.
    """
    total = None
    for member in members:
        assembly, step = Assembly(member.layouts[case], member.decoder, allocate or IN_MEMORY), 0
        while assembly.missing:
            with span(PREDICT, "windows"):
                images = member.read(case, step)
            with span(PREDICT, "model"):
                outputs = member.predictor(images)
            assembly.add(outputs)
            step += 1
        scores = assembly.probabilities
        assert scores is not None
        scores *= member.models / sum(one.models for one in members)
        if total is not None and total.shape != scores.shape:
            raise ScoreError(
                f"One model gives {total.shape[-1]} channels and another {scores.shape[-1]}. "
                "End them all alike, with a softmax or with a sigmoid."
            )
        total = scores if total is None else np.add(total, scores, out=total)
    assert total is not None
    classes, paint = assembly.classes, member.decoder.paint(total.shape[-1])
    for plane, scores in zip(classes, total, strict=True):
        plane[...] = 0 if paint else scores.argmax(axis=-1)
        for channel, number in paint:
            plane[scores[..., channel] > 0.5] = number
    return Averaged(classes, total)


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
            writing.check_destinations(cases, paths, self.folder, self.probabilities)
            self.writer.check_scans()
            writing.make_folder(self.folder)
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
            allocate = partial(writing.array_on_disk, self.folder)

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
        allocate = partial(writing.array_on_disk, self.folder) if self.folder else None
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
                    writing.write_probabilities(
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
        if self.probabilities and not writing.probabilities_path(case, self.folder).exists():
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
