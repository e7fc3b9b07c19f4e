"""Choosing mirroring and the removal of small parts, where they raise the Dice of some cases."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from segloader._core.files import folder_in
from segloader.images.scan import Scan
from segloader.inference.predict import writing
from segloader.inference.predict.postprocessing import cleaned
from segloader.inference.scores.metrics import Units
from segloader.inference.scores.scoring import Scorer
from segloader.inference.scores.summary import dice_columns
from segloader.loaders import TestLoader
from segloader.loaders.base import reader_of
from segloader.spec.classes import classes_of
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import anchors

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
    trials: Trials, subsets: Sequence[Sequence[str]], axes: str, from_logits: bool, folder: Path
) -> list[Postprocessing]:
    """A choice for each subset of the cases' ids, which only that subset's scores decide.

    `axes` are those that may be mirrored. Trial predictions pass through `folder`.
    """
    spec = trials[0][0].spec
    summaries = [one for loader, _ in trials for one in reader_of(loader).store.summaries]
    voxel = float(np.median([math.prod(one.file_grid.spacing) / 1000 for one in summaries]))
    units = Units.of(summaries[0])
    rules: dict[float | None, str] = {
        ml: f"parts under {units.volume_text(ml)}"
        for ml in (float(f"{n * voxel:.3g}") for n in _PARTS)
    }
    rules[None] = "all but the largest part"

    @cache
    def scores(mirror: str) -> pd.DataFrame:
        options = {"from_logits": from_logits, "tolerance": None, "mirror": mirror}
        return pd.concat(
            loader.predict(model, scratch / f"mirror_{mirror}" / str(number), **options)
            for number, (loader, model) in enumerate(trials)
        )

    @cache
    def after_removal(mirror: str) -> dict[float | None, pd.DataFrame]:
        return _scores_after(list(rules), trials, scratch / f"mirror_{mirror}")

    def choose(ids: list[str]) -> Postprocessing:
        choice, plain = Postprocessing(), scores("").loc[ids]
        if axes:
            gain, is_real = gain_of(plain, scores(axes).loc[ids], dice_columns(plain, spec))
            verdict = "kept" if is_real else "left out"
            choice.reasons.append(f"Mirroring {axes} in prediction: {verdict} (Dice {gain:+.4f}).")
            choice.mirror = axes * is_real
        tables = {ml: table.loc[ids] for ml, table in after_removal(choice.mirror).items()}
        _choose_removal(choice, spec, scores(choice.mirror).loc[ids], tables, rules)
        return choice

    with folder_in(folder) as scratch:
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
    scores: pd.DataFrame,
    tables: dict[float | None, pd.DataFrame],
    rules: dict[float | None, str],
) -> None:
    """Add the best rule for each class, or for all together where regions tie them."""
    numbers = list(range(1, spec.num_classes))
    groups = (
        [(numbers, dice_columns(scores, spec))]
        if spec.regions
        else [([n], [f"dice_{n}"]) for n in numbers]
    )
    kept: dict[str, list[str]] = {}
    for group, columns in groups:
        if not all(scores[name.replace("dice", "label_volume")].sum() for name in columns):
            continue  # no case shows what true parts would be lost
        known = scores[columns].notna()  # which a class that nobody labelled is not
        gains = {ml: gain_of(scores, tables[ml][columns].where(known), columns) for ml in rules}
        if real := [ml for ml, (_, is_real) in gains.items() if is_real]:
            best = max(real, key=lambda ml: gains[ml][0])  # of equals, the mildest
            if best is None:
                choice.largest_component += group
            else:
                choice.min_volume += [(number, best) for number in group]
            name = "all regions" if spec.regions else classes_of(spec).name(group[0])
            kept.setdefault(rules[best], []).append(f"{name} (Dice {gains[best][0]:+.4f})")
    choice.reasons += [f"Removing {rule}: kept for {', '.join(of)}." for rule, of in kept.items()]
    if not kept:
        choice.reasons.append("Removing small or lesser parts: left out, as no gain shows.")


def _scores_after(
    rules: Sequence[float | None], trials: Trials, folder: Path
) -> dict[float | None, pd.DataFrame]:
    """A table for each least volume in ml, and for None, which keeps the largest part alone."""
    spec = trials[0][0].spec
    scorer, numbers = Scorer(spec, None), range(1, spec.num_classes)
    stores = [reader_of(loader).store for loader, _ in trials]
    cases = [(n, *placed) for n, store in enumerate(stores) for placed in enumerate(anchors(store))]
    rows: dict[float | None, dict[str, Any]] = {ml: {} for ml in rules}
    for trial, index, anchor in tqdm(cases, "Trying post-processing", unit="case", delay=1):
        store = stores[trial]
        case, summary = store.cases[index], store.summaries[index]
        grid, path = summary.file_grid, writing.label_path(case, folder / str(trial))
        scan = scorer.read(path, case, grid, summary.file_ndim, store.options)
        truth = scorer.truth(store, index, anchor)
        for ml, table in rows.items():
            classes = cleaned(
                scan.voxels[0],
                spec,
                voxel_ml=math.prod(grid.spacing) / 1000,
                largest=numbers if ml is None else (),
                min_volume={} if ml is None else dict.fromkeys(numbers, ml),
            )
            table[case.id] = scorer.score(Scan(classes[None], scan.grid), truth)
    return {ml: pd.DataFrame.from_dict(table, orient="index") for ml, table in rows.items()}
