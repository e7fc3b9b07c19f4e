"""The files and folders that are given to a model to predict."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path

from segloader._core.checks import some
from segloader.cases.case import Case, CaseList, Details
from segloader.cases.folders import contents as names
from segloader.cases.folders.contents import Contents, contents_of, name_of
from segloader.cases.folders.guess import Found, Search, joined
from segloader.cases.tables.columns import ids_from_paths
from segloader.cases.tables.dataset_json import channels_beside
from segloader.errors import DataError
from segloader.images.formats import DICOM, READ, ending_of


@dataclass(frozen=True)
class Expected:
    """What a model takes.

    Attributes:
        count: The number of its channels.
        names: Their names, if it has any.
        chosen: The channels that the user asks for, in order.
        any_format: Whether it has a reader, for files that are not read otherwise.
        holds: Reads a file, and gives the number of its channels.
    """

    count: int
    names: Sequence[str]
    chosen: Sequence[str]
    any_format: bool
    holds: Callable[[Path], int]

    @property
    def known(self) -> set[str]:
        """A number would make channels of `case_1` and `case_2`."""
        keys = (_squashed(name) for name in (*self.names, *self.chosen))
        return {key for key in keys if key and not key.isdigit()}


@dataclass
class Scans(CaseList):
    """`others` are files that were met, and belong to no case."""

    others: list[Path] = field(default_factory=list)


class _Search(Search):
    """With `only`, the top folder seems to hold nothing else."""

    def __init__(self, top: Path, expected: Expected, only: Contents | None = None) -> None:
        super().__init__(top, expected.known, expected.count)
        self._only_these, self._any_format = only, expected.any_format

    def _contents(self, folder: Path) -> Contents:
        if self._only_these is not None:
            return self._only_these
        held = super()._contents(folder)
        if self._any_format:
            held.files, self.unread = sorted(held.files + held.unread), []
        return held


def read_scans(paths: Sequence[Path], expected: Expected) -> Scans:
    """The cases in these files and folders."""
    listed = Scans(str(paths[0]) if len(paths) == 1 and paths[0].is_dir() else None)
    paths = list(dict.fromkeys(path.absolute() for path in paths))
    folders, files = [path for path in paths if path.is_dir()], dict[Path, list[Path]]()
    for path in paths:
        if path not in folders:
            files.setdefault(path.parent, []).append(path)
    found = [one for folder in folders for one in _in_folder(folder, expected, listed)]
    for parent, given in files.items():
        found += _among(parent, given, expected, listed)
    if not any(one.images or one.problem for one in found):  # whatever their names say
        found = [Found(name_of(path), (("", path),)) for path in paths]
    if _are_channels(paths, found, expected):
        found = [_as_one_scan(paths, expected)]
    elif len(paths) > 1 and len({one.name for one in found}) < len(found):
        ids = ids_from_paths([one.path for one in found])
        found = [replace(one, name=name) for one, name in zip(found, ids, strict=True)]
    if len(found) == 2 and found[1].is_drawn and not (found[0].label or found[0].problem):
        found = [replace(found[0], label=found[1].label)]  # a series, and what was drawn on it
    if len(paths) == 1:
        listed.folder = paths[0] if folders else paths[0].parent
    for one in found:
        _add(one, expected, listed)
    sorted_for_us = (one for one in found if one.path not in paths)
    several = next((one for one in sorted_for_us if 1 < len(one.images) <= expected.count), None)
    if several and not (expected.names or expected.chosen or _are_numbered(several.channels)):
        listed.doubts.append(
            f"The model's channels have no names, so they are taken in the order "
            f"{', '.join(several.channels)}. For another, name them with images= or --image."
        )
    return listed


def _in_folder(folder: Path, expected: Expected, listed: Scans) -> list[Found]:
    search = _Search(folder, expected)
    found = sorted(search.cases(folder), key=lambda one: one.name)
    unread = sorted({file.relative_to(folder) for file in search.unread})
    if not any(one.images or one.problem for one in found):
        held = f", only {some(unread)} in a format that is not read" if unread else ""
        held = f", only labels such as {found[0].path.name}" if found else held
        raise DataError(f"{folder} has no scans in it{held}. Pass the scans' folder, or a list.")
    if unread:
        listed.doubts.append(
            f"{folder} also holds {some(unread)}, left out as no format that is read. Such files "
            "need a reader."
        )
    return found


def _among(parent: Path, files: list[Path], expected: Expected, listed: Scans) -> list[Found]:
    """Paired as in a folder, with each scan's files in the order given."""
    found = _Search(parent, expected, _sorted_out(parent, files, listed)).cases(parent)
    places = {path: place for place, path in enumerate(files)}
    return [
        replace(one, images=tuple(sorted(one.images, key=lambda pair: places.get(pair[1], 0))))
        for one in found
    ]


def _sorted_out(folder: Path, files: list[Path], listed: Scans) -> Contents:
    """Slices count as their series, if all of the folder's are given."""
    endings = {ending_of(path.name) for path in files}
    if not folder.is_dir() or all(ending and READ[ending] is not DICOM for ending in endings):
        return Contents(files=list(files))
    held, given = contents_of(folder), set(files)
    if 0 < len(slices := given.intersection(held.slices)) < len(held.slices):
        listed.doubts.append(
            f"{min(slices)} is predicted alone, though it is one of {len(held.slices):,} DICOM "
            f"slices. For the whole series, pass {folder}."
        )
        slices = set()
    drawn = [path for path in held.drawn if path in given]
    rest = [path for path in files if path not in slices and path not in drawn]
    return Contents(files=rest, slices=sorted(slices), drawn=drawn)


def _are_channels(paths: list[Path], found: list[Found], expected: Expected) -> bool:
    """Whether paths whose names do not put them together are one scan all the same."""
    if not 1 < len(paths) <= expected.count:
        return False
    if any(one.label and _claimed(one.label, expected) for one in found):  # a channel "mask"
        return len({_claimed(path, expected) for path in paths} - {None}) == expected.count
    if len(found) != len(paths):
        return False
    if any(one.label or one.problem or len(one.images) != 1 for one in found):
        return False
    if len({path.parent for path in paths}) == 1 and all(
        one.channels[0] and one.key != one.channels[0] for one in found
    ):  # p1_t1 and p2_t2 say whose they are
        return False
    claimed = [name for path in paths if (name := _claimed(path, expected))]
    if len(set(claimed)) < len(claimed):
        return False
    try:
        return expected.holds(found[0].path) < expected.count
    except DataError:  # which the case will report
        return True


def _as_one_scan(paths: list[Path], expected: Expected) -> Found:
    images = tuple((_claimed(path, expected) or name_of(path), path) for path in paths)
    words = zip(*(name_of(path).split("_") for path in paths), strict=False)
    shared = "_".join(word[0] for word in takewhile(lambda word: len(set(word)) == 1, words))
    parents = {path.parent for path in paths}
    is_named = all(_claimed(path, expected) for path in paths) and len(parents) == 1
    return Found(shared or (parents.pop().name if is_named else "") or name_of(paths[0]), images)


def _claimed(path: Path, expected: Expected) -> str | None:
    """The longest of the model's names among the words of a file's name, or else its folder's."""
    words = names.plain(name_of(path)).split("_")
    runs = {"".join(words[a:b]) for b in range(len(words) + 1) for a in range(b)}
    for keys in (runs, {_squashed(path.parent.name)}):
        if found := sorted(keys & expected.known):
            return max(found, key=len)
    return None


def _add(one: Found, expected: Expected, listed: Scans) -> None:
    listed.others += [*(path for _, path in one.images), *one.rivals, *filter(None, [one.label])]
    if one.rivals:
        listed.doubts.append(f"{one.name} is not scored: {one.problem}")
        one = joined(one.name, [(key, Found("", ((key, path),))) for key, path in one.images], [])
    if one.images and not one.problem:
        one = _with_declared_names(one)
        one = _chosen(one, expected.chosen) if expected.chosen else one
    if one.problem:
        listed.bad_rows.append((one.name or one.path.name, one.problem))
    elif not one.images:
        listed.doubts.append(f"{one.label} is left out, as a label with no scan of its name.")
    else:
        details = Details(channels=one.channels if all(one.channels) else ())
        images = [path for _, path in one.images]
        listed.cases.append(Case(one.name, images, one.label, _details=details))


def _with_declared_names(one: Found) -> Found:
    if not _are_numbered(one.channels):
        return one
    images, declared = sorted(one.images), channels_beside(one.path.parent)
    if int(images[-1][0]) < len(declared):
        images = [(declared[int(key)], path) for key, path in images]
    return replace(one, images=tuple(images))


def _chosen(one: Found, chosen: Sequence[str]) -> Found:
    files = {_squashed(key): path for key, path in one.images}
    if lacking := [name for name in chosen if _squashed(name) not in files]:
        return replace(one, problem=f"{one.path} has no file for {some(lacking)} beside it.")
    return replace(one, images=tuple((name, files[_squashed(name)]) for name in chosen))


def _are_numbered(keys: Sequence[str]) -> bool:
    return all(map(names.is_numbered, keys))


def _squashed(name: str) -> str:
    return names.plain(name).replace("_", "")
