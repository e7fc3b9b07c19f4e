"""Large arrays' formats, each written by its own library."""

import numpy as np
import pytest
import tifffile

zarr = pytest.importorskip("zarr", minversion="3")
h5py = pytest.importorskip("h5py")


def write_zarr(path, array, chunks, **options):
    zarr.create_array(path, data=array, chunks=chunks, **options)
    return path


def write_hdf5(path, array, chunks, name="volumes/raw", **options):
    with h5py.File(path, "a") as file:
        file.create_dataset(name, data=array, chunks=chunks, **options)
    return path / name


def write_ome(path, levels, axes="zyx", scale=(1, 1, 1), shift=0, unit="millimeter", chunk=8):
    """OME-Zarr 0.5. Each level covers the box of the first."""
    group, data_sets = zarr.open_group(path, mode="a"), []
    for number, level in enumerate(levels):
        group.create_array(str(number), data=level, chunks=(chunk,) * level.ndim)
        ratio = np.divide(levels[0].shape, level.shape)
        moves = [
            {"type": "scale", "scale": (ratio * scale).tolist()},
            {"type": "translation", "translation": ((ratio - 1) / 2 * scale + shift).tolist()},
        ]
        data_sets.append({"path": str(number), "coordinateTransformations": moves})
    space = {"type": "space"} | ({"unit": unit} if unit else {})
    named = [{"name": a} | ({"type": "channel"} if a == "c" else space) for a in axes]
    group.attrs["ome"] = {"version": "0.5", "multiscales": [{"axes": named, "datasets": data_sets}]}
    return path


def write_pyramid(path, levels, **options):
    """A TIFF whose further levels are SubIFDs, as in OME-TIFF."""
    first = {"subifds": len(levels) - 1, "metadata": options.pop("metadata", {})}
    with tifffile.TiffWriter(path) as tiff:
        for number, level in enumerate(levels):
            own = {"subfiletype": 1, "metadata": None} if number else first
            tiff.write(level, tile=(16, 16), **options, **own)
    return path


def write_svs(path, levels, mpp=0.5, compression="jpeg"):
    """Aperio's layout: the slide, a thumbnail, the further levels, and a photo of the label."""
    text = f"Aperio Image Library v12\n|AppMag = 20|MPP = {mpp}"
    how = {"photometric": "rgb", "description": text, "metadata": None}
    with tifffile.TiffWriter(path) as tiff:
        for number, level in enumerate(levels):
            tiff.write(level, tile=(32, 32), compression=compression, **how)
            if not number:
                tiff.write(level[::8, ::8], **how)
        tiff.write(levels[0][:9, :7], subfiletype=1, **how)
    return path


def blobs(shape, values=(1, 2), seed=0, dtype=np.uint8):
    """A label of boxes, which leaves much of it empty."""
    rng, label = np.random.default_rng(seed), np.zeros(shape, dtype)
    for value in [*values] * 2:
        corner = rng.integers(shape)
        label[*map(slice, corner, corner + rng.integers(1, np.floor_divide(shape, 2) + 2))] = value
    return label
