"""The files and folders that are given to a model to predict.

Unlike in a training's folder, labels are optional and the cases need not be alike: each keeps the
channels that it has, under the keys that its files' names give them.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from segloader._core.checks import some
from segloader._core.files import downloading
from segloader._core.urls import is_url
from segloader.cases.case import CaseList, ids_from_paths, is_numbered, squashed
from segloader.cases.folders import contents as names
from segloader.cases.folders.bids import tree_of
from segloader.cases.folders.contents import Candidate, Contents, Tree, contents_of, name_of
from segloader.cases.folders.guess import Match, matches_in
from segloader.cases.tables.dataset_json import channels_beside
from segloader.errors import DataError
from segloader.images.formats import DICOM, READ, ending_of
from segloader.images.large import is_container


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
        """The names to look for. A number would make channels of `case_1` and `case_2`."""
        keys = map(squashed, (*self.names, *self.chosen))
        return {key for key in keys if key and not key.isdigit()}


@dataclass
class Scans(CaseList):
    """`others` are all the files that were met, which no output may replace."""

    others: list[Path] = field(default_factory=list)


@downloading()
def read_scans(paths: Sequence[Path], expected: Expected) -> Scans:
    """The cases in these files and folders."""
    listed = Scans(str(paths[0]) if len(paths) == 1 and _is_folder(paths[0]) else None)
    paths = list(dict.fromkeys(path.absolute() for path in paths))
    if len(paths) == 1:
        listed.folder = paths[0] if listed.name else paths[0].parent
    found, files = [], defaultdict(list)
    for path in paths:
        if _is_folder(path):
            tree = tree_of(path, expected.chosen or expected.names, any_format=expected.any_format)
            found += _in_tree(tree, expected, listed)
        else:
            files[path.parent].append(path)
    for parent, given in files.items():
        found += _in_tree(Tree(parent).search(_given(parent, given, listed)), expected, listed)
    if not any(one.images for one in found):
        if folder := next(filter(_is_folder, paths), None):
            held = f", only {some(path.name for path in listed.others)}" if listed.others else ""
            advice = "Pass the scans' folder, or a pattern for them with images="
            raise DataError(f"{folder} has no scans in it{held}. {advice}.")
        # Files that were given are scans, whatever their names say.
        found = [Match("", [("", Candidate(path, ()))], name=name_of(path)) for path in paths]
    if _are_channels(paths, found, expected):
        found = [_as_one_scan(paths, expected)]
    found = _by_study(found, expected.names, listed.folder)
    if len(paths) > 1 and len({one.name for one in found}) < len(found):
        for one, name in zip(found, ids_from_paths([o.first.path for o in found]), strict=True):
            one.name = name
    if len(found) == 2 and found[1].first.is_drawn and not found[0].labels:
        found[0].labels = found.pop().labels  # a series, and what was drawn on it
    places = {path: place for place, path in enumerate(paths)}
    for one in found:
        one.images.sort(key=lambda image: places.get(image[1].path, 0))
        _add(one, expected, listed, is_ordered=one.first.path in places)
    return listed


def _is_folder(path: Path) -> bool:
    """A Zarr is one scan, though it is stored as a folder."""
    return path.is_dir() and not is_container(path)


def _in_tree(tree: Tree, expected: Expected, listed: Scans) -> list[Match]:
    found, left_out = matches_in(tree, expected.known, expected.count, keep_scans=True)
    listed.others += [*(file.path for file in tree.files), *tree.unread]
    listed.leave_out(left_out, "as no scan or label")
    listed.leave_out(tree.unread, "as no format that is read. Such files need a reader")
    return found


def _by_study(found: list[Match], channels: Sequence[str], top: Path | None) -> list[Match]:
    """Where each channel is a modality, a study's folder stands for each: its reader chooses."""
    if not channels or not set(map(squashed, channels)) <= {"ct", "pet", "pt", "suv", "mr", "mri"}:
        return found
    studies, kept = defaultdict(list), []
    for one in found:
        if len(one.images) == 1 and one.first.series:
            study = names.dicom_tags(one.first.series.slices[0], "StudyInstanceUID")[0]
            studies[study or one.name].append(one)
        else:
            kept.append(one)
    for parts in studies.values():
        if len({one.first.series.modality for one in parts if one.first.series}) > 1:
            folder = _shared_folder([one.first.path for one in parts])
            name = "_".join(folder.relative_to(top or folder).parts) or folder.name
            labels = [label for one in parts for label in one.labels]
            parts = [Match("", [("", Candidate(folder, ()))], labels, name)]
        for one in parts:
            images = one.images if one.channels[0] else [(name, one.first) for name in channels]
            kept.append(replace(one, images=images))
    return sorted(kept, key=lambda one: (not one.images, one.name))


def _shared_folder(paths: list[Path]) -> Path:
    """The deepest that holds them all, or else the first one's top."""
    above = paths[0], *paths[0].parents
    return next((f for f in above if all(f in (p, *p.parents) for p in paths)), above[-1])


def _given(folder: Path, files: list[Path], listed: Scans) -> Contents:
    """Files of one folder. Slices count as their series, if all of the folder's are given."""
    if is_url(folder) and all(READ.get(ending_of(f.name) or "", DICOM) != DICOM for f in files):
        return Contents(files=files)  # a server may give files, and yet refuse to list them
    held, given = contents_of(folder) if folder.is_dir() else Contents(), set(files)
    if 0 < len(slices := given.intersection(held.slices)) < len(held.slices):
        listed.warnings.append(
            f"{min(slices)} is predicted alone, though it is one of {len(held.slices):,} DICOM "
            f"slices. For the whole series, pass {folder}."
        )
        slices = set()
    drawn = [path for path in held.drawn if path in given]
    rest = [path for path in files if path not in slices and path not in drawn]
    return Contents(files=rest, slices=sorted(slices), drawn=drawn)


def _are_channels(paths: list[Path], found: list[Match], expected: Expected) -> bool:
    """Whether paths whose names do not put them together are one scan all the same."""
    if not 1 < len(paths) <= expected.count:
        return False
    claimed = [name for path in paths if (name := _claimed(path, expected))]
    if any(one.label and _claimed(one.label, expected) for one in found):  # a channel "mask"
        return len(set(claimed)) == expected.count
    if len(found) != len(paths) or any(one.labels or len(one.images) != 1 for one in found):
        return False
    say_whose = all(one.channels[0] and one.key for one in found)  # as p1_t1 and p2_t2 do
    if len(set(claimed)) < len(claimed) or (say_whose and len({p.parent for p in paths}) == 1):
        return False
    try:
        return expected.holds(found[0].first.path) < expected.count
    except DataError:  # which the case will report
        return True


def _as_one_scan(paths: list[Path], expected: Expected) -> Match:
    shared = os.path.commonpath([name_of(path).replace("_", "/").strip("/") for path in paths])
    name = "_".join(Path(shared).parts)
    if not names.key_of(name) and all(_claimed(path, expected) for path in paths):
        name = _shared_folder(paths).name  # anna for anna/ct/image and anna/pet/image
    images = [(_claimed(path, expected) or name_of(path), Candidate(path, ())) for path in paths]
    return Match("", images, name=name or name_of(paths[0]))


def _claimed(path: Path, expected: Expected) -> str | None:
    """The longest of the model's names among the words of a file's name, or else its folder's."""
    words = names.words_of(name_of(path)).split("_")
    runs = {"".join(words[a:b]) for b in range(len(words) + 1) for a in range(b)}
    found = runs & expected.known or {squashed(path.parent.name)} & expected.known
    return max(sorted(found), key=len, default=None)


def _add(one: Match, expected: Expected, listed: Scans, *, is_ordered: bool) -> None:
    if not one.images:
        listed.warnings.append(f"{one.label} is left out, as a label with no scan of its name.")
        return
    if len(one.labels) > 1:
        listed.warnings.append(f"{one.name} is not scored: {one.problem}")
        one.labels = []
    if by_number := all(map(is_numbered, one.channels)):
        one.images.sort(key=lambda image: image[0])
        if int(one.channels[-1]) < len(declared := channels_beside(one.first.path.parent)):
            one.images = [(declared[int(key)], file) for key, file in one.images]
    files = {squashed(key): file for key, file in one.images}
    has_order = expected.names or by_number or is_ordered
    if lacking := [name for name in expected.chosen if squashed(name) not in files]:
        one.fault = f"{one.first.path} has no file for {some(lacking)} beside it."
    elif expected.chosen and not one.problem:
        one.images = [(name, files[squashed(name)]) for name in expected.chosen]
    elif 1 < len(one.images) <= expected.count and not has_order:
        one.fault = (
            f"{one.first.path} has the channels {some(one.channels, 8)}, but the model's have no "
            "names. Give their order with images=."
        )
    listed.add(one.case(), one.problem)
