"""Writing an image in the format that its name asks for."""

import SimpleITK as sitk

from segloader._core.files import StrPath, user_path
from segloader.images.formats import WRITTEN, ending_of
from segloader.images.formats.itk_writer import write_by_itk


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
    getattr(WRITTEN[ending].load(), "write", write_by_itk)(image, path, ending)


def check_is_image(image: object, function: str) -> None:
    if not isinstance(image, sitk.Image):
        raise TypeError(
            f"{function} takes a SimpleITK image, as read_image gives, not {type(image).__name__}"
        )
