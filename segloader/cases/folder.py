"""A folder in place of a list."""

import shlex
from collections import Counter
from dataclasses import replace
from pathlib import Path

from segloader.cases import file_names as names
from segloader.cases.case import Case, Details
from segloader.cases.case_list import CaseList
from segloader.cases.columns import Wanted
from segloader.cases.folder_layouts import Search
from segloader.cases.pairing import Found, some
from segloader.errors import DataError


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
