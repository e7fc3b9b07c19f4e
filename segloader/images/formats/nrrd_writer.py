"""Writing an array as NRRD, with fields that SimpleITK's writer cannot give: units and layers."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip

from segloader._core.atomic import drafted
from segloader.images.formats.nrrd_header import geometry_fields
from segloader.images.grid import Grid

_TYPES = {"bool": "uint8", "float32": "float", "float64": "double"}  # integers keep NumPy's names


def write_nrrd(
    layers: np.ndarray,
    grid: Grid,
    path: Path,
    like: Path | None,
    *,
    ndim: int = 3,
    keys: Mapping[str, str] | None = None,
) -> None:
    """Write (layers, z, y, x) values, whole or not at all. `keys` are NRRD's `key:=value` pairs."""
    if layers.shape[1:] != grid.shape or (ndim == 2 and grid.shape[0] > 1):
        raise ValueError(f"an array of {layers.shape[1:]} does not fit a grid of {grid.shape}")
    layered, detached = len(layers) > 1, path.suffix.lower() == ".nhdr"
    sizes = [len(layers)] * layered + list(grid.shape[::-1][:ndim])
    fields = {
        "type": _TYPES.get(layers.dtype.name, layers.dtype.name),
        "dimension": str(len(sizes)),
        "sizes": " ".join(map(str, sizes)),
        **geometry_fields(grid, ndim, like, layered=layered),
        "endian": "little",
        "encoding": "raw" if detached else "gzip",
    }
    if detached:
        fields["data file"] = path.stem + ".raw"
    lines = ["NRRD0004", *(f"{field}: {value}" for field, value in fields.items())]
    for key, value in (keys or {}).items():
        lines.append(key + ":=" + value.replace("\\", "\\\\").replace("\n", "\\n"))
    with drafted(path) as draft, open(draft, "wb") as file:
        file.write(os.fsencode("\n".join(lines) + ("\n" if detached else "\n\n")))
        if detached:
            with open(draft.with_name(fields["data file"]), "wb") as raw:
                _write_voxels(layers, raw)
        else:
            with igzip.IGzipFile("", "wb", 1, file, mtime=0) as packed:
                _write_voxels(layers, packed)


def _write_voxels(layers: np.ndarray, file: Any) -> None:
    for plane in np.moveaxis(layers, 0, -1):
        file.write(plane.astype(layers.dtype.newbyteorder("<"), copy=False).tobytes())
