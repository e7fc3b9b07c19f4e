"""Writing an image so that no reader ever sees half of it."""

import os
import shutil
import tempfile
from pathlib import Path

import SimpleITK as sitk
from isal import igzip

from segloader._core.paths import StrPath, user_path
from segloader.images.itk_files import check_is_image, utf8_name

_PICTURES = (".png", ".jpg", ".jpeg")
_ENDINGS = (".nii.gz", ".nii", ".mha", ".mhd", ".nrrd", ".nhdr", ".tif", ".tiff", *_PICTURES)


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
    ending = next((ending for ending in _ENDINGS if path.name.lower().endswith(ending)), None)
    if ending is None:
        raise ValueError(f"cannot write {path}: its ending must be one of {', '.join(_ENDINGS)}")
    if ending in _PICTURES:
        image = _as_picture(image, path, ending)
    path.parent.mkdir(parents=True, exist_ok=True)
    detached = ending in (".mhd", ".nhdr")
    stem = path.name[: -len(ending)].encode(errors="replace").decode() if detached else "image"
    with tempfile.TemporaryDirectory(prefix=".writing-", dir=path.parent) as folder:
        draft = Path(folder, stem + ending.removesuffix(".gz"))
        try:
            with utf8_name(draft.parent) as name:
                compress = ending in (".mha", ".nrrd")
                sitk.WriteImage(image, f"{name}/{draft.name}", compress, 1 if compress else -1)
        except RuntimeError as error:
            raise OSError(f"cannot write {path}: {str(error).strip().splitlines()[-1]}") from None
        if ending.startswith(".nii"):  # its writer does not report a full disk
            values = image.GetNumberOfPixels() * image.GetNumberOfComponentsPerPixel()
            if draft.stat().st_size < 352 + values * image.GetSizeOfPixelComponent():
                raise OSError(f"cannot write all of {path}: the disk may be full")
        if ending == ".nii.gz":
            with (
                open(draft, "rb") as plain,
                open(draft := draft.with_suffix(".gz"), "wb") as file,
                igzip.IGzipFile("", "wb", 1, file, mtime=0) as packed,
            ):
                shutil.copyfileobj(plain, packed, 1 << 20)
        if detached:
            os.replace(draft.with_suffix(".raw"), path.with_name(f"{stem}.raw"))
        os.replace(draft, path)


def _as_picture(image: sitk.Image, path: Path, ending: str) -> sitk.Image:
    if image.GetSize()[2:] == (1,):
        image = image[:, :, 0]
    types = ("uint8", "uint16") if ending == ".png" else ("uint8",)
    dtype = sitk.GetArrayViewFromImage(image).dtype.name
    if image.GetDimension() != 2 or dtype not in types:
        raise ValueError(
            f"cannot write {path}: {ending} holds a 2D image of {' or '.join(types)}, not a "
            f"{image.GetDimension()}D one of {dtype}. Use .nii.gz."
        )
    return image
