"""Which classes are known by their side, and which axis runs from side to side."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from segloader.spec.patch_spec import PatchSpec

_WORDS = re.compile(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*|\d+|[左右]")
# Words that say a side by themselves. Cleft, bright and upright do not.
_LEFT = re.compile(r"(?<!c)left|^l$|^(link[es]|gauche|izquierd|esquerd|sinist)|左")
_RIGHT = re.compile(r"(?<![bp])right|^r$|^(recht[es]|droit|derech|direit|de[sx]te?r[aou]?$)|右")
# These do so only where two names differ in nothing else, as LUL and RUL do, but not LV and RV.
_PAIRS = [("^lt$", "rt"), ("^lh$", "rh"), ("^li$", "re"), ("^sin$", "dex")]
_PAIRS += [(r"^l(?=\d|..)", "r"), ("(?<=..)l$", "r")]


def left_right_axis(orientation: str | None) -> str:
    """The letter of the axis that runs between the patient's left and right."""
    return next(a for a, to in zip("xyz", orientation or "LPS", strict=True) if to in "LR")


def sided_classes(spec: PatchSpec) -> dict[int, str]:
    """The classes whose names, in `class_names` and `label_map`, say one side and not both."""
    named = [(name, n) for n, name in enumerate(spec.class_names or ())]
    named += [(key, n) for key, n in (spec.label_map or {}).items() if isinstance(key, str)]
    words = {name: " ".join(_WORDS.findall(name)).lower() for name, _ in named}
    said: dict[int, dict[str, str]] = {}
    sides = _sides(set(words.values()))
    for name, number in named:
        if side := sides.get(words[name]):
            said.setdefault(number, {}).setdefault(side, name)
    return {n: name for n, names in said.items() if len(names) == 1 for name in names.values()}


def _sides(names: Collection[str]) -> dict[str, str]:
    """The side of each name that has one. The names are lower-case words, with spaces between."""
    paired: dict[str, str] = {}
    stated: dict[str, str] = {}
    for name in sorted(names):
        words = name.split()
        for n, word in enumerate(words):
            if _LEFT.search(word) or _RIGHT.search(word):
                stated.setdefault(name, "left" if _LEFT.search(word) else "right")
            for left, right in _PAIRS:
                twin = " ".join([*words[:n], re.sub(left, right, word), *words[n + 1 :]])
                if twin != name and twin in names:
                    paired |= {name: "left", twin: "right"}
    return paired | stated
