"""The scans and labels that a folder holds, and what their names say of them.

A *key* is a name as it is compared: in lower case, with `_` between its words, and without words
of role such as `image` and `seg` at its ends. Files pair by the keys of their paths.
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

from segloader._core.files import downloading
from segloader._core.urls import Url, concurrently, for_each, is_url
from segloader.cases.case import stem
from segloader.errors import DataError
from segloader.images.formats import DICOM, LABELME, READ, ZARR, ending_of

_LABEL = (
    r"seg(mentation)?s?|masks?|msk|label_?maps?|labels?|lbl|gt|(ground_?)?truth|annotations?"
    r"|rtstruct|rtss"
)
_LABEL_HINT = r"manual|raters?|experts?|observers?|annotators?|labell?ed|contours?|rois?|ground"
_IMAGE = r"images?|imgs?|imaging|scans?|vol|volumes?|dicom|dcm|series"
_SEQUENCE = r"t[12](w|c|ce|gd|n|f|pre|post|star)?|flair|dwi|adc|mr[ia]?|(cb|nc|ce)?ct|pet"
_MODALITY = (
    rf"{_SEQUENCE}|pdw?|hbv|swi|tof|b0|b[1-9]\d?[05]0|cta|ctres|suv|(ch|channel)_?\d"
    r"|native|arterial|portal|venous|delayed"
)
_GAP, _LETTER = r"[\s_.-]+", r"[^\W\d_]"
_ROLE_FIRST = re.compile(rf"^({_LABEL}|{_IMAGE})(?!{_LETTER})_?")
_ROLE_LAST = re.compile(rf"({_GAP})?(?<!{_LETTER})({_LABEL}|{_IMAGE})$", re.IGNORECASE)

_HIDDEN = re.compile(r"\.|~\$|(__MACOSX|__pycache__|@eaDir|\$RECYCLE\.BIN|lost\+found|DICOMDIR)$")
_SIDE_FILE = re.compile(r"\.(json|txt|[ct]sv|md|xml|ya?ml|bval|bvec|py|pdf|xlsx?)$", re.IGNORECASE)
_VOXELS = re.compile(r"\.(z?raw|img)(\.gz)?$", re.IGNORECASE)
_HEADERS = (".hdr", ".hdr.gz", ".mhd", ".mha", ".nhdr", ".nrrd")
_NOT_READ = r"(?i)\.(mnc|vt[ki]|gipl|mrc|czi|nd2|lsm|lif|par|webp|jp2|nii\.\w+)(\.gz)?$"
_OUR_FOLDERS = ({"spec.json", "model.json"}, {"spec.json", "training.json"})
_NO_SCANS = {"RTDOSE", "RTPLAN", "RTRECORD", "REG", "SR", "PR", "KO", "DOC"}
_CT_MR_OR_PET = re.compile(rb"1\.2\.840\.10008\.5\.1\.4\.1\.1\.(2|4|128)[^.0-9]")
_POSITION = "ImagePositionPatient"
_DEEPEST = 8


@lru_cache(1024)
def words_of(name: str) -> str:
    """A name in lower case, with `_` between its words."""
    return re.sub(_GAP, "_", unicodedata.normalize("NFC", name).casefold()).strip("_")


@lru_cache(1024)
def key_of(name: str) -> str:
    """What an image and its label have in common: "7" for `volume-7` and for `7_seg`."""
    key, before = words_of(name), None
    while key != before:
        key, before = _ROLE_FIRST.sub("", _ROLE_LAST.sub("", key)), key
    return key


def name_of(path: Path) -> str:
    """A file's name without its ending."""
    return re.sub(r"\.ome$", "", stem(path), flags=re.IGNORECASE).strip()


def shared_name(name: str, channel: str = "") -> str:
    """An image's name as it is spelt, without the ending of its role and that of its channel."""
    words = len(channel.split("_")) if channel else 0
    return re.sub(rf"({_GAP}[^\s_.-]+){{{words}}}$", "", _ROLE_LAST.sub("", name)) or name


def _says(words: str, name: str) -> bool:
    return re.search(rf"(?<!{_LETTER})({words})(?!{_LETTER})", words_of(name)) is not None


says_label, says_image = partial(_says, _LABEL), partial(_says, _IMAGE)


def may_be_label(name: str) -> bool:
    """Whether it has a word that is too weak to make a label, but enough to make a rival."""
    return _says(f"{_LABEL}|{_LABEL_HINT}", name)


def says_only_mask(name: str) -> bool:
    """Whether nothing but "mask" makes it a label, which may as well be a field of view."""
    return not says_label(re.sub("masks?|msk", "", name, flags=re.IGNORECASE))


def _is_folder_of(role: str, name: str) -> bool:
    pattern = rf"((train|test)_)?({role})(_?(t[rs]|train|test))?"
    return re.fullmatch(pattern, words_of(name)) is not None


@lru_cache(1024)
def is_modality(key: str) -> bool:
    return re.fullmatch(rf"({_MODALITY})(_({_MODALITY}|ce|gd|pre|post))*", key) is not None


def modality_in(key: str) -> str:
    """The last of its words that names a modality or MR sequence beyond doubt, or ""."""
    return next((word for word in key.split("_")[::-1] if re.fullmatch(_SEQUENCE, word)), "")


def is_side_file(path: Path) -> bool:
    """Whether its name is that of a table, a text or a script."""
    return _SIDE_FILE.search(path.name) is not None


def is_clutter(path: Path) -> bool:
    """Whether it is a system's file, a side file, or the voxels of a detached header."""
    return is_side_file(path) or bool(_HIDDEN.match(path.name) or _VOXELS.search(path.name))


def is_picture(path: Path) -> bool:
    return (ending := ending_of(path.name)) is not None and READ[ending].picture


@dataclass
class Contents:
    """One folder, without hidden files and detached voxels. Each list is sorted."""

    folders: list[Path] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)  # images and labels that stand alone
    slices: list[Path] = field(default_factory=list)  # DICOM files that belong together
    drawn: list[Path] = field(default_factory=list)  # DICOM SEG and RTSTRUCT
    unread: list[Path] = field(default_factory=list)  # scans, it seems, in some other format
    side_files: list[Path] = field(default_factory=list)
    modality: str = ""  # of the slices


@downloading()
def contents_of(folder: Path) -> Contents:
    """What a folder holds. A model's or training's own folder counts as empty."""
    try:
        entries: Iterable[Any] = folder.iterdir() if is_url(folder) else os.scandir(folder)
        listed = {e.name: e.is_dir() for e in entries if not _HIDDEN.match(e.name)}
    except OSError as error:
        raise DataError(f"{folder} cannot be read ({error.strerror}). Check the path.") from None
    held, others = Contents(), []
    if any(own <= listed.keys() for own in _OUR_FOLDERS):
        return held
    has_header = any(ending_of(name, _HEADERS) for name in listed)
    for path in (folder / name for name in sorted(listed)):
        if listed[path.name] and not ending_of(path.name, ZARR.endings):
            held.folders += [] if _leads_back(path) else [path]
        elif (ending := ending_of(path.name)) and READ[ending] is not DICOM:
            held.files.append(path)
        elif re.search(_NOT_READ, path.name):
            held.unread.append(path)
        elif is_side_file(path):
            held.side_files.append(path)
        elif not (has_header and _VOXELS.search(path.name)):
            others.append(path)
    if others:
        _add_dicom(others, held)
    return held


def _leads_back(link: Path) -> bool:
    """Whether it is a link to a folder that it lies in, so that a search would never end."""
    return link.is_symlink() and any(
        folder.resolve().is_relative_to(link.resolve()) for folder in link.parents
    )


def _add_dicom(paths: list[Path], held: Contents) -> None:
    """Files are slices once two share a series or a frame of reference, and else stand alone."""
    from segloader.images.formats.dicom.files import is_dicom_file, label_kind

    found = []
    for path, is_plain in zip(paths, for_each(_is_plain_slice, paths, paths), strict=True):
        if not is_plain and label_kind(path):
            held.drawn.append(path)
        elif is_plain or ending_of(path.name) or is_dicom_file(path):
            found.append(path)
        elif _VOXELS.search(path.name):
            held.unread.append(path)
    seen, alone = set[str](), []
    for path in found:
        tags = dicom_tags(path, "Modality", "SeriesInstanceUID", "FrameOfReferenceUID", _POSITION)
        modality, series, frame, position = tags
        # Some anonymisers give each slice a series of its own.
        groups = {series, frame if frame and position else series} if any(tags) else set()
        if modality not in _NO_SCANS:
            if groups & seen:
                held.slices, held.modality = found, modality
                return
            seen |= groups
            alone.append(path)
    held.files = sorted(held.files + alone)


def _is_plain_slice(path: Path) -> bool:
    """A look at the storage class spares parsing nearly all of a data set's many headers."""
    if not is_url(path) and not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with path.open("rb", 256) as file:
        head = file.read(256)
    return head[128:132] == b"DICM" and _CT_MR_OR_PET.search(head, 132) is not None


def dicom_tags(path: Path, *names: str) -> list[str]:
    """Tags as text. They are empty for a damaged file, whose reader will say what is wrong."""
    from segloader.images.formats.dicom.files import DamageError, header_of, text

    try:
        header = header_of(path)
    except (DamageError, DataError, OSError):
        return [""] * len(names)
    return [text(header, name) for name in names]


@lru_cache(1024)  # a folder's files share all but their last name
def _keys(names: tuple[str, ...], is_drawn: bool = False) -> tuple[str, ...]:
    if not names:
        return ("",)
    own = "" if _is_folder_of(f"{_IMAGE}|{_LABEL}", names[-1]) else words_of(names[-1])
    for folder in names[:-1]:  # p1/p1_t1 has the key of p1/t1
        own = f"{own}_".removeprefix(f"{words_of(folder)}_").strip("_")
    own = re.sub(r"^rs(_|$)|_rs$", "", key_of(own)) if is_drawn else key_of(own)
    above = _keys(names[:-1])
    return *above, f"{above[-1]}_{own}".strip("_")


@dataclass(frozen=True)
class Candidate:
    """A file, or the folder of a DICOM series, that may be an image or a label.

    Attributes:
        names: The names that it pairs by: those of the folders that lead to it, and its own.
        place: "images" in a folder of images with labels beside it, and "labels" in one of labels.
        is_drawn: Whether it is a SEG or RTSTRUCT.
        series: The folder's contents, if it is a series.
    """

    path: Path
    names: tuple[str, ...]
    place: str = ""
    is_drawn: bool = False
    series: Contents | None = field(default=None, compare=False)

    @cached_property
    def keys(self) -> tuple[str, ...]:
        """The key of its path down to each name, after "" for the top folder."""
        return _keys(self.names, self.is_drawn)

    @property
    def key(self) -> str:
        return self.keys[-1]

    @cached_property
    def is_label(self) -> bool:
        if self.place:
            return self.is_drawn or self.place == "labels"
        named = self.path.name.lower().endswith(".seg.nrrd") or says_label("".join(self.names[-1:]))
        return self.is_drawn or named


@dataclass
class Tree:
    """All the candidates below the folder `top`.

    Attributes:
        any_format: Whether files in formats that are not read count, as they do for a `reader`.
        takes_all: Whether what lies beside `images` and `labels` counts too.
        beside: What lies beside `images` and `labels`, by its folder's name or else under "".
        side_files: Tables and texts. LabelMe's count as the labels if there are no others.
        empty: Folders that hold no candidate.
    """

    top: Path
    any_format: bool = False
    takes_all: bool = False
    files: list[Candidate] = field(default_factory=list)
    beside: dict[str, list[Candidate]] = field(default_factory=lambda: defaultdict(list))
    side_files: list[Candidate] = field(default_factory=list)
    unread: list[Path] = field(default_factory=list)
    left_out: list[Path] = field(default_factory=list)
    empty: list[Path] = field(default_factory=list)

    @downloading()
    def search(self, held: Contents | None = None) -> "Tree":
        """Fill it from the disk. With `held`, the top folder seems to hold just that."""
        self.files = self._below(self.top, (), "", held)
        if not any(file.is_label for file in self.files):
            self.files += [label for file in self.files for label in _labels_within(file)]
            self.files += [file for file in self.side_files if LABELME.load().is_labelme(file.path)]
        return self

    def _below(
        self, folder: Path, names: tuple[str, ...], place: str, held: Contents | None = None
    ) -> list[Candidate]:
        if len(folder.parts) > len(self.top.parts) + _DEEPEST:
            cause = f"has folders more than {_DEEPEST} deep, such as {folder}"
            raise DataError(f"{self.top} {cause}. Pass the folder of the cases, or a CSV list.")
        held = held or contents_of(folder)
        paths = sorted(held.files + held.unread * self.any_format) + held.drawn
        own = [Candidate(p, (*names, name_of(p)), place, p in held.drawn) for p in paths]
        self.side_files += [Candidate(p, (*names, p.stem), "labels") for p in held.side_files]
        if held.slices:  # pictures among slices are a viewer's previews
            own = [file for file in own if file.is_label or not is_picture(file.path)]
            own.append(Candidate(folder, names, place, series=held))
        images, labels = ([], []) if place or self.takes_all else _role_folders(held.folders)
        found = own
        if images and (labels or folder == self.top):
            found = [file for file in own if file.is_drawn or (file.is_label and not labels)]
            self.beside[""] += [f for f in own if f not in found and not _is_other_part(f.path)]
            for other in held.folders:
                if other not in images + labels and not _is_other_part(other):
                    self.beside[other.name] += Tree(other)._below(other, names, "images")
            held = Contents(folders=images + labels)
        self.unread += held.unread * (not self.any_format)
        roles = dict.fromkeys(images if labels else (), "images") | dict.fromkeys(labels, "labels")
        if isinstance(folder, Url):  # the listings are remembered
            concurrently(Url.held, held.folders)
        for inner in held.folders:
            role = roles.get(inner, place)
            within = self._below(inner, (*names, inner.name.strip()), role)
            if not role and says_label(inner.name) and _are_masks(within, len(names) + 1):
                within = [replace(file, place="labels") for file in within]
            found += within
            self.empty += [] if within else [inner]
        return found


def _labels_within(image: Candidate) -> list[Candidate]:
    """Those that an OME-Zarr holds."""
    if not (ending_of(image.path.name, ZARR.endings) and (image.path / "labels").is_dir()):
        return []
    inner = sorted(path for path in (image.path / "labels").iterdir() if path.is_dir())
    return [Candidate(path, image.names, "labels") for path in inner]


def _role_folders(folders: list[Path]) -> tuple[list[Path], list[Path]]:
    """The folders of images and of labels. Those for tests count only if there are no others."""
    images = [f for f in folders if _is_folder_of("images?|imgs?|scans|volumes", f.name)]
    labels = [f for f in folders if _is_folder_of(_LABEL, f.name)]
    for_tests = {f for f in images + labels if re.search("ts$|test", words_of(f.name))}
    if not images:
        return [], [f for f in labels if f not in for_tests] or labels
    take = for_tests if for_tests >= set(images) else set(folders) - for_tests
    return [f for f in images if f in take], [f for f in labels if f in take]


def _is_other_part(path: Path) -> bool:
    """Whether it is named as test data or as a program's output, which are no rival labels."""
    other = r"(images|labels)ts$|(.*_)?(test|val(id|_|$)|pred|out(put|_|$)|result|preview|overlay)"
    return re.match(other, words_of(path.name)) is not None


def _are_masks(files: list[Candidate], depth: int) -> bool:
    """Whether a folder such as `p1_masks` holds labels, unlike a data set's `liver_seg`."""
    names = [name for file in files for name in file.names[depth:]]
    has_both = len({file.is_label for file in files}) == 2
    return not has_both and not any(says_image(n) or is_modality(key_of(n)) for n in names)
