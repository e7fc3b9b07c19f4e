"""What a resumed training must find as it was: its options, its cases and its pieces."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from segloader._core.checks import some
from segloader.augment import Augmentation
from segloader.cache.store import Store
from segloader.decoding.preprocess import name_of
from segloader.spec.classes import labelled_classes
from segloader.spec.patch_spec import PatchSpec
from segloader.workflow.training_folder import Plan


def as_flags(options: Mapping[str, Any]) -> dict[str, str | None]:
    """Each option as text, by its flag."""

    def text(value: Any) -> str:
        if isinstance(value, list | tuple):
            return " ".join(map(text, value))
        return name_of(value) if callable(value) else str(value).removesuffix(".0")

    return {
        f"--{name.replace('_', '-')}": text(value) if value else None
        for name, value in options.items()
    }


def case_digests(store: Store, spec: PatchSpec, labelled: str | None) -> dict[str, str]:
    """Of what each case holds, and not of where its files are or when they were copied.

    Statistics, one slice and the sampled places of the label stand for the voxels, so that a
    large data set is not read once more.
    """
    known, digests = labelled_classes(spec, store.cases, labelled), {}
    for number, (case, s) in enumerate(zip(store.cases, store.summaries, strict=True)):
        voxels = store.open(number)
        figures = [*s.grid.affine.ravel().round(4) + 0, *s.minimum, *s.maximum, *s.mean, *s.std]
        digests[case.id] = digest(
            ([f"{one:.5g}" for one in figures], s.grid.shape, s.label_values, s.label_counts),
            None if known is None else known[number],
            voxels.image[:, s.grid.shape[0] // 3],
            *voxels.locations.values(),
        )
    return digests


def digest(*parts: Any) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(part.tobytes() if isinstance(part, np.ndarray) else ascii(part).encode())
    return total.hexdigest()[:16]


def steps_text(recipe: Augmentation) -> str:
    """The same in every process."""
    steps = ", ".join(map(repr, [*recipe.image, *recipe.array]))
    return re.sub(r" at 0x[0-9a-fA-F]+", "", steps) or "none"


def changes(before: Plan, now: Plan) -> str | None:
    """What differs, as the subject and verb of a sentence."""
    ids = sorted(before.cases.keys() | now.cases.keys())
    if other := [name for name in ids if before.cases.get(name) != now.cases.get(name)]:
        many = len(other) > 1
        return (
            f"the case{'s' * many} {some(other)} {'have' if many else 'has'} changed, come or gone"
        )
    pieces = (name for name, value in now.pieces.items() if before.pieces.get(name) != value)
    return next((f"the {name} has changed" for name in pieces), None)
