"""Formats that are read by region: Zarr and OME-Zarr, HDF5, and tiled TIFF."""

from importlib import import_module
from pathlib import Path

from segloader._core.files import settled_stamp, tree
from segloader._core.urls import Url
from segloader.images.formats import HDF5, TIFF, ZARR, ending_of
from segloader.images.large.chunked import LARGE, MISSING, Pyramid
from segloader.images.scan import Scan, Source, parsing


def hdf5_file(path: Path) -> Path | None:
    """The file in a path such as `sample.h5/volumes/raw`."""
    named = (one for one in (*reversed(path.parents), path) if ending_of(one.name, HDF5.endings))
    return next((one for one in named if not one.is_dir()), None)


def is_zarr(path: Path) -> bool:
    """Whether it is named as a Zarr or a part of one, or holds a Zarr's metadata."""
    if ending_of(path.name):
        return bool(ending_of(path.name, ZARR.endings))
    if any(ending_of(name, ZARR.endings) for name in path.parts):
        return True
    held = [(path / name).exists() for name in ("zarr.json", ".zarray", ".zgroup")]
    return any(held) and not all(held)  # a server's script answers for any path below its own


def is_container(path: Path) -> bool:
    """Whether it is Zarr or HDF5, and so neither a folder of files nor an ordinary file."""
    try:
        return is_zarr(path) or hdf5_file(path) is not None
    except OSError:  # reading it will say why
        return False


def is_unlisted(path: Path) -> bool:
    """Whether it lies on a web server, which need not list its folders."""
    return isinstance(path, Url) and path.is_http


def open_pyramid(source: Source, *, partner: bool = False) -> Pyramid | None:
    """Read the headers of a file that can be read by region; None for any other.

    A TIFF counts if it is tiled, and is a pyramid or large. As the `partner` of an array that is
    read in place, a smaller one counts too, and so does one in strips.
    """
    try:
        with source.naming_damage(), parsing():
            if ending_of(source.path.name, TIFF.endings):
                from segloader.images.large import tiles

                return tiles.open_tiles(source, LARGE // 32 if partner else LARGE, strips=partner)
            if not is_container(source.path):
                return None
            module = "zarr_arrays" if is_zarr(source.path) else "hdf5"
            return import_module(f"{__name__}.{module}").open_array(source)
    except ImportError as error:
        raise source.error(f"needs {error.name}. Run: pip install 'segloader[large]'") from None
    except FileNotFoundError:
        raise source.error(MISSING) from None
    except OSError as error:
        raise source.error(f"cannot be read ({error.strerror}). Check its permissions.") from None


def read_whole(source: Source, pyramid: Pyramid) -> Scan:
    """The finest level, in memory."""
    level = pyramid.levels[0]
    source.check_size(level.size)
    if is_zarr(source.path):
        is_listed = not is_unlisted(source.path)
        watched = [tree(source.path)] if is_listed else level.chunk_files(every=True)
        source.companions |= {str(one): settled_stamp(one) for one in watched}
    return pyramid.header.holding(level[:])
