"""The scans and labels that a folder holds, and what their names say of them."""

import os
import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from segloader.cases.case import stem
from segloader.errors import DataError
from segloader.images.formats import DICOM, READ, ending_of

_LABEL = (
    r"seg(mentation)?s?|masks?|label_?maps?|labels?|lbl|gt|(ground_?)?truth|annotations?"
    r"|rtstruct|rtss"
)
_IMAGE = r"images?|imgs?|imaging|scans?|vol|volumes?|dicom|dcm|series"
_MODALITY = (
    r"t[12](w|c|ce|gd|n|f|pre|post|star)?|flair|pdw?|dwi|adc|hbv|swi|tof|b0|b[1-9]\d?[05]0"
    r"|mr[ia]?|(cb|nc|ce)?ct|cta|ctres|pet|suv|(ch|channel)_?\d"
)
_FOLDER = r"((train|test)_)?({})(_?(t[rs]|train|test))?"
_GAP = r"[\s_.-]+"
_LETTER = r"[^\W\d_]"
_ROLE_FIRST = re.compile(rf"^({_LABEL}|{_IMAGE})(?!{_LETTER})_?")
_ROLE_LAST = re.compile(rf"({_GAP})?(?<!{_LETTER})({_LABEL}|{_IMAGE})$", re.IGNORECASE)


def plain(name: str) -> str:
    return re.sub(_GAP, "_", unicodedata.normalize("NFC", name).casefold()).strip("_")


def key_of(name: str) -> str:
    """What an image and its label have in common: "7" for `volume-7` and for `7_seg`."""
    key, before = plain(name), None
    while key != before:
        key, before = _ROLE_FIRST.sub("", _ROLE_LAST.sub("", key)), key
    return key


def key_within(name: str, folder: str) -> str:
    """The key without the folder's name: "t1" for `p01_t1` in `p01`."""
    return key_of(f"{plain(name)}_".removeprefix(f"{plain(folder)}_"))


def shared_name(name: str, channel: str = "") -> str:
    """An image's name as it is spelt, without the ending of its role and that of its channel."""
    words = len(channel.split("_")) if channel else 0
    return re.sub(rf"({_GAP}[^\s_.-]+){{{words}}}$", "", _ROLE_LAST.sub("", name)) or name


def says_label(name: str) -> bool:
    return re.search(rf"(?<!{_LETTER})({_LABEL})(?!{_LETTER})", plain(name)) is not None


def is_image_folder(name: str) -> bool:
    return re.fullmatch(_FOLDER.format("images?|imgs?|scans|volumes"), plain(name)) is not None


def is_label_folder(name: str) -> bool:
    return re.fullmatch(_FOLDER.format(_LABEL), plain(name)) is not None


def is_split(name: str) -> bool:
    return re.fullmatch(r"(train|test)(ing)?|val(id(ation)?)?", plain(name)) is not None


def is_modality(key: str) -> bool:
    return re.fullmatch(rf"({_MODALITY})(_({_MODALITY}|ce|gd|pre|post))*", key) is not None


def is_channel(key: str, known: Collection[str]) -> bool:
    """Whether it is a modality, or one of the `known` keys, which have no `_` in them."""
    return is_modality(key) or key.replace("_", "") in known


def is_numbered(key: str) -> bool:
    """Whether it is a channel's number, as nnU-Net writes those."""
    return re.fullmatch(r"00[0-9]{2}", key) is not None


def has_digit(key: str) -> bool:
    return any(map(str.isdigit, key))


def may_be_channel(key: str) -> bool:
    """A name with any other number in it is more likely a visit, a slice or another case."""
    return is_modality(key) or is_numbered(key) or not (has_digit(key) or key == "")


def splits_of(key: str) -> list[tuple[str, str]]:
    """Each way to cut a key in two between its words, with the longest start first."""
    words = key.split("_")
    return [("_".join(words[:n]), "_".join(words[n:])) for n in range(len(words) - 1, 0, -1)]


_HIDDEN = re.compile(r"\.|~\$|(__MACOSX|__pycache__|@eaDir|\$RECYCLE\.BIN|lost\+found|DICOMDIR)$")
_SIDE_FILE = re.compile(r"\.(json|txt|[ct]sv|md|xml|ya?ml|bval|bvec|py|pdf|xlsx?)$", re.IGNORECASE)
_VOXELS = re.compile(r"\.(z?raw|img)(\.gz)?$", re.IGNORECASE)
_HEADERS = (".hdr", ".hdr.gz", ".mhd", ".mha", ".nhdr", ".nrrd")
_NOT_READ = re.compile(
    r"\.(mnc|h5|hdf5|vt[ki]|gipl|mrc|czi|nd2|lsm|lif|svs|par|webp|jp2|nii\.\w+)(\.gz)?$",
    re.IGNORECASE,
)
_OUTPUTS = (("spec.json", "model.json", "network_0.json"), ("spec.json", "training.json"))
_NO_SCANS = {"RTDOSE", "RTPLAN", "RTRECORD", "REG", "SR", "PR", "KO", "DOC"}
_CT_MR_OR_PET = re.compile(rb"1\.2\.840\.10008\.5\.1\.4\.1\.1\.(2|4|128)[^.0-9]")


@dataclass
class Contents:
    """Each list is sorted by name."""

    folders: list[Path] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)  # images and labels that stand alone
    slices: list[Path] = field(default_factory=list)  # DICOM files that belong together
    drawn: list[Path] = field(default_factory=list)  # DICOM SEG and RTSTRUCT
    unread: list[Path] = field(default_factory=list)  # scans, it seems, in some other format


def contents_of(folder: Path) -> Contents:
    try:
        with os.scandir(folder) as entries:
            listed = sorted((e.name, e.is_dir()) for e in entries if not _HIDDEN.match(e.name))
    except OSError as error:
        raise DataError(
            f"{folder} cannot be read ({error.strerror}). Check its permissions."
        ) from None
    held, others = Contents(), []
    if any({(name, False) for name in own} <= set(listed) for own in _OUTPUTS):
        return held
    for name, is_folder in listed:
        ending = ending_of(name)
        if is_folder:
            if not _leads_back(folder / name):
                held.folders.append(folder / name)
        elif ending and READ[ending] is not DICOM:
            held.files.append(folder / name)
        elif _NOT_READ.search(name):
            held.unread.append(folder / name)
        elif not is_side_file(folder / name):
            others.append(folder / name)
    has_header = any(ending_of(path.name, _HEADERS) for path in held.files)
    if others := [path for path in others if not (has_header and _VOXELS.search(path.name))]:
        _add_dicom(others, held)
    return held


def is_side_file(path: Path) -> bool:
    """Whether its name is that of a table, a text or a script."""
    return _SIDE_FILE.search(path.name) is not None


def name_of(path: Path) -> str:
    return re.sub(r"\.ome$", "", stem(path), flags=re.IGNORECASE).strip()


def _leads_back(link: Path) -> bool:
    """Whether it is a link to a folder that it lies in, so that a search would never end."""
    if not link.is_symlink():
        return False
    target = link.resolve()
    return any(folder.resolve().is_relative_to(target) for folder in link.parents)


def _add_dicom(paths: list[Path], held: Contents) -> None:
    from segloader.images.formats.dicom.files import is_dicom_file, label_kind

    found = []
    for path in paths:
        if _is_plain_slice(path):
            found.append(path)
        elif label_kind(path):
            held.drawn.append(path)
        elif ending_of(path.name) or is_dicom_file(path):
            found.append(path)
        elif _VOXELS.search(path.name):
            held.unread.append(path)
    seen: set[str] = set()
    alone = []
    for path in found:
        if (groups := _groups(path)) is None:
            continue
        if groups & seen:
            held.slices = found
            return
        seen |= groups
        alone.append(path)
    held.files = sorted(held.files + alone)


def _is_plain_slice(path: Path) -> bool:
    """A look at the storage class spares parsing nearly all of a data set's many headers."""
    try:
        if not path.is_file():
            return False
        with open(path, "rb") as file:
            head = file.read(256)
    except OSError:
        return False
    return head[128:132] == b"DICM" and _CT_MR_OR_PET.search(head, 132) is not None


def _groups(path: Path) -> set[str] | None:
    """What a DICOM file shares with the other slices of its scan; None if it is no scan."""
    import pydicom

    from segloader.images.formats.dicom.files import DamageError, hint, open_dicom, parsing

    try:
        with parsing(), open_dicom(path) as file:
            header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
    except (DamageError, DataError, OSError):  # whoever reads the file says what is wrong with it
        return set()
    if hint(header, "Modality") in _NO_SCANS:
        return None
    groups = {hint(header, "SeriesInstanceUID")}
    if "ImagePositionPatient" in header and (space := hint(header, "FrameOfReferenceUID")):
        groups.add(space)  # some anonymisers give each slice a series of its own
    return groups
