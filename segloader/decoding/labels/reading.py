"""Reading a case's label: one file, or a mask for each class in columns or in a folder."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from segloader._core.buffers import BufferPool
from segloader._core.files import downloading, settled_stamp
from segloader.cases.case import Case, details_of, label_title, series_of
from segloader.decoding.alignment import fitted, with_listed_spacing
from segloader.decoding.integers import whole_numbers
from segloader.decoding.labels.values import (
    Label,
    MaskMerger,
    as_one_layer,
    black_and_white,
    is_coloured,
)
from segloader.decoding.names import LabelSegment, Naming, is_similar, is_variant, plain
from segloader.decoding.options import DecodeOptions, naming_for
from segloader.errors import DataError
from segloader.images.formats import DICOM, READ, ending_of
from segloader.images.large import is_container
from segloader.images.reading import read_by, read_scan
from segloader.images.scan import Allocate, Scan, Segment, Source, fresh
from segloader.images.slice_pictures import is_slice_stack

Masks = list[tuple[str, Path | None]]


@downloading()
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

    def is_listed(segment: Segment) -> bool:
        return plain(segment.name or "") in naming.names or segment.value in naming.values

    source = Source(
        case.label or Path(label_title(case)),
        options.max_voxels,
        is_label=True,
        allocate=allocate,
        onto=onto,
        onto_name=str(onto_name),
        series=series_of(case),
        wanted=is_listed if naming.names else None,
        resample=options.resample,
    )
    target, pool = (onto, onto_name) if fit else (None, None), BufferPool(spares=1)

    def read_mask(path: Path) -> Scan:
        nonlocal target
        own = replace(source, path=path, allocate=pool.allocate)  # with the same warnings
        if path.is_dir():  # a series of its own
            own.series, own.companions[str(path)] = None, settled_stamp(path)
        mask = _as_mask(read_scan(own, options.reader), own)
        if target[0] is None:
            target = mask.holding(mask.voxels[:, :0].copy()), own.title
        return fitted(mask, own, *target, resample=options.resample)  # type: ignore[arg-type]

    try:
        masks, scan = masks_of(case, source), None
        if masks and case.label is not None and options.reader is not None:
            scan = read_by(options.reader, source)  # the folder may be of the user's own format
        if masks and scan is None:
            label = _merged(masks, naming, source, read_mask)
            given = [name for name, _ in masks]  # an empty mask says that there is none
        else:
            label = as_one_layer(scan or read_scan(source, options.reader), source, naming)
            given = [one.name for one in label.found if one.name and not one.is_empty]
        if label.unresolved and not options.surveying:
            raise DataError(label.unresolved)
        _check_spelling(label, given, naming)
        if fit and onto is not None and not (masks and scan is None):
            scan = fitted(label.scan, source, onto, onto_name, resample=options.resample)
            label = replace(label, scan=scan)
        elif onto is None and not label.scan.has_spacing:
            label = replace(label, scan=with_listed_spacing(label.scan, source, case))
    except DataError as error:
        raise DataError("\n".join([str(error), *source.warnings])) from error.__cause__
    return label


def _check_spelling(label: Label, given: list[str], naming: Naming) -> None:
    """Refuse a segment that would be background, although its name is nearly a class's."""
    present = {naming.names.get(plain(name)) for name in given}
    strays = [str(one.name) for one in label.found if one.is_listed is False and not one.is_empty]
    for name in strays:
        for wanted, target in naming.names.items():
            is_near = is_variant if target in present else is_similar
            if target.number and wanted != "ignore" and is_near(name, wanted):
                raise label.source.error(
                    f"has a segment {name}, which is nearly the name of the class {wanted}. If it "
                    f"is that class, rename it or add {{{name!r}: {target.number}}} to the spec's "
                    f"label_map; if it is background, add {{{name!r}: 0}}."
                )


def masks_of(case: Case, source: Source) -> Masks:
    """Each mask's name and file; none if the label is one file, or a folder of its slices."""
    if case.label is None:
        return list(details_of(case).masks)
    if is_container(case.label):
        return []
    try:
        paths = sorted(case.label.iterdir()) if case.label.is_dir() else []
        if is_slice_stack(case.label, source.onto):
            return []
    except OSError:  # reading it will say why
        return []
    paths = [path for path in paths if path.name[0] != "." and path not in case.images]
    endings = {path: ending for path in paths if (ending := ending_of(path.name))}
    if any(READ[ending] is DICOM for ending in endings.values()):
        return []  # a series, perhaps with a stray picture
    named = [(path.name[: -len(ending)], path) for path, ending in endings.items()]
    folders = [path for path in paths if path.is_dir()]
    if not named and all(len(list(folder.glob("*"))) > 1 for folder in folders):
        named = [(folder.name, folder) for folder in folders]  # each holds one mask's slices
    masks: dict[str, tuple[str, Path]] = {}
    for name, path in named:
        if (other := masks.setdefault(plain(name), (name, path))[1]) != path:
            raise source.error(
                f"holds two masks of one name, {other.name} and {path.name}. Remove one."
            )
    # Files called <id>_liver and <id>_spleen are a liver and a spleen.
    own = re.compile(rf"^{re.escape(case.id)}[\W_]+(?=.)|(?<=.)[\W_]+{re.escape(case.id)}$", re.I)
    if len(case.id) > 2 and all(own.search(name) for name, _ in masks.values()):
        return [(own.sub("", name, 1), path) for name, path in masks.values()]
    return list(masks.values())


def _merged(masks: Masks, naming: Naming, source: Source, read: Callable[[Path], Scan]) -> Label:
    """One mask is in memory at a time. `read` gives each as one layer, all on the same grid."""
    masks = [(name, path) for name, path in masks if plain(name) != "background" or naming.names]
    found, wanted = {}, []
    for n, (name, path) in enumerate(masks, 1):
        target = naming.class_of(name, n)
        if path is not None:
            found[n] = LabelSegment(name, None, n, False, bool(target) if naming.names else None)
            wanted += [(target, n, name, path)] if target and target.number else []
    values, background = [one[0].value for one in wanted], naming.background * bool(naming.names)
    merger, scan, problems = None, None, []
    for target, n, name, path in sorted(wanted):
        try:
            mask = read(path)
        except DataError as error:
            problems.append(str(error))
            continue
        if merger is None:
            merger = MaskMerger(mask.grid.shape, values, background, source)
            scan = mask.holding(merger.voxels[None])
        if not (inside := mask.voxels[0] != 0).any():
            found[n] = found[n]._replace(is_empty=True)
            continue
        is_in_folder = len(masks) == 1 and source.path.is_dir() and not is_container(source.path)
        if is_in_folder and np.ptp(mask.voxels[0][inside]):
            raise source.error(
                f"holds one mask, {path.name}, with several values. If they are classes, list "
                "that file as the label; if they are one class, list it in a column label_NAME."
            )
        merger.add(inside, target.value, name)
        del mask, inside
    if problems:
        raise DataError("\n".join(problems))
    if merger is None or scan is None:
        present = [name for name, path in masks if path is not None]
        raise source.error(
            f"has no mask of any of the spec's classes, only of {', '.join(present[:8])}. If one "
            "is a class, put its name in label_map; else empty its cell, or leave the case out."
        )
    merger.warn_of_overlaps()
    return Label(scan, source, tuple(found.values()), merger.twins)


def _as_mask(scan: Scan, source: Source) -> Scan:
    """One layer, in which any voxel but 0 is inside. Smoothed pictures are cut at half."""
    if source.path.is_dir() and len({one.name for one in scan.segments} - {None}) > 1:
        raise source.error("holds several structures, so it is no mask. List it as the label.")
    if is_coloured(scan) and (scan.voxels[:3] != scan.voxels[0]).any():
        inside = scan.voxels[:3].max(axis=0, keepdims=True)
        inside = np.minimum(inside, scan.voxels[3:]) if len(scan.voxels) == 4 else inside
        scan = scan.holding(inside)
    if (white := black_and_white(scan, source)[1]) is not None:
        return scan.holding(white)
    voxels = scan.voxels
    if len(voxels) > 1 and scan.segments:
        return scan.holding((voxels != 0).view(np.uint8).max(axis=0, keepdims=True))
    if voxels.dtype.kind == "f" and len(voxels) == 1:
        if np.isnan(voxels.min()):
            raise source.error("holds NaN, which is neither inside nor outside. Replace it with 0.")
        if not (inside := voxels != 0).any() or not np.ptp(voxels[inside]):
            return scan.holding(inside.view(np.uint8))
    return whole_numbers(scan, source)  # which refuses probabilities
