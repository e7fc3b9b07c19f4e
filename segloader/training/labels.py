"""Bring labels and sample weights of any of the loaders' forms to the form of a model's output."""

from collections.abc import Sequence
from typing import Any

from keras import ops

Regions = tuple[tuple[int, ...], ...]


def as_regions(regions: Sequence[Sequence[int]] | None) -> Regions | None:
    """Regions as plain tuples, which a saved model's JSON can hold."""
    if regions is None:
        return None
    return tuple(tuple(int(number) for number in region) for region in regions)


def flatten(
    y_true: Any, y_pred: Any, sample_weight: Any, regions: Regions | None
) -> tuple[Any, Any, Any, Any]:
    """Return targets and outputs as (batch, voxels, channels), and weights as (batch, voxels, 1).

    The fourth is None, unless the sample weights have a last axis of classes, as they do for partly
    labelled cases. It is then (batch, 1, channels), and 1 for a channel that is not labelled.

    All are float32, whatever the model's precision: half precision cannot sum a patch.
    """
    y_true, y_pred = ops.convert_to_tensor(y_true), ops.cast(y_pred, "float32")
    rank, channels = len(y_pred.shape), y_pred.shape[-1]
    if regions is not None and channels != len(regions):
        raise ValueError(
            f"The model gives {channels} channels for {len(regions)} regions. "
            "End it with one sigmoid channel per region."
        )
    if len(y_true.shape) == rank and y_true.shape[-1] == 1 and channels > 1:
        y_true = y_true[..., 0]
    if len(y_true.shape) == rank - 1:
        y_true = _dense(ops.cast(y_true, "int32"), channels, regions)
    elif channels == 1 and y_true.shape[-1] == 2 and regions is None:
        y_true = y_true[..., 1:]
    if len(y_true.shape) != rank or any(
        None not in sizes and sizes[0] != sizes[1]
        for sizes in zip(y_true.shape, y_pred.shape, strict=True)
    ):
        raise ValueError(
            f"Labels of shape {tuple(y_true.shape)} do not fit an output of shape "
            f"{tuple(y_pred.shape)}. The model must keep the patch's shape, and give one channel "
            "per class."
        )
    weights, unknown = ops.ones_like(y_pred[..., :1]), None
    if sample_weight is not None:
        sample_weight = ops.cast(sample_weight, "float32")
        while len(sample_weight.shape) < rank:
            sample_weight = ops.expand_dims(sample_weight, -1)
        if (sample_weight.shape[-1] or 1) > 1:
            unknown = _unknown(sample_weight, channels, regions)
            sample_weight = sample_weight[..., :1]
        weights = weights * sample_weight
    batch, arrays = ops.shape(y_pred)[0], (ops.cast(y_true, "float32"), y_pred)
    true, output = (ops.reshape(one, (batch, -1, channels)) for one in arrays)
    return true, output, ops.reshape(weights, (batch, -1, 1)), unknown


def _unknown(by_class: Any, channels: int, regions: Regions | None) -> Any:
    count = by_class.shape[-1]
    groups = regions or ([(n,) for n in range(channels)] if channels > 1 else [(1,)])
    if count <= max(map(max, groups)) or (regions is None and count != max(channels, 2)):
        raise ValueError(f"Weights for {count} classes do not fit {channels} output channels.")
    flat = ops.reshape(by_class, (ops.shape(by_class)[0], -1, count))
    lacking = ops.cast(ops.equal(ops.max(flat, axis=1, keepdims=True), 0), "float32")
    by_group = [ops.max(ops.take(lacking, list(group), axis=-1), axis=-1) for group in groups]
    return ops.stack(by_group, axis=-1)


def _dense(classes: Any, channels: int, regions: Regions | None) -> Any:
    if regions is None and channels > 1:
        return ops.one_hot(classes, channels)
    members = [
        ops.any(ops.stack([ops.equal(classes, number) for number in region]), axis=0)
        for region in regions or ((1,),)
    ]
    return ops.stack(members, axis=-1)
