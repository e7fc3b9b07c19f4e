"""nnU-Net's side files: `case.json` holds the spacing of `case_0000.tif` or of `case.tif`."""

import json
import re
from pathlib import Path

from segloader._core.stamps import settled_stamp
from segloader.images.grid import Triple
from segloader.images.scan import Source

_LIMIT = 1 << 20  # bytes; a larger file is about something else


def side_spacing(source: Source, slices: int) -> tuple[Triple, Path] | None:
    """The spacing, (z, y, x), and the file that gives it. One that appears later is noticed."""
    stems = [source.path.stem]
    if not source.is_label and re.fullmatch(r".+_\d{4}", stems[0], re.DOTALL):
        stems.insert(0, stems[0][:-5])
    for path in (source.path.with_name(stem + ".json") for stem in stems):
        source.companions[str(path)] = settled_stamp(path)
        if path.is_file() and (spacing := _spacing(source, path, slices)) is not None:
            return spacing, path
    return None


def _spacing(source: Source, path: Path, slices: int) -> Triple | None:
    advice = 'Make it like {"spacing": [2.0, 0.5, 0.5]}, in (z, y, x) order, or remove it.'
    if path.stat().st_size > _LIMIT:
        return None
    data = path.read_bytes()
    try:
        contents = json.loads(data)
    except (ValueError, RecursionError):
        cause = f"has the side file {path.name}, which is not valid JSON. {advice}"
        if b"spacing" in data:
            raise source.error(cause) from None
        source.doubt(cause)
        return None
    if not isinstance(contents, dict) or "spacing" not in contents:
        return None
    steps = contents["spacing"]
    if (
        not isinstance(steps, list)
        or len(steps) not in ((3,) if slices > 1 else (2, 3))
        or not all(type(step) in (int, float) and 1e-9 < step < 1e9 for step in steps)
    ):
        raise source.error(
            f"has the side file {path.name}, whose spacing is {str(steps)[:60]}. {advice}"
        )
    z, y, x = map(float, [1, *steps][-3:])
    return z, y, x
