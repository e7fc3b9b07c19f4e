"""SimpleITK's file reader and writer, given names that they can take."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import SimpleITK as sitk

from segloader._core.atomic import drafted
from segloader.images.formats import DETACHED

WINDOWS = os.name == "nt"


@contextmanager
def reader_of(path: Path, image_io: str) -> Iterator[sitk.ImageFileReader]:
    """A reader that has read the file's header."""
    reader = sitk.ImageFileReader()
    reader.SetImageIO(image_io)
    with _readable_name(path) as name:
        reader.SetFileName(name)
        reader.ReadImageInformation()
        yield reader


def write_by_itk(image: sitk.Image, path: Path, ending: str, *, compress: bool = False) -> None:
    """Write `path`, whole or not at all."""
    stem = "image"
    if ending in DETACHED:  # the header names its file of voxels after itself
        stem = path.name[: -len(ending)].encode(errors="replace").decode()
    with drafted(path, stem + ending) as draft:
        write_draft(image, draft, path, compress=compress)


def write_draft(image: sitk.Image, draft: Path, path: Path, *, compress: bool = False) -> None:
    """Write `draft`, in the format of its ending. Errors name `path`."""
    try:
        with _writable_folder(draft.parent) as folder:
            sitk.WriteImage(image, f"{folder}/{draft.name}", compress, 1 if compress else -1)
    except RuntimeError as error:
        raise OSError(f"cannot write {path}: {str(error).strip().splitlines()[-1]}") from None


def check_is_image(image: object, function: str) -> None:
    if not isinstance(image, sitk.Image):
        raise TypeError(
            f"{function} takes a SimpleITK image, as read_image gives, not {type(image).__name__}"
        )


def _is_safe(name: str) -> bool:
    """SimpleITK aborts on a name that is not UTF-8. On Windows, some of its formats need ASCII."""
    if WINDOWS and tempfile.gettempdir().isascii():
        return name.isascii()
    return name.encode(errors="replace").decode() == name


@contextmanager
def _readable_name(path: Path) -> Iterator[str]:
    if _is_safe(str(path)):
        yield str(path)
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        name = os.path.join(folder, "".join(c if c.isascii() else "_" for c in path.name))
        try:
            os.symlink(path.absolute(), name)
        except OSError:  # on Windows, links need a privilege
            shutil.copyfile(path, name)
        yield name


@contextmanager
def _writable_folder(folder: Path) -> Iterator[str]:
    if _is_safe(str(folder)):
        yield str(folder)
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as other:
        yield other
        for file in Path(other).iterdir():
            shutil.copyfile(file, folder / file.name)
