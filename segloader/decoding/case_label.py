"""Reading a case's label, whatever form it comes in, as one layer of whole numbers."""

from dataclasses import dataclass
from pathlib import Path

from segloader._core.buffers import BufferPool
from segloader.cases.case import Case, label_title, series_of
from segloader.decoding.alignment import fitted
from segloader.decoding.masks import as_mask, masks_of, merged
from segloader.decoding.naming import Found
from segloader.decoding.recipe import Recipe, naming_for
from segloader.decoding.segments import as_one_layer
from segloader.errors import DataError
from segloader.images.allocation import Allocate, fresh
from segloader.images.reading import read_scan
from segloader.images.scan import Scan, Source
from segloader.images.user_reader import read_by


@dataclass(frozen=True)
class Label:
    """Names and colours have become the values that stand for their classes under the spec.

    `source` stands for the label as a whole, and holds the doubts and companions of all its files.
    `unresolved` says why the values mean nothing yet; only a recipe that is `surveying` lets it be.
    """

    scan: Scan
    source: Source
    found: tuple[Found, ...]
    unresolved: str | None


def read_label(
    case: Case,
    recipe: Recipe,
    onto: Scan | None,
    onto_name: object,
    *,
    fit: bool = True,
    allocate: Allocate = fresh,
) -> Label:
    """`onto` is the case's first image as its file stores it; only its grid and series count.

    With `fit` the label is put on that grid. Without, it stays on its own, or its first mask's.
    """
    naming = naming_for(recipe, case)

    def source_of(path: Path, allocate: Allocate) -> Source:
        return Source(
            path,
            recipe.max_voxels,
            is_label=True,
            allocate=allocate,
            onto=onto,
            onto_name=str(onto_name),
            series=series_of(case),
            calibration=recipe.calibration,
            resample=recipe.resample,
        )

    source = source_of(Path(label_title(case)), allocate)
    target, pool = (onto, onto_name) if fit else (None, None), BufferPool(spares=1)

    def read_mask(path: Path) -> Scan:
        nonlocal target
        own = source_of(path, pool.allocate)
        try:
            mask = as_mask(read_scan(own, recipe.reader), own)
            if target[0] is None:
                target = mask.holding(mask.voxels[:, :0].copy()), own.title
            return fitted(mask, own, *target, resample=recipe.resample)  # type: ignore[arg-type]
        finally:
            source.doubts += own.doubts
            source.companions |= own.companions

    try:
        masks, scan = masks_of(case, source), None
        if masks and case.label is not None and recipe.reader is not None:
            scan = read_by(recipe.reader, source)  # the folder may be of the user's own format
        if masks and scan is None:
            scan, found, unresolved = merged(masks, naming, source, read_mask)
        else:
            scan = scan or read_scan(source, recipe.reader)
            scan, found, unresolved = as_one_layer(scan, source, naming)
            if unresolved and not recipe.surveying:
                raise DataError(unresolved)
            if fit and onto is not None:
                scan = fitted(scan, source, onto, onto_name, resample=recipe.resample)
    except DataError as error:
        if not source.doubts:
            raise
        raise DataError("\n".join([str(error), *source.doubts])) from error.__cause__
    return Label(scan, source, found, unresolved)
