"""Patterns such as `{id}/imaging.nii.gz`, which say which files of a folder make up each case."""

import contextlib
import glob
import json
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from segloader._core.checks import quoted, some
from segloader._core.files import user_path
from segloader._core.urls import Url, is_url
from segloader.cases.case import Case, CaseList, Details, squashed
from segloader.cases.folders import contents as names
from segloader.errors import DataError

Texts = str | Sequence[str] | Mapping[str, str] | None
Fields = dict[str, str]

_FIELD = re.compile(r"\{(\w+)\}")
_NAMED = re.compile(r"([^=/\\{}*]+)=(.*\{.*)")
_IN_HDF5 = re.compile(r"(?P<file>.*\.(h5|hdf5?))/(?P<name>[^{*]+)", re.IGNORECASE)
_MOST_OFFERS = 4


class Pattern(NamedTuple):
    """A path with fields, and the name of the channel or class that it gives, or ""."""

    name: str
    text: str

    @property
    def fields(self) -> list[str]:
        return list(dict.fromkeys(_FIELD.findall(self.text)))

    def matches(self, folder: Path) -> dict[Path, Fields]:
        """Each file or folder that fits, with its fields' texts. Hidden ones never do."""
        if is_url(self.text):
            url = user_path(self.text)
            return Pattern(self.name, "/".join(url.parts[1:])).matches(url.parents[-1])
        if (inner := _IN_HDF5.fullmatch(self.text)) is not None:
            files = Pattern(self.name, inner["file"]).matches(folder)
            return {path / inner["name"]: fields for path, fields in files.items()}
        wild, exact, seen = "", "", set()
        for part in re.split(r"(\{\w+\}|\*)", self.text):
            if field := _FIELD.fullmatch(part):
                group = f"f{self.fields.index(field[1])}"
                exact += f"(?P={group})" if group in seen else f"(?P<{group}>[^/]+?)"
                seen.add(group)
            else:
                exact += "[^/]*" if part == "*" else re.escape(part)
            wild += "*" if field or part == "*" else glob.escape(part)
        found = {}
        if isinstance(folder, Url):
            texts = [posixpath.relpath(url.path, folder.path) for url in folder.glob(wild)]
        else:
            texts = glob.glob(wild, root_dir=folder)
        for text in sorted(texts):
            is_wanted = not self.text.endswith(("}", "*")) or not names.is_clutter(folder / text)
            if is_wanted and (match := re.fullmatch(exact, text.replace(os.sep, "/"))):
                found[folder / text] = dict(zip(self.fields, match.groups(), strict=True))
        return found


def has_patterns(*given: Texts) -> bool:
    """Whether any of the texts has braces. Those without name columns or channels."""
    return any(isinstance(one, Mapping) or "{" in "".join(one or ()) for one in given)


def _parsed(given: Texts) -> list[Pattern]:
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        texts = [given] if isinstance(given, str) else given or ()
        pairs = [(m[1], m[2]) if (m := _NAMED.fullmatch(text)) else ("", text) for text in texts]
    found = [Pattern(name, os.path.expanduser(text).replace("\\", "/")) for name, text in pairs]
    for one in found:
        if not one.fields or re.search(r"[{}]|\*\*", _FIELD.sub("_", one.text)):
            raise DataError(
                f"{one.text!r} is no pattern. Give the images and the label each as a path with "
                "{id} in it, such as labels/{id}.nii.gz. A * stands for any text within one name."
            )
    if any(one.name for one in found) and len({squashed(n) for n, _ in found} - {""}) < len(found):
        raise DataError(f"Give each of {some(text for _, text in found)} a name of its own.")
    return [Pattern(name.strip(), text.rstrip("/")) for name, text in found]


def read_patterns(listed: CaseList, images: Texts, label: Texts) -> None:
    """Add the cases to `listed`. A case's files agree in the fields that their patterns share."""
    channels, labels = _parsed(images), _parsed(label)
    if not channels or (len(labels) > 1 and not labels[0].name):
        raise DataError("Give a pattern for each image, and one for the label or each named class.")
    patterns = channels + labels
    shared = [name for name in channels[0].fields if all(name in c.fields for c in channels)]
    if not all(set(shared) & set(one.fields) for one in patterns):
        raise DataError(f"{some(t for _, t in patterns)} share no field. Put {{id}} in each.")
    matches = _own_matches(patterns, listed)
    named = (fields for one in matches[: len(channels)] for fields in one.values())
    ids = sorted({tuple(fields[name] for name in shared) for fields in named})
    rows = {key: dict(zip(shared, key, strict=True)) for key in ids}
    cells = defaultdict(list)
    for pattern, found in zip(patterns, matches, strict=True):
        common, by_key = [name for name in shared if name in pattern.fields], defaultdict(list)
        for path, fields in found.items():
            by_key[tuple(fields[name] for name in common)].append(path)
        keys = {key: tuple(rows[key][name] for name in common) for key in rows}
        for key, own in keys.items():
            row = rows[key]
            files = [path for path in by_key.get(own, []) if row | found[path] == found[path] | row]
            cells[key].append(files)
            row |= found[files[0]] if files else {}
        for key in sorted(by_key.keys() - keys.values()):
            problem = f"{by_key[key][0]} is a label with no image. Add that, or remove the label."
            listed.bad_rows.append(("_".join(key), problem))
    for key, cell in cells.items():
        _add_case(listed, {"id": "_".join(key)} | rows[key], patterns, cell, len(channels))


def _own_matches(patterns: list[Pattern], listed: CaseList) -> list[dict[Path, Fields]]:
    """A path that fits several patterns belongs to those that spell out the most of it."""
    matches = [one.matches(listed.folder or Path()) for one in patterns]
    spelt = [len(re.sub(r"\{\w+\}|\*", "", one.text)) for one in patterns]
    most = Counter[Path]()
    for count, found in zip(spelt, matches, strict=True):
        most |= Counter(dict.fromkeys(found, count))
    fixed = {listed.path(one.text.partition("/")[0]) for one in patterns}  # labels in labels/{id}
    for pattern, count, found in zip(patterns, spelt, matches, strict=True):
        for path in [path for path in found if most[path] > count or path in fixed]:
            del found[path]
        if not found:
            raise DataError(f"nothing in {listed.name} fits the pattern {pattern.text}.")
    return matches


def _add_case(
    listed: CaseList, fields: Fields, patterns: list[Pattern], files: list[list[Path]], count: int
) -> None:
    """The first `count` patterns are the images', and `files` has what fits each pattern."""
    name, paths = fields.pop("id"), [found[0] if found else None for found in files]
    images = [path for path in paths[:count] if path]
    absent = tuple(place for place in range(count) if not files[place])
    masks = tuple((one.name, path) for one, path in zip(patterns, paths, strict=True))[count:]
    label = masks[0][1] if masks and not masks[0][0] else None
    channels = tuple(one.name for one in patterns[:count] if one.name)
    details = Details(tuple(m for m in masks if m[0]), channels, None, absent, listed.folder)
    problem = None
    if rivals := next((found for found in files if len(found) > 1), None):
        problem = (
            f"{some(rivals)} all fit one pattern. Narrow it, add a field if they are different "
            "cases, or end it at their folder if they are slices."
        )
    elif absent and not listed.takes_absent:
        problem = f"{images[0]} has no file that fits {patterns[absent[0]].text}. Add one."
    elif masks and not any(paths[count:]) and not listed.takes_unlabelled:
        problem = f"{images[0]} has no label that fits {patterns[count].text}. Add one, or move it."
    case = Case(name, images, None if rivals else label, columns=fields, _details=details)
    listed.add(case, problem)


def offered_patterns(top: Path, *, or_list: bool = False) -> str:
    """Advice for a folder that is refused: the patterns that find cases in it, ready to paste."""
    lines: dict[str, int] = {}
    with contextlib.suppress(DataError):
        tree = names.Tree(top, takes_all=True).search()
        tried = [found for by_last in (False, True) if (found := _offers(tree, by_last))]
        lines = min(tried, key=lambda found: min(found.values()), default={})
    offers = "\n  ".join(lines) or _call(["images/{id}.nii.gz"], ["labels/{id}.nii.gz"])
    advice = f"Say which files pair with patterns, such as\n  {offers}"
    command = f"segloader check {quoted(str(top))} --write-list cases.csv"
    return advice + f"\nOr write a list to edit: {command}" * or_list


def _call(images: list[str], label: list[str]) -> str:
    """The command shows this as flags."""
    given = {name: t if t[1:] else t[0] for name, t in (("images", images), ("label", label)) if t}
    words = (f"{name}={json.dumps(texts, ensure_ascii=False)}" for name, texts in given.items())
    return f"read_cases(..., {', '.join(words)})"


def _offers(tree: names.Tree, by_last: bool) -> dict[str, int]:
    """The calls that find cases, each with the number of bad rows that it leaves."""
    images, labels = _roles(_templates(tree, by_last))
    lines, count = dict[str, int](), len(images)
    for label in labels or [""] * (len(images) > 1):
        texts = list(filter(None, [*images, label]))
        if len(ends := {e for t in texts for e in re.findall(r"\{id\}([^/_. -]*)", t)}) == 1:
            texts = [text.replace(f"{{id}}{min(ends)}", "{id}") for text in texts]  # 01L, and 01R
        if "{part}" in "".join(images):  # several cases for each patient
            texts = [text.replace("{id}", "{patient}") for text in texts]
        with contextlib.suppress(DataError):
            read_patterns(trial := CaseList(folder=tree.top), texts[:count], texts[count:])
            site = re.sub(r"^\w+=", "", texts[0]).partition("/")[0]
            wide = [re.sub(rf"(^|=){re.escape(site)}/", r"\1*/", text, count=1) for text in texts]
            if all(map(str.__ne__, wide, texts)) and not re.search(r"(?i)\{|train|test|val", site):
                read_patterns(wider := CaseList(folder=tree.top), wide[:count], wide[count:])
                if len(wider.cases) > len(trial.cases) and not wider.bad_rows:  # other sites too
                    texts, trial = wide, wider
            if trial.cases and len(lines) < _MOST_OFFERS:
                lines[_call(texts[:count], texts[count:])] = len(trial.bad_rows)
    return lines


def _roles(templates: list[str]) -> tuple[list[str], list[str]]:
    """The patterns of the channels, and those that may be their label, the likeliest first."""
    keys = {text: names.words_of(_FIELD.sub("", text).replace("/", " ")) for text in templates}
    masks = [t for t in templates if names.says_label(keys[t]) and names.says_only_mask(keys[t])]
    labels = [text for text in templates if names.may_be_label(keys[text]) or ".json" in text]
    labels = [text for text in labels if text not in masks]
    others = [text for text in templates if text not in labels + masks]
    others.sort(key=lambda text: not any(t.startswith(text.partition(".")[0]) for t in labels))
    others.sort(key=lambda text: (not names.says_image(keys[text]), "{part}" not in text))
    named = {names.modality_in(keys[text]): text for text in others[::-1]}
    named.pop("", None)
    numbered = [text for text in others if re.search(r"\}_00\d\d\.", text)]
    images = [f"{name}={named[name]}" for name in sorted(named)]
    images = images if len(images) > 1 else numbered or [*named.values()] or others[:1]

    def is_scan(text: str) -> bool:  # {id}R.jpg is one beside {id}R_1st.png
        is_extended = sum(other.startswith(text.rpartition(".")[0] or "?") for other in keys) > 1
        is_named = names.modality_in(keys[text]) or names.says_image(keys[text])
        return bool(is_named) or is_extended or text in images

    def nearness(label: str, scan: str) -> int:
        return len(os.path.commonprefix([Path(label).name, Path(scan).name]))  # noqa: RUF071

    # A "mask" may be a field of view, so it comes last. No label is offered for another's scan.
    labels = (labels or [text for text in others if not is_scan(text)]) + masks
    alike = [text for text in others if is_scan(text) and "{id}" in Path(text).name]
    if len(images) == 1 and images[0] in alike:
        labels = [t for t in labels if nearness(t, images[0]) >= max(nearness(t, s) for s in alike)]
    return images, labels


def _templates(tree: names.Tree, by_last: bool) -> list[str]:
    """The files' paths, with fields in place of what differs among those of one form."""
    paths = [file.path.relative_to(tree.top).as_posix() for file in tree.files]
    paths = [path for path in paths if re.search(r"(?i)(^|/)train(ing)?/", path)] or paths
    groups = defaultdict(list)
    for path in paths:  # texts at the even places, and numbers but that of t1 or t2 at the odd ones
        parts = re.split(r"((?<!\d)(?!(?<=[\W_][tT])[12](?!\d))(?!(?<=^[tT])[12](?!\d))\d+)", path)
        groups[tuple(parts[::2])].append(parts)
    found = [text for group in groups.values() for text in _by_numbers(group, by_last)]
    if not found:  # ids without numbers name the top folders, or else the files
        tops = [path.partition("/")[0] for path in paths]
        stems = [names.shared_name(names.name_of(Path(path))) for path in paths]
        has_roles = any(names.may_be_label(top) or names.says_image(top) for top in tops)
        for ids in [stems] if has_roles else [tops, stems]:
            made = Counter(map(str.replace, paths, ids, ["{id}"] * len(ids)))
            found = found or [text for text, count in made.items() if count > 1]
    starts = {start for text in found for start in re.findall(r"([^/]*?)\{id\}", text)}
    start = starts.pop() if len(starts) == 1 else ""  # case_{id} in every path becomes {id}
    found = [text.replace(f"{start}{{id}}", "{id}") for text in found]
    return list(dict.fromkeys(map(_whole_label, found)))


def _whole_label(text: str) -> str:
    """A case's folder of masks, or of numbered pictures, in place of one file in it."""
    folder, _, name = text.rpartition("/")
    is_slice = names.is_picture(Path(name)) and re.search(r"(\d\d|\{part\})\.\w+$", name)
    is_part = is_slice or (names.says_label(folder.rpartition("/")[2]) and ".dcm" not in name)
    return folder if is_part and "{id}" in folder and "{id}" not in name else text


def _by_numbers(group: list[list[str]], by_last: bool) -> list[str]:
    """The first number that varies is the id. Another tells a few files apart, or else parts.

    With `by_last`, the last is the id and the others mean nothing, as in `part2/volume-11.nii`.
    """
    columns = list(zip(*group, strict=True))
    if not (varying := [column for column in columns if len(set(column)) > 1]):
        return []
    ids, others = varying[0], [column for column in varying if column != varying[0]]
    kinds = set(zip(*others, strict=True))
    are_few = len(kinds) <= 4 and len(kinds) * len(set(ids)) == len(group)
    fields = {} if are_few else dict.fromkeys(others, "*") | dict.fromkeys(others[:1], "{part}")
    fields = dict.fromkeys(varying, "*") if by_last else fields
    fields[varying[-1] if by_last else ids] = "{id}"
    marks = [fields.get(column) for column in columns]
    return sorted({"".join(m or t for m, t in zip(marks, row, strict=True)) for row in group})
