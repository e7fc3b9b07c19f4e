"""The list of file formats. To add one, write its module and give it an entry here.

A format's module has `read(source: Source) -> Scan`, and is imported when first needed. If it has
`write(image: sitk.Image, path: Path, ending: str)`, that takes the place of SimpleITK's writer.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType


@dataclass(frozen=True)
class Format:
    """What is known of a format without importing its module.

    Attributes:
        name: What messages call it.
        module: Its module in this package; "" for one that only `images.large` reads.
        endings: In lower case, each before any shorter one that it ends with.
        signature: A regular expression for the start of a file's first 512 bytes.
        writes: The endings that can be written.
        gzipped: Whether a file may be gzipped as a whole.
        unsigned: Whether its ending alone is enough, as some files lack the signature.
        picture: Whether one file commonly holds three channels, as colours.
    """

    name: str
    module: str
    endings: tuple[str, ...]
    signature: bytes
    writes: tuple[str, ...] = ()
    gzipped: bool = False
    unsigned: bool = False
    picture: bool = False

    def load(self) -> ModuleType:
        return import_module(f"{__name__}.{self.module}")


_JPEG, _TIFF = (".jpg", ".jpeg"), (".tif", ".tiff")
_NO_SIGNATURE = rb"(?!)"
# The first signature that matches decides. DICOM leads, as its first 128 bytes may be anything.
FORMATS = (
    DICOM := Format(
        "DICOM",
        "dicom",
        (".dcm.gz", ".dcm", ".ima", ".dicom"),
        rb".{128}DICM",
        gzipped=True,
        unsigned=True,
    ),
    Format(
        "NIfTI",
        "nifti",
        (".nii.gz", ".nii", ".hdr.gz", ".hdr"),
        rb"\x5c\x01\0\0|\0\0\x01\x5c|\x1c\x02\0\0|\0\0\x02\x1c",
        writes=(".nii.gz", ".nii"),
        gzipped=True,
    ),
    Format(
        "MetaImage",
        "metaimage",
        (".mha", ".mhd"),
        rb"\s*(ObjectType|NDims|Comment)\s*=",
        writes=(".mha", ".mhd"),
        unsigned=True,
    ),
    Format("NRRD", "nrrd", (".seg.nrrd", ".nrrd", ".nhdr"), rb"NRRD000", writes=(".nrrd", ".nhdr")),
    Format("PNG", "picture", (".png",), rb"\x89PNG\r\n\x1a\n", writes=(".png",), picture=True),
    Format("JPEG", "picture", _JPEG, rb"\xff\xd8\xff", writes=_JPEG, picture=True),
    Format("GIF", "picture", (".gif",), rb"GIF8[79]a", picture=True),
    Format(
        "BMP", "picture", (".bmp",), rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0{3}", picture=True
    ),
    TIFF := Format(
        "TIFF", "tiff", (*_TIFF, ".svs"), rb"II[*+]\0|MM\0[*+]", writes=_TIFF, picture=True
    ),
    ZARR := Format("Zarr", "", (".ome.zarr", ".zarr"), _NO_SIGNATURE),
    HDF5 := Format("HDF5", "", (".h5", ".hdf5", ".hdf"), _NO_SIGNATURE),
    Format(
        "MGH",
        "mgh",
        (".mgz", ".mgh.gz", ".mgh"),
        rb"\0\0\0\x01(\0...){4}\0\0\0[\0-\x0a]",
        gzipped=True,
    ),
    Format("NumPy", "numpy_arrays", (".npy", ".npz"), rb"\x93NUMPY|PK\x03\x04"),
    # With no ending, since most JSON files beside images are something else.
    LABELME := Format("LabelMe", "labelme", (), rb"(\xef\xbb\xbf)?\s*[{[]\s*[\"{]"),
)

NIFTI_GZ = ".nii.gz"  # holds any grid, so it serves wherever no other format does
READ = {ending: one for one in FORMATS for ending in one.endings}
WRITTEN = {ending: one for one in FORMATS for ending in one.writes}
DETACHED = {".mhd": ".mha", ".nhdr": ".nrrd"}  # a header beside its voxels, and both in one file


def ending_of(name: str, endings: Iterable[str] = READ) -> str | None:
    """The first of `endings` that a file's name has, in any case of letters."""
    lower = name.lower()
    return next(filter(lower.endswith, endings), None)


def prediction_ending(name: str) -> str:
    """The ending of a scan's prediction: PNG for a picture, else its own if that can be written."""
    if (ending := ending_of(name)) and READ[ending].module == "picture":
        return ".png"
    return ending_of(name, WRITTEN) or NIFTI_GZ


PREDICTED = tuple(dict.fromkeys(map(prediction_ending, READ)))
