"""Reading a file through the user's own `reader=` function."""

import math
import threading

from segloader._core.stamps import settled_stamp, tree
from segloader.errors import DataError
from segloader.images.detached_header import voxel_files
from segloader.images.geometry import placed, sizes
from segloader.images.scan import Reader, Scan, Source

# A function may hold a SimpleITK reader or an open archive, which two threads must not share.
_one_at_a_time = threading.RLock()


def check_reader(reader: object) -> None:
    if reader is not None and not callable(reader):
        raise TypeError(
            "reader must be a function that takes a path and returns a SimpleITK image or None, "
            f"not {reader!r}"
        )


def read_by(reader: Reader, source: Source) -> Scan | None:
    """The checked scan that the function makes of the file, or None if it leaves the file to us."""
    import SimpleITK as sitk

    name = getattr(getattr(reader, "func", reader), "__name__", type(reader).__name__)
    others = [tree(source.path)] if source.path.is_dir() else map(str, voxel_files(source.path))
    stamps = {other: settled_stamp(other) for other in others}
    with _one_at_a_time:
        try:
            image = reader(source.path)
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
        if not math.prod(size):
            raise source.error("has no voxels. Check the file and the function.")
        if any(word in image.GetPixelIDTypeAsString() for word in ("complex", "label")):
            raise source.error(
                f"holds voxels of type {image.GetPixelIDTypeAsString()}. Return integers or floats."
            )
        if sum(count > 1 for count in (*size[3:], components)) > 1:
            raise source.error(
                f"has the size {sizes(size)}, with {components} values a voxel. Return two or "
                "three axes in space, and at most one of channels."
            )
        source.check_size(math.prod(size) * components)
        while image.GetDimension() > 3 and components > 1:
            image = image[..., 0]
        scan = Scan.of(image)
    xyz = [2, 1, 0, 3]
    return placed(source, scan.voxels, scan.grid.affine[xyz][:, xyz], scan.ndim)
