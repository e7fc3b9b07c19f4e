"""Splitting cases into folds, with each patient's cases on one side."""

import hashlib
import operator
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from segloader._core.checks import counted, some, warn
from segloader._core.files import downloading, real
from segloader._core.urls import for_each, is_url
from segloader.cases.case import Case, cell_of, files_of, is_blank, patient_key, series_of, squashed
from segloader.cases.folders.contents import dicom_tags
from segloader.cases.reading import Cases, read_cases
from segloader.errors import DataError

Sides = tuple[list[Case], list[Case]]  # for training, and for validation
Clues = dict[str, list[tuple[str, str]]]  # by a case's id: what tells its patient, and as whom

_COLUMN = re.compile(
    r"(pat(ient)?|subj(ect)?|participant|person)(u?id|name|no|nr|num|number|code|key)?|mrn|pid"
)
_IN_ID = re.compile(r"(?<![a-z])(sub-[a-z0-9]+|(patient|subject)[-_ ]?\d+)", re.IGNORECASE)
_NUMBERED_START = re.compile(r"(\D*\d+)([-_ /].+|[a-zA-Z])")  # P007 in P007_followup or P007b
_FIRST_WORD = re.compile(r"([^\W\d_]+)[-_ /].+")  # anna in anna_followup
_APART = 'If each case is a patient of its own, pass patient="id", or group="id" to k_fold.'


def k_fold(
    cases: Cases,
    k: int,
    *,
    seed: int = 0,
    group: str | Callable[[Case], Hashable] | None = None,
    stratify: str | Callable[[Case], Hashable] | None = None,
) -> list[tuple[list[Case], list[Case]]]:
    """Split cases into `k` pairs (training, validation), in which each case is validated once.

    A patient's cases stay in one fold, and folds are as even in size as that allows. Patients are
    told as in `segloader train`: by a column such as `patient`, the cases' ids, DICOM's patient id
    and shared files. The folds do not depend on the order of the list, the machine or any
    library's version.

    Args:
        cases: A CSV path, a folder, a DataFrame or Cases.
        k: The number of folds, at least 2.
        seed: Another seed gives other folds.
        group: A column, such as "site", whose cases must also stay together. "id" makes each case
            a group of its own, and a function of a case decides the groups alone.
        stratify: A column, such as "grade", or a function of a case. Each of its values is spread
            over the folds as evenly as the groups allow.

    Raises:
        DataError: The patients cannot be told, as when their column has empty cells.

    Examples:
        >>> cases = [sl.Case(f"P{n}_{visit}", f"{n}{visit}.nii") for n in "123" for visit in "ab"]
        >>> sorted([case.id for case in held] for _, held in sl.io.k_fold(cases, 3))
        [['P1_a', 'P1_b'], ['P2_a', 'P2_b'], ['P3_a', 'P3_b']]
    """
    if operator.index(k) < 2:
        raise ValueError(f"k must be at least 2, not {k}")
    listed = read_cases(cases, missing_channels="zero")
    if group is None:
        groups, told = patients_of(listed, None)
    else:
        groups, told = {case.id: _value(case, group) for case in listed}, "as `group` has them"
        if isinstance(group, str) and squashed(group) != "id":
            # A group may be wider than a patient, but never cuts one in two.
            column = group if _COLUMN.fullmatch(squashed(group)) else None
            groups, _ = _joined(groups, _clues(listed, column))
    if (count := len(set(groups.values()))) < k:
        way_out = f" {_APART}" * (count < len(listed))
        raise ValueError(f"{counted(count, 'group')}, {told}, cannot fill {k} folds.{way_out}")
    strata = {case.id: _value(case, stratify) if stratify else "" for case in listed}
    return _dealt(listed, k, seed, groups, strata)


class Split(NamedTuple):
    """A training's folds, whether they hold any case out, and a sentence that describes them."""

    folds: list[Sides]
    held_out: bool
    text: str


def split(
    cases: Sequence[Case],
    holds: dict[str, set[str]],
    folds: int | None,
    column: str | None,
    seed: int,
) -> Split:
    """The folds of `segloader train`. Without `folds`, a fifth to a tenth is held out.

    `holds` names each case's classes. Cases are spread over the folds by their rarest one.
    """
    patients, told = patients_of(cases, column)
    count = len(set(patients.values()))
    whose = f"{counted(len(cases), 'case')} of {counted(count, 'patient')}, {told}"
    way_out = ' If the cases are of different patients, pass patient="id".' * (count < len(cases))
    if count < (2 if folds else 3):
        warn(
            f"with {whose}, none can be held out. One model is trained, and validated on its own "
            f"training cases, so its scores say nothing of new scans.{way_out}"
        )
        text = f"Validation: on the training cases themselves ({whose}), which flatters the scores."
        return Split([(list(cases), list(cases))], False, text)
    if folds and count < folds:
        raise DataError(f"{whose}, cannot fill {folds} folds. Pass folds={count}.{way_out}")
    counts = Counter(name for names in holds.values() for name in names)
    by_rarity = sorted(counts, key=lambda name: (counts[name], name))
    rarest = {case: min(names, key=by_rarity.index, default="") for case, names in holds.items()}

    def lacking(part: list[Case]) -> list[str]:
        return sorted(counts.keys() - {name for case in part for name in holds[case.id]})

    def flaws(pair: Sides) -> tuple[float, ...]:
        return len(lacking(pair[0])), len(lacking(pair[1])), abs(len(pair[1]) - len(cases) / parts)

    parts = folds or min(count, max(5, min(count // 20, 10)))  # 20 are enough to validate on
    pairs = [pair for pair in _dealt(cases, parts, seed, patients, rarest) if pair[1]]
    pairs = pairs if folds else [min(pairs, key=flaws)]
    if unseen := sorted({name for train, _ in pairs for name in lacking(train)}):
        warn(f"too few patients have {some(unseen)}, so a model is trained without any example.")
    if unscored := lacking([case for _, held in pairs for case in held]):
        warn(f"no held-out case has {some(unscored)}, so the scores cannot show how that is found.")
    what = f"{len(pairs)} folds over" if folds else f"{len(pairs[0][1]):,} held out of"
    return Split(pairs, True, f"Validation: {what} {whose}.")


def patients_of(cases: Sequence[Case], column: str | None) -> tuple[dict[str, str], str]:
    """By each case's id, the least id among that patient's cases; and what told the patients."""
    clues = _clues(cases, column)
    for case in cases if column != "id" else ():
        files = (f"{real(path)} {series_of(case)}" for path in files_of(case))
        clues[case.id] += [("files that they share", file) for file in files]
    patients, sources = _joined({case.id: case.id for case in cases}, clues)
    return patients, f"told by {some(sources)}" if sources else "as no column names the patients"


def _clues(cases: Sequence[Case], column: str | None) -> Clues:
    """By each case's id, what says whose it is: the patient columns, or else its id and header."""
    if column == "id":
        return {case.id: [] for case in cases}
    cells = (cell for case in cases for cell in case.columns.items())
    filled = (name for name, text in cells if not is_blank(text) and patient_key(text))
    columns = [column] if column else sorted({n for n in filled if _COLUMN.fullmatch(squashed(n))})
    if columns:
        return {
            case.id: [(f"the column {name}", _value(case, name).casefold()) for name in columns]
            for case in cases
        }
    clues, starts = {}, _starts([case.id for case in cases])
    are_two = len(set(starts.values())) == 2  # two patients, or two years or sources?
    images = [case.images[0] for case in cases if not _IN_ID.search(case.id)]
    patients = dict(zip(images, for_each(_dicom_patient, images, images), strict=True))
    for case in cases:
        if found := _IN_ID.search(case.id):
            clues[case.id] = [("the cases' ids", squashed(found[1]))]
            continue
        patient, start = patients[case.images[0]], starts.get(case.id)
        if start and are_two and not patient:
            raise DataError(
                f"the cases' ids start with {some(sorted(set(starts.values())))}, which may or may "
                f"not be patients. Say whose each case is in a column `patient`. {_APART}"
            )
        clues[case.id] = [("DICOM's patient id", patient)] if patient else []
        if start and not are_two:
            clues[case.id].append(("the start of the cases' ids", start))
    return clues


def _starts(ids: list[str]) -> dict[str, str]:
    """The start of each id that names a patient. What all share names the data set."""
    shared = len(re.sub(r"[^-_ /]*$", "", os.path.commonprefix(ids)))  # noqa: RUF071
    starts = {name: found[1] for name in ids if (found := _NUMBERED_START.fullmatch(name, shared))}
    if len(starts) > len(set(starts.values())) > 1:
        return starts
    words = {name: found[1] for name in ids if (found := _FIRST_WORD.fullmatch(name, shared))}
    sizes = Counter(words.values())  # a few large groups are sites or diagnoses
    return words if 1 < max(sizes.values(), default=0) < len(sizes) else {}


@downloading()
def _dicom_patient(image: Path) -> str:
    """The patient id of a DICOM image, or of the first one in a folder."""
    from segloader.images.formats.dicom.files import is_dicom_file

    if is_url(image):
        below: Iterable[Path] = image.rglob("*")
    else:
        below = (Path(top, name) for top, _, names in os.walk(image) for name in sorted(names))
    files = filter(is_dicom_file, below if image.is_dir() else [image])
    tags = (dicom_tags(path, "Rows", "PatientID") for path in files)
    return next((patient_key(patient) for rows, patient in tags if rows), "")


def _joined(groups: dict[str, str], clues: Clues) -> tuple[dict[str, str], Iterable[str]]:
    """Merge the groups of cases that share a clue. Also returns the sources worth naming."""
    from scipy.cluster.hierarchy import DisjointSet

    sets, sources = DisjointSet(groups.values()), dict[str, None]()
    first_with: dict[tuple[str, str], str] = {}
    for name, own in clues.items():
        for clue in own:
            joins = sets.merge(groups[name], first_with.setdefault(clue, groups[name]))
            if joins or not clue[0].startswith("files"):
                sources[clue[0]] = None
    least = {group: part[0] for part in map(sorted, sets.subsets()) for group in part}
    return {name: least[group] for name, group in groups.items()}, sources


def _dealt(
    cases: Sequence[Case], k: int, seed: int, groups: dict[str, str], strata: dict[str, str]
) -> list[Sides]:
    """Deal whole groups, largest first. Stored trainings resume only if this stays the same."""
    brings: dict[str, Counter[str]] = defaultdict(Counter)
    for case in cases:
        brings[groups[case.id]][strata[case.id]] += 1

    def turn(group: str) -> tuple[int, list[str], bytes]:
        shuffled = hashlib.sha256(ascii((operator.index(seed), group)).encode()).digest()
        return -brings[group].total(), sorted(brings[group]), shuffled

    held: list[Counter[str]] = [Counter() for _ in range(k)]
    fold_of = {}
    for group in sorted(brings, key=turn):
        # The fold that has least of what this group brings, and of those the smallest.
        crowding = [(sum(f[s] * n for s, n in brings[group].items()), f.total()) for f in held]
        fold_of[group] = crowding.index(min(crowding))
        held[fold_of[group]].update(brings[group])
    pairs: list[Sides] = [([], []) for _ in range(k)]
    for case in cases:
        for fold, (train, validation) in enumerate(pairs):
            (validation if fold_of[groups[case.id]] == fold else train).append(case)
    return pairs


def _value(case: Case, column: str | Callable[[Case], Hashable]) -> str:
    if callable(column):
        return str(column(case))
    text = case.id if squashed(column) == "id" else cell_of(case, column)
    if not text or (is_blank(text) and _COLUMN.fullmatch(squashed(column))):
        raise DataError(f"case {case.id} has nothing for {column}. Fill that in for every case.")
    return text
