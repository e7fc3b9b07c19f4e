"""Finding one series among the files of a folder, or of a study's subfolders."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from segloader._core.checks import counted, some
from segloader._core.files import downloading, settled_stamp, tree
from segloader.images.formats.dicom.files import fault, is_dicom_file, label_kind, name_in
from segloader.images.formats.dicom.headers import DicomFile, describe
from segloader.images.scan import Source

_LISTED = 30  # series in one message
_PICTURES = ("image", "scout", "screenshot")  # in the order in which they are preferred
# MR scanners mark a scout by its name alone.
_SCOUT = re.compile(r"scout|locali[sz]er|topogram|surview|survey|(?<![a-z])loc(?![a-z])", re.I)
_MODALITIES = {"CT": "ct cbct", "PT": "pt pet suv", "MR": "mr mri", "NM": "nm spect", "US": "us"}


class _Group:
    """The files of one series. Its `rank` is the best of their roles' places in `_PICTURES`."""

    def __init__(self, files: list[DicomFile]) -> None:
        self.files, self.series, self.number = files, files[0].series, files[0].number
        self.frames = sum(one.frames for one in files)
        self.rank = min(_PICTURES.index(one.role) for one in files)
        self.is_named_scout = _SCOUT.search(self.series.description) is not None

    def __str__(self) -> str:
        series, images = self.series, counted(self.frames, "image")
        name = f'"{series.description}"' if series.description else "no description"
        number, uid = self.number and f"number {self.number}", series.uid and f"UID {series.uid}"
        return f"{name} ({', '.join(filter(None, [series.modality, number, uid, images]))})"


def label_in(source: Source) -> Path | None:
    """The SEG or RTSTRUCT in a label's folder, if it has one."""
    paths = _listing(source.path)
    found = [path for path in paths if label_kind(path)]
    if not found and not any(map(is_dicom_file, paths)):
        found = [path for path in _below(source) if label_kind(path)]
    if len(found) > 1:
        raise source.error(
            f"holds {len(found)} SEG or RTSTRUCT files ({_some(source, found)}). List the one "
            "that you want, in place of the folder."
        )
    return found[0] if found else None


def series_in(source: Source) -> list[DicomFile]:
    """The files of the folder's one series, or of the one that `source.series` names."""
    files = _described(source, _listing(source.path))
    found = _grouped(source, files)
    has_scan = any(one.rank == 0 and not one.is_named_scout for one in found)
    if not has_scan or (_wish(source) and not _matching(found, source)):
        deeper = _grouped(source, below := _described(source, _below(source)), strict=not found)
        is_better = not has_scan and any(one.rank == 0 for one in deeper)
        if not found or is_better or _matching(deeper, source):
            found = _grouped(source, files := files + below)
    if not found and (labels := [one.path for one in files if one.role == "label"]):
        raise source.error(
            f"holds a SEG or RTSTRUCT ({_some(source, labels)}), which is a label, and no scan. "
            "List that file as the label, and as the image the series that it was drawn on."
        )
    if not found:
        raise source.error(
            "is a folder with no DICOM images in it. List an image file, or a series' folder."
        )
    chosen, by_user = _choose(source, found)
    kept = [one for one in chosen.files if one.role == _PICTURES[chosen.rank]]
    _check_none_lost(source, files, [one.path for one in kept])
    _note_left_out(source, chosen.files if by_user else files, kept)
    return kept


def _listing(folder: Path) -> list[Path]:
    """What is in a folder, but for hidden files and the gzipped copies of files that are there."""
    names = {name for name in os.listdir(folder) if not name.startswith(".")}
    copies = {f"{name}.gz" for name in names}
    return [folder / name for name in sorted(names - copies)]


def _below(source: Source) -> Iterator[Path]:
    """What is in subfolders, at any depth. The cache is told to watch them."""
    source.companions[tree(source.path)] = settled_stamp(tree(source.path))
    waiting, seen = _listing(source.path), {source.path.resolve()}
    for path in waiting:  # which grows
        if path.is_dir() and (real := path.resolve()) not in seen:
            seen.add(real)
            waiting += (inside := _listing(path))
            yield from inside


def _described(source: Source, paths: Iterable[Path]) -> list[DicomFile]:
    files = []
    for path in paths:
        if is_dicom_file(path):
            files.append(describe(source, path))
        elif path.is_file() or not path.exists():
            with open(path if path.exists() else os.devnull, "rb") as file:
                head = file.read(128)
            if head.startswith(b"version https://git-lfs"):
                raise source.error("holds Git LFS pointers, not the data. Run `git lfs pull`.")
            is_broken = _ending(path) in (".dcm", ".ima") or not head.strip(b"\0")
            files.append(DicomFile(path, "broken" if is_broken else "foreign"))
    return files


def _grouped(source: Source, files: list[DicomFile], *, strict: bool = True) -> list[_Group]:
    groups: dict[str, list[DicomFile]] = {}
    for one in files:
        if one.role in _PICTURES:
            groups.setdefault(one.series.uid, []).append(one)
    for group in groups.values():
        if strict and all(one.is_damaged for one in group):  # it may belong to any series
            raise fault(source, group[0].path, str(group[0].fault))
    return sorted(map(_Group, groups.values()), key=lambda one: _number(one.number) or 0)


@downloading()
def channels_in(folder: Path, names: Sequence[str]) -> bool:
    """Whether a study's folder holds another series for each channel with these names."""
    files = _described(source := Source(folder), [*_listing(folder), *_below(source)])
    scans = [one for one in _grouped(source, files, strict=False) if one.rank == 0]
    matches = [_matching(scans, replace(source, channel=name)) for name in names]
    return all(matches) and len({id(found[0]) for found in matches}) == len(names)


def _wish(source: Source) -> str:
    return source.series or source.channel or ""


def modality_in(name: str) -> str | None:
    """The modality that a name such as "PET" or "ct_venous" stands for, if it names just one."""
    words = set(re.split(r"[\W\d_]+", name.casefold()))
    found = [modality for modality, names in _MODALITIES.items() if words & set(names.split())]
    return found[0] if len(found) == 1 else None


def _choose(source: Source, found: list[_Group]) -> tuple[_Group, bool]:
    """The series to read, and whether the user chose it."""
    wish, own = _wish(source), modality_in(source.channel or "")
    others = _MODALITIES.keys() - {own} if own else set()
    fitting = [one for one in found if one.series.modality not in others]
    scans = _without_scouts(fitting)
    matches = _matching(scans, source) or (_matching(fitting, source) if source.series else [])
    if len(scans) == 1:  # a list's `series` column may be meant for other folders or channels
        modality, is_alone = scans[0].series.modality, len(_without_scouts(found)) == 1
        fits = own or modality not in _MODALITIES or modality_in(wish) in (None, modality)
        if (fits or matches) and (is_alone or not source.series or _matching(found, source)):
            return scans[0], len(fitting) < len(found)
    if len(matches) == 1:
        return matches[0], True
    column = f"`series_{source.channel}` column" if source.channel else "`series` column"
    if matches:
        cause = f'{len(matches)} series that "{wish}" fits: {_listed(matches)}'
    elif source.series or own:
        cause = f'no series "{wish if fitting else source.channel}", but these: {_listed(found)}'
    else:
        cause = f"{len(found)} series: {_listed(found)}"
    raise source.error(
        f"holds {cause}. Put the description, number or UID of the one to read in a {column} of "
        "the list, or list a folder that holds it alone. In a pattern, name the channel after the "
        'series\' modality or description, as in read_cases(..., images=["ct={id}", "pet={id}"]).'
    )


def _without_scouts(found: list[_Group]) -> list[_Group]:
    scans = [one for one in found if one.rank == min(each.rank for each in found)]
    most = max((one.frames for one in scans if not one.is_named_scout), default=0)
    return [one for one in scans if not (one.is_named_scout and one.frames < most)]


def _matching(found: list[_Group], source: Source) -> list[_Group]:
    """By UID; else by number or description, in which case does not count; else by modality."""
    wish = _wish(source).strip()
    number = _number(wish) if source.series else None  # a channel called 2 is not series 2
    words = wish.casefold().replace("_", " ").split()
    named = [
        one
        for one in found
        if (words and one.series.description.casefold().replace("_", " ").split() == words)
        or (number is not None and _number(one.number) == number)
    ]
    modality = modality_in(wish) if len(words) == 1 or not source.series else None
    alike = [one for one in found if one.series.modality == modality]
    return [one for one in found if wish and one.series.uid == wish] or named or alike


def _number(text: str) -> int | None:
    """A table with empty cells writes 3 as 3.0."""
    match = re.fullmatch(r"\s*([-+]?\d{1,12})(\.0*)?\s*", text)
    return int(match[1]) if match else None


def _listed(found: list[_Group]) -> str:
    more = f"; and {len(found) - _LISTED} more" if len(found) > _LISTED else ""
    return "; ".join(map(str, found[:_LISTED])) + more


def _some(source: Source, paths: list[Path]) -> str:
    return some(name_in(source, path) for path in paths)


def _check_none_lost(source: Source, files: list[DicomFile], kept: list[Path]) -> None:
    """A lost first or last slice leaves no gap to notice, so what remains of it must not pass."""
    folders, patterns = {path.parent for path in kept}, set(map(_pattern, kept))
    endings = {".dcm", ".ima", *map(_ending, kept)}
    for path, role in ((one.path, one.role) for one in files if one.path.parent in folders):
        if role == "broken" and (_ending(path) in endings or _ending(path)[1:].isdigit()):
            raise fault(source, path, "is empty or damaged. Copy it again, or remove it.")
        if role == "foreign" and _pattern(path) in patterns:
            cause = "is named like a slice but is not DICOM. Copy it again, or remove it."
            raise fault(source, path, cause)


def _ending(path: Path) -> str:
    return os.path.splitext(path.name.lower().removesuffix(".gz"))[1]


def _pattern(path: Path) -> str:
    """A file's name, whatever its numbers."""
    return re.sub(r"[0-9a-fA-F]*\d[0-9a-fA-F]*", "0", path.name.removesuffix(".gz"))


def _note_left_out(source: Source, files: list[DicomFile], kept: list[DicomFile]) -> None:
    read = {one.path for one in kept}
    left: dict[str, list[Path]] = {}
    for one in files:
        if one.path not in read and one.role in (*_PICTURES, "report"):
            left.setdefault("scout" if one.role == "image" else one.role, []).append(one.path)
    if left:
        what = " and ".join(f"a {role} ({_some(source, paths)})" for role, paths in left.items())
        advice = "To silence this, keep the series in a folder of its own."
        source.warn(f"also holds {what}, left out of the scan. {advice}")
