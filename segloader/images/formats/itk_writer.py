"""Writing a file with SimpleITK, for the formats that have no writer of their own."""

import os
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import SimpleITK as sitk

from segloader._core.files import drafted
from segloader.images.formats import DETACHED, NIFTI_GZ
from segloader.images.scan import DamageError
from segloader.images.voxel_blocks import Unpacked, gzipping

WINDOWS = os.name == "nt"
_PNG_END = b"IEND\xaeB`\x82"
_PACKED = {".mha": (b"ElementDataFile = LOCAL", "zlib"), ".nrrd": (b"", "gzip")}  # after which line
_RAW = re.compile(rb"^(ElementDataFile = |data file: )(?:\./)?image\.raw(?=\r?\n)", re.MULTILINE)


def write_by_itk(image: sitk.Image, path: Path, ending: str) -> None:
    """Write `path` with SimpleITK, whole or not at all."""
    with drafted(path, "image" + ending) as draft:
        own = draft.with_name(draft.name.removesuffix(".gz"))  # isal gzips much faster than ITK
        try:
            _write(image, own)
        except RuntimeError as error:
            raise OSError(f"cannot write {path}: {str(error).strip().splitlines()[-1]}") from None
        if not _is_whole(image, own):
            raise OSError(f"cannot write all of {path}: the disk may be full. Free some space.")
        if ending == NIFTI_GZ:
            with open(own, "rb") as plain, open(draft, "wb") as file, gzipping(file) as packed:
                shutil.copyfileobj(plain, packed, 1 << 20)
            own.unlink()
        elif ending in DETACHED:  # renamed here, as SimpleITK cannot take every name
            name = path.name[: -len(ending)] + ".raw"
            draft.with_suffix(".raw").rename(draft.with_name(name))
            draft.write_bytes(_RAW.sub(lambda at: at[1] + os.fsencode(name), draft.read_bytes()))


def _write(image: sitk.Image, draft: Path) -> None:
    """SimpleITK aborts on a name that is not UTF-8. On Windows, some of its formats need ASCII."""
    how = (True, 1) if draft.suffix in _PACKED else ()
    codec = "ascii" if WINDOWS and tempfile.gettempdir().isascii() else "utf-8"
    if str(draft).encode(codec, "replace").decode() == str(draft):
        return sitk.WriteImage(image, str(draft), *how)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as other:
        sitk.WriteImage(image, f"{other}/{draft.name}", *how)
        for file in Path(other).iterdir():
            shutil.copyfile(file, draft.with_name(file.name))


def _is_whole(image: sitk.Image, draft: Path) -> bool:
    """ITK does not report a failure of its last write, so the file is looked at."""
    values = image.GetNumberOfPixels() * image.GetNumberOfComponentsPerPixel()
    size = values * image.GetSizeOfPixelComponent()
    with suppress(FileNotFoundError, DamageError), open(draft, "rb") as file:
        if draft.suffix in DETACHED:
            names_raw = (text := file.read()).endswith(b"\n") and _RAW.search(text)
            return bool(names_raw) and draft.with_suffix(".raw").stat().st_size == size
        if draft.suffix == ".png":
            return file.read().endswith(_PNG_END)
        if draft.suffix == ".nii":
            return draft.stat().st_size >= 352 + size
        last_line, encoding = _PACKED[draft.suffix]
        if any(line.strip() == last_line for line in file):
            voxels = Unpacked(file, file.tell(), encoding)
            return voxels.skip(size + 1) == size and voxels.is_whole
    return False
