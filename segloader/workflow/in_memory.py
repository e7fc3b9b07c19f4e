"""Predicting a SimpleITK image, without writing anything."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from segloader._core.checks import warn
from segloader.cases.case import Case
from segloader.decoding.labels.names import plain
from segloader.errors import DataError
from segloader.inference.predict.models import Decoder, Predictor, class_values, file_values
from segloader.inference.predict.postprocessing import cleaned
from segloader.workflow.channel_order import takes
from segloader.workflow.model_folder import Description
from segloader.workflow.predicting import Runner, collected_doubts, text_of, tracing_in_silence

# A case needs a file that exists, though its reader then gives the image without looking at it.
_STAND_IN = Path(__file__).absolute()


def is_in_memory(scans: Any) -> bool:
    if isinstance(scans, Mapping):
        scans = list(scans.values())
    images = scans if isinstance(scans, list | tuple) else [scans]
    return bool(images) and all(isinstance(image, sitk.Image) for image in images)


def predict(runner: Runner, scans: Any) -> sitk.Image:
    """The label files' values on the image's grid, as a file of the image would get them."""
    model, settings = runner.description, runner.description.settings
    image, spec = _composed(scans, model), model.spec
    count = image.GetNumberOfComponentsPerPixel() * math.prod(image.GetSize()[3:])
    if count != model.channels and not runner.preprocess:
        raise DataError(
            f"The image has {count} channel{'s' * (count > 1)}, but the model takes "
            f"{takes(model)}. Pass a list with one image for each, of a single scan."
        )
    case = Case("image", _STAND_IN)
    try:
        with collected_doubts() as doubts:
            loader = replace(runner, reader=lambda _: image).loader(case)
    except DataError as error:
        raise DataError(text_of(error).replace(str(_STAND_IN), "The image")) from None
    for doubt in doubts:
        warn(doubt.replace(str(_STAND_IN), "The image"))
    decoder = Decoder(spec, settings.from_logits)
    predictor = Predictor(runner.models, spec.ndim, settings.mirror, decoder.scores)
    with tracing_in_silence():
        result = loader.stitch(case, map(predictor, loader.batches(runner.batch_size, case=case)))
    if not settings.largest_component and not settings.min_volume:
        return result
    values = sitk.GetArrayViewFromImage(result)
    classes = np.zeros(values.shape, np.min_scalar_type(spec.num_classes))
    for number, value in enumerate(class_values(spec)):
        classes[values == value] = number
    classes = cleaned(
        classes.reshape(-1, *classes.shape[-2:]),
        spec,
        voxel_ml=math.prod(result.GetSpacing()) / 1000,
        largest=settings.largest_component,
        min_volume=settings.min_volume,
    )
    kept = sitk.GetImageFromArray(file_values(classes, spec).reshape(values.shape), isVector=False)
    kept.CopyInformation(result)
    return kept


def _composed(scans: Any, model: Description) -> sitk.Image:
    if isinstance(scans, sitk.Image):
        return scans
    if isinstance(scans, Mapping):
        given = {plain(str(name)): image for name, image in scans.items()}
        if not model.channel_names or not given.keys() >= set(map(plain, model.channel_names)):
            raise DataError(
                f"The images are called {', '.join(map(str, scans))}, but the model takes "
                f"{takes(model)}. Use its names, or pass a list in its order."
            )
        scans = [given[plain(name)] for name in model.channel_names]
    if len(scans) == 1:
        return scans[0]
    if len({image.GetPixelID() for image in scans}) > 1:
        scans = [sitk.Cast(image, sitk.sitkFloat32) for image in scans]
    try:
        return sitk.Compose(list(scans))
    except RuntimeError:
        raise DataError(
            "The images are not each one channel on the same grid. Put them on the first one's "
            "with sitk.Resample(image, first)."
        ) from None
