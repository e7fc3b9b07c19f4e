"""Guessing from their names which files of a folder make up each case."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from segloader._core.checks import some
from segloader.cases.case import Case, CaseList, Details
from segloader.cases.folders import contents as names
from segloader.cases.folders.contents import Contents, contents_of, name_of
from segloader.cases.tables.columns import Wanted
from segloader.errors import DataError
from segloader.images.formats import READ, ending_of

_MOST_NUMBERED = 16  # more files than these, numbered from _0000, are cases and not channels


@dataclass(frozen=True)
class Found:
    """A case, or the part of one that has been found so far.

    Attributes:
        name: Its id, or the name by which it is paired.
        images: Each file with its channel's key, which may be empty.
        label: A file, or a folder of masks.
        is_drawn: Whether the label is a SEG or RTSTRUCT, which names its series itself.
        problem: Why it cannot be used.
        rivals: The files that could each be its label, if that is the problem.
    """

    name: str
    images: tuple[tuple[str, Path], ...] = ()
    label: Path | None = None
    is_drawn: bool = False
    problem: str | None = None
    rivals: tuple[Path, ...] = ()

    @cached_property
    def key(self) -> str:
        return names.key_of(self.name)

    @property
    def path(self) -> Path:
        return self.images[0][1] if self.images else self.label or Path(self.name)

    @property
    def channels(self) -> tuple[str, ...]:
        return tuple(channel for channel, _ in self.images)


def keys_for(images: Iterable[Found]) -> set[str]:
    """The keys that these images' labels could have: their own, and each start of those."""
    return {key for image in images for key in (image.key, *dict(names.splits_of(image.key)))}


def any_pair(images: Iterable[Found], labels: Iterable[Found]) -> bool:
    keys = keys_for(images)
    return any(label.key and _key(label, keys) in keys for label in labels)


def paired(
    images: list[Found],
    labels: list[Found],
    *,
    is_nnunet: bool = False,
    known: Collection[str] = (),
) -> list[Found]:
    """Cases, and what is left over: images without a label, and labels without an image.

    `known` are keys that name a channel, beside those of modalities.
    """
    image_keys = keys_for(images)
    labels_of = defaultdict(list)
    for label in labels:
        labels_of[_key(label, image_keys)].append(label)
    places = [_place(image.key, labels_of, known) for image in images]
    loose = [image.key for image, place in zip(images, places, strict=True) if place is None]
    by_number = _are_channels(
        loose, is_nnunet or any(p and names.is_numbered(p[1]) for p in places)
    )
    groups = defaultdict(list)
    for image, place in zip(images, places, strict=True):
        key, ending = place or _own_place(image.key, by_number, known)
        groups[key].append((ending, image))
    is_plain = not labels and all(len(group) == 1 for group in groups.values())
    found = []
    for key, group in groups.items():
        ending, first = group[0]
        keeps_name = is_plain and not names.is_numbered(ending)
        name = first.name if keeps_name else names.shared_name(first.name, ending)
        channels = [(names.key_of(ending), image) for ending, image in group]
        found.append(joined(name, channels, labels_of.pop(key, [])))
    return found + [label for rest in labels_of.values() for label in rest]


def joined(name: str, channels: list[tuple[str, Found]], labels: list[Found]) -> Found:
    """One case, with its channels in the order of their names."""
    images = sorted(
        (channel if channel and len(image.images) == 1 else own, path)
        for channel, image in channels
        for own, path in image.images
    )
    case = Found(name, tuple(images), labels[0].label if len(labels) == 1 else None)
    if len(labels) > 1:
        return replace(
            case,
            problem=f"{some(label.path for label in labels)} could each be its label. Keep one, "
            "or put a mask for each class in a folder of their own.",
            rivals=tuple(label.path for label in labels),
        )
    if len(images) > 1 and ("" in case.channels or len(set(case.channels)) < len(images)):
        return replace(
            case,
            images=case.images[:1],
            problem=f"{some(path for _, path in images)} could each be its image. Keep one, or "
            "end a label's name with _seg and each channel's with its own, such as _t1.",
        )
    return case


def _key(label: Found, image_keys: set[str]) -> str:
    key = label.key
    if key not in image_keys and label.is_drawn:
        key = key.removeprefix("rs_").removesuffix("_rs")
    return key if key in image_keys else key.removesuffix("_0000")


def _place(
    key: str, labels: dict[str, list[Found]], known: Collection[str]
) -> tuple[str, str] | None:
    """The key of an image's label, and the rest of its own."""
    if key in labels:
        return key, ""
    for start, rest in names.splits_of(key):
        channel = names.key_of(rest)
        if start in labels and (names.may_be_channel(channel) or names.is_channel(channel, known)):
            return start, rest
    return None


def _own_place(key: str, by_number: bool, known: Collection[str]) -> tuple[str, str]:
    for start, rest in reversed(names.splits_of(key)):
        if names.is_channel(rest, known) or (by_number and names.is_numbered(rest)):
            return start, rest
    return key, ""


def _are_channels(keys: list[str], is_nnunet: bool) -> bool:
    """`a_0000` and `a_0001` are two channels beside `b_0000`, but `case_0000` may start a count."""
    ends = [key.rpartition("_") for key in keys]
    numbered = [(start, int(end)) for start, _, end in ends if len(end) == 4 and end.isdecimal()]
    starts, numbers = {start for start, _ in numbered}, {number for _, number in numbered}
    if 0 not in numbers or max(numbers) >= _MOST_NUMBERED:
        return False
    return is_nnunet or numbers == {0} or len(starts) > 1 or names.has_digit(min(starts))


_DEEPEST = 8


class Search:
    """One search of the folder `top`.

    Where a model says what to expect, `known` are the keys of its channels and `count` is their
    number.

    Attributes:
        unread: The files met that look like scans, in a format that is not read.
        sure: The files that cannot be labels, as they lie in `images` with `labels` beside that.
    """

    def __init__(self, top: Path, known: Collection[str] = (), count: int = 1) -> None:
        self.top, self._known, self._count = top, known, count
        self.unread: list[Path] = []
        self.sure: set[Path] = set()

    def cases(self, folder: Path) -> list[Found]:
        held = self._contents(folder)
        of_images = self._only([f for f in held.folders if names.is_image_folder(f.name)])
        of_labels = [f for f in held.folders if names.is_label_folder(f.name)]
        if of_images:  # imagesTr goes with labelsTr, and not with labelsTs
            of_labels = [f for f in of_labels if _is_for_tests(f) == _is_for_tests(of_images)]
        beside = self._only(of_labels)
        if of_images and (beside or folder == self.top):
            images, labels, whole = self._parts(of_images, self._contents(of_images), bool(beside))
            self.sure.update(path for image in images for _, path in image.images if beside)
            labels += [Found(name_of(path), label=path, is_drawn=True) for path in held.drawn]
            labels += [found for found in map(_file, held.files) if found.label and not beside]
        else:
            held.folders = [f for f in held.folders if f not in of_labels]
            images, labels, whole = self._parts(folder, held, False)
        channels = self._channels(images, folder)
        if beside:
            images, labels = self._with_labels(beside, images, labels, channels is not None)
        if channels is not None and self._is_one_subject(folder, channels, labels):
            return [joined(_title(folder), channels, labels), *whole]
        is_nnunet = names.plain((of_images or folder).name) in ("imagestr", "imagests")
        named = [replace(image, name=image.name or _title(folder)) for image in images]
        is_nnunet = is_nnunet or self._are_numbered_channels(images)
        return paired(named, labels, is_nnunet=is_nnunet, known=self._known) + whole

    def _are_numbered_channels(self, images: list[Found]) -> bool:
        """`brain_0000` and `brain_0001` are one scan to a model of two channels."""
        ends = [image.key.rpartition("_")[2] for image in images if not _is_picture(image.path)]
        numbers = [int(end) for end in ends if names.is_numbered(end)]
        return bool(numbers) and max(numbers) < self._count

    def _parts(
        self, folder: Path, held: Contents, are_images: bool
    ) -> tuple[list[Found], list[Found], list[Found]]:
        """A folder's images, its labels, and the cases that are whole or hopeless."""
        found = [_file(path, are_images) for path in held.files]
        found += [Found(name_of(path), label=path, is_drawn=True) for path in held.drawn]
        if held.slices:
            singles = [_file(path, True) for path in held.slices]
            if any_pair(singles, (one for one in found if one.label and not one.is_drawn)):
                found += singles
            else:  # pictures among slices are a viewer's previews
                found = [one for one in found if one.label or not _is_picture(one.path)]
                found.append(Found("", (("", folder),)))
        maybe_labels = [f for f in held.folders if names.says_label(f.name) and not are_images]
        empty = []
        for inner in held.folders:
            if inner not in maybe_labels:
                found += (within := self._within(inner))
                empty += [inner] * (not within)
        images = [one for one in found if one.images]
        keys = keys_for(images)
        is_one = self._channels(images, folder) is not None
        for inner in maybe_labels:
            if is_one or names.key_of(inner.name) in keys:
                found += filter(None, [self._label(inner)])
            else:
                found += self._within(inner)
        patterns = {_pattern(one.name) for one in found if names.has_digit(one.name)}
        found += [
            Found(f.name, problem=f"{f} holds no scan. Copy its files again, or remove it.")
            for f in empty
            if _pattern(f.name) in patterns and f.name not in {one.name for one in found}
        ]
        return (
            [one for one in found if one.images and not one.label and not one.problem],
            [one for one in found if one.label and not one.images],
            [one for one in found if one.problem or (one.images and one.label)],
        )

    def _within(self, folder: Path) -> list[Found]:
        found = self.cases(folder)
        if found and names.is_split(folder.name):
            advice = f"Pass {folder} itself"
            if names.is_image_folder(folder.parent.name):
                advice = (
                    f"Arrange it as {folder.name}/images and {folder.name}/labels, and pass that"
                )
            raise DataError(
                f"{self.top} is split into parts, such as {folder.name}, which should not be "
                f"mixed. {advice}, and likewise each other part."
            )
        if len(found) == 1:
            return [replace(found[0], name=folder.name.strip())]
        return [_inside(one, folder) for one in found]

    def _with_labels(
        self, folder: Path, images: list[Found], labels: list[Found], is_one: bool
    ) -> tuple[list[Found], list[Found]]:
        """A folder such as `labels` holds a label for each case, or one case's masks."""
        keys = {image.key for image in images}
        found = []
        for label in self._labels(folder):
            inner = (
                self._labels(label.path) if label.key not in keys and label.path.is_dir() else []
            )
            inner = [_inside(one, label.path) for one in inner]  # images/site/a, labels/site/a
            found += inner if any(one.key in keys for one in inner) else [label]
        if len(images) == 1 and not images[0].name and images[0].path.is_dir():
            singles = [_file(path, True) for path in self._contents(images[0].path).slices]
            if any_pair(singles, found):
                return singles, labels + found
        ids = {"0", *(_pattern(names.key_of(n)) for n in (_title(folder.parent), *keys))} - {""}
        are_cases = any_pair(images, found) or any(_pattern(one.key) in ids for one in found)
        if is_one and not are_cases:
            one = self._label(folder)
            return images, labels + ([replace(one, name="")] if one else [])
        return images, labels + found

    def _labels(self, folder: Path) -> list[Found]:
        held = self._contents(folder)
        found = [Found(name_of(path), label=path) for path in held.files]
        found += [Found(name_of(path), label=path, is_drawn=True) for path in held.drawn]
        found += [Found("", label=folder)] * bool(held.slices)
        return found + [label for inner in held.folders if (label := self._label(inner))]

    def _label(self, folder: Path) -> Found | None:
        """A folder as one label: itself, unless it only wraps a file that names no class."""
        found = self._labels(folder)
        if len(found) == 1:
            only = found[0]
            keys = [names.key_within(only.name, f.name) for f in (folder, folder.parent)]
            if (
                only.is_drawn
                or only.path.is_dir()
                or "" in keys
                or only.key == names.key_of(folder.name)
            ):
                return replace(only, name=folder.name)
        return Found(folder.name, label=folder) if found else None

    def _channels(self, images: list[Found], folder: Path) -> list[tuple[str, Found]] | None:
        """The images with their channels' keys, if they can be those of one subject."""
        keys = [names.key_within(image.name, _title(folder)) for image in images]
        if len(images) == 1:
            key = keys[0] if names.is_channel(keys[0], self._known) else ""
            if key or not keys[0] or folder != self.top:
                return [(key, images[0])]
        if not images or any(len(image.images) > 1 for image in images):
            return None
        fits = names.is_modality if folder == self.top else names.may_be_channel
        others = [key for key in keys if not names.is_channel(key, self._known)]
        if not all(fits(key) if key else folder != self.top for key in others):
            return None
        if all(map(names.is_numbered, keys)) and "0000" not in keys:
            return None
        return list(zip(keys, images, strict=True))

    def _is_one_subject(
        self, folder: Path, channels: list[tuple[str, Found]], labels: list[Found]
    ) -> bool:
        """Otherwise the files' names must pair them: `p1/p2_seg.nii` is not p1's label."""
        images = [image for _, image in channels]
        if folder == self.top and len(images) == 1 and not labels:  # a lone scan keeps its name
            return False
        keys = [key for key, _ in channels]
        are_known = len(labels) < 2 and all(names.is_channel(key, self._known) for key in keys)
        if len(images) > 1 and not are_known and any_pair(images, labels):
            return False
        return all(
            label.is_drawn
            or any_pair(images, [label])
            or label.key == names.key_of(_title(folder))
            or not names.has_digit(names.key_within(label.name, _title(folder)))
            for label in labels
        )

    def _contents(self, folder: Path) -> Contents:
        if len(folder.parts) > len(self.top.parts) + _DEEPEST:
            raise DataError(
                f"{self.top} has folders more than {_DEEPEST} deep, such as {folder}. "
                "Pass the folder that holds the cases, or a CSV list."
            )
        held = contents_of(folder)
        self.unread += held.unread
        return held

    def _only(self, folders: list[Path]) -> Path | None:
        folders = [f for f in folders if not _is_for_tests(f)] or folders
        if len(folders) > 1:
            raise DataError(
                f"{folders[0].parent} is ambiguous: the folders {some(f.name for f in folders)} "
                "compete for one role. Move all but one elsewhere, or pass a CSV list."
            )
        return folders[0] if folders else None


def _file(path: Path, is_image: bool = False) -> Found:
    name = name_of(path)
    if not is_image and (names.says_label(name) or path.name.lower().endswith(".seg.nrrd")):
        return Found(name, label=path)
    return Found(name, (("", path),))


def _inside(found: Found, folder: Path) -> Found:
    """Named so that cases of different folders stay apart."""
    if f"{names.plain(found.name)}_".startswith(f"{names.plain(folder.name)}_"):
        return found
    return replace(found, name=f"{folder.name.strip()}_{found.name}")


def _title(folder: Path) -> str:
    return (folder.resolve() if folder.name == ".." else folder).name.strip()


def _pattern(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _is_for_tests(folder: Path) -> bool:
    return re.search("ts$|test", names.plain(folder.name)) is not None


def _is_picture(path: Path) -> bool:
    return (ending := ending_of(path.name)) is not None and READ[ending].picture


def read_folder(path: Path, wanted: Wanted) -> CaseList:
    """What is left over or ambiguous becomes a bad row."""
    command = f"segloader check {shlex.quote(str(path))} --write-list cases.csv"
    by_hand = f"`{command}` writes a list that you can edit"
    if wanted.label:
        raise DataError(f"{path} is a folder, so it has no column {wanted.label!r}. {by_hand}.")
    listed = CaseList(str(path), path.absolute())
    search = Search(path.absolute())
    found = sorted(search.cases(search.top), key=lambda one: one.name)
    unread = sorted({file.relative_to(search.top) for file in search.unread})
    if not found:
        held = f", only {some(unread)} in a format that is not read" if unread else ""
        raise DataError(f"{path} is a folder with no scans in it{held}. Pass a CSV list of cases.")
    if unread:
        listed.doubts.append(
            f"{path} also holds {some(unread)}, left out as no format that is read. To use such "
            "files, name them in a CSV list and pass reader=."
        )
    if wanted.images:
        found = _chosen(found, wanted.images, listed)
    found = _with_same_channels(found, chosen=bool(wanted.images))
    is_labelled = any(one.label for one in found)
    for one in found:
        problem = one.problem or _left_over(one, is_labelled)
        if problem:
            listed.bad_rows.append((one.name or one.path.name, problem))
        if one.images:
            (listed.drafts if problem else listed.cases).append(_case(one))
    if listed.bad_rows:
        name, problem = listed.bad_rows[0]
        listed.bad_rows[0] = name, f"{problem} Or else, {by_hand}."
    sound = next((one for one in found if one.images and not one.problem), None)
    if sound and len(sound.images) > 1:
        listed.channels = sound.channels
        guessed = [
            file.name
            for key, file in sound.images
            if not (names.is_modality(key) or names.is_numbered(key) or file in search.sure)
        ]
        if guessed and not wanted.images:
            listed.doubts.append(
                f"{path} is read with the channels {some(sound.channels, 8)}, though "
                f"{some(guessed)} may be a label or something else. Name the channels with "
                "read_cases(..., images=[...]), and end a label's name with _seg."
            )
    return listed


def _case(found: Found) -> Case:
    channels = found.channels if all(found.channels) else ()
    in_turn = channels == tuple(f"{number:04}" for number in range(len(channels)))
    details = Details(channels=() if in_turn else channels)  # such numbers say no more than places
    return Case(found.name, [path for _, path in found.images], found.label, _details=details)


def _left_over(found: Found, is_labelled: bool) -> str | None:
    if not found.images:
        return f"{found.label} is a label with no image of its name. Rename or remove it."
    if is_labelled and found.label is None:
        return f"{found.path} has no label of its name. Add one, or move the scan elsewhere."
    return None


def _chosen(found: list[Found], wanted: tuple[str, ...], listed: CaseList) -> list[Found]:
    keys = list(map(names.key_of, wanted))
    known = sorted({key for one in found for key in one.channels if key})
    for name, key in zip(wanted, keys, strict=True):
        if key not in known:
            raise DataError(f"{listed.name} has no channel {name!r}; it has {known}.")
    chosen = []
    for one in found:
        files = dict(one.images)
        if one.images and not one.problem:
            images = tuple((key, files[key]) for key in keys if key in files)
            one = replace(one, images=images or one.images, problem=_lack(one, tuple(keys)))
        chosen.append(one)
    return chosen


def _with_same_channels(found: list[Found], *, chosen: bool) -> list[Found]:
    sound = [one for one in found if one.images and not one.problem]
    counts = Counter(one.channels for one in [one for one in sound if one.label] or sound)
    if not counts:
        return found
    if len({one.channels for one in sound}) > 1 and all(_is_lone(one) for one in sound):
        return [replace(one, images=(("", one.path),)) if _is_lone(one) else one for one in found]
    usual = max(counts, key=lambda channels: (counts[channels], len(channels)))
    if not chosen and all(map(names.is_numbered, usual)) and list(usual) == sorted(usual):
        usual = tuple(f"{number:04}" for number in range(int(max(usual)) + 1))
    return [
        replace(one, problem=_lack(one, usual) or _excess(one, usual))
        if one.images and not one.problem
        else one
        for one in found
    ]


def _is_lone(found: Found) -> bool:
    """Whether it is a single scan, as in a set of which some are CT and some MR."""
    return len(found.images) == 1 and (
        found.channels[0] in ("", "0000") or names.is_modality(found.channels[0])
    )


def _lack(found: Found, channels: tuple[str, ...]) -> str | None:
    if lacking := [key for key in channels if key and key not in found.channels]:
        return (
            f"{found.path} has no file for the channel {some(lacking)} beside it. Add that, or "
            "move the case elsewhere."
        )
    return None


def _excess(found: Found, channels: tuple[str, ...]) -> str | None:
    if extra := [path for key, path in found.images if key not in channels]:
        return f"{some(extra)} is no channel that the other cases have. Rename or remove it."
    return None
