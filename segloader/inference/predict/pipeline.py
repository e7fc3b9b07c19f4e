"""Predict a list of cases, with reading, the model, stitching and writing side by side."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import pandas as pd
from tqdm import tqdm

from segloader._core.checks import one_of, real
from segloader._core.probe import PREDICT, observer, span
from segloader.cache.store import Store
from segloader.decoding.preprocess import Preprocess, name_of, steps_of
from segloader.errors import DataError
from segloader.images.scan import Reader, Scan
from segloader.inference.predict.models import Predictor, ScoreError, mirror_axes
from segloader.inference.predict.outputs import OutputFolder
from segloader.inference.predict.postprocessing import cleaned, largest_classes, least_volumes
from segloader.inference.predict.stitching import IN_MEMORY, Allocate, Assembly, Layout
from segloader.inference.predict.writing import PredictionWriter, array_on_disk, write_probabilities
from segloader.inference.scores.metrics import Units, score_table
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


@dataclass(frozen=True)
class Settings:
    """How a model predicts: checked options of `TestLoader` and its `predict`."""

    mirror: str
    largest_component: tuple[int, ...]
    min_volume: dict[int, float]
    from_logits: bool
    overlap: float
    missing_channels: Literal["zero"] | None = None
    resample: bool = False

    def checked(self, spec: PatchSpec) -> "Settings":
        """From the forms that users give, to letters and class numbers."""
        if not 0 <= (overlap := real("overlap", self.overlap)) < 1:
            raise ValueError(f"overlap must be at least 0 and below 1, not {self.overlap!r}")
        if self.missing_channels is not None:
            one_of("missing_channels", self.missing_channels, ("zero",))
        return Settings(
            mirror_axes(spec, self.mirror),
            largest_classes(spec, self.largest_component),
            dict(sorted(least_volumes(spec, self.min_volume).items())),
            bool(self.from_logits),
            overlap,
            self.missing_channels,
            bool(self.resample),
        )

    def deciding(self, preprocess: Preprocess, reader: Reader | None) -> list[Any]:
        """What decides a prediction beside the spec and the models, for `ModelIdentity`."""
        functions = [one for one in (*steps_of(preprocess), reader) if one is not None]
        named = [(name_of(one), getattr(one, "version", None)) for one in functions]
        return [replace(self, missing_channels=None, resample=False), named]


class Member(NamedTuple):
    """The models that share one spec. `read(case, step)` gives that batch of a case's windows."""

    layouts: Sequence[Layout]
    read: Callable[[int, int], np.ndarray]
    predictor: Predictor


class Destination(NamedTuple):
    """Where and how predictions are written."""

    folder: OutputFolder
    writer: PredictionWriter
    skip_existing: bool


Finish = Callable[[int, np.ndarray, np.ndarray | None], None]
"""Takes a case's number, its classes on its file's grid, and any probabilities."""


@dataclass(frozen=True)
class Prediction:
    """Models and the cases that they predict, which go by their number in the store.

    `layouts` are those of `spec`. `labelled` says which classes each case has, if some lack any.
    """

    store: Store
    spec: PatchSpec
    layouts: Sequence[Layout]
    labelled: np.ndarray | None
    members: Sequence[Member]
    settings: Settings
    batch_size: int
    progress: bool

    def scored(
        self, to: Destination | None, tolerance: float | None, shard: tuple[int, int] = (0, 1)
    ) -> pd.DataFrame:
        """Predict, write and score a shard's cases."""
        store, own = self.store, range(shard[0], len(self.store.cases), shard[1])
        rows: dict[int, dict[str, float]] = {}

        def score(number: int, classes: np.ndarray) -> None:
            row = rows[number] = self.scoring(number, tolerance)(classes)
            if to:  # the folder's table has one tolerance, the default
                kept = {key: row[key] for key in row if tolerance == 1 or "nsd" not in key}
                to.folder.record(store.cases[number], kept)

        def finish(number: int, classes: np.ndarray, probabilities: np.ndarray | None) -> None:
            case, summary = store.cases[number], store.summaries[number]
            if to:
                with span(PREDICT, "writing"), to.folder.draft(case) as draft:
                    if to.writer.probabilities and probabilities is not None:
                        write_probabilities(probabilities, case, summary, draft)
                    to.writer.write(classes, store, number, draft)
            with span(PREDICT, "scoring"):
                score(number, classes)

        allocate = None
        if to:
            to.writer.check_inputs(store.cases, to.folder.path)  # of all shards
            to.writer.check_scans(store)
            cases = [store.cases[number] for number in own]
            to.folder.check([(case, to.writer.paths(case, to.folder.path)) for case in cases])
            if to.writer.probabilities or len(self.members) > 1:
                allocate = partial(array_on_disk, to.folder.path)
            if to.skip_existing:
                for number in tqdm(own, "Scoring", delay=1, leave=False, disable=not self.progress):
                    if classes := self._existing(number, to):
                        score(number, classes.voxels[0])
        self.run([number for number in own if number not in rows], finish, allocate)
        return score_table({store.cases[number].id: rows[number] for number in own})

    def scoring(self, number: int, tolerance: float | None) -> Callable[[np.ndarray], Any]:
        """A function from a case's classes, on its file's grid, to its row of scores."""
        scorer, summary = Scorer(self.spec, tolerance), self.store.summaries[number]
        truth = scorer.truth(self.store, number, self.layouts[number].anchor)

        def row_of(classes: np.ndarray) -> dict[str, float]:
            row = scorer.score(Scan(classes[None], summary.file_grid), truth, Units.of(summary))
            return row if self.labelled is None else scorer.only(row, self.labelled[number])

        return row_of

    def cleaned(self, number: int, classes: np.ndarray, settings: Settings) -> np.ndarray:
        """A case's classes without the parts that these settings remove."""
        largest, least = settings.largest_component, settings.min_volume
        if not largest and not least:
            return classes
        ml = math.prod(self.store.summaries[number].file_grid.spacing) / 1000
        with span(PREDICT, "removing parts"):
            return cleaned(classes, self.spec, voxel_ml=ml, largest=largest, min_volume=least)

    def run(self, cases: Sequence[int], finish: Finish, allocate: Allocate | None = None) -> None:
        """Predict and post-process. `allocate` makes room for probabilities, if they are needed."""
        members, models = self.members, sum(len(one.predictor.models) for one in self.members)
        allocate = allocate or (IN_MEMORY if members[1:] else None)
        counts = [(case, one, len(one.layouts[case].windows)) for case in cases for one in members]
        steps = [(case, one, n) for case, one, c in counts for n in range(-(-c // self.batch_size))]
        means: dict[int, np.ndarray] = {}

        def windows(case: int, member: Member, step: int) -> np.ndarray:
            with span(PREDICT, "windows"):
                return member.read(case, step)

        def stitch(case: int, member: Member, assembly: Assembly, scores: np.ndarray) -> None:
            with self._naming(case), span(PREDICT, "stitching"):
                assembly.add(scores)
                if assembly.missing:
                    return
                if members[1:]:  # their windows differ, so they meet on the file's grid
                    share = len(member.predictor.models) / models
                    means[case] = assembly.added_to(means.get(case), share)
                    if member is not members[-1]:
                        return
                    assembly.decide(means.pop(case))
            writer.start(clean, case, assembly)

        def clean(case: int, assembly: Assembly) -> None:
            classes = self.cleaned(case, assembly.classes, self.settings)
            finish(case, classes, assembly.probabilities)

        total, quiet = sum(count for *_, count in counts), not self.progress
        with (
            tqdm(desc="Predicting", total=total, unit="window", delay=1, disable=quiet) as bar,
            closing(Background("write")) as writer,
            closing(Background("stitch")) as stitcher,
            closing(read_ahead(partial(windows, *step) for step in steps)) as batches,
        ):
            for (case, member, step), images in zip(steps, batches, strict=True):
                if step == 0:
                    assembly = Assembly(member.layouts[case], member.predictor.decoder, allocate)
                    bar.set_postfix_str(self.store.cases[case].id, refresh=False)
                with self._naming(case), span(PREDICT, "model"):
                    scores = member.predictor(images)
                stitcher.start(stitch, case, member, assembly, scores)
                if not member.predictor.owns_scores:
                    stitcher.wait()
                del scores
                bar.update(len(images))
            stitcher.wait()
            writer.wait()

    @contextmanager
    def _naming(self, case: int) -> Iterator[None]:
        name = self.store.cases[case].id
        try:
            yield
        except ScoreError as error:
            raise ScoreError(f"{name}: {error}") from None
        except Exception as error:
            error.add_note(f"while predicting the case {name}")
            raise

    def _existing(self, number: int, to: Destination) -> Scan | None:
        """The classes of a case's earlier prediction, if that is whole and this model's."""
        case, summary = self.store.cases[number], self.store.summaries[number]
        if to.folder.has(case, paths := to.writer.paths(case, to.folder.path)):
            options, scorer = replace(self.store.options, resample=False), Scorer(self.spec, None)
            with suppress(DataError):
                return scorer.read(paths[0], case, summary.file_grid, summary.file_ndim, options)
        return None
