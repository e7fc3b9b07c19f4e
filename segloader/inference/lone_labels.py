"""Reading a label for scoring, and its scan only if the label does not say where its voxels lie."""

import contextlib
import math
from dataclasses import replace
from pathlib import Path

from segloader._core.checks import warn
from segloader.cases.case import Case, details_of, label_files, with_details
from segloader.decoding.labels.reading import Label, read_label
from segloader.decoding.options import DecodeOptions
from segloader.errors import DataError
from segloader.images.formats import DICOM, READ, ending_of
from segloader.images.scan import Scan
from segloader.inference.scored_files import Truth, label_beside, truth_on_scan


def read_truth(case: Case, prediction: Path, recipe: DecodeOptions) -> Truth:
    """The grid is the first of these that has a whole one: the label, the scan, the prediction.

    Pictures have no place, outlines no voxels, and Slicer and DICOM may leave out empty margins.
    """
    path, scan = label_files(case)[0], case.images[0]
    case = with_details(replace(case, images=(scan,)), replace(details_of(case), absent=()))
    has_scan = scan not in label_files(case) and scan.exists()
    is_simple = case.label is not None and not (path.is_dir() or _is_dicom(prediction))
    label = _alone(case, recipe) if is_simple or not has_scan else None
    if has_scan and not (label and _is_whole(label, path)):
        return truth_on_scan(case, recipe)
    case, onto = replace(case, images=(path,)), label.scan if label else None
    if not (label and _is_whole(label, path)):
        other = _alone(Case(case.id, prediction, prediction), replace(recipe, surveying=True))
        if other and other.scan.placed and (not label or _says_more(other.scan, label.scan)):
            case, onto, label = replace(case, images=(prediction,)), other.scan, None
    if label is None:
        label = read_label(case, recipe, onto, case.images[0])
    if not label.scan.placed and set(label.scan.grid.spacing) == {1}:
        warn(
            "Some labels have no spacing and no scan, so a pixel counts as 1 mm. For true "
            "distances, pass a list that has the scans."
        )
    for doubt in label.source.doubts:
        warn(doubt)
    own = label_beside(case, recipe, label.scan) if recipe.resample else None
    grid, ndim = label.scan.grid, label.scan.ndim
    return Truth(case, grid, ndim, own or label.scan, label.found, label.unresolved)


def _alone(case: Case, recipe: DecodeOptions) -> Label | None:
    """None if it cannot be read by itself. If it is damaged, reading it on a grid will say so."""
    with contextlib.suppress(DataError):
        return read_label(case, recipe, None, None, fit=False)
    return None


def _is_whole(label: Label, path: Path) -> bool:
    return label.scan.placed and not label.scan.cropped and not _is_dicom(path)


def _says_more(prediction: Scan, label: Scan) -> bool:
    return not label.placed or math.prod(prediction.grid.shape) > math.prod(label.grid.shape)


def _is_dicom(path: Path) -> bool:
    ending = ending_of(path.name)
    return READ[ending] is DICOM if ending else path.is_file()
