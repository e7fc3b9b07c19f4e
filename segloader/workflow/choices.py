"""A spec and a recipe in words, for the training's report and an exported model's README."""

import re
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING, Any

from segloader._core.checks import counted, some
from segloader.augment import Augmentation, Flip, OneOf, Rotate
from segloader.augment.step import name_of
from segloader.inference.predict.models import painting_order
from segloader.spec.classes import class_values, classes_of
from segloader.spec.normalisers import CT, PET, HistogramMatch, Mask, Quantiles, Window, ZScore
from segloader.spec.patch_spec import PatchSpec, pyramid_of
from segloader.spec.stores import smoothing_of

if TYPE_CHECKING:
    from segloader.workflow.model_folder import Description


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


def readme(model: "Description") -> str:
    """How to predict with an exported model, for someone without segloader."""
    spec, name = model.spec, classes_of(model.spec).name
    steps = filter(None, [*_steps_before(model), *_steps_after(model)])
    lines = [
        "# A segmentation model in ONNX\n",
        "With `segloader[onnx]`, run `segloader predict THIS_FOLDER SCANS OUT`. Without it:\n",
        *(f"{number}. {step}" for number, step in enumerate(steps, 1)),
        "\n| Class | Name | Value in label files |\n|---|---|---|",
        *(f"| {k} | {name(k)} | {value} |" for k, value in enumerate(class_values(spec))),
    ]
    return "\n".join(lines) + "\n"


def _steps_before(model: "Description") -> list[object]:
    """From a scan to the networks' input. A step that is not needed is false."""
    spec, axes = model.spec, ", ".join("zyx"[-model.spec.ndim :])
    each = spec.normalize if isinstance(spec.normalize, Sequence) else [spec.normalize]
    names, needs = model.channel_names, [*filter(None, [model.reader]), *model.preprocess]
    scaling = "".join(
        f"\n   - Channel {n}{f' ({names[n]})' if names else ''}: {_formula(each[n % len(each)])}."
        for n in range(model.channels)
    )
    fit = "keeping its proportions in mm" if spec.resize == "pad" else "stretching it"
    spacing = ", ".join(f"{mm:g}" if mm else "its own" for mm in spec.spacing or ())
    return [
        model.channels == 3 and not names and "Read a colour picture as red, green and blue.",
        spec.suv and "Convert PET to SUV by body weight.",
        model.settings.resample and "Resample any channel from another grid onto the first's.",
        needs and f"Apply the author's functions {some(needs, 20)}, which are not in this folder.",
        spec.orientation and f"Swap and flip axes until x, y and z point to {spec.orientation}.",
        smoothing_of(spec)
        and "Smooth each axis that will shrink by f, by a Gaussian of σ = √(f² − 1) / 2 voxels.",
        f"Normalise each channel of the whole scan:{scaling}",
        spacing and f"Resample it ({spec.interpolation}) to ({axes}) = ({spacing}) mm.",
        spec.resize and f"Resize it ({spec.interpolation}) to one window, {fit}.",
        f"Cut windows of ({axes}) = {spec.shape} that overlap by {model.settings.overlap:.0%}. "
        "Centre a smaller scan, and pad it with 0.",
        spec.context and f"Replace each channel by its slices −{spec.context} to +{spec.context}.",
    ]


def _steps_after(model: "Description") -> list[object]:
    own, axes = model.settings, ", ".join("zyx"[-model.spec.ndim :])
    painted = [f"channel {n} as class {k}" for n, k in painting_order(model.spec.regions or ())]
    activation = "a sigmoid" if painted else "a softmax, or a sigmoid for a lone channel"
    return [
        f"Run each `network_*.onnx` on float32 (batch, channels, {axes}). It gives "
        f"{'logits' if own.from_logits else 'scores'} in that layout.",
        own.from_logits and f"Turn those into scores by {activation}.",
        "Average the networks' scores.",
        own.mirror and f"Also average over every way to mirror along {some(own.mirror)}.",
        "Blend the windows with Gaussian weights, whose σ is an eighth of the window.",
        "Resample the scores linearly onto the scan's grid.",
        painted and f"Where the score exceeds 0.5, paint in turn {', '.join(painted)}.",
        not painted and "The highest channel is the class. A lone channel is class 1 above 0.5.",
        *(f"Remove the parts of class {k} under {ml:g} ml." for k, ml in own.min_volume.items()),
        *(f"Keep only the largest part of class {k}." for k in own.largest_component),
    ]


def _formula(one: Any) -> str:
    match one:
        case CT(low=low, high=high, mean=mean, std=std):
            return f"clip from {low:g} to {high:g}, subtract {mean:g} and divide by {std:g}"
        case Window(low=low, high=high):
            return f"clip from {low:g} to {high:g}, and map those to 0 and 1"
        case Quantiles(low=low, high=high):
            return f"clip to its quantiles {low:g} and {high:g}, and map those to 0 and 1"
        case ZScore(nonzero=nonzero):
            zeros = ". Leave zeros out of both, and keep them 0" * nonzero
            return f"subtract its mean and divide by its standard deviation{zeros}"
        case PET():
            return "map the SUVs 0, ¼, ½, 1, 2 … 32 to −1, −0.5, 0 … 3, linearly and clipped beyond"
        case HistogramMatch(levels=levels, landmarks=landmarks):
            return f"map its quantiles {levels} to {landmarks}, linearly between and clipped beyond"
    return "keep its values" + ", and resample it by nearest voxel" * isinstance(one, Mask)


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
        case PET():
            return "on a logarithmic scale of SUV, alike in all scans"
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
