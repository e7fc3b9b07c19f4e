"""A folder of predictions, and its record of the model and scans that they came from.

The record is the hidden folder `.segloader`. Its `folder.json` names the model, and each other file
is one case's entry. A file counts as ours only while it has a digest that the record lists. Digests
are recorded before their files move into place, so a killed run leaves nothing unaccounted for.
Runs change the folder under one lock, so shards can share it. An OME-Zarr is written in place, and
has the digest `UNFINISHED` until it is whole.
"""

import math
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import xxhash
from filelock import FileLock

from segloader._core import files
from segloader._core.checks import refusal
from segloader._core.tables import write_csv
from segloader._core.urls import Url, for_each, is_url
from segloader.cases.case import Case, as_read, squashed
from segloader.cases.folders.contents import contents_of
from segloader.errors import DataError
from segloader.images.formats import DICOM, READ, ending_of
from segloader.images.large import hdf5_file, open_pyramid
from segloader.images.reading import read_scan, voxel_files
from segloader.images.scan import Source
from segloader.inference.predict import writing
from segloader.inference.predict.models import ModelIdentity
from segloader.inference.prediction_files import (
    GROUP,
    MARKS,
    OME_ZARR,
    RECORD,
    TABLE,
    UNFINISHED,
    CaseRecord,
    FolderRefused,
    file_digest,
    probability_paths,
    read_json,
    read_record,
    read_records,
    record_path,
    write_json,
    zarr_digest,
)
from segloader.inference.scores.large import is_large
from segloader.inference.scores.metrics import CONFIDENCE, score_table

_WAY_OUT = "Choose another output folder, or pass overwrite=True (--overwrite)."


@dataclass
class OutputFolder:
    """Decides what a run may replace in a folder. As a context, it renews the table at its end.

    Attributes:
        model: Whose predictions these are.
        overwrite: Replace anything but an input.
        table: Write `scores.csv`. Without it, only a table that is ours already is renewed.
    """

    path: Path
    model: ModelIdentity
    writer: writing.PredictionWriter
    skip_existing: bool = False
    overwrite: bool = False
    table: bool = False

    def __post_init__(self) -> None:
        self.path, self._has_joined = self.path.absolute(), False
        self._cases: dict[str, Case] = {}  # that this run predicts
        self._sources: dict[str, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_joined and self.table:
            with self._lock():
                self._write_table()

    def check(self, cases: Sequence[Case], *, has_reader: bool = False) -> None:
        """Refuse, before anything is written, unless each case may write its files.

        With a user's reader, a label's ending is not known until its scan has been read.
        """
        self._cases |= {case.id: case for case in cases}
        if self.table and not self.overwrite and self._is_foreign_table():
            raise FolderRefused(
                f"{self.path / TABLE} was not written by predict, or has been edited. {_WAY_OUT}"
            )

        def loss_of(case: Case) -> str | None:
            forms = [case, as_read(case, by_reader=True)] if has_reader else [case]
            paths = [path for form in forms for path in self.writer.paths(form, self.path)]
            return self._loss(case, paths)

        losses = zip(cases, for_each(loss_of, cases, [self.path]), strict=True)
        if problems := [(case.id, loss) for case, loss in losses if loss]:
            raise refusal(problems, len(cases), verdict="would replace other files")
        entries = (
            {} if self._has_joined else read_records(self.path)
        )  # first, as shards add to them
        if not self._is_owner():
            self._check_takeover(entries.values())
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FolderRefused(
                f"{self.path} cannot be made ({error.strerror}). Choose another output folder."
            ) from None

    def has(self, case: Case) -> bool:
        """Whether the case's files are whole, and this model's for this scan."""
        entry, paths = read_record(record_path(case, self.path)), self.writer.paths(case, self.path)
        if not entry or entry.source != self._source(case) or not self._is_owner():
            return False
        return all(
            entry.files.get(self._name(p), "") == file_digest(p) != UNFINISHED for p in paths
        )

    def confidence(self, case: Case) -> float:
        """That of the case's recorded prediction. Earlier versions recorded none."""
        entry = read_record(record_path(case, self.path))
        return entry.scores.get(CONFIDENCE, math.nan) if entry else math.nan

    @contextmanager
    def draft(self, case: Case, confidence: float) -> Iterator[Path]:
        """A folder for the case's files, which move into place if the block succeeds."""
        self._source(case)  # which is slow, so not under the lock
        files.clear_abandoned(self.path)
        with files.folder_in(self.path) as draft:
            yield draft
            new = [path for path in draft.rglob("[!.]*") if path.is_file()]
            moves = {path: self.path / path.relative_to(draft) for path in new}
            digests = {self._name(to): file_digest(path) or "" for path, to in moves.items()}
            with self._joined():
                entry = self._entry(case, [*moves.values()])
                entry.replaced = [d for n in digests if (d := file_digest(self.path / n))]
                entry.files, entry.scores = entry.files | digests, {CONFIDENCE: confidence}
                write_json(record_path(case, self.path), asdict(entry))
                for old, to in moves.items():
                    to.parent.mkdir(exist_ok=True)
                    files.rename(old, to)

    @contextmanager
    def begun(self, case: Case, *, replace_whole: bool) -> Iterator[str | None]:
        """Hold the lock, with the case's OME-Zarr on record as unfinished. Its blocks so far stay.

        Gives a text that stands for the model and the scan; or None if it is whole, and stays so.
        """
        source, path = self._source(case), self.writer.paths(case, self.path)[0]
        with self._joined():
            entry, name = self._entry(case, [path]), self._name(path)
            if (self.skip_existing or not replace_whole) and self.has(case):
                yield None
                return
            if (held := file_digest(path)) and (held != UNFINISHED or name not in entry.files):
                _delete(path)
            entry.files[name], entry.scores = UNFINISHED, {}
            write_json(record_path(case, self.path), asdict(entry))
            yield ascii([self._about()["model"], source])

    def finish(self, case: Case, confidence: float) -> None:
        """Record that the case's OME-Zarr is whole."""
        digest = zarr_digest(path := self.writer.paths(case, self.path)[0])
        with self._joined():
            if entry := read_record(record := record_path(case, self.path)):
                entry.files[self._name(path)], entry.replaced = digest, [UNFINISHED]
                entry.scores = {CONFIDENCE: confidence}
                write_json(record, asdict(entry))
            _delete(path / MARKS)

    def check_owner(self) -> None:
        if not self._is_owner():
            raise FolderRefused(
                f"Another model has taken over {self.path} during this run. Give each model an "
                "output folder of its own."
            )

    def record(self, case: Case, scores: Mapping[str, float]) -> None:
        """Keep the case's row of the table."""
        with self._joined():
            if entry := read_record(path := record_path(case, self.path)):
                write_json(path, asdict(entry) | {"scores": scores, "replaced": []})

    def _entry(self, case: Case, paths: Sequence[Path]) -> CaseRecord:
        """The case's record, once nothing of another scan's is in the way of these files."""
        if loss := self._loss(case, paths):
            raise DataError(loss)
        fresh = CaseRecord(case.id, case.images[0].name, self._source(case))
        entry = read_record(record_path(case, self.path)) or fresh
        if entry.source != fresh.source:
            self._remove(entry)
            entry = fresh
        for stale in probability_paths(case, self.path):
            if self._name(stale) not in entry.files:  # another's, with overwrite
                stale.unlink(missing_ok=True)
        return entry

    def _loss(self, case: Case, paths: Sequence[Path]) -> str | None:
        """What writing these would destroy, if anything."""
        if self.overwrite:
            return None
        entry = read_record(record_path(case, self.path))
        if entry and (held := self._held(entry)) and entry.source != self._source(case):
            return (
                f"{held[0]} was predicted from another scan, or before {entry.scan} changed. "
                f"{_WAY_OUT} Or give each scan an id of its own, in a list."
            )
        probabilities = probability_paths(case, self.path)  # none may stay from another
        for path in (p for p in (*paths, *probabilities) if files.exists(p) or p.is_symlink()):
            if not entry or self._name(path) not in entry.files:
                return f"{path} exists, and is no prediction on this folder's record. {_WAY_OUT}"
            if not self._is_ours(entry, path) and not _is_damaged(path):
                return f"{path} has been edited since it was predicted. {_WAY_OUT}"
        return None

    def _check_takeover(self, entries: Iterable[CaseRecord]) -> None:
        """Another model's files may go only if this run predicts all of their scans again."""
        inputs = writing.inputs_of(self._cases.values())
        for entry in entries:
            held, case = self._held(entry), self._cases.get(entry.id)
            if used := [path for path in held if writing.file_identity(path) in inputs]:
                raise FolderRefused(
                    f"{used[0]} is an input, and another model's. Choose another output folder."
                )
            if held and not self.overwrite and not (case and entry.source == self._source(case)):
                raise FolderRefused(
                    f"{held[0]} comes from another model or other settings, and this run would "
                    f"not predict it again. {_WAY_OUT} That removes all of the other's predictions."
                )

    @contextmanager
    def _joined(self) -> Iterator[None]:
        """Hold the lock, with the folder this model's. The table is gone until the run's end."""
        with self._lock():
            entries = {} if self._has_joined else read_records(self.path)  # first, as in `check`
            if self._has_joined:
                self.check_owner()
            is_owner = self._has_joined or self._is_owner()
            if not is_owner:
                self._check_takeover(entries.values())
            if (table := self.path / TABLE).exists() and not self._has_joined:
                self.table |= self.overwrite or not self._is_foreign_table()
                if self.table:
                    table.unlink(missing_ok=True)
            if not is_owner:
                for path, entry in entries.items():
                    self._remove(entry)
                    path.unlink()
                write_json(self.path / RECORD / "folder.json", {"model": asdict(self.model)})
            self._has_joined = True
            yield

    def _remove(self, entry: CaseRecord) -> None:
        """A file that someone has edited is theirs, and stays."""
        for path in self._held(entry):
            if self._is_ours(entry, path) or _is_damaged(path):
                _delete(path)

    def _write_table(self) -> None:
        def row_of(entry: CaseRecord) -> dict[str, dict[str, float]]:
            labels = [path for path in self._held(entry) if path.parent == self.path]
            is_true = all(self._is_ours(entry, path) for path in labels)
            return {entry.id: entry.scores if is_true else {}} if labels else {}

        entries = sorted(read_records(self.path).values(), key=lambda entry: entry.id)
        rows = {k: v for row in for_each(row_of, entries, [self.path]) for k, v in row.items()}
        with files.drafted(table := self.path / TABLE) as draft:
            write_csv(score_table(rows), draft)
            digests = {"tables": [file_digest(table), file_digest(draft)]}
            write_json(self.path / RECORD / "folder.json", self._about() | digests)

    def _held(self, entry: CaseRecord) -> list[Path]:
        return [path for name in entry.files if (path := self.path / name).exists()]

    def _about(self) -> dict[str, Any]:
        return read_json(self.path / RECORD / "folder.json")

    def _is_owner(self) -> bool:
        return self.model.matches(self._about().get("model", {}))

    def _is_foreign_table(self) -> bool:
        digest = file_digest(self.path / TABLE)
        return digest is not None and digest not in self._about().get("tables", ())

    def _is_ours(self, entry: CaseRecord, path: Path) -> bool:
        return file_digest(path) in (entry.files[self._name(path)], *entry.replaced)

    def _name(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def _lock(self) -> FileLock:
        (self.path / RECORD).mkdir(exist_ok=True)
        return FileLock(files.lock_file(self.path / RECORD / "lock"))

    @files.downloading()
    def _source(self, case: Case) -> str:
        """A digest of the scan's bytes, series and spacing, so that moving it changes nothing."""
        if case.id not in self._sources:
            columns = ((squashed(name), text) for name, text in case.columns.items())
            parts: list[Any] = sorted(c for c in columns if c[0].startswith(("series", "spacing")))
            for image in case.images:
                if stamps := _array_stamps(image):
                    parts.append(stamps)
                    continue
                held = {image, *voxel_files(image)}
                if image.is_dir():  # rglob alone would not enter a link to a series
                    below = {*image.rglob("[!.]*"), *image.glob("[!.]*/[!.]*")}
                    held = {path for path in below if self.path not in (path, *path.parents)}
                    for folder in {path.parent for path in held}:  # a label may be added later
                        held -= set(contents_of(folder).drawn)
                digests = for_each(_url_stamp if is_url(image) else file_digest, [*held], [image])
                parts.append(sorted(filter(None, digests)))
            self._sources[case.id] = xxhash.xxh3_128_hexdigest(ascii(parts).encode())
        return self._sources[case.id]


def _array_stamps(path: Path) -> list[Any]:
    """What stands for the bytes of a scan that is read by region, as they may be terabytes."""
    with suppress(DataError):
        is_read = path.is_file() and not is_large(path)
        if not is_read and (pyramid := open_pyramid(source := Source(path))):
            held = [*source.companions, *pyramid.levels[0].chunk_files(every=True)]
            return [path.relative_to(hdf5_file(path) or path).parts, *map(files.stamp, held)]
    return []


def _delete(path: Path) -> None:
    """A folder first loses the metadata that shows an OME-Zarr to be whole."""
    if path.is_symlink() or not path.is_dir():
        return path.unlink(missing_ok=True)
    (path / GROUP).unlink(missing_ok=True)
    return path.remove_tree() if isinstance(path, Url) else shutil.rmtree(path)


def _url_stamp(url: Path) -> str | None:
    """What stands for a remote file's bytes, which would have to be downloaded."""
    return files.stamp(url) if url.is_file() else None


@files.downloading()
def _is_damaged(path: Path) -> bool:
    """Whether a changed file holds nobody's work. DICOM labels cannot be read alone to tell."""
    if path.parent.name == "probabilities":
        return True
    if path.name.endswith(OME_ZARR):
        return file_digest(path) == UNFINISHED
    if (ending := ending_of(path.name)) and READ[ending] is not DICOM:
        try:
            read_scan(Source(path, is_label=True))
        except DataError:
            return True
    return False
