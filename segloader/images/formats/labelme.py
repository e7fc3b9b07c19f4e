"""LabelMe's JSON, whose shapes become the pixels that LabelMe's own export gives them.

COCO's JSON and tables of run lengths hold the labels of many images. They are only recognised, to
say how to read them.
"""

import base64
import io
import json
import math
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from segloader.images.grid import Grid
from segloader.images.outlines import Layers
from segloader.images.scan import DamageError, Scan, Segment, Source, parsing

_ERASER = "_background_"
_LINE_WIDTH, _POINT_RADIUS = 10, 5  # LabelMe's
_FARTHEST = 1e6  # pixels
_LOOKED_AT = 1 << 20  # bytes at either end of a file
COCO = """\
is a COCO file, for many images. List each label as {name}/FILE_NAME, and pass a reader= such as:
    def read_coco(path):
        if path.parent.suffix == ".json":
            coco = pycocotools.coco.COCO(path.parent)  # keep it, if there are many images
            [image] = [one for one in coco.imgs.values() if one["file_name"] == path.name]
            label = np.zeros((image["height"], image["width"]), np.uint16)
            for drawn in coco.imgToAnns[image["id"]]:
                label[coco.annToMask(drawn) > 0] = drawn["category_id"]
            return sitk.GetImageFromArray(label)"""
RUN_LENGTHS = """\
holds run lengths (RLE), not pixels. List each label as TABLE.csv/ID, and pass a reader= such as:
    def read_runs(path, shape=(256, 256), order="F"):  # as the data set describes them
        if path.parent.suffix == ".csv":
            table, label = pd.read_csv(path.parent, dtype=str), np.zeros(math.prod(shape), np.uint8)
            for runs in table[table.iloc[:, 0] == path.name].iloc[:, -1].dropna():
                for start, length in np.array(runs.split(), int).reshape(-1, 2):
                    label[start - 1 : start - 1 + length] = 1
            return sitk.GetImageFromArray(label.reshape(shape, order=order))"""


def is_labelme(path: Path) -> bool:
    """Whether a file is LabelMe's, from its text alone."""
    text = _ends(path) if path.suffix.lower() == ".json" else b""
    return b'"shapes"' in text and re.search(rb'"image(Path|Data|Height)"', text) is not None


def foreign_labels(path: Path) -> str | None:
    """For a COCO file or a table of run lengths, the rest of a sentence on how to read it."""
    text = _ends(path) if path.suffix.lower() in (".json", ".csv", ".tsv", ".txt") else b""
    if b'"category_id"' in text or (b'"annotations"' in text and b'"images"' in text):
        return COCO.replace("{name}", path.name)
    has_runs = re.search(rb'"counts"\s*:|[,;\t"] ?\d+( \d+){3}[ \d]*"?\r?\n', text)
    return RUN_LENGTHS if has_runs else None


def _ends(path: Path) -> bytes:
    with suppress(OSError), open(path, "rb") as file:
        start = file.read(_LOOKED_AT)
        file.seek(max(path.stat().st_size - _LOOKED_AT, len(start)))
        return start + file.read() + b"\n"
    return b""


def read(source: Source) -> Scan:
    with parsing():
        drawing = json.loads(source.path.read_bytes())
    if not isinstance(drawing, dict) or not isinstance(drawing.get("shapes"), list):
        cause = foreign_labels(source.path)
        raise source.error(cause or "is JSON, but not LabelMe's. Pass reader=.")
    if not source.is_label:
        raise source.error("is a LabelMe file. List it as the label, and its picture as the image.")
    size = drawing.get("imageHeight"), drawing.get("imageWidth")
    if None in size and source.onto:  # as in old files
        size = source.onto.grid.shape[1:]
    if not all(type(n) is int and n > 0 for n in size):
        raise DamageError("it gives no imageHeight and imageWidth")
    with parsing():
        masks = _masks(source, drawing["shapes"], size)
    segments = [Segment(number, name) for number, name in enumerate(sorted(masks), 1)]
    layers = Layers(source, Grid((1, *size)), segments)
    for segment, name in zip(segments, sorted(masks), strict=True):
        layers.add(segment, [((slice(None),), masks.pop(name)[None])])
    return replace(layers.scan(), ndim=2, placed=False, has_spacing=False)


def _masks(source: Source, shapes: list[dict[str, Any]], size: Any) -> dict[str, np.ndarray]:
    """A later shape covers an earlier one. Where one lies mostly within the other, both stay."""
    source.check_size(math.prod(size))
    masks: dict[str, np.ndarray] = {}
    drawn: list[tuple[str, int]] = []  # each shape's name and area
    topmost = np.full(size, -1, np.int32)
    for shape in shapes:
        source.check_size((len(masks) + 1) * math.prod(size))
        inside, name = _pixels(source, shape, size), shape["label"].strip()
        name = "ignore" if name == "__ignore__" else name
        if name == _ERASER:
            masks = {other: mask & ~inside for other, mask in masks.items()}
            continue
        under = topmost[inside]
        for earlier, shared in zip(*np.unique(under[under >= 0], return_counts=True), strict=True):
            other, area = drawn[earlier]
            if 2 * shared <= area and masks[other][inside].mean() <= 0.5:
                masks[other][inside & (topmost == earlier)] = False
        masks[name], topmost[inside] = masks.get(name, False) | inside, len(drawn)
        drawn.append((name, len(under)))
    return masks


def _pixels(source: Source, shape: dict[str, Any], size: Any) -> np.ndarray:
    from PIL import Image, ImageDraw  # `foreign_labels` sees every list, and does without

    kind, points = shape.get("shape_type") or "polygon", np.array(shape["points"], float)
    if points.shape[1:] != (2,) or not np.abs(points).max() < _FARTHEST:
        raise DamageError(f"a shape of {shape['label']!r} has impossible points")
    draw = ImageDraw.Draw(picture := Image.new("L", size[::-1]))
    if kind in ("polygon", "rotation", "oriented_rectangle"):
        draw.polygon(points.ravel().tolist(), fill=1, outline=1)
    elif kind == "rectangle":
        draw.rectangle([*points.min(axis=0), *points.max(axis=0)], fill=1, outline=1)
    elif kind in ("circle", "point"):
        radius = math.dist(*points) if kind == "circle" else _POINT_RADIUS
        draw.ellipse([*(points[0] - radius), *(points[0] + radius)], fill=1, outline=1)
    elif kind in ("line", "linestrip"):
        draw.line(points.ravel().tolist(), fill=1, width=_LINE_WIDTH)
    elif kind == "mask":
        patch = Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"])
        picture.paste(patch.convert("L"), (int(points[0, 0]), int(points[0, 1])))
    else:
        raise source.error(f"has a shape of the unknown type {kind!r}. Draw it as a polygon.")
    return np.asarray(picture) != 0
