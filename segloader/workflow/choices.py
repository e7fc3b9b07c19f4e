"""A spec and a recipe in words, for the training's report."""

import re
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from segloader._core.checks import counted, some
from segloader.augment import Augmentation, Flip, OneOf, Rotate
from segloader.augment.step import name_of
from segloader.spec.classes import classes_of
from segloader.spec.normalisers import CT, HistogramMatch, Mask, Quantiles, Window, ZScore
from segloader.spec.patch_spec import PatchSpec, pyramid_of


def spec_sentences(spec: PatchSpec) -> list[str]:
    patch = f"{'×'.join(map(str, spec.shape))} {'pixels' if spec.ndim == 2 else 'voxels'}"
    if spec.spacing:
        patch += f" of {'×'.join(f'{mm:.3g}' if mm else 'any' for mm in spec.spacing)} mm"
    else:
        patch += ", into which each scan is fitted" if spec.resize else " of each file's own size"
    patch += f", with {counted(spec.context, 'slice')} on either side" * bool(spec.context)
    patch += f", and {counted(len(pyramid_of(spec)), 'coarser label')}" * bool(pyramid_of(spec))
    classes = some(map(classes_of(spec).name, range(1, spec.num_classes)), 20)
    classes += f", learnt as {counted(len(spec.regions), 'region')}" if spec.regions else ""
    each, names = spec.normalize, spec.channel_names
    if isinstance(each, Sequence):
        named = zip(names or [f"channel {n}" for n in range(len(each))], each, strict=True)
        scaling = "; ".join(f"{name} is {_normaliser(one)}" for name, one in named)
    else:
        scaling = _normaliser(each) + (f" ({some(names, 20)})" if names else "")
    return [f"Classes: {classes}.", f"Intensities: {scaling}.", f"Patches: {patch}."]


def _normaliser(one: Any) -> str:
    match one:
        case CT(low=low, high=high):
            return f"clipped from {low:.4g} to {high:.4g}, and standardised alike in all scans"
        case Window(low=low, high=high):
            return f"clipped from {low:.4g} to {high:.4g}, and scaled from 0 to 1"
        case Quantiles(low=low, high=high):
            return f"scaled between each scan's percentiles {100 * low:g} and {100 * high:g}"
        case ZScore(nonzero=nonzero):
            return "standardised scan by scan" + ", leaving zeros out" * nonzero
        case HistogramMatch():
            return "matched to the training scans' histogram"
    return "kept as a mask" if isinstance(one, Mask) else "kept as in the files"


def recipe_sentence(recipe: Augmentation) -> str:
    return f"Augmentation: {'; '.join(map(_step, [*recipe.image, *recipe.array])) or 'none'}."


def _step(step: Any) -> str:
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name_of(step)).lower()
    settings = sorted(fields(step), key=lambda f: bool(f.kw_only)) if is_dataclass(step) else []
    values = (getattr(step, f.name) for f in settings if f.name not in ("p", "p_channel"))
    amount = next((value for value in values if value is not None), None)
    if isinstance(step, OneOf):
        text = f"either {' or '.join(map(_step, step.steps))},"
    elif isinstance(step, Flip):
        text = f"mirroring along {some(step.axes)}"
    elif isinstance(step, Rotate) and not isinstance(amount, tuple):
        text = f"turns of up to {amount}°"
    elif isinstance(amount, tuple | int | float):
        text += f" of {' to '.join(map(str, amount if isinstance(amount, tuple) else [amount]))}"
    share = getattr(step, "p", 1)
    return text + f" in {share:.0%} of patches" * (share < 1)
