"""Which cases each fold holds out."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from segloader._core.checks import some, warn
from segloader.cache.store import Store
from segloader.cases.case import Case
from segloader.cases.splits import k_fold
from segloader.errors import DataError
from segloader.spec.classes import classes_of
from segloader.spec.patch_spec import PatchSpec
from segloader.workflow.patients import patients_of

_FEWEST = 3  # patients of whom one is held out
_ENOUGH = 20  # patients to validate on

Pair = tuple[list[Case], list[Case]]


class Split(NamedTuple):
    """Each fold's cases for training and for validation, and a sentence that says so."""

    folds: list[Pair]
    held_out: bool
    text: str


def classes_in(store: Store, spec: PatchSpec) -> dict[str, set[int]]:
    """By each case's id, the classes above 0 that its label holds."""
    classes, wanted = classes_of(spec), set(range(1, spec.num_classes))
    return {
        case.id: {classes.of(value) or 0 for value in summary.label_values} & wanted
        for case, summary in zip(store.cases, store.summaries, strict=True)
    }


def split(
    cases: Sequence[Case],
    holds: dict[str, set[str]],
    folds: int | None,
    column: str | None,
    seed: int,
) -> Split:
    """Without `folds`, a fifth of the patients is held out, or of many as little as a tenth.

    `holds` names each case's classes. Cases are spread over the folds by their rarest one.
    """
    patients, source = patients_of(cases, column)
    count = len(set(patients.values()))
    whose = f"{_counted(len(cases), 'case')} of {_counted(count, 'patient')}, {source}"
    way_out = " If the cases are of different patients, pass --patient id." * (count < len(cases))
    if count < (2 if folds else _FEWEST):
        warn(
            f"with {whose}, none can be held out. One model is trained, and validated on its own "
            f"training cases, so its scores say nothing of new scans.{way_out}"
        )
        text = f"Validation: on the training cases themselves ({whose}), which flatters the scores."
        return Split([(list(cases), list(cases))], False, text)
    if folds and count < folds:
        raise DataError(f"{whose}, cannot fill {folds} folds. Pass --folds {count}.{way_out}")

    counts = Counter(name for names in holds.values() for name in names)

    def rarest(case: Case) -> str:
        return min(holds[case.id], key=lambda name: (counts[name], name), default="")

    def lacking(part: list[Case]) -> list[str]:
        return sorted(counts.keys() - {name for case in part for name in holds[case.id]})

    def flaws(pair: Pair) -> tuple[float, ...]:
        return len(lacking(pair[0])), len(lacking(pair[1])), abs(len(pair[1]) - len(cases) / parts)

    parts = folds or min(count, max(5, min(count // _ENOUGH, 10)))
    pairs = k_fold(cases, parts, seed=seed, group=lambda case: patients[case.id], stratify=rarest)
    pairs = [pair for pair in pairs if pair[1]]
    pairs = pairs if folds else [min(pairs, key=flaws)]
    if unseen := sorted({name for train, _ in pairs for name in lacking(train)}):
        warn(f"too few patients have {some(unseen)}, so a model is trained without any example.")
    if unscored := lacking([case for _, held in pairs for case in held]):
        warn(f"no held-out case has {some(unscored)}, so the scores cannot show how that is found.")
    what = f"{len(pairs)} folds over" if folds else f"{len(pairs[0][1]):,} held out of"
    return Split(pairs, True, f"Validation: {what} {whose}.")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
