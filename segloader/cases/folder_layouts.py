"""Finding the cases in a folder, however it is laid out.

Each folder is searched in the same way. What a subfolder yields is either whole cases, or one
image or label, which takes the subfolder's name and is paired like a file.
"""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from segloader.cases import file_names as names
from segloader.cases.folder_contents import Contents, contents_of, name_of
from segloader.cases.pairing import Found, any_pair, joined, keys_for, paired, some
from segloader.errors import DataError
from segloader.images.formats import READ, ending_of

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
