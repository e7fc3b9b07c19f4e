"""Guessing from their names which files of a folder make up each case.

1. An image goes with the label whose key is its own, or is its own without a channel's name.
2. Other images make up scans by the channels that their names end in.
3. A label that no name pairs belongs to the only scan in its folder.
4. What is left over is left out if it cannot be every case's label or channel, and else refused.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from segloader._core.checks import some
from segloader.cases.case import Case, CaseList, Details, is_numbered, squashed
from segloader.cases.folders import contents as names
from segloader.cases.folders.contents import Candidate, Tree
from segloader.errors import DataError

_MOST_NUMBERED = 16  # more files than these, numbered from _0000, are cases and not channels
_SPLIT = re.compile(r"(train|test)(ing)?|val(id(ation)?)?")


@dataclass
class Match:
    """The files that share a key: images, each with its channel's key or "", and labels."""

    key: str
    images: list[tuple[str, Candidate]] = field(default_factory=list)
    labels: list[Candidate] = field(default_factory=list)
    name: str = ""
    fault: str | None = None
    absent: dict[int, str] = field(default_factory=dict)  # the channels that it may lack, by place

    @property
    def first(self) -> Candidate:
        return self.images[0][1] if self.images else self.labels[0]

    @property
    def channels(self) -> tuple[str, ...]:
        return tuple(channel for channel, _ in self.images)

    @property
    def label(self) -> Path | None:
        return self.labels[0].path if len(self.labels) == 1 else None

    @property
    def problem(self) -> str | None:
        if len(self.labels) > 1:
            return f"{some(file.path for file in self.labels)} could each be its label. Keep one."
        if len(self.images) > 1 and len(set(self.channels) - {""}) < len(self.images):
            return (
                f"{some(file.path for _, file in self.images)} could each be its image. End a "
                "label's name with _seg, and each channel's with its own, such as _t1."
            )
        return self.fault

    def case(self, *, named: bool = True) -> Case:
        channels = list(self.channels)
        for place, key in self.absent.items():
            channels.insert(place, key)
        named = named and all(channels)
        details = Details(channels=tuple(channels) if named else (), absent=tuple(self.absent))
        return Case(self.name, [file.path for _, file in self.images], self.label, _details=details)


def matches_in(
    tree: Tree, known: Collection[str] = (), count: int = 1, *, keep_scans: bool = False
) -> tuple[list[Match], list[Path]]:
    """A folder's cases by name, with scans and labels that pair with nothing; and what is left out.

    Where a model says what to expect, `known` are the squashed names of its channels and `count`
    is their number. With `keep_scans`, no image is left out for want of a label.
    """
    folders = dict.fromkeys(name for file in tree.files for name in file.names[:-1])
    if parts := [name for name in folders if _SPLIT.fullmatch(names.words_of(name))]:
        raise DataError(f"{tree.top} is split into parts, such as {parts[0]}. Pass each by itself.")
    labels = _by_key([file for file in tree.files if file.is_label])
    images = [one for file in tree.files if not file.is_label for one in _pictures(file, labels)]
    scans = _scans(images, labels, known, count)
    for scan in scans:
        scan.labels = labels.pop(scan.key, [])
    found = scans + _place_by_folder([file for rest in labels.values() for file in rest], scans)
    found, left_out = _without_spare_files(found, tree, keep_scans)
    _name(found, tree.top)
    return sorted(found, key=lambda one: one.name), left_out


def _by_key(files: list[Candidate]) -> dict[str, list[Candidate]]:
    """Labels by their keys. A folder's only one, such as `p1/ct_seg`, serves all its channels."""
    folders = {
        file.key: start
        for file in files
        for start in file.keys[::-1]
        if names.is_modality(_beyond(start, file.key))
    }
    counts, labels = Counter(folders.values()), defaultdict(list)
    for file in files:
        folder = folders.get(file.key)
        labels[file.key if folder is None or counts[folder] > 1 else folder].append(file)
    return labels


def _pictures(file: Candidate, labels: Collection[str]) -> list[Candidate]:
    """The file itself, or a series' slices if those have labels of their own."""
    if not file.series or not labels or file.key in labels:
        return [file]
    slices = file.series.slices
    singles = [Candidate(path, (*file.names, names.name_of(path)), file.place) for path in slices]
    return singles if any(single.key in labels for single in singles) else [file]


def _scans(
    images: list[Candidate], labels: dict[str, list[Candidate]], known: Collection[str], count: int
) -> list[Match]:
    """The images, grouped into scans whose channels are in the order of their names."""

    def is_known(channel: str) -> bool:
        return names.is_modality(channel) or squashed(channel) in known

    def by_label(key: str) -> tuple[str, str] | None:
        for start, rest in [(key, ""), *_cuts(key)[:-1]]:
            if start in keys and (is_known(rest) or is_numbered(rest) or not _number(rest)):
                return start, rest
        return None

    def by_name(file: Candidate) -> tuple[str, str]:
        for start, rest in reversed(_cuts(file.key)):
            if is_known(rest) or (start and by_number and is_numbered(rest)):
                return start, rest
        folder = max((key for key in file.keys if key != file.key), key=len, default="")
        rest = _beyond(folder, file.key)
        is_subject = folder and folder not in of_cases and not _number(rest)
        return (folder, rest) if is_subject else (file.key, "")

    of_cases = {key for file in images if file.key in labels for key in file.keys}  # folders
    of_masks = {f.keys[-2] for files in labels.values() for f in files if f.place == "labels"}
    keys = labels.keys() | (of_masks - of_cases - {""})
    places = [by_label(file.key) for file in images]
    loose = [file for file, place in zip(images, places, strict=True) if not place]
    by_number = _are_numbered(loose, count, any(p and is_numbered(p[1]) for p in places))
    scans: dict[str, Match] = {}
    for file, place in zip(images, places, strict=True):
        key, channel = place or by_name(file)
        scans.setdefault(key, Match(key)).images.append((names.key_of(channel), file))
    for scan in scans.values():
        scan.images.sort(key=lambda image: image[0])
        if len(scan.images) == 1 and scan.key in scan.first.keys and not is_known(scan.channels[0]):
            scan.images = [("", scan.first)]  # a folder's only scan may have any name
    return list(scans.values())


def _are_numbered(files: list[Candidate], count: int, like_others: bool) -> bool:
    """`a_0000` and `a_0001` are two channels beside `b_0000`, but `case_0000` may start a count."""
    ends = [(file.path, *file.key.rpartition("_")[::2]) for file in files]
    ends = [(path, start, end) for path, start, end in ends if len(end) == 4 and end.isdecimal()]
    starts, numbers = {start for _, start, _ in ends}, {int(end) for _, _, end in ends}
    if 0 not in numbers or max(numbers) >= _MOST_NUMBERED:
        return False
    is_nnunet = ends[0][0].parent.name in ("imagesTr", "imagesTs")
    fits_model = max(numbers) < count and not names.is_picture(ends[0][0])
    is_count = len(starts) == 1 and not _number(min(starts)) and numbers != {0}
    return like_others or is_nnunet or fits_model or not is_count


def _place_by_folder(labels: list[Candidate], scans: list[Match]) -> list[Match]:
    """Give each label to the only scan in its folder. Returns those that find none."""
    below = defaultdict(list)
    for scan in scans:
        for key in {scan.key, *scan.first.keys}:
            below[key].append(scan)
    left: dict[Path, Match] = {}
    for label in labels:
        folder = next((key for key in label.keys[::-1] if key in below), "")
        near = below.get(folder, [])
        is_mask = label.place == "labels" and not label.is_drawn and label.key != label.keys[-2]
        whole = Candidate(label.path.parent, label.names[:-1], "labels") if is_mask else label
        if len(near) == 1 and _may_belong(label, near[0], folder):
            near[0].labels += [] if whole in near[0].labels else [whole]
        else:  # a folder of masks is one label, unless it is the folder of other cases' labels
            one = whole if whole.key != folder else label
            left[one.path] = Match(one.key, labels=[one])
    return list(left.values())


def _may_belong(label: Candidate, scan: Match, folder: str) -> bool:
    """Whether their names below the `folder` that holds both leave them one subject's."""
    own, theirs = _beyond(folder, label.key), _beyond(folder, scan.key)
    if label.is_drawn or not own:
        return True
    if _number(own) and (_number(theirs) or label.place != "labels"):  # p1/p2_seg is not p1's
        return False
    return not theirs or (bool(folder) and label.keys[-2] == folder)


def _without_spare_files(
    found: list[Match], tree: Tree, keep_scans: bool
) -> tuple[list[Match], list[Path]]:
    """Sort out the further files of labelled cases: each kind is a rival label, or is left out.

    A file with the form of name that paired ones have is no such file: its partner is missing.
    """
    whole = [one for one in found if one.images and one.labels]
    paired = [file for one in whole for file in (*one.labels, *(f for _, f in one.images))]
    forms, folders = set(map(_form, paired)), {file.path.parent for file in paired}
    owners = {key: one for one in whole for key in (_number(one.key), one.key) if key}

    def owner(key: str) -> Match | None:
        keys = [key, *(start for start, _ in _cuts(key)), _number(key)]
        return next((owners[key] for key in keys if key in owners), None)

    kept, spare = [], defaultdict(list)
    for one in found:
        is_spare = not keep_scans if one.images else one.first.path.parent not in folders
        is_spare = is_spare and not (one.images and one.labels) and _form(one.first) not in forms
        if is_spare and _number(one.key) and _number(one.key) in owners:
            for file in one.labels or [file for _, file in one.images]:
                spare[_form(file), False].append(file)
        else:
            kept.append(one)
    for folder, files in tree.beside.items():
        spare[folder, True] = [file for file in files if owner(file.key)]
    left_out, is_weak = list(tree.left_out), any(_is_only_mask(one) for one in whole)
    for (_, is_beside), files in spare.items():
        if 2 * len(files) > len(whole):
            first = files[0].path.relative_to(tree.top).as_posix().replace("/", " ")
            is_suspect = names.may_be_label(first) or (is_weak and not names.modality_in(first))
            are_many = files[0].is_label and len(files) > len(whole) and not is_beside
            if (is_suspect and not are_many) or (len(files) == len(whole) and not is_beside):
                rivals = {id(owner(file.key)): file for file in files}
                for one in whole:
                    one.labels.append(rivals.get(id(one), files[0]))
                continue
        left_out += [file.path for file in files]
    return kept, left_out


def _name(found: list[Match], top: Path) -> None:
    """Name each after the folder that holds it alone, or else by the name that its files share."""
    scans = [one for one in found if one.images] or found
    held = Counter(one.first.names[:n] for one in scans for n in range(1, len(one.first.names)))
    are_plain = all(len(one.images) == 1 and not one.labels for one in found)
    for one in found:
        file, channel = one.first, "".join(one.channels[:1])
        keeps_name = not one.images or (are_plain and not is_numbered(channel))
        for depth, name in enumerate(file.names, 1):
            is_last = depth == len(file.names)
            if is_last and not keeps_name:
                name = names.shared_name(name, channel)
            if file.keys[depth - 1] != one.key and file.keys[depth] != file.keys[depth - 1]:
                repeats = f"{names.words_of(name)}_".startswith(f"{names.words_of(one.name)}_")
                one.name = name if repeats or not one.name else f"{one.name}_{name}"
                if held[file.names[:depth]] == 1 and (one.images or scans is found):
                    break
        own = file.names[-1] if keeps_name and file.names else ""
        one.name = one.name or own or top.resolve().name.strip()


def read_folder(tree: Tree, listed: CaseList, chosen: Sequence[str]) -> None:
    """Add a training's cases to `listed`. What is missing or ambiguous becomes a bad row."""
    found, left_out = matches_in(tree, set(map(squashed, chosen)))
    if not found:
        unread = [path.relative_to(tree.top) for path in tree.unread]
        held = f", only {some(unread)} in a format that is not read" if unread else ""
        raise DataError(f"{listed.name} is a folder with no scans in it{held}.")
    if sound := [one for one in found if one.images and not one.problem]:
        if not listed.takes_absent or all(len(one.images) == 1 for one in sound):
            _refuse_mixed_modalities(sound, listed)
        left_out += _with_same_channels(sound, chosen, listed)
    is_labelled = any(one.labels for one in found)
    for one in found:
        if not one.images:
            problem = f"{one.label} is a label with no image of its name. Rename or remove it."
            listed.bad_rows.append((one.name, problem))
            continue
        if is_labelled and not one.labels and not one.fault:
            one.fault = f"{one.first.path} has no label of its name. Add one, or move it."
        places = (n for n in range(len(one.images) + len(one.absent)) if n not in one.absent)
        are_places = one.channels == tuple(f"{n:04}" for n in places)
        listed.add(one.case(named=not are_places), one.problem)
    ids = {one.name for one in found}
    forms = {re.sub(r"\d+", "0", name) for name in ids if _number(name)}
    for folder in tree.empty:
        if folder.name not in ids and re.sub(r"\d+", "0", folder.name) in forms:
            problem = f"{folder} holds no scan. Copy its files again, or remove it."
            listed.bad_rows.append((folder.name, problem))
    listed.leave_out(left_out, "as no label or channel that every case has")
    listed.leave_out(tree.unread, "as no format that is read. Name them by patterns, with a reader")


def _refuse_mixed_modalities(scans: list[Match], listed: CaseList) -> None:
    """Cases of one image each must not be of several modalities, by their names or DICOM's tag."""
    files = [one.first for one in scans if len(one.images) == 1]
    by_name = {names.modality_in(file.key): file for file in files}
    by_tag = {file.series.modality: file for file in files if file.series}
    for kinds in (by_name, by_tag):
        if len(kinds) > 1 and "" not in kinds:
            examples = some(f"{kind} in {file.path}" for kind, file in kinds.items())
            raise DataError(f"{listed.name} would mix modalities in one channel: {examples}.")


def _with_same_channels(scans: list[Match], chosen: Sequence[str], listed: CaseList) -> list[Path]:
    """Give every scan the chosen channels, or the usual ones. Returns the files left out."""
    counts = Counter(one.channels for one in [one for one in scans if one.labels] or scans)
    wanted = max(counts, key=lambda channels: (counts[channels], len(channels)))
    if listed.takes_absent and all(wanted):
        known = {key for one in scans for key in one.channels if _is_channel(key)}
        wanted = tuple(sorted({*wanted, *known}))
    if chosen:
        keys = {squashed(key): key for one in scans for key in one.channels if key}
        if unknown := [name for name in chosen if squashed(name) not in keys]:
            raise DataError(f"{listed.name} has no channel {unknown[0]!r}; it has {sorted(keys)}.")
        wanted = tuple(keys[squashed(name)] for name in chosen)
    elif all(map(is_numbered, wanted)):
        wanted = tuple(f"{number:04}" for number in range(int(max(wanted)) + 1))
    lone = [one for one in scans if len(one.images) == 1 and not _is_unknown(*one.images[0])]
    if not chosen and len(lone) == len(scans) and len({one.channels for one in lone}) > 1:
        for one in lone:
            one.images, wanted = [("", one.first)], ("",)
    left_out = []
    for one in scans:
        files = dict(one.images)
        others = [(key, file) for key, file in one.images if key not in wanted]
        lacking = [key for key in wanted if key not in files]
        if lacking and not (listed.takes_absent and len(lacking) < len(wanted)):
            lack = f"has no file for the channel {some(lacking)} beside it. Add that, or move it"
            cause = lack if all(lacking) else "is named unlike the others"
            one.fault = f"{one.first.path} {cause}."
            continue
        one.images = [(key, files[key]) for key in wanted if key in files]
        one.absent = {wanted.index(key): key for key in lacking}
        if _is_only_mask(one):
            one.labels += [file for key, file in others if _is_unknown(key, file)]
        left_out += [] if chosen else [file.path for _, file in others]
        strange = [file.path for key, file in one.images if _is_unknown(key, file)]
        if strange and len(wanted) > 1 and not chosen:
            one.fault = (
                f"{some(strange)} may be a channel or a label. Name the channels to take, among "
                f"{some(wanted, 8)}, with read_cases(..., images=[...])."
            )
    return left_out


def _is_unknown(channel: str, file: Candidate) -> bool:
    """Whether nothing shows that the file is a scan, and not a mask."""
    return bool(channel) and not _is_channel(channel) and file.place != "images"


def _is_channel(key: str) -> bool:
    return names.is_modality(key) or is_numbered(key)


def _is_only_mask(one: Match) -> bool:
    plain = [file for file in one.labels[:1] if not file.is_drawn and ".seg." not in file.path.name]
    return any(names.says_only_mask(" ".join(file.names)) for file in plain)


def _cuts(key: str) -> list[tuple[str, str]]:
    """Each way to cut words off a key's end, from the last word alone to all of them."""
    words = key.split("_")
    return [("_".join(words[:n]), "_".join(words[n:])) for n in reversed(range(len(words)))]


def _beyond(start: str, key: str) -> str:
    """What a key adds to its start."""
    return key[len(start) :].strip("_")


def _number(key: str) -> str:
    """A key's first number, or "". That of `t1` is none."""
    words = (word for word in key.split("_") if not names.is_modality(word))
    return "".join(re.findall(r"\d+", " ".join(words))[:1])


def _form(file: Candidate) -> str:
    """A file's name without its numbers."""
    words = names.words_of(file.names[-1] if file.names else "").split("_")
    return "_".join(w if names.is_modality(w) else re.sub(r"\d+", "0", w) for w in words)
