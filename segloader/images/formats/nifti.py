"""NIfTI-1 and NIfTI-2.

nibabel parses the header. SimpleITK is not used for reading: it reads no NIfTI-2, fills a
truncated file with zeros, ignores the checksum, hides NaN, may take the voxels from a neighbouring
file, and aborts on scaled vectors.
"""

import itertools
import math
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.nifti1 import Nifti1Header, Nifti1Image
from nibabel.nifti2 import Nifti2Header, Nifti2Image
from nibabel.quaternions import quat2mat

from segloader._core.files import drafted
from segloader.errors import DataError
from segloader.images.geometry import RAS_TO_LPS, placed, sizes
from segloader.images.grid import Grid
from segloader.images.scan import DamageError, Scan, Source, warn_of_time
from segloader.images.voxel_blocks import encoding_of, gzipping, head_of, read_voxels, rescaled

_GEOMETRY = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z"),
)
_MILLIMETRES = {1: 1000.0, 3: 0.001}  # by unit code: metres and microns
_COARSEST = 50  # mm: more than any scanner's finest step
_SECONDS, _FREQUENCIES = (8, 16, 24), (32, 40, 48)  # unit codes of the fourth axis
_TIME_SERIES = 2001  # an intent code
_CHANNELS = b"channels"  # the intent name of our own 4D files


def read(source: Source, reader: Callable[..., np.ndarray] = read_voxels) -> Scan:
    header = read_header(source)
    rank, *dims = (int(n) for n in header["dim"])
    if not 1 <= rank <= 7 or min(dims[:rank]) < 1:
        raise source.damaged(f"its header gives the dimensions {[rank, *dims]}")
    x, y, z, *others = dims[:rank] + [1] * (7 - rank)
    if rank == 1 or sum(n > 1 for n in others) > 1:
        raise source.error(
            f"has the shape {sizes(dims[:rank])}. Save it with two or three axes in space "
            "and at most one of channels."
        )
    voxels = _voxels(source, header, math.prod(dims[:rank]), reader)
    if voxels.dtype.names:  # RGB or RGBA, to which scaling does not apply
        colours = voxels.view(np.uint8).reshape(-1, z, y, x, voxels.itemsize)
        voxels = np.moveaxis(colours, -1, 1)
    else:
        voxels = rescaled(source, voxels, *_scaling(header))
    # Files of several contrasts often carry a unit of time too, but with a step of 0 or 1.
    fourth, interval = int(header["xyzt_units"]) & 56, header["pixdim"][4]
    is_timed = (fourth in _SECONDS and 0 < interval != 1) or header["intent_code"] == _TIME_SERIES
    if fourth not in _FREQUENCIES and header["intent_name"].item() != _CHANNELS:
        warn_of_time(source, others[0], stated=is_timed)
    flat = rank == 2 or (rank == 5 and z == others[0] == 1)
    affine = RAS_TO_LPS @ _affine(source, header, (x, y, z))
    affine[:3] *= (unit := _MILLIMETRES.get(int(header["xyzt_units"]) & 7, 1.0))
    if unit > 1 and (step := np.linalg.norm(affine[:3, :3], axis=0).min()) > _COARSEST:
        raise source.error(
            f"gives its lengths in metres, so a voxel would be {step:g} mm wide. If they are "
            'millimetres, say so in its header, as nibabel\'s set_xyzt_units("mm") does.'
        )
    scan = placed(source, voxels.reshape(-1, z, y, x), affine, 2 if flat else 3)
    has_orientation = bool(z == 1 or header["sform_code"] > 0 or header["qform_code"] > 0)
    return replace(scan, calibrated=_has_unit_sform(header), has_orientation=has_orientation)


def is_plain(source: Source) -> bool:
    """Whether the file is one compressed NIfTI whose stored values and sform stand as they are."""
    header = read_header(source)
    is_one_file = header["magic"].item() == header.single_magic
    as_stored = _scaling(header) == (1, 0) and not _has_unit_sform(header)
    return is_one_file and as_stored and encoding_of(source.path) == "gzip"


def read_header(source: Source) -> Any:
    block = head_of(source.path, Nifti2Header.sizeof_hdr)
    order = ">" if block[:1] == b"\0" else "<"  # it starts with its own size, 348 or 540
    size = int.from_bytes(block[:4], "big" if order == ">" else "little")
    if (kind := {348: Nifti1Header, 540: Nifti2Header}.get(size)) is None:
        raise source.damaged("it does not start with a NIfTI header")
    if len(block) < size:
        raise source.error("ends before its header does. Copy the file again.")
    header = kind(block[:size], order, check=False)
    if header["magic"].item() not in (kind.single_magic, kind.pair_magic):
        raise source.error(
            "lacks NIfTI's signature: it is damaged, or in the Analyze format, which does not "
            "tell left from right. Convert it to NIfTI."
        )
    return header


def _voxels(source: Source, header: Any, count: int, read: Callable[..., np.ndarray]) -> np.ndarray:
    try:
        dtype = header.get_data_dtype()
    except KeyError:
        raise source.damaged(f"its voxel type, {header['datatype']}, is unknown") from None
    if not dtype.names and (dtype.kind not in "iuf" or dtype.itemsize > 8):
        raise source.error(f"holds voxels of type {dtype.name}. Save it as integers or floats.")
    offset = float(header["vox_offset"])
    if not 0 <= offset < 2**40:
        raise source.damaged(f"its voxels are said to start at byte {offset}")
    path = source.path
    if header["magic"].item() == header.pair_magic:
        stem, ending = path.name[: path.name.lower().rfind(".hdr")], (".img", ".img.gz", ".IMG")
        names = [stem + end for end in (ending[::-1] if path.suffix == ".gz" else ending)]
        path = source.companion(next((n for n in names if (path.parent / n).exists()), names[0]))
    else:
        offset = max(offset, header.single_vox_offset)
    return read(source, path, count, dtype, skip=int(offset), encoding=encoding_of(path))


def _scaling(header: Any) -> tuple[float, float]:
    """The slope and the intercept. A slope of 0 or NaN means that there is none."""
    slope, intercept = np.nan_to_num([header["scl_slope"], header["scl_inter"]], posinf=0, neginf=0)
    return (float(slope), float(intercept)) if slope else (1.0, 0.0)


def _affine(source: Source, header: Any, size: tuple[int, int, int]) -> np.ndarray:
    """Index to RAS: by the sform, else the qform, else the voxel sizes alone."""
    pixdim = header["pixdim"][1:4].astype(np.float64)
    matters = np.greater(size, 1)
    is_sound = (np.isfinite(pixdim) & (pixdim > 0))[matters].all()
    steps = np.where(np.isfinite(pixdim) & (pixdim != 0), np.abs(pixdim), 1.0)
    qform = _qform(header, steps) if header["qform_code"] > 0 else None
    if header["sform_code"] > 0:
        sform = header.get_sform().astype(np.float64)
        if size[2] == 1 and not sform[:3, 2].any():
            normal = np.cross(sform[:3, 0], sform[:3, 1])
            sform[:3, 2] = normal / np.linalg.norm(normal)
        lengths = np.linalg.norm(sform[:3, :3], axis=0)
        if not is_sound:
            return sform  # there is nothing to compare it with
        if _has_unit_sform(header):
            return _for_unit_sform(source, sform, qform, steps, size)
        if qform is not None:
            if ((sform * qform)[:3, :3].sum(axis=0) < 0.5 * lengths * steps)[matters].any():
                raise source.error(
                    "has a qform and an sform that disagree on its orientation, so left and right "
                    "are in doubt. Set the code of the wrong one to 0, as with nibabel's "
                    "image.set_qform(None)."
                )
            if apart := _apart(sform, qform, size):
                source.warn(
                    f"has a qform and an sform that disagree by up to {apart:.3g} mm. The sform "
                    "is used, but other programs may use the qform: make them equal."
                )
        elif not np.allclose(lengths[matters], steps[matters], rtol=0.01, atol=0):
            source.warn(
                f"has a spacing of {sizes(lengths[::-1])} by its sform, which is used, but "
                f"{sizes(steps[::-1])} by its pixdim. Make them equal."
            )
        return sform
    if not is_sound:
        raise source.error(
            f"gives its voxel size (pixdim) as {sizes(pixdim[::-1])} (z, y, x), and has no sform. "
            "Repair its header, as with nibabel's image.header.set_zooms."
        )
    if qform is not None:
        return qform
    source.warn(
        "has neither a qform nor an sform, so its orientation is unknown. It is read as it is "
        "stored, like a NumPy array. If left and right matter, give it an affine."
    )
    return RAS_TO_LPS * [*steps, 1.0]  # so that the axes stay as they are in LPS


def _apart(sform: np.ndarray, qform: np.ndarray, size: tuple[int, int, int]) -> float:
    """The furthest that two affines put a voxel apart; 0 if rounding explains it."""
    lengths = np.linalg.norm(sform[:3, :3], axis=0)
    corners = np.array(list(itertools.product(*((0, n - 1) for n in size), [1]))).T
    apart = np.linalg.norm((sform - qform) @ corners, axis=0).max()
    # A float32 quaternion near a half turn is good to only about 0.001 radians.
    return 0.0 if apart <= 0.1 * lengths.min() + 2e-3 * np.linalg.norm(lengths * size) else apart


def _has_unit_sform(header: Any) -> bool:
    """Whether the sform takes steps of 1 where pixdim gives others."""
    lengths = np.linalg.norm(header.get_sform()[:3, :3], axis=0)
    steps = header["pixdim"][1:4][header["dim"][1:4] > 1]
    is_unit = header["sform_code"] > 0 and np.allclose(lengths[lengths != 0], 1, rtol=0, atol=1e-4)
    return bool(is_unit) and not np.allclose(steps, 1, rtol=0.01, atol=0)


def _for_unit_sform(
    source: Source, sform: np.ndarray, qform: Any, steps: np.ndarray, size: tuple[int, int, int]
) -> np.ndarray:
    """An sform of unit steps that pixdim contradicts has directions at most, as in ACDC."""
    affine = sform * [*steps, 1]
    is_sure = is_blank = np.isin(sform, (-1, 0, 1)).all() and not sform[:3, 3].any()
    if qform is not None and is_blank:
        affine, is_sure = qform, np.allclose(qform[:3, :3] / steps, sform[:3, :3], atol=2e-3)
    elif qform is not None:
        is_sure = not _apart(affine, qform, size)
    if not is_sure:
        used = "its qform" if affine is qform else "that spacing"
        source.warn(
            f"has an sform with steps of 1, but a spacing of {sizes(steps[::-1])} by its pixdim, "
            f"so {used} is used. Other programs may disagree: make them equal."
        )
    return affine


def _qform(header: Any, steps: np.ndarray) -> np.ndarray:
    """As nibabel's get_qform, which refuses voxel sizes and a qfac that others accept."""
    vector = np.array([header[f"quatern_{name}"] for name in "bcd"], np.float64)
    rest = 1 - vector @ vector
    handedness = -1 if header["pixdim"][0] < 0 else 1
    qform = np.eye(4)
    qform[:3, :3] = quat2mat([math.sqrt(rest) if rest > 1e-7 else 0.0, *vector])
    qform[:3, :3] *= steps * (1, 1, handedness)
    qform[:3, 3] = [header[f"qoffset_{name}"] for name in "xyz"]
    return qform


def write_array(voxels: np.ndarray, grid: Grid, path: Path, *, like: Path | None = None) -> None:
    """Write (x, y, ...) voxels on a grid, without copying them.

    `like` is the file that the grid came from. If it is a NIfTI, its geometry fields are copied
    as they are. Programs differ in what they make of shear, odd units, or a qform and sform that
    disagree; with the same fields, each of them lays the two files exactly on one another.
    """
    scan = None
    with suppress(DataError, DamageError):
        scan = read_header(Source(like)) if like and not like.is_dir() else None
    wide = isinstance(scan, Nifti2Header) or max(voxels.shape) >= 2**15
    image = (Nifti2Image if wide else Nifti1Image)(voxels, None, dtype=voxels.dtype)
    header: Any = image.header
    if scan is None:
        affine = RAS_TO_LPS @ grid.affine_xyz
        header.set_qform(affine, "scanner")
        header.set_sform(affine, "scanner")
        header.set_xyzt_units("mm")
    else:
        for field in _GEOMETRY:
            header[field] = scan[field]
        header["pixdim"][:4] = scan["pixdim"][:4]
        header["xyzt_units"] = scan["xyzt_units"] & 7
    if voxels.ndim == 4:
        header["intent_name"] = _CHANNELS
    packing: Any = gzipping if path.suffix == ".gz" else nullcontext
    with drafted(path) as draft, open(draft, "wb") as file, packing(file) as stream:
        image.to_stream(stream)
