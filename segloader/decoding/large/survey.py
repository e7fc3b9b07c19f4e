"""The summary and the voxels of a case that is read in place."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from segloader._core.files import settled_stamp
from segloader._core.urls import for_each
from segloader.cases.case import Case
from segloader.decoding.decode import Decoded, Filler, facts_of, usable
from segloader.decoding.labels.locations import NoLabel, location_type
from segloader.decoding.labels.values import BINARY
from segloader.decoding.large.in_place import InPlace
from segloader.decoding.large.views import Aligned, ImageView, LabelView, edges_of
from segloader.decoding.summary import Summary, Voxels, not_a_label, summarize

_EXACT = 2**25  # values up to which the sample is the whole image
_SAMPLE = 2**22  # voxels in any other
_DECODED = 2**29  # bytes of chunks that it is drawn from
_FEWEST, _MOST = 32, 1024  # of those chunks


def survey(
    case: Case, opened: InPlace, levels: tuple[float, ...]
) -> tuple[Summary, Voxels, list[str], dict[str, str]]:
    """Sample the image and scan the label. Also returns the warnings, and the stamps of files."""
    from segloader.decoding.large.label_scan import scan_label  # a warm start does without numba

    label, file, present = opened.label, opened.label_file, [one for one in opened.files if one]
    watched = [path for one in present for path in one.array.chunk_files(every=False)]
    watched += file.aligned.array.chunk_files(every=True) if file else []
    stamps = dict(zip(map(str, watched), for_each(settled_stamp, watched, watched), strict=True))
    source, filler = replace(opened.sources[0], warnings=[]), Filler(opened.options)
    sample = _sample(ImageView(source, opened.files), present[0])
    counts = [len(one.array) if one else 1 for one in opened.files]
    absent = tuple(sum(counts[:n]) for n, one in enumerate(opened.files) if one is None)
    floats = enumerate(sample if sample.dtype.kind == "f" else ())
    stand_ins = tuple(v for n, one in floats for v in filler.stand_ins(one[np.isfinite(one)], n))
    sample = usable(opened.header.holding(sample), source, filler, 0, warn_if_constant=False).voxels
    if (image := _image(opened, stand_ins, absent)).is_smoothed:
        sample = _sample(image, present[0])
    facts = facts_of(opened.header, label)
    facts |= {"absent": absent, "filled": tuple(filler.used.items())}
    facts |= dict.fromkeys(("modalities", "units"), ("",) * len(present))
    summary, _ = summarize(case, Decoded(sample, None, [], {}, grid=opened.grid, **facts), levels)
    summary, locations = replace(summary, in_place=True, stand_ins=stand_ins), {}
    if summary.minimum == summary.maximum:
        source.warn("is constant wherever it was sampled. Check the export.")
    sources = [*opened.sources, source]
    if file and label:
        try:
            found = scan_label(file)
        except NoLabel as error:
            raise not_a_label(case, error) from None
        values, dtype = tuple(found.values.tolist()), location_type(math.prod(opened.grid.shape))
        locations = {v: at.astype(dtype) for v, at in zip(values, found.locations, strict=True)}
        white = label.scan.white
        is_binary = file.binary or (white and {*values} - {0} in (set(), {1}, {255}, {white}))
        summary = replace(
            summary,
            label_values=values,
            label_counts=tuple(found.counts),
            label_is_indexed=found.indexed,
            label_box=found.box,
            shades=label.shades or BINARY * bool(is_binary and opened.header.ndim == 2),
        )
        sources += [file.source, own := replace(file.source, warnings=[])]
        if values == (0,):
            own.warn("is empty: every voxel is 0. Check that it should be.")
    stamps |= {path: stamp for one in sources for path, stamp in one.companions.items()}
    warnings = [warning for one in sources for warning in one.warnings]
    return summary, voxels_of(opened, summary, locations), warnings, stamps


def voxels_of(opened: InPlace, summary: Summary, locations: Mapping[int, np.ndarray]) -> Voxels:
    file, values = opened.label_file, summary.label_values
    label = LabelView(file, values, indexed=summary.label_is_indexed) if file else None
    return Voxels(_image(opened, summary.stand_ins, summary.absent), label, locations)


def _image(opened: InPlace, stand_ins: tuple[float, ...], absent: tuple[int, ...]) -> ImageView:
    options = opened.options
    view = partial(ImageView, opened.sources[0], opened.files, stand_ins)
    if options.smoothing is None:
        return view()
    masks = [n for n in range(len(view())) if options.is_mask(n)]
    return view(options.smoothing.factors(opened.grid), [*masks, *absent])


def _sample(image: ImageView, first: Aligned) -> np.ndarray:
    """(c, z, y, x): all of a small image, or voxels of chunks from all over a large one."""
    from segloader.decoding.large.label_scan import in_threads

    if image.size <= _EXACT:
        return image[...]
    edges = [
        edges_of(first.chunk_numbers(n, np.arange(size))) for n, size in enumerate(first.shape)
    ]
    counts, size = [len(one) - 1 for one in edges], math.prod(first.array.chunks[1:])
    count = np.clip(_DECODED // (size * len(image) * image.dtype.itemsize), _FEWEST, _MOST)
    bounds = np.unique(np.linspace(0, math.prod(counts), count + 1).astype(int))
    numbers = np.random.default_rng(0).integers(bounds[:-1], bounds[1:])
    share = min(_SAMPLE, _EXACT / len(image)) / (len(numbers) * size)

    def drawn(number: int) -> np.ndarray:
        block = zip(edges, np.unravel_index(number, counts), strict=True)
        voxels = image[:, *(slice(*own[n : n + 2].tolist()) for own, n in block)]
        voxels = voxels.reshape(len(image), -1)
        if share >= 1:
            return voxels
        rng = np.random.default_rng(number)
        return voxels[:, rng.integers(voxels.shape[1], size=math.ceil(voxels.shape[1] * share))]

    title = f"Sampling {first.array.path.name}"
    parts = list(in_threads(drawn, numbers.tolist(), title, first.array.readers))
    return np.ascontiguousarray(np.concatenate(parts, axis=1))[:, None, None]
