"""Keeping mirroring and the removal of parts only where they raise the held-out cases' Dice."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from segloader._core.files import folder_in
from segloader.images.scan import Scan
from segloader.inference.predict import writing
from segloader.inference.predict.postprocessing import cleaned
from segloader.inference.preprocessed_grid import anchors
from segloader.inference.scores.scoring import Scorer
from segloader.inference.scores.summary import dice_columns
from segloader.loaders import TestLoader
from segloader.loaders.base import reader_of
from segloader.spec.classes import classes_of

_LEAST_GAIN = 1e-4
_PARTS = (10, 100, 1000)  # voxels of the median scan below which parts are tried for removal

Folds = Sequence[tuple[TestLoader, Any]]
"""Each fold's held-out cases, and its model."""


@dataclass
class Finish:
    """Options of `TestLoader.predict`, and sentences on why."""

    mirror: str = ""
    largest_component: list[int] = field(default_factory=list)
    min_volume: dict[int, float] = field(default_factory=dict)
    reasons: list[str] = field(default_factory=list)

    @property
    def options(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "reasons"}


def chosen_finish(folds: Folds, axes: str, from_logits: bool, folder: Path) -> Finish:
    """`axes` are those that the training mirrored. Trial predictions pass through `folder`."""
    finish = Finish()
    with folder_in(folder) as scratch:
        best = scratch / "plain"
        scores = predicted(folds, best, from_logits=from_logits, tolerance=None)
        if axes:
            options = {"from_logits": from_logits, "tolerance": None, "mirror": axes}
            mirrored = predicted(folds, scratch / "mirrored", **options)
            gain, is_real = gain_of(scores, mirrored, dice_columns(scores, folds[0][0].spec))
            verdict = "kept" if is_real else "left out"
            finish.reasons.append(f"Mirroring {axes} in prediction: {verdict} (Dice {gain:+.4f}).")
            if is_real:
                finish.mirror, scores, best = axes, mirrored, scratch / "mirrored"
        _choose_removal(finish, folds, scores, best)
    return finish


def predicted(folds: Folds, folder: Path, **options: Any) -> pd.DataFrame:
    """The scores of each fold's cases under its own model, with the fold's number."""
    tables = [
        loader.predict(model, folder, **options).assign(fold=number)
        for number, (loader, model) in enumerate(folds)
    ]
    return pd.concat(tables)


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


def _choose_removal(finish: Finish, folds: Folds, scores: pd.DataFrame, folder: Path) -> None:
    """For each class apart, or for all together where regions tie them."""
    spec = folds[0][0].spec
    grids = [s.file_grid for loader, _ in folds for s in reader_of(loader).store.summaries]
    voxel = float(np.median([math.prod(grid.spacing) / 1000 for grid in grids]))
    rules: list[float | None] = [*(float(f"{count * voxel:.3g}") for count in _PARTS), None]
    tables = _scores_after(rules, folds, folder)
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
        gains = [gain_of(scores, table[columns].where(known), columns) for table in tables]
        if real := [n for n, (_, is_real) in enumerate(gains) if is_real]:
            best = max(real, key=lambda n: gains[n][0])  # of equals, the mildest
            if (ml := rules[best]) is None:
                finish.largest_component += group
            else:
                finish.min_volume |= dict.fromkeys(group, ml)
            name = "all regions" if spec.regions else classes_of(spec).name(group[0])
            rule = "all but the largest part" if ml is None else f"parts under {ml:g} ml"
            kept.setdefault(rule, []).append(f"{name} (Dice {gains[best][0]:+.4f})")
    finish.reasons += [f"Removing {rule}: kept for {', '.join(of)}." for rule, of in kept.items()]
    if not kept:
        finish.reasons.append("Removing small or lesser parts: left out, as no gain shows.")


def _scores_after(rules: Sequence[float | None], folds: Folds, folder: Path) -> list[pd.DataFrame]:
    """A table for each least volume in ml, or for None, which keeps the largest part alone."""
    spec = folds[0][0].spec
    scorer, numbers = Scorer(spec, None), range(1, spec.num_classes)
    stores = [reader_of(loader).store for loader, _ in folds]
    cases = [(store, *placed) for store in stores for placed in enumerate(anchors(store))]
    rows: list[dict[str, Any]] = [{} for _ in rules]
    for store, index, anchor in tqdm(cases, "Trying post-processing", unit="case", delay=1):
        case, summary = store.cases[index], store.summaries[index]
        grid, path = summary.file_grid, writing.label_path(case, folder)
        scan = scorer.read(path, case, grid, summary.file_ndim, store.recipe)
        truth = scorer.truth(store, index, anchor)
        for table, ml in zip(rows, rules, strict=True):
            classes = cleaned(
                scan.voxels[0],
                spec,
                voxel_ml=math.prod(grid.spacing) / 1000,
                largest=numbers if ml is None else (),
                min_volume={} if ml is None else dict.fromkeys(numbers, ml),
            )
            table[case.id] = scorer.score(Scan(classes[None], scan.grid), truth)
    return [pd.DataFrame.from_dict(table, orient="index") for table in rows]
