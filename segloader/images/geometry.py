"""A scan's axes and units: from a header's affine, and turned into an orientation."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from segloader.images.grid import Grid
from segloader.images.scan import Scan, Source

SQUARE = 0.25  # degrees of shear that are put down to rounding
ROUNDING = 0.05  # voxels by which two grids may differ in silence
NEARLY = 0.3  # voxels that only get a warning: the nearest voxel is then still the same one
RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
_LARGE = 1 << 22  # voxels from which compiled code repays its loading
_TILE = 64
_LETTERS = {"S": (0, 1), "I": (0, -1), "P": (1, 1), "A": (1, -1), "L": (2, 1), "R": (2, -1)}

Turn = list[tuple[int, bool]]  # for each new axis: the old axis, and whether it is reversed


def axes_of(orientation: str) -> np.ndarray:
    """The direction matrix of a code such as "LPS", which names where x, y and z point."""
    code = orientation.upper() if isinstance(orientation, str) else ""
    if sorted(_LETTERS.get(letter, (3, 0))[0] for letter in code) != [0, 1, 2]:
        raise ValueError(
            "orientation must be None or three letters, one each of L/R, P/A and S/I "
            f'(such as "LPS"), not {orientation!r}'
        )
    axes = np.zeros((3, 3))
    for column, letter in enumerate(code[::-1]):
        row, sign = _LETTERS[letter]
        axes[row, column] = sign
    return axes


def orientation_of(grid: Grid) -> str:
    """The code nearest to a grid's axes."""
    letters = {place: letter for letter, place in _LETTERS.items()}
    turn = nearest_turn(np.eye(3), np.array(grid.direction))
    return "".join(letters[axis, -1 if flip else 1] for axis, flip in turn[::-1])


def oriented(scan: Scan, orientation: str | None) -> Scan:
    """A view of the scan in that orientation. A single slice stays in its plane."""
    if orientation is None:
        return scan
    turn = nearest_turn(np.array(scan.grid.direction), axes_of(orientation))
    if scan.grid.shape[0] == 1:
        turn = [(0, False), *(step for step in turn if step[0] != 0)]
    return turned(scan, turn)


def contiguous(voxels: np.ndarray) -> np.ndarray:
    """A (c, z, y, x) view as a C-contiguous array. This may spoil the array that it views."""
    if voxels.size < _LARGE or voxels.flags.c_contiguous:
        return np.ascontiguousarray(voxels)
    z, y, x = (stride < 0 for stride in voxels.strides[1:])
    stored = voxels[:, :: -1 if z else 1, :: -1 if y else 1, :: -1 if x else 1]
    if stored.flags.c_contiguous and stored.flags.writeable:
        from segloader._kernels.volumes import flip_in_place

        for channel in stored:
            flip_in_place(channel.view(f"u{channel.itemsize}"), z, y, x)
        return stored
    if abs(voxels.strides[3]) <= abs(voxels.strides[1]):
        return np.ascontiguousarray(voxels)
    result = np.empty(voxels.shape, voxels.dtype)
    for corner in itertools.product(*(range(0, size, _TILE) for size in voxels.shape[1:])):
        tile: Any = (..., *(slice(start, start + _TILE) for start in corner))
        result[tile] = voxels[tile].copy(order="K")  # axes are swapped within the CPU's cache
    return result


def placed(source: Source, voxels: np.ndarray, affine: np.ndarray, ndim: int = 3) -> Scan:
    """Make a scan from a header's affine: index (x, y, z, 1) to LPS (x, y, z) in mm."""
    steps, origin = affine[2::-1, 2::-1], affine[2::-1, 3]
    sane = (np.abs(affine) < 1e12).all()
    spacing = np.linalg.norm(steps, axis=0) if sane else np.zeros(3)
    if spacing.min() < 1e-9 or abs(np.linalg.det(steps / spacing)) < 0.05:
        raise source.error(
            "has an impossible geometry: a spacing is zero or not finite, or two axes "
            "coincide. Repair its header."
        )
    direction = steps / spacing
    shear = np.degrees(np.arcsin(np.abs(direction.T @ direction - np.eye(3)).max()))
    if shear > SQUARE:
        source.warn(
            f"has axes {shear:.1f}° from a right angle (a tilted gantry, or a sheared affine), "
            "so patches are slanted. Labels and predictions keep their true places."
        )
    elif shear > 1e-6:
        left, _, right = np.linalg.svd(direction)
        direction = left @ right
    scan = Scan(voxels, Grid(voxels.shape[1:], spacing, origin + 0.0, direction + 0.0))
    return flattened(scan) if ndim == 2 else scan


def sizes(values: object) -> str:
    return "×".join(f"{value:.5g}" for value in np.ravel(np.asarray(values)))


def nearest_turn(have: np.ndarray, want: np.ndarray) -> Turn:
    """Pair off the columns of two direction matrices, the most nearly parallel first."""
    cosines = want.T @ have
    left = np.abs(cosines).round(9)
    turn = [(0, False)] * 3
    for _ in range(3):
        new, old = divmod(int(left.argmax()), 3)
        turn[new] = (old, bool(cosines[new, old] < 0))
        left[new, :] = left[:, old] = -1
    return turn


def turned(scan: Scan, turn: Turn) -> Scan:
    grid = scan.grid
    order = [old for old, _ in turn]
    signs = [-1 if flip else 1 for _, flip in turn]
    first = [(size - 1) * ((axis, True) in turn) for axis, size in enumerate(grid.shape)]
    voxels = scan.voxels.transpose(0, *(old + 1 for old in order))
    voxels = voxels[:, :: signs[0], :: signs[1], :: signs[2]]
    origin = (grid.affine @ [*first, 1])[:3]
    direction = np.array(grid.direction)[:, order] * signs + 0.0
    spacing = [grid.spacing[old] for old in order]
    return replace(scan, voxels=voxels, grid=Grid(voxels.shape[1:], spacing, origin, direction))


def flattened(scan: Scan) -> Scan:
    """A single axial slice as a 2D image, which has no height in the patient."""
    grid = scan.grid
    if grid.shape[0] != 1 or abs(grid.direction[0][0]) < 1 - 1e-9:
        return scan
    direction = np.eye(3)
    direction[1:, 1:] = np.array(grid.direction)[1:, 1:]
    flat = Grid(grid.shape, (1, *grid.spacing[1:]), (0, *grid.origin[1:]), direction)
    return replace(scan, grid=flat, ndim=2)


_NO_UNITS = ("", "pixel", "px", "voxel", "none", "unknown", "???")
_MILLIMETRES = {
    **dict.fromkeys(["pm", "picometer", "picometre"], 1e-9),
    **dict.fromkeys(["å", "angstrom", "ångström"], 1e-7),
    **dict.fromkeys(["nm", "nanometer", "nanometre"], 1e-6),
    **dict.fromkeys(["um", "µm", "μm", "micron", "micrometer", "micrometre"], 1e-3),
    **dict.fromkeys(["mm", "millimeter", "millimetre"], 1.0),
    **dict.fromkeys(["cm", "centimeter", "centimetre"], 10.0),
    **dict.fromkeys(["in", "inch", "inche"], 25.4),
    **dict.fromkeys(["m", "meter", "metre"], 1000.0),
}


def is_length(unit: str) -> bool:
    """Whether a file's unit is meant as one of length, and not as none."""
    return unit.strip().lower().removesuffix("s") not in _NO_UNITS


def millimetres(source: Source, unit: str) -> float:
    """The length of a unit; 1 if the file gives none."""
    if not is_length(unit):
        return 1.0
    if (length := _MILLIMETRES.get(unit.strip().lower().removesuffix("s"))) is None:
        raise source.error(
            f"gives lengths in the unknown unit {unit[:40]!r}. Put mm, um or nm in its header."
        )
    return length
