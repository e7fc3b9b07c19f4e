"""Writing an image in the format that its name asks for, and SimpleITK's part in that."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import SimpleITK as sitk

from segloader._core.files import StrPath, drafted, user_path
from segloader.errors import DataError
from segloader.images.formats import DETACHED, WRITTEN, ending_of
from segloader.images.scan import DamageError

WINDOWS = os.name == "nt"
Check = Callable[[Path], bool]
_RAW = re.compile(rb"^(ElementDataFile = |data file: )(?:\./)?image\.raw(?=\r?\n)", re.MULTILINE)


def write_image(image: sitk.Image, path: StrPath) -> None:
    """Write an image in the format that the path's ending names, making its folder if need be.

    The file appears whole or not at all. For `.mhd` and `.nhdr`, the `.raw` file of the same
    name is put in place first and the header last.

    Raises:
        ValueError: The ending is not that of NIfTI, MetaImage, NRRD, PNG, JPEG or TIFF, or a
            picture format cannot hold the image.
        OSError: The file cannot be written.

    Examples:
        >>> from segloader.io import read_image, write_image
        >>> image = read_image(sl.read_cases("train.csv")[0].images[0])
        >>> write_image(image, "copies/first.nrrd")
        >>> read_image("copies/first.nrrd").GetSize() == image.GetSize()
        True
    """
    check_is_image(image, "write_image")
    path = user_path(path)
    if (ending := ending_of(path.name, WRITTEN)) is None:
        raise ValueError(f"cannot write {path}: its ending must be one of {', '.join(WRITTEN)}")
    WRITTEN[ending].load().write(image, path, ending)


def write_by_itk(
    image: sitk.Image, path: Path, ending: str, is_whole: Check, *, compress: bool = False
) -> None:
    """Write `path`, whole or not at all. `is_whole` judges a file that holds its own voxels."""
    with drafted(path, "image" + ending) as draft:
        if ending not in DETACHED:
            write_draft(image, draft, path, is_whole, compress=compress)
            return
        raw = draft.with_suffix(".raw")

        def is_pair(header: Path) -> bool:
            names_raw = (text := header.read_bytes()).endswith(b"\n") and _RAW.search(text)
            return bool(names_raw) and raw.stat().st_size == byte_count(image)

        write_draft(image, draft, path, is_pair)
        # Renamed here, as SimpleITK cannot take every name that a file can have.
        name = path.name[: -len(ending)] + ".raw"
        raw.rename(raw.with_name(name))
        draft.write_bytes(_RAW.sub(lambda line: line[1] + os.fsencode(name), draft.read_bytes()))


def write_draft(
    image: sitk.Image, draft: Path, path: Path, is_whole: Check, *, compress: bool = False
) -> None:
    """Write `draft`, in the format of its ending. Errors name `path`.

    ITK does not report a failure of its last write, so `is_whole` must look at the file.
    """
    try:
        with _writable_folder(draft.parent) as folder:
            sitk.WriteImage(image, f"{folder}/{draft.name}", compress, 1 if compress else -1)
    except RuntimeError as error:
        raise OSError(f"cannot write {path}: {str(error).strip().splitlines()[-1]}") from None
    with suppress(FileNotFoundError, DataError, DamageError):
        if is_whole(draft):
            return
    raise OSError(f"cannot write all of {path}: the disk may be full. Free some space.")


def byte_count(image: sitk.Image) -> int:
    values = image.GetNumberOfPixels() * image.GetNumberOfComponentsPerPixel()
    return values * image.GetSizeOfPixelComponent()


def check_is_image(image: object, function: str) -> None:
    if not isinstance(image, sitk.Image):
        raise TypeError(
            f"{function} takes a SimpleITK image, as read_image gives, not {type(image).__name__}"
        )


@contextmanager
def _writable_folder(folder: Path) -> Iterator[str]:
    """SimpleITK aborts on a name that is not UTF-8. On Windows, some of its formats need ASCII."""
    name, codec = str(folder), "ascii" if WINDOWS and tempfile.gettempdir().isascii() else "utf-8"
    if name.encode(codec, "replace").decode() == name:
        yield name
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as other:
        yield other
        for file in Path(other).iterdir():
            shutil.copyfile(file, folder / file.name)
