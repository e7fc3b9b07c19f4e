"""Choosing mirroring and the removal of small parts, where they raise the Dice of some cases."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

from segloader.inference.predict.pipeline import Prediction, Settings
from segloader.inference.scores.metrics import Units, dice_columns, score_table
from segloader.inference.scores.scoring import Scorer
from segloader.loaders.base import reader_of
from segloader.loaders.test import TestLoader, prediction_of
from segloader.spec.classes import classes_of
from segloader.spec.patch_spec import PatchSpec

_LEAST_GAIN = 1e-4
_PARTS = (10, 100, 1000)  # voxels of the median scan below which parts are tried for removal

Trials = Sequence[tuple[TestLoader, Any]]
"""Cases to try the choices on, each with the model that predicts them."""


@dataclass
class Postprocessing:
    """Options of `TestLoader.predict`, and sentences on why. Classes go by number."""

    mirror: str = ""
    largest_component: list[int] = field(default_factory=list)
    min_volume: list[tuple[int, float]] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)

    @property
    def options(self) -> dict[str, Any]:
        removal = {"largest_component": self.largest_component, "min_volume": dict(self.min_volume)}
        return {"mirror": self.mirror, **removal}


def choose_postprocessing(
    trials: Trials, subsets: Sequence[Sequence[str]], axes: str, from_logits: bool
) -> list[Postprocessing]:
    """A choice for each subset of the cases' ids, which only that subset's scores decide.

    `axes` are those that may be mirrored.
    """
    spec, plain = trials[0][0].spec, Settings("", (), {}, from_logits, 0.5)
    summaries = [one for loader, _ in trials for one in reader_of(loader).store.summaries]
    voxel = float(np.median([math.prod(one.file_grid.spacing) / 1000 for one in summaries]))
    numbers, units = tuple(range(1, spec.num_classes)), Units.of(summaries[0])
    rules = {"": plain}  # by the words for what they remove, the mildest first
    for ml in (float(f"{n * voxel:.3g}") for n in _PARTS):
        least = dict.fromkeys(numbers, ml)
        rules[f"parts under {units.volume_text(ml)}"] = replace(plain, min_volume=least)
    rules["all but the largest part"] = replace(plain, largest_component=numbers)

    @cache
    def scores(mirror: str) -> dict[str, pd.DataFrame]:
        rows: dict[str, dict[str, Any]] = defaultdict(dict)

        def score(prediction: Prediction, number: int, classes: np.ndarray, _: object) -> None:
            row_of = prediction.scoring(number, Scorer(spec, None))
            name = prediction.store.cases[number].id
            for rule, settings in rules.items():
                rows[rule][name] = row_of(prediction.cleaned(number, classes, settings))

        for loader, model in trials:
            each = prediction_of(loader, [(loader, [model])], replace(plain, mirror=mirror))
            each.run(range(len(loader.cases)), partial(score, each))
        return {rule: score_table(table) for rule, table in rows.items()}

    def choose(ids: list[str]) -> Postprocessing:
        choice, before = Postprocessing(), scores("")[""].loc[ids]
        if axes:
            gain = gain_of(before, scores(axes)[""].loc[ids], dice_columns(before, spec))[0]
            # Averaging seldom harms, and gains less on cases that were trained on than on new ones.
            choice.mirror = axes * (gain >= _LEAST_GAIN)
            verdict = "kept" if choice.mirror else "left out"
            choice.reasons.append(f"Mirroring {axes} in prediction: {verdict} (Dice {gain:+.4f}).")
        tables = {rule: table.loc[ids] for rule, table in scores(choice.mirror).items()}
        _choose_removal(choice, spec, tables, rules)
        return choice

    return [choose(list(ids)) for ids in subsets]


def gain_of(before: pd.DataFrame, after: pd.DataFrame, columns: list[str]) -> tuple[float, bool]:
    """The mean gain of the cases, and whether it is as large as its standard error.

    Where a class is in neither label nor prediction under one of the two, it counts as 1 there.
    """
    before, after = before[columns], after[columns]
    gains = (after.fillna(1) - before.fillna(1)).where(before.notna() | after.notna())
    by_case = gains.mean(axis="columns").dropna()
    if len(by_case) < 2:  # which has no standard error
        return float(by_case.sum()), False
    error = by_case.sem()
    # A gain in a single case equals the standard error, but for rounding.
    return float(by_case.mean()), bool(by_case.mean() >= max(0.999 * error, _LEAST_GAIN))


def _choose_removal(
    choice: Postprocessing,
    spec: PatchSpec,
    tables: dict[str, pd.DataFrame],
    rules: dict[str, Settings],
) -> None:
    """Add the best rule for each class, or for all together where regions tie them."""
    numbers, before = list(range(1, spec.num_classes)), tables[""]
    kept: dict[str, list[str]] = defaultdict(list)
    for group in [numbers] if spec.regions else [[number] for number in numbers]:
        columns = dice_columns(before, spec) if spec.regions else [f"dice_{group[0]}"]
        if not all(before[name.replace("dice", "label_volume")].sum() for name in columns):
            continue  # no case shows what true parts would be lost
        gains = {rule: gain_of(before, after, columns) for rule, after in tables.items()}
        if real := [rule for rule, (_, is_real) in gains.items() if is_real]:
            best = max(real, key=lambda rule: gains[rule][0])  # of equals, the mildest
            choice.largest_component += [n for n in group if n in rules[best].largest_component]
            choice.min_volume += [one for one in rules[best].min_volume.items() if one[0] in group]
            name = "all regions" if spec.regions else classes_of(spec).name(group[0])
            kept[best].append(f"{name} (Dice {gains[best][0]:+.4f})")
    choice.reasons += [f"Removing {rule}: kept for {', '.join(of)}." for rule, of in kept.items()]
    if not kept:
        choice.reasons.append("Removing small or lesser parts: left out, as no gain shows.")
