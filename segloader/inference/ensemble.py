"""Averaging models whose specs differ. As their windows do too, they meet on the file's grid."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from segloader._core.probe import PREDICT, span
from segloader.inference.assembly import IN_MEMORY, Allocate, Assembly, Layout
from segloader.inference.model_outputs import Decoder
from segloader.inference.models import Predictor
from segloader.inference.stitching import ScoreError


class Member(NamedTuple):
    """The models that share one spec, and how many they are.

    `read(case, step)` gives batch number `step` of a case's windows.
    """

    layouts: Sequence[Layout]
    read: Callable[[int, int], np.ndarray]
    predictor: Predictor
    decoder: Decoder
    models: int


class Averaged(NamedTuple):
    classes: np.ndarray
    probabilities: np.ndarray | None


def averaged(members: Sequence[Member], case: int, allocate: Allocate | None) -> Averaged:
    """One case's classes, from the mean of all models' probabilities.

    Two volumes of probabilities are held at a time, where `allocate` puts them.
    """
    total = None
    for member in members:
        assembly, step = Assembly(member.layouts[case], member.decoder, allocate or IN_MEMORY), 0
        while assembly.missing:
            with span(PREDICT, "windows"):
                images = member.read(case, step)
            with span(PREDICT, "model"):
                outputs = member.predictor(images)
            assembly.add(outputs)
            step += 1
        scores = assembly.probabilities
        assert scores is not None
        scores *= member.models / sum(one.models for one in members)
        if total is not None and total.shape != scores.shape:
            raise ScoreError(
                f"One model gives {total.shape[-1]} channels and another {scores.shape[-1]}. "
                "End them all alike, with a softmax or with a sigmoid."
            )
        total = scores if total is None else np.add(total, scores, out=total)
    assert total is not None
    classes, paint = assembly.classes, member.decoder.paint(total.shape[-1])
    for plane, scores in zip(classes, total, strict=True):
        plane[...] = 0 if paint else scores.argmax(axis=-1)
        for channel, number in paint:
            plane[scores[..., channel] > 0.5] = number
    return Averaged(classes, total)
