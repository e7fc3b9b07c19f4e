"""Writing an image in the format that its name asks for."""

import SimpleITK as sitk

from segloader._core.files import StrPath, user_path
from segloader.images.formats import WRITTEN, ending_of
from segloader.images.formats.itk_files import check_is_image


def write_image(image: sitk.Image, path: StrPath) -> None:
    """Write an image in the format that the path's ending names, making its folder if need be.

    The file appears whole or not at all. For `.mhd` and `.nhdr`, the `.raw` file of the same
    name is put in place first and the header last.

    Raises:
        ValueError: The ending is not that of NIfTI, MetaImage, NRRD, PNG, JPEG or TIFF, or a
            picture format cannot hold the image.
        OSError: The file cannot be written.
    """
    check_is_image(image, "write_image")
    path = user_path(path)
    if (ending := ending_of(path.name, WRITTEN)) is None:
        raise ValueError(f"cannot write {path}: its ending must be one of {', '.join(WRITTEN)}")
    WRITTEN[ending].load().write(image, path, ending)
