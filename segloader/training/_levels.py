"""The levels of a U-Net, as they follow from a patch and its spacing."""

from typing import NamedTuple

from segloader.spec.patch_spec import PatchSpec

_LEAST = 4  # voxels to which a side is halved at most
_COARSE = 2  # times the finest spacing, from which an axis waits for the others


class Level(NamedTuple):
    stride: tuple[int, ...]  # from the level above
    factor: tuple[int, ...]  # from the patch
    kernel: tuple[int, ...]


def levels_of(spec: PatchSpec, halvings: int) -> list[Level]:
    """The patch's own level, and at most `halvings` coarser ones.

    An axis with thick slices is neither halved nor convolved until the others are about as coarse.
    """
    sizes, spacing = list(spec.shape), _spacing(spec)
    stride = factor = (1,) * spec.ndim
    levels: list[Level] = []
    while True:
        long = [size >= 2 * _LEAST for size in sizes]
        finest = min((mm for mm, ok in zip(spacing, long, strict=True) if ok), default=max(spacing))
        fine = [mm < _COARSE * finest for mm in spacing]
        # On a CPU, training is several times slower if a kernel is longer than its input's side.
        kernel = tuple(3 if ok and size >= 3 else 1 for ok, size in zip(fine, sizes, strict=True))
        levels.append(Level(stride, factor, kernel))
        if len(levels) > halvings or not any(long):
            return levels
        stride = tuple(2 if a and b else 1 for a, b in zip(long, fine, strict=True))
        factor = tuple(a * b for a, b in zip(factor, stride, strict=True))
        sizes = [-(-size // step) for size, step in zip(sizes, stride, strict=True)]
        spacing = [mm * step for mm, step in zip(spacing, stride, strict=True)]


def _spacing(spec: PatchSpec) -> list[float]:
    """Where the spec leaves an axis's spacing to the files, the patch is taken to be a cube."""
    axes = list(zip(spec.shape, spec.spacing or [1.0] * spec.ndim, strict=True))
    known = [(size, mm) for size, mm in axes if mm is not None] or [(1, 1.0)]
    side, finest = max(size * mm for size, mm in known), min(mm for _, mm in known)
    return [mm or max(side / size, finest) for size, mm in axes]
