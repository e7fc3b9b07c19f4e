"""What the name of a file or folder says of its case, its role and its channel."""

import re
import unicodedata
from collections.abc import Collection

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
