"""Predict a list of cases, with reading, the model, stitching and writing side by side."""

import math
import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import pandas as pd
from tqdm import tqdm

from segloader._core.checks import one_of, refusal
from segloader._core.probe import PREDICT, observer, span
from segloader.cache.store import Store
from segloader.decoding.preprocess import Preprocess, name_of, steps_of
from segloader.errors import DataError
from segloader.images.scan import Reader, Scan
from segloader.inference.blocks import blocks_of, slices_of
from segloader.inference.predict.models import ModelIdentity, Predictor, ScoreError, mirror_axes
from segloader.inference.predict.outputs import OutputFolder
from segloader.inference.predict.postprocessing import cleaned, largest_classes, least_volumes
from segloader.inference.predict.stitching import (
    IN_MEMORY,
    Allocate,
    Block,
    Layout,
    Stitcher,
    Sweep,
    add_to_mean,
    checked_overlap,
    confidence_of,
    decide,
)
from segloader.inference.predict.sweeps import share_of, sweeps_of
from segloader.inference.predict.writing import PredictionWriter, array_on_disk, must_stream
from segloader.inference.scores.large import finest
from segloader.inference.scores.metrics import CONFIDENCE, judged_structures, mask_of, score_table
from segloader.inference.scores.reading import Truth
from segloader.inference.scores.scoring import Scorer
from segloader.spec.patch_spec import PatchSpec

T = TypeVar("T")
_WHOLE = (
    "is a large array, but largest_component and min_volume need the whole volume at once. Leave "
    "them out; for a saved model, pass postprocess=False (--no-postprocess)."
)


def read_ahead(jobs: Iterable[Callable[[], T]], depth: int = 2) -> Generator[T, None, None]:
    """Yield the jobs' results in order, while the next `depth` are being made."""
    if observer.get():
        yield from (job() for job in jobs)
        return
    pool = ThreadPoolExecutor(depth, "segloader-read")
    submitted = map(pool.submit, jobs)
    try:
        waiting = deque(islice(submitted, depth))
        while waiting:
            waiting.extend(islice(submitted, 1))
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class Background(ThreadPoolExecutor):
    """Runs one job at a time on another thread. Its error is raised by the next call."""

    running: Future[Any] | None = None

    def start(self, job: Callable[..., Any], *args: Any) -> None:
        """Wait for the last job, then start this one."""
        self.wait()
        if observer.get():  # the profiler times each job on its own
            job(*args)
        else:
            self.running = self.submit(job, *args)

    def wait(self) -> None:
        if self.running:
            self.running.result()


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
        if self.missing_channels is not None:
            one_of("missing_channels", self.missing_channels, ("zero",))
        return Settings(
            mirror_axes(spec, self.mirror),
            largest_classes(spec, self.largest_component),
            least_volumes(spec, self.min_volume),
            bool(self.from_logits),
            checked_overlap(self.overlap),
            self.missing_channels,
            bool(self.resample),
        )

    @property
    def removes_parts(self) -> bool:
        return bool(self.largest_component or self.min_volume)

    def deciding(self, preprocess: Preprocess, reader: Reader | None) -> list[Any]:
        """What decides a prediction beside the spec and the models, for `ModelIdentity`."""
        functions = [one for one in (*steps_of(preprocess), reader) if one is not None]
        named = [(name_of(one), getattr(one, "version", None)) for one in functions]
        return [replace(self, missing_channels=None, resample=False), named]


class Member(NamedTuple):
    """The models that share one spec. `read(case, numbers)` gives those of a case's windows."""

    layouts: Sequence[Layout]
    read: Callable[[int, Sequence[int]], np.ndarray]
    predictor: Predictor


Finish = Callable[[int, np.ndarray, Block], None]
"""Takes a case's number, its classes on its file's grid, and the block that they came from."""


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
        self, to: OutputFolder | None, tolerance: float | None, shard: tuple[int, int] = (0, 1)
    ) -> pd.DataFrame:
        """Predict, write and score a shard's cases. One that other shards still lack has no row."""
        store, (rank, count) = self.store, shard
        shared = to.writer.shared(store.cases, count) if to else set()
        own = [n for n in range(len(store.cases)) if n % count == rank or n in shared]
        large = [number for number in own if must_stream(store.summaries[number], store)]
        streamed = [n for n in own if to.writer.streams(store.cases[n])] if to else large
        whole = sorted({*own} - {*streamed})
        scorer, rows, allocate = Scorer(self.spec, tolerance), {}, None

        def record(number: int, row: dict[str, float], confidence: float) -> None:
            rows[number] = row = row | {CONFIDENCE: confidence}
            if to:  # the folder's table has one tolerance, the default
                kept = {key: row[key] for key in row if tolerance == 1 or "nsd" not in key}
                to.record(store.cases[number], kept)

        def finish(number: int, classes: np.ndarray, block: Block) -> None:
            confidence = confidence_of(block.tally)
            if to:
                with span(PREDICT, "writing"), to.draft(store.cases[number], confidence) as draft:
                    to.writer.write(store, number, classes, block.probabilities, draft)
            with span(PREDICT, "scoring"):
                record(number, self.scoring(number, scorer)(classes), confidence)

        if large and self.settings.removes_parts:
            problems = [(store.cases[n].id, f"{store.cases[n].images[0]} {_WHOLE}") for n in large]
            raise refusal(problems, len(own))
        if to:
            to.writer.check_inputs(store.cases, to.path)  # of all shards
            to.writer.check_scans(store)
            to.check([store.cases[number] for number in own])
            if to.writer.probabilities or len(self.members) > 1:
                allocate = partial(array_on_disk, to.path)
            if to.skip_existing:
                for n in tqdm(whole, "Scoring", delay=1, leave=False, disable=not self.progress):
                    if classes := self._existing(n, to, scorer):
                        row = self.scoring(n, scorer)(classes.voxels[0])
                        record(n, row, to.confidence(store.cases[n]))
        self.run([number for number in whole if number not in rows], finish, allocate)
        for number in streamed:
            with nullcontext(to) if to else self._scratch() as out:
                if path := self._stream(number, out, shard if number in shared else (0, 1)):
                    with span(PREDICT, "scoring"):
                        row = self._row_of(number, path, scorer)
                        record(number, row, out.confidence(store.cases[number]))
        return score_table({store.cases[number].id: rows[number] for number in sorted(rows)})

    def scoring(self, number: int, scorer: Scorer) -> Callable[[np.ndarray], dict[str, float]]:
        """A function from a case's classes, on its file's grid, to its row of scores."""
        label = scorer.truth(self.store, number, self.layouts[number].anchor)
        truth = Truth.of(self.store, number)._replace(label=label)
        known = None if self.labelled is None else self.labelled[number]
        return lambda classes: scorer.score(Scan(classes[None], truth.grid), truth, known)

    def cleaned(self, number: int, classes: np.ndarray, settings: Settings) -> np.ndarray:
        """A case's classes without the parts that these settings remove."""
        if not settings.removes_parts:
            return classes
        largest, least = settings.largest_component, settings.min_volume
        ml = math.prod(self.store.summaries[number].file_grid.spacing) / 1000
        with span(PREDICT, "removing parts"):
            return cleaned(classes, self.spec, voxel_ml=ml, largest=largest, min_volume=least)

    def run(self, cases: Sequence[int], finish: Finish, allocate: Allocate | None = None) -> None:
        """Predict and post-process. `allocate` makes room for probabilities, if they are needed."""

        def clean(case: int, block: Block) -> None:
            classes = self.cleaned(case, block.classes, self.settings)
            if self.settings.min_volume:  # which may leave nothing of a class
                structures = judged_structures(self.spec.num_classes, self.spec.regions)
                block.tally[0] *= [mask_of(classes, each).any() for each in structures]
            finish(case, classes, block)

        self._sweep([(case, None) for case in cases], clean, allocate)

    def _stream(self, number: int, to: OutputFolder, shard: tuple[int, int]) -> Path | None:
        """Write a shard's missing blocks of an OME-Zarr. Returns its path, if it is then whole."""
        case, summary = self.store.cases[number], self.store.summaries[number]
        path, boxes = to.writer.paths(case, to.path)[0], blocks_of(summary.file_grid.shape)
        layouts = [member.layouts[number] for member in self.members]
        channels = len(self.spec.regions or range(self.spec.num_classes))
        with to.begun(case, replace_whole=to.overwrite and shard[1] == 1) as owner:
            if owner is None:
                return path
            pyramid = to.writer.pyramid(summary, path, owner)
            missing = pyramid.missing(share_of(boxes, *shard))

        def write(_: int, block: Block) -> None:
            with span(PREDICT, "writing"):
                to.check_owner()
                pyramid.write(block.box, block.classes, block.tally)

        def predict(wanted: np.ndarray) -> None:
            def cut(_: int, classes: np.ndarray, whole: Block) -> None:
                for box in wanted:
                    write(number, Block(box, classes[slices_of(box)], None, whole.tally))

            if len(wanted) and self.settings.removes_parts:
                self.run([number], cut)
            elif len(wanted):
                self._sweep([(number, one) for one in sweeps_of(wanted, layouts, channels)], write)

        predict(missing)
        if len(pyramid.missing(boxes)):
            return None
        predict(pyramid.damaged(boxes, self.progress))
        with span(PREDICT, "writing"):
            pyramid.complete(self.progress)
            to.finish(case, confidence_of(sum(pyramid.tallies.values(), np.zeros(1))))
        return path

    def _sweep(
        self,
        parts: Sequence[tuple[int, np.ndarray | None]],
        finish: Callable[[int, Block], None],
        allocate: Allocate | None = None,
    ) -> None:
        """Predict each part: some boxes of a case, or with None all of it as one box."""
        members, models = self.members, sum(len(one.predictor.models) for one in self.members)
        allocate, size = allocate or (IN_MEMORY if members[1:] else None), self.batch_size
        sweeps = [(n, one, one.layouts[n].sweep(boxes)) for n, boxes in parts for one in members]
        steps = ((*one, first) for one in sweeps for first in range(0, len(one[2].windows), size))
        begun: dict[int, Stitcher] = {}
        means: dict[bytes, np.ndarray] = {}

        def windows(case: int, member: Member, sweep: Sweep, first: int) -> tuple[Any, ...]:
            with span(PREDICT, "windows"):
                return case, member, sweep, member.read(case, sweep.numbers(first, first + size))

        def stitch(case: int, member: Member, sweep: Sweep, scores: np.ndarray) -> None:
            decoder = member.predictor.decoder
            with self._naming(case), span(PREDICT, "stitching"):
                if case not in begun:
                    begun[case] = sweep.stitcher(decoder, allocate)
                blocks = [block for window in scores for block in begun[case].add(window)]
                if not begun[case].missing:
                    del begun[case]  # its memory is free before the next part needs as much
                if members[1:]:  # they meet on the file's grid
                    blocks = [mean for block in blocks if (mean := averaged(member, block))]
            if blocks:
                writer.start(finish_all, case, blocks)

        def finish_all(case: int, blocks: list[Block]) -> None:
            for block in blocks:
                finish(case, block)

        def averaged(member: Member, block: Block) -> Block | None:
            assert block.probabilities is not None
            key, share = block.box.tobytes(), len(member.predictor.models) / models
            means[key] = add_to_mean(means.get(key), block.probabilities, share)
            if member is not members[-1]:
                return None
            decide(block, means[key], member.predictor.decoder.paint)
            return block._replace(probabilities=means.pop(key))

        total, quiet = sum(len(sweep.windows) for *_, sweep in sweeps), not self.progress
        with (
            tqdm(desc="Predicting", total=total, unit="window", delay=1, disable=quiet) as bar,
            Background(1, "segloader-write") as writer,  # which ends its job, also on an error
            Background(1, "segloader-stitch") as stitcher,
            closing(read_ahead(partial(windows, *step) for step in steps)) as batches,
        ):
            for case, member, sweep, images in batches:
                bar.set_postfix_str(self.store.cases[case].id, refresh=False)
                with self._naming(case), span(PREDICT, "model"):
                    scores = member.predictor(images)
                stitcher.start(stitch, case, member, sweep, scores)
                if not member.predictor.owns_scores:
                    stitcher.wait()
                del scores
                bar.update(len(images))
            stitcher.wait()
            writer.wait()

    @contextmanager
    def _scratch(self) -> Iterator[OutputFolder]:
        """For a large array that is only to be scored."""
        with tempfile.TemporaryDirectory() as folder:
            writer = PredictionWriter(self.spec, "ome.zarr", False)
            yield OutputFolder(Path(folder), ModelIdentity(""), writer)

    def _row_of(self, number: int, path: Path, scorer: Scorer) -> dict[str, float]:
        """The scores of a case's OME-Zarr."""
        store, truth = self.store, Truth.of(self.store, number)
        if not must_stream(store.summaries[number], store):
            classes = scorer.read(path, truth, replace(store.options, resample=False))
            return self.scoring(number, scorer)(classes.voxels[0])
        truth = truth._replace(in_files=finest(truth.case, store.options))
        known = None if self.labelled is None else self.labelled[number]
        return scorer.score_large(path, truth, store.options, known, self.progress)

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

    def _existing(self, number: int, to: OutputFolder, scorer: Scorer) -> Scan | None:
        """The classes of a case's earlier prediction, if that is whole and this model's."""
        truth, options = Truth.of(self.store, number), replace(self.store.options, resample=False)
        if to.has(truth.case):
            with suppress(DataError):
                return scorer.read(to.writer.paths(truth.case, to.path)[0], truth, options)
        return None
