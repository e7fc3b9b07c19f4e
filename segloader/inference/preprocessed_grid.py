"""Where a file's voxels lie after `preprocess`, which may have rewritten its header."""

from segloader._core.checks import refusal, warn_of_cases
from segloader.cache.store import Store
from segloader.decoding.alignment import carried, overlap, same_box, stayed_in_place
from segloader.decoding.preprocess import name_of, preprocessed, steps_of
from segloader.errors import DataError
from segloader.images.geometry import orientation_of, oriented
from segloader.images.grid import Grid
from segloader.images.scan import Scan, Source

_WAY_OUT = (
    "Change the header, change the size and filter in separate functions; or correct the header "
    "in the file itself."
)
_NO_WAY_BACK = f"so a prediction cannot be put back on it. {_WAY_OUT}"


def anchors(store: Store) -> list[Grid]:
    """For each case, the grid of its file's voxels in the space of its cached arrays.

    Raises:
        DataError: One for all the cases that preprocess moved in a way that cannot be undone.
    """
    if not store.recipe.preprocess:
        return [summary.file_grid for summary in store.summaries]
    grids, problems, doubts = [], [], []
    for number, case in enumerate(store.cases):
        source = Source(case.images[0])
        try:
            grids.append(_anchor(store, number, source))
        except DataError as error:
            problems.append((case.id, str(error)))
        doubts += [(case.id, doubt) for doubt in source.doubts]
    if problems:
        raise refusal(problems, len(store.cases))
    if doubts:
        warn_of_cases(doubts, len(store.cases))
    return grids


def _anchor(store: Store, number: int, source: Source) -> Grid:
    from segloader.decoding.preprocess_place import keeps_its_place

    summary = store.summaries[number]
    grid, anchor = summary.grid, summary.file_grid
    if not summary.regridded:
        return anchor
    read = store.as_in_file(number)
    image = Scan(read.image, anchor, summary.file_ndim)
    resized = sorted(grid.shape) != sorted(anchor.shape)
    if overlap(grid, anchor) if resized else same_box(grid, anchor):
        cached = oriented(Scan(store.open(number).image, grid), orientation_of(anchor))
        if keeps_its_place(image, cached, strict=True):
            return anchor
    # The cache keeps neither the file's axis order nor what each function did, so they run again.
    label = None if read.label is None else image.holding(read.label[None])
    for step in steps_of(store.recipe.preprocess):
        before = image
        image, label = preprocessed([step], image, label, Source(source.path))
        after = f"after the preprocess function {name_of(step)}"
        if image.grid.shape == before.grid.shape and image.grid != before.grid:
            stayed = stayed_in_place(before.voxels[0], before.grid, image.voxels[0], image.grid)
            if stayed is None and not same_box(image.grid, before.grid):
                raise source.error(
                    f"has another spacing, origin or direction {after}, and its voxels do not "
                    f"show whether they were resampled, {_NO_WAY_BACK}"
                )
            if stayed:
                anchor = carried(anchor, before.grid, image.grid)
                continue
        if not overlap(image.grid, before.grid):
            raise source.error(f"does not overlap what it was {after}, {_NO_WAY_BACK}")
        kept = image.grid.shape == before.grid.shape or keeps_its_place(before, image)
        if kept is None:
            source.doubt(
                f"has changed so much {after} that the place of its prediction cannot be "
                f"confirmed. {_WAY_OUT}"
            )
        elif not kept:
            raise source.error(
                f"does not show the same anatomy at the same place {after}, {_NO_WAY_BACK}"
            )
    return anchor
