"""A label that comes as one mask for each class: in columns, or in a folder."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from segloader.cases.case import Case, details_of
from segloader.decoding.labels import whole_numbers
from segloader.decoding.naming import Found, Naming, Target, plain
from segloader.decoding.painting import Canvas
from segloader.decoding.segments import Flat, is_coloured
from segloader.errors import DataError
from segloader.images.formats import DICOM, READ, ending_of
from segloader.images.scan import Scan, Source

Masks = list[tuple[str, Path | None]]


def masks_of(case: Case, source: Source) -> Masks:
    """Each mask's name and file; none if the label is one file or a folder of DICOM files."""
    if case.label is None:
        return list(details_of(case).masks)
    try:
        paths = sorted(case.label.iterdir()) if case.label.is_dir() else []
    except OSError:  # reading it will say why
        return []
    masks: dict[str, tuple[str, Path]] = {}
    for path in paths:
        ending = ending_of(path.name)
        if ending is None or READ[ending] is DICOM or path.name[0] == "." or path in case.images:
            continue
        name = path.name[: -len(ending)]
        if (other := masks.setdefault(plain(name), (name, path))[1]) != path:
            raise source.error(
                f"holds two masks of one name, {other.name} and {path.name}. Remove one."
            )
    if masks and any(_is_slice(path) for path in paths if path.is_file()):
        return []  # a series, with a stray picture
    return list(masks.values())


def _is_slice(path: Path) -> bool:
    ending = ending_of(path.name)
    return ending is not None and READ[ending] is DICOM


def merged(masks: Masks, naming: Naming, source: Source, read: Callable[[Path], Scan]) -> Flat:
    """One mask is in memory at a time. `read` gives each as one layer, all on the same grid."""
    masks = [(name, path) for name, path in masks if plain(name) != "background" or naming.names]
    targets = [
        naming.names.get(plain(name)) if naming.names else Target(number, number)
        for number, (name, _) in enumerate(masks, 1)
    ]
    wanted = sorted((target, n) for n, target in enumerate(targets) if target and target.number)
    wanted = [(target, n) for target, n in wanted if masks[n][1] is not None]
    background = naming.background if naming.names else 0
    values, drawn, problems = [target.value for target, _ in wanted], {}, []
    canvas = label = None
    for target, n in wanted:
        name, path = masks[n]
        assert path is not None
        try:
            mask = read(path)
        except DataError as error:
            problems.append(str(error))
            continue
        if canvas is None:
            canvas = Canvas(mask.grid.shape, values, background)
            label = mask.holding(canvas.voxels[None])
        drawn[n] = canvas.paint(mask.voxels[0], None, target.value, name)
        if len(drawn[n]) > 1 and len(masks) == 1 and source.path.is_dir():
            source.doubt(
                f"holds one mask, {path.name}, with several values, which all become one class. "
                "If they are classes, list that file as the label."
            )
        del mask
    if problems:
        raise DataError("\n".join(problems))
    if canvas is None or label is None:
        present = [name for name, path in masks if path is not None]
        raise source.error(
            f"has no mask of any of the spec's classes, only of {', '.join(present[:8])}. If one "
            "is a class, put its name in label_map; else empty its cell, or leave the case out."
        )
    if doubt := canvas.doubt():
        source.doubt(doubt)
    found = [
        Found(name, None, n + 1, not drawn.get(n, True), bool(target) if naming.names else None)
        for n, ((name, path), target) in enumerate(zip(masks, targets, strict=True))
        if path is not None
    ]
    return Flat(label, tuple(found))


def as_mask(scan: Scan, source: Source) -> Scan:
    """One layer, in which any voxel but 0 is inside."""
    voxels = scan.voxels
    if is_coloured(scan) and (voxels[:3] != voxels[0]).any():
        inside = voxels[:3].max(axis=0, keepdims=True)
        return scan.holding(np.minimum(inside, voxels[3:]) if len(voxels) == 4 else inside)
    if len(voxels) > 1 and scan.segments:
        return scan.holding((voxels != 0).view(np.uint8).max(axis=0, keepdims=True))
    if len(voxels) > 1:
        return whole_numbers(scan, source)
    if voxels.dtype.kind == "f":
        if np.isnan(voxels.min()):
            raise source.error("holds NaN, which is neither inside nor outside. Replace it with 0.")
        return scan.holding((voxels != 0).view(np.uint8))
    return scan
