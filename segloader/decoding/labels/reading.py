"""Reading a case's label: one file, or a mask for each class in columns or in a folder."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from segloader._core.buffers import BufferPool
from segloader.cases.case import Case, details_of, label_title, series_of
from segloader.decoding.alignment import fitted
from segloader.decoding.labels.names import LabelSegment, Naming, Target, plain
from segloader.decoding.labels.values import Canvas, Flat, as_one_layer, is_coloured, whole_numbers
from segloader.decoding.options import DecodeOptions, naming_for
from segloader.errors import DataError
from segloader.images.allocation import Allocate, fresh
from segloader.images.formats import DICOM, READ, ending_of
from segloader.images.reading import read_by, read_scan
from segloader.images.scan import Scan, Source


@dataclass(frozen=True)
class Label:
    """Names and colours have become the values that stand for their classes under the spec.

    `source` stands for the label as a whole, and holds the doubts and companions of all its files.
    `unresolved` says why the values mean nothing yet; only `surveying` lets it be.
    """

    scan: Scan
    source: Source
    found: tuple[LabelSegment, ...]
    unresolved: str | None


def read_label(
    case: Case,
    options: DecodeOptions,
    onto: Scan | None,
    onto_name: object,
    *,
    fit: bool = True,
    allocate: Allocate = fresh,
) -> Label:
    """`onto` is the case's first image as its file stores it; only its grid and series count.

    With `fit` the label is put on that grid. Without, it stays on its own, or its first mask's.
    """
    naming = naming_for(options, case)

    def source_of(path: Path, allocate: Allocate) -> Source:
        return Source(
            path,
            options.max_voxels,
            is_label=True,
            allocate=allocate,
            onto=onto,
            onto_name=str(onto_name),
            series=series_of(case),
            resample=options.resample,
        )

    source = source_of(Path(label_title(case)), allocate)
    target, pool = (onto, onto_name) if fit else (None, None), BufferPool(spares=1)

    def read_mask(path: Path) -> Scan:
        nonlocal target
        own = source_of(path, pool.allocate)
        try:
            mask = as_mask(read_scan(own, options.reader), own)
            if target[0] is None:
                target = mask.holding(mask.voxels[:, :0].copy()), own.title
            return fitted(mask, own, *target, resample=options.resample)  # type: ignore[arg-type]
        finally:
            source.doubts += own.doubts
            source.companions |= own.companions

    try:
        masks, scan = masks_of(case, source), None
        if masks and case.label is not None and options.reader is not None:
            scan = read_by(options.reader, source)  # the folder may be of the user's own format
        if masks and scan is None:
            scan, found, unresolved = merged(masks, naming, source, read_mask)
        else:
            scan = scan or read_scan(source, options.reader)
            scan, found, unresolved = as_one_layer(scan, source, naming)
            if unresolved and not options.surveying:
                raise DataError(unresolved)
            if fit and onto is not None:
                scan = fitted(scan, source, onto, onto_name, resample=options.resample)
    except DataError as error:
        if not source.doubts:
            raise
        raise DataError("\n".join([str(error), *source.doubts])) from error.__cause__
    return Label(scan, source, found, unresolved)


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
        LabelSegment(
            name, None, n + 1, not drawn.get(n, True), bool(target) if naming.names else None
        )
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
