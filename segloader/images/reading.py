"""Reading one image file, whose format is told by its contents."""

import math
import os
import re
import stat
import threading
import warnings
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from segloader._core.files import StrPath, downloading, settled_stamp, tree, user_path
from segloader._core.urls import is_url
from segloader.errors import DataError, DataWarning
from segloader.images.formats import DETACHED, DICOM, FORMATS, LABELME, READ, Format, ending_of
from segloader.images.geometry import placed, sizes
from segloader.images.grid import Grid
from segloader.images.large import is_container, open_pyramid, read_whole
from segloader.images.scan import MAX_VOXELS, Reader, Scan, Source
from segloader.images.slice_pictures import is_slice_stack, read_slices
from segloader.images.voxel_blocks import GZIP, head_of

if TYPE_CHECKING:
    import SimpleITK as sitk

_HEAD = 512
_BARE_DICOM = rb"\x02\0[\0-\x02]\0|\x08\0[\0-\x16]\0"  # old files start with their first tag
_DATA_FILE = re.compile(
    rb"^\s*(?:ElementDataFile\s*=|data ?file:)(.*)$", re.MULTILINE | re.IGNORECASE
)
# A function may hold a SimpleITK reader or an open archive, which two threads must not share.
_one_at_a_time = threading.RLock()


def read_image(
    path: StrPath, *, reader: Reader | None = None, max_voxels: int = MAX_VOXELS
) -> "sitk.Image":
    """Read an image file or a folder of DICOM slices, with every check of the loaders.

    The image keeps the file's own axis order and values, with lengths in millimetres. Several
    channels, such as the volumes of a 4D file, give a vector image. Of a pyramid, the finest level
    is read.

    Args:
        path: The file or folder.
        reader: For formats of your own: a function that takes the path, and returns a SimpleITK
            image, or None to leave the file to segloader.
        max_voxels: Refuse a file that claims more voxels than this, over all its channels.

    Raises:
        DataError: The file is missing, damaged or ambiguous.

    Examples:
        >>> from segloader.io import read_image
        >>> read_image(sl.read_cases("train.csv")[0].images[0]).GetDimension()
        3
    """
    check_reader(reader)
    source = Source(user_path(path), max_voxels)
    scan = read_scan(source, reader)
    if scan.voxels.dtype.kind == "f" and not np.isfinite(scan.voxels).all():
        source.warn("holds voxels that are NaN or infinite.")
    if scan.as_viewed is not None:
        source.warn("has an EXIF orientation, so viewers turn it. It is read as it is stored.")
    for warning in source.warnings:
        warnings.warn(warning, DataWarning, stacklevel=2)
    return scan.to_image()


@downloading()
def read_scan(source: Source, reader: Reader | None = None) -> Scan:
    """Read a file. Whatever is wrong with the file, the error is a DataError that names it."""
    scan, onto = _read(source, reader), source.onto
    if onto is not None and not scan.placed and scan.grid.shape[0] == 1 < onto.grid.shape[0]:
        raise source.error(
            f"is one picture, but {source.onto_name} has {onto.grid.shape[0]:,} slices. List a "
            "folder with a picture for each."
        )
    return scan


def _read(source: Source, reader: Reader | None) -> Scan:
    try:
        if reader is not None:
            if not (is_container(source.path) or _is_part(source.path)):
                _head(source)  # which refuses what is no image at all
            if (scan := read_by(reader, source)) is not None:
                return scan
        if pyramid := open_pyramid(source):
            return read_whole(source, pyramid)
        head = _head(source)
        if head is None and source.is_label and is_slice_stack(source.path, source.onto):
            return read_slices(source, lambda one: read_scan(one, reader))
        with source.naming_damage(), np.errstate(all="ignore"):
            found = DICOM if head is None else _format(source, head, asked=reader is not None)
            return found.load().read(source)
    except DataError:
        raise
    except MemoryError:
        raise source.error("does not fit in memory. Crop it or free some memory.") from None
    except (ValueError, LookupError, ArithmeticError) as error:  # the file's fault, or ours
        raise source.error(
            f"holds something that segloader did not foresee ({error!r:.200}). If other programs "
            "open it, please report it, and meanwhile convert the file to another format."
        ) from error
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise _unreadable(source, error) from None
        error.add_note(
            f"This is a fault in segloader, met while it read {source.path}. The file may well be "
            "sound. Please report it, with this traceback."
        )
        raise


def _unreadable(source: Source, error: OSError) -> DataError:
    if re.fullmatch(r"\d+( \d+){3,}", source.path.name):  # a table's cell, taken for a path
        return DataError(f"The label {source.path.name[:20]}... {LABELME.load().RUN_LENGTHS}")
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return source.error(f"does not exist. {_hint(source.path)}")
    return source.error(f"cannot be read ({error.strerror}). Check the path and its permissions.")


def _head(source: Source) -> bytes | None:
    """The start of a file that may be an image; None for a folder."""
    if "\0" in str(source.path):
        raise FileNotFoundError
    mode = os.stat(source.path).st_mode
    if stat.S_ISDIR(mode):
        return None
    if not stat.S_ISREG(mode):
        raise source.error("is not an ordinary file. Correct the path.")
    with open(source.path, "rb") as file:
        head = file.read(_HEAD)
    if not head:
        raise source.error("is empty (0 bytes). Copy the file again.")
    if head.startswith(b"version https://git-lfs"):
        raise source.error("is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if re.match(rb"(\.\./)*(\.git)?/annex/objects/", head):
        raise source.error("is a git-annex pointer, not the data. Run `git annex get`.")
    if re.match(rb"\s*<(!doctype|html)", head, re.IGNORECASE):
        raise source.error("is a web page, not an image. Download the file again.")
    return head


def _format(source: Source, head: bytes, *, asked: bool) -> Format:
    """`asked` says that the user's reader has passed the file over."""
    gzipped = head.startswith(GZIP)
    if gzipped and (head := head_of(source.path, _HEAD)).startswith(GZIP):
        raise source.error("was compressed twice. Run gunzip on it once.")
    for one in FORMATS:
        if re.match(one.signature, head, re.DOTALL):
            if gzipped and not one.gzipped:
                raise source.error(
                    f"is a gzipped {one.name} file. Unpack it with gunzip, and list the result."
                )
            return one
    if ending := ending_of(source.path.name):
        if READ[ending].unsigned:
            return READ[ending]
        raise source.damaged("it does not start as a file with that ending must")
    if ending_of(source.path.name, (".img", ".img.gz", ".raw", ".zraw", ".raw.gz")):
        raise source.error("holds bare voxels. List its header (.hdr, .mhd or .nhdr) instead.")
    if re.match(_BARE_DICOM, head):
        return DICOM
    if cause := LABELME.load().foreign_labels(source.path):
        raise source.error(cause)
    names = ", ".join(one.name for one in FORMATS if one.writes and not one.picture)
    own = "have your reader return an image for it, not None" if asked else "pass reader="
    raise source.error(
        f"is in a format that segloader does not read. Convert it to {names}, TIFF or PNG, "
        f"or {own}."
    )


def _hint(path: Path) -> str:
    if is_url(path):
        return "Correct the URL; in a CSV file, it is relative to that file's folder."
    if os.path.islink(path):
        return f"It is a link to {os.readlink(path)}: fetch that file."
    if os.path.isfile(path.parent):
        return f"To read a part of {path.parent.name}, pass a reader that returns it."
    if os.name != "nt" and re.match(r"[A-Za-z]:/|//", path.as_posix()):
        return "This is a Windows path: make it relative to the list's folder."
    for name in (path.name + ".gz", path.name.removesuffix(".gz"), path.name.lower()):
        if name and os.path.exists(path.parent / name):
            return f"Did you mean {name}?"
    return "Correct the path; in a CSV file, it is relative to that file's folder."


def check_reader(reader: object) -> None:
    if reader is not None and not callable(reader):
        raise TypeError(
            "reader must be a function that takes a path and returns a SimpleITK image or None, "
            f"not {reader!r}"
        )


@downloading()
def read_by(reader: Reader, source: Source) -> Scan | None:
    """The checked scan that the function makes of the file, or None if it leaves the file to us."""
    import SimpleITK as sitk

    name = getattr(getattr(reader, "func", reader), "__name__", type(reader).__name__)
    others = [tree(source.path)] if source.path.is_dir() else map(str, voxel_files(source.path))
    others = [str(source.path.parent)] if _is_part(source.path) else others
    stamps = {other: settled_stamp(other) for other in others}
    local = _local(source.path)
    with _one_at_a_time:
        try:
            image = reader(local)
        except Exception as error:
            kind = "" if isinstance(error, DataError) else f"{type(error).__name__}: "
            cause = " ".join(str(error).split()).rstrip(".")
            raise source.error(
                f"fails in the reader function {name}: {kind}{cause}. Check the file, and have "
                "the function return None for files that are not its own."
            ) from error
        if image is None:
            return None
        if not isinstance(image, sitk.Image):
            raise source.error(
                f"gets {type(image).__name__} from the reader function {name}, not a SimpleITK "
                "image. Return an image, such as sitk.GetImageFromArray gives, or None."
            )
        source.read_by = name
        source.companions |= stamps
        size, components = image.GetSize(), image.GetNumberOfComponentsPerPixel()
        kind, channels = image.GetPixelIDTypeAsString(), [*size[3:], components]
        if not math.prod(size):
            raise source.error("has no voxels. Check the file and the function.")
        if "complex" in kind or "label" in kind or math.prod(channels) > max(channels):
            raise source.error(
                f"has {sizes(size)} voxels, each {components} of type {kind}. Return integers or "
                "floats, with two or three axes in space and at most one of channels."
            )
        source.check_size(math.prod(size) * components)
        while image.GetDimension() > 3 and components > 1:
            image = image[..., 0]
        scan = Scan.of(image)
    return _as_a_file(source, placed(source, scan.voxels, scan.grid.affine_xyz, scan.ndim))


def _is_part(path: Path) -> bool:
    """Whether it names a part of a file, as `table.csv/ID` does."""
    return not (is_url(path) and path.exists()) and path.parent.is_file()


def _local(path: Path) -> Path:
    """For a URL its download, beside its voxels' file, or within the file that it is a part of."""
    if not is_url(path):
        return path
    if _is_part(path):
        return Path(path.parent, path.name)
    for other in voxel_files(path):
        os.fspath(other)
    return Path(path)


def _as_a_file(source: Source, scan: Scan) -> Scan:
    """An image with no origin and no direction is a picture or an array, as its file would be."""
    grid, known = scan.grid, READ.get(ending_of(source.path.name) or "")
    has_spacing = not np.allclose(grid.spacing, 1)
    if known is None:
        is_bare = scan.ndim == 2 or not has_spacing
    else:
        is_bare = known.picture or known.name == "NumPy"
    if not is_bare or grid != Grid(grid.shape, grid.spacing):
        return scan
    from segloader.images.formats.picture import as_picture

    white = {"uint8": 255, "uint16": 65535}.get(scan.voxels.dtype.name, 0) * (scan.ndim == 2)
    has_alpha = bool(known and known.picture) and len(scan.voxels) in (2, 4)
    bare = replace(as_picture(scan.voxels, has_alpha=has_alpha), grid=grid, ndim=scan.ndim)
    lossy = known is not None and known.name == "JPEG"
    return replace(bare, has_spacing=has_spacing, white=white, lossy=lossy)


def voxel_files(path: Path) -> list[Path]:
    """The files that may hold the voxels of the header at `path`; none for any other file."""
    if ending := ending_of(path.name, (".hdr", ".hdr.gz")):
        stem = path.name[: -len(ending)]
        return [path.with_name(stem + other) for other in (".img", ".img.gz", ".IMG")]
    if path.suffix.lower() not in DETACHED or not path.is_file():
        return []
    with path.open("rb") as file:
        found = _DATA_FILE.search(file.read(1 << 20))
    return [path.parent / os.fsdecode(found[1].strip())] if found else []
