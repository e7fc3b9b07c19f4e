"""What a resumed training must find unchanged: its options, cases, network and recipe."""

import ast
import contextlib
import hashlib
import inspect
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from segloader._core.checks import some
from segloader.augment import Augmentation
from segloader.augment.step import flattened
from segloader.cache.store import Store
from segloader.decoding.preprocess import name_of
from segloader.spec.classes import labelled_classes
from segloader.spec.patch_spec import PatchSpec
from segloader.workflow import network_files


@dataclass(frozen=True)
class TrainingPlan:
    """What a training was asked for and what it chose.

    Attributes:
        options: The text of each option, by its flag.
        cases: A digest of each case, by its id.
        pieces: Digests of the split, the network and the recipe, by their names in messages.
    """

    options: dict[str, Any]
    cases: dict[str, str]
    pieces: dict[str, str]
    size: str
    batch_size: int
    reasons: list[str]

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "TrainingPlan":
        if saved["size"] not in ("small", "large") or saved["batch_size"] < 1:
            raise ValueError("no such size")
        return cls(**{field.name: saved[field.name] for field in fields(cls)})

    def other_option(self, options: Mapping[str, Any]) -> str | None:
        """How the training was started, such as "with steps=12", if `options` differ."""
        for flag, value in options.items():
            if (before := self.options.get(flag)) != value:
                name = flag.removeprefix("--").replace("-", "_")
                how = f"without {name}=" if before is None else f"with {name}={before}"
                return f"with another {name}=" if len(how) > 60 else how
        return None

    def change(self, now: "TrainingPlan") -> str | None:
        """The cases or the piece that differ, as the subject and verb of a sentence."""
        ids = sorted(self.cases.keys() | now.cases.keys())
        if other := [name for name in ids if self.cases.get(name) != now.cases.get(name)]:
            return f"the scans or labels of {some(other)} have changed, come or gone"
        pieces = (name for name, value in self.pieces.items() if now.pieces.get(name) != value)
        return next((f"the {name} has changed" for name in pieces), None)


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
    """Digests of each case's voxels after `reader` and `preprocess`, wherever its files lie.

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
            voxels.image[:, s.grid.shape[0] // 3, :4096, :4096],
            *voxels.locations.values(),
        )
    return digests


def scan_digests(store: Store) -> dict[str, set[str]]:
    """A digest of each channel of each case, by which it is known under another id or label."""
    digests = {}
    for case, s in zip(store.cases, store.summaries, strict=True):
        channels = zip(s.minimum, s.maximum, s.mean, s.std, strict=True)
        figures = ([f"{one:.6g}" for one in channel] for channel in channels if channel[-1])
        digests[case.id] = {digest(sorted(s.grid.shape), one) for one in figures}
    return digests


def outline(model: Any) -> tuple[list[str], list[tuple[int, ...]]]:
    """The kinds of a network's layers, and the shapes of its weights."""
    kinds = [type(layer).__name__ for layer in model.layers]
    return kinds, [tuple(one.shape) for one in model.weights]


def digest(*parts: Any) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(part.tobytes() if isinstance(part, np.ndarray) else ascii(part).encode())
    return total.hexdigest()[:16]


def steps_text(recipe: Augmentation) -> str:
    """The steps as written, without the addresses that differ between processes."""
    steps = ", ".join(map(repr, [*recipe.image, *recipe.array]))
    return re.sub(r" at 0x[0-9a-fA-F]+", "", steps) or "none"


def recipe_digest(recipe: Augmentation, function: Any) -> str:
    """Of the steps and their settings. `function` is the user's that made them, or None."""
    steps = [getattr(step, "func", step) for step in flattened([*recipe.image, *recipe.array])]
    kinds = [step if inspect.isroutine(step) else type(step) for step in steps]
    own = [kind for kind in kinds if not str(kind.__module__).startswith("segloader.")]
    return digest(steps_text(recipe), _source(own, function))


def network_digest(model: Any, function: Any) -> str:
    """Of a user's model's config, with numbers for the names that Keras makes up, and its code."""
    text = json.dumps(network_files.for_prediction(json.loads(model.to_json())))
    text = re.sub(r'"shared_object_id": \d+', "", text)
    names = dict.fromkeys(re.findall(r'"name": ("[^"]*")', text))
    numbers = {name: str(number) for number, name in enumerate(names)}
    text = re.sub(
        r'("name": |"keras_history": \[|_layers": \[+|\], \[)("[^"]*")',
        lambda found: found[1] + numbers.get(found[2], found[2]),
        text,
    )
    return digest(text, _source(network_files.own_objects(model).values(), function))


def _source(own: Iterable[Any], function: Any) -> list[str]:
    """The code of the user's own layers or steps, without comments and layout.

    That is their modules, that of the `function` which made them, and the modules in the same
    folder from which those import. Stock layers and steps need none: their settings say it all.
    """
    own = list(own)
    pending, texts = [inspect.getmodule(one) for one in own and [*own, function]], {}
    while pending:
        file = getattr(module := pending.pop(), "__file__", None)
        if module is None or file is None or file in texts:
            continue
        with contextlib.suppress(OSError, TypeError):  # compiled code has no source
            texts[file] = ast.unparse(ast.parse(inspect.getsource(module)))
            for used in map(inspect.getmodule, list(vars(module).values())):
                if Path(getattr(used, "__file__", None) or "").parent == Path(file).parent:
                    pending.append(used)
    return sorted(texts.values())
