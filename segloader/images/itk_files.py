"""SimpleITK's reader, told which format to expect."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import SimpleITK as sitk


@contextmanager
def reader_of(path: Path, image_io: str) -> Iterator[sitk.ImageFileReader]:
    """A reader that has read the file's header."""
    reader = sitk.ImageFileReader()
    reader.SetImageIO(image_io)
    with utf8_name(path) as name:
        reader.SetFileName(name)
        reader.ReadImageInformation()
        yield reader


@contextmanager
def utf8_name(path: Path) -> Iterator[str]:
    """A name for the file or folder that SimpleITK can take: it aborts on one not in UTF-8."""
    name = str(path)
    if name.encode(errors="replace").decode() == name:
        yield name
        return
    with tempfile.TemporaryDirectory() as folder:
        link = os.path.join(folder, path.name.encode("ascii", "replace").decode())
        os.symlink(path.absolute(), link)
        yield link


def check_is_image(image: object, function: str) -> None:
    if not isinstance(image, sitk.Image):
        raise TypeError(
            f"{function} takes a SimpleITK image, as read_image gives, not {type(image).__name__}"
        )
