"""From large .nii.gz images straight into a cache entry, a few slices at a time.

Each slab is inflated, flipped, measured, hashed and written while it is in the CPU's cache, and
the image is never in memory as a whole. The entry equals the one made through `decode`.
Whatever is unusual or wrong is left to that, so that each message has one source.
"""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import xxhash

from segloader._core.urls import is_url
from segloader.cache.entry import Entry, checksum_of, plan_entry, record_of, write_arrays
from segloader.cases.case import Case, details_of, files_of, label_files, spacing_of
from segloader.decoding.alignment import fitted
from segloader.decoding.decode import KEPT, Decoded, facts_of, final_label
from segloader.decoding.labels.reading import read_label
from segloader.decoding.options import DecodeOptions
from segloader.decoding.summary import summarize
from segloader.images.geometry import oriented
from segloader.images.scan import Allocate, Scan, Source

_LARGE = 1 << 18  # bytes on disk from which this pays
_SLAB = 1 << 18
_WIDEST = -2.2250738585072014e-308  # no float is longer as text
_MOMENTS = "minimum", "maximum", "mean", "std", "nonzero_mean", "nonzero_std"


class Unsuited(Exception):
    """The case must be decoded in memory."""


@dataclass(frozen=True)
class _Channel:
    source: Source
    scan: Scan  # its voxels are a blank, whose strides follow the geometry
    read: Callable[..., np.ndarray]


def is_worth_trying(case: Case, options: DecodeOptions) -> bool:
    try:
        return (
            not options.preprocess
            and options.reader is None
            and not options.resample
            and options.smoothing is None
            and not details_of(case).absent
            and spacing_of(case) is None
            and all(path.name.lower().endswith(".nii.gz") for path in case.images)
            and not any(map(is_url, files_of(case)))
            and os.path.getsize(case.images[0]) >= _LARGE
        )
    except (OSError, ValueError):
        return False


class DirectFill:
    """A case whose label and image headers are read. `planned` has the size of its entry."""

    def __init__(
        self,
        case: Case,
        options: DecodeOptions,
        path: str,
        stamps: dict[str, str],
        allocate: Allocate,
    ) -> None:
        self._start = time.perf_counter()
        self._channels = [_channel(Source(image, options.max_voxels)) for image in case.images]
        self._sources = [channel.source for channel in self._channels]
        first = self._channels[0].scan

        def fit(scan: Scan, source: Source) -> Scan:
            return fitted(scan, source, first, case.images[0], resample=False)

        scans = [first, *(fit(one.scan, one.source) for one in self._channels[1:])]
        scans = [oriented(scan, options.orientation) for scan in scans]
        self._views = [scan.voxels[0] for scan in scans]
        grid, dtype = scans[0].grid, first.voxels.dtype
        for view in self._views:
            stored = view[:, :: np.sign(view.strides[1]), :: np.sign(view.strides[2])]
            if view.dtype != dtype or not stored.flags.c_contiguous:
                raise Unsuited  # slices would not arrive in their final order
        label = marks = None
        if label_files(case):
            marks = read_label(case, options, first, case.images[0], allocate=allocate)
            self._sources.append(marks.source)
            label = final_label(marks.scan, marks.source, options)
        blank = np.broadcast_to(dtype.type(0), (len(scans), *grid.shape))
        facts = facts_of(first, marks)
        facts["modalities"] = facts["units"] = ("",) * len(scans)  # NIfTI states none
        decoded = Decoded(blank, label, [], {}, grid=grid, **facts)
        summary, self._voxels = summarize(case, decoded, (), [(_WIDEST,) * 6] * len(scans))
        companions = {k: v for source in self._sources for k, v in source.companions.items()}
        record = record_of(summary, self._voxels, self._warnings(), companions | stamps, "f" * 32)
        self.planned = plan_entry(path, replace(record, decode_seconds=_WIDEST))[0]

    def write(self, file: BinaryIO) -> Entry:
        """Write the arrays, and then the header into the room that was left before them."""
        planned, hasher, base = self.planned, xxhash.xxh3_128(), file.tell()
        found: list[tuple[float, ...]] = []

        def write_image() -> None:
            for channel, view in zip(self._channels, self._views, strict=True):
                found.append(_pour(channel, view, hasher, file))

        file.seek(base + planned.start)
        write_arrays(file, planned.record, self._voxels, write_image)
        moments: dict[str, Any] = dict(zip(_MOMENTS, zip(*found, strict=True), strict=True))
        record = replace(
            planned.record,
            summary=replace(planned.record.summary, **moments),
            warnings=self._warnings(),
            decode_seconds=time.perf_counter() - self._start,
            checksum=checksum_of(self._voxels, hasher),
        )
        entry, header = plan_entry(planned.path, record, planned)
        if not entry.size == planned.size == file.tell() - base or record.changed_source():
            raise Unsuited  # the size grows with a late warning
        file.seek(base)
        file.write(header)
        return entry

    def _warnings(self) -> list[str]:
        return [warning for source in self._sources for warning in source.warnings]


def _channel(source: Source) -> _Channel:
    from segloader.images.formats import nifti
    from segloader.images.voxel_blocks import read_voxels

    reads = []

    def later(source: Source, path: Any, count: int, dtype: np.dtype, **how: Any) -> np.ndarray:
        source.check_size(count)
        if dtype not in KEPT or count * dtype.itemsize > 1032 * os.path.getsize(path):
            raise Unsuited
        reads.append(partial(read_voxels, source, path, count, dtype, **how))
        return np.empty(count, dtype)  # never touched, so it takes no memory

    try:
        with np.errstate(all="ignore"):
            scan = nifti.read(source, later) if nifti.is_plain(source) else None
    except Exception:  # read_scan will put it into words
        raise Unsuited from None
    if scan is None or len(scan.voxels) > 1 or min(scan.grid.shape) == 1:
        raise Unsuited
    return _Channel(source, scan, reads[0])


def _pour(channel: _Channel, view: np.ndarray, hasher: Any, file: BinaryIO) -> tuple[float, ...]:
    """Write one channel as `view` lies, and return its moments."""
    from segloader._kernels.volumes import (
        Tally,
        flip_in_place,  # a warm start does without numba
    )

    tally = Tally()
    flip_y, flip_x = (stride < 0 for stride in view.strides[1:])

    def sink(voxels: np.ndarray) -> None:
        slab = voxels.reshape(-1, *view.shape[1:])
        if flip_y or flip_x:
            flip_in_place(slab.view(f"u{slab.itemsize}"), False, flip_y, flip_x)
        tally.add(slab)
        hasher.update(slab.data)
        file.write(slab.data)

    channel.read(sink=sink, piece=math.ceil(_SLAB / view[0].nbytes) * view[0].nbytes)
    moments = tally.moments()
    if not all(map(math.isfinite, moments)) or moments[0] == moments[1]:
        raise Unsuited
    return moments
