"""Compare segloader's scores with MONAI's and panoptica's, on predictions made from a real label.

    python tests/system/check_scores.py ../shared/data/clinical/ms_lesions/patient07_label.nii.gz

Both must be installed. The predictions are the label's nine largest lesions, and the label moved,
grown until lesions merge, cut into pieces, and strewn with noise. The script fails unless lesion
counts are equal, and all else agrees to one part in 10,000.
"""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import SimpleITK as sitk
import torch
from monai import metrics
from panoptica import (
    ConnectedComponentsInstanceApproximator,
    InputType,
    Metric,
    NaiveThresholdMatching,
    Panoptica_Evaluator,
)
from scipy import ndimage

from segloader import Case
from segloader.inference import score_folder


def predictions(label: np.ndarray) -> dict[str, np.ndarray]:
    parts, _ = ndimage.label(label, np.ones((3, 3, 3)))
    largest = 1 + np.argsort(np.bincount(parts.ravel())[1:])[-9:]
    cut = label.copy()
    cut[::4] = False
    return {
        "nine largest": np.isin(parts, largest),
        "moved": np.roll(label, (1, 2, 1), (0, 1, 2)),
        "grown": ndimage.binary_dilation(label, iterations=4),
        "cut": cut,
        "noisy": label ^ (np.random.default_rng(0).random(label.shape) < 2e-5),
    }


def by_monai(prediction: np.ndarray, label: np.ndarray, spacing: list[float]) -> dict[str, float]:
    pair = [torch.tensor(mask[None, None]).float() for mask in (prediction, label)]
    options = {"include_background": True, "spacing": spacing}
    confusion = metrics.get_confusion_matrix(*pair)
    scores = {
        "dice": metrics.compute_dice(*pair),
        "precision": metrics.compute_confusion_matrix_metric("precision", confusion),
        "recall": metrics.compute_confusion_matrix_metric("recall", confusion),
        "hd95": metrics.compute_hausdorff_distance(*pair, percentile=95, **options),
        "assd": metrics.compute_average_surface_distance(*pair, symmetric=True, **options),
        "nsd": metrics.compute_surface_dice(*pair, [1.5], **options),
    }
    return {name: value.item() for name, value in scores.items()}


def by_panoptica(prediction: np.ndarray, label: np.ndarray) -> dict[str, float]:
    evaluator = Panoptica_Evaluator(
        expected_input=InputType.SEMANTIC,
        instance_approximator=ConnectedComponentsInstanceApproximator(),
        instance_matcher=NaiveThresholdMatching(Metric.IOU, 1e-12),  # any overlap
        instance_metrics=[Metric.IOU],
        global_metrics=[],
    )
    masks = (mask.astype(np.uint8) for mask in (prediction, label))
    result = evaluator.evaluate(*masks, verbose=False)["ungrouped"]
    return {
        "lesions_found": result.tp,
        "lesions_missed": result.fn,
        "lesions_false": result.fp,
        "lesion_f1": result.rq,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("label", type=Path, help="a 3D mask of 0 and 1, with many lesions")
    path = parser.parse_args().label
    warnings.simplefilter("ignore", FutureWarning)
    image = sitk.ReadImage(path)
    label, agree = sitk.GetArrayFromImage(image) > 0, True
    for name, prediction in predictions(label).items():
        with tempfile.TemporaryDirectory() as folder:
            written = sitk.GetImageFromArray(prediction.astype(np.uint8))
            written.CopyInformation(image)
            sitk.WriteImage(written, Path(folder, "case.nii"))
            ours = score_folder([Case("case", path, path)], 2, folder, tolerance=1.5).loc["case"]
        theirs = by_monai(prediction, label, list(image.GetSpacing()[::-1]))
        theirs |= by_panoptica(prediction, label)
        rows = {"segloader": {key: ours[f"{key}_1"] for key in theirs}, "peers": theirs}
        table = pd.DataFrame(rows).T
        agree &= np.allclose(*table.to_numpy(), rtol=1e-4, atol=0)
        print(f"{name}\n{table.to_string()}\n")
    print("They agree." if agree else "They differ.")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
