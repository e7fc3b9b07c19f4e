"""BIDS data sets, whose scans lie in `sub-*` and whose labels lie in `derivatives`."""

import re
from collections.abc import Sequence
from pathlib import Path

from segloader._core.checks import some
from segloader.cases.case import squashed
from segloader.cases.folders.contents import Candidate, Tree, may_be_label
from segloader.errors import DataError

_NO_CHANNELS = {"func", "fmap", "defacemask"}  # data types and suffixes
_OF_LABELS = {"label", "desc", "seg", "atlas", "space"}  # entities that the labelled scan lacks


def tree_of(top: Path, chosen: Sequence[str] = (), *, any_format: bool = False) -> Tree:
    """A folder's candidates. In BIDS a label pairs with the scans that have its entities.

    A label that names a suffix, as `sub-01_T2w_seg` does, goes with that scan alone, unless the
    suffixes to take are `chosen`.
    """
    subjects = sorted(top.glob("sub-*/")) or sorted(top.glob("rawdata/sub-*/"))
    marks = (top / "dataset_description.json", top / "derivatives")
    if not subjects or not any(mark.exists() for mark in marks):
        return Tree(top, any_format).search()
    raw, derived = _files(subjects), _files(list(top.glob("derivatives/")))
    scans = [
        f for f in raw if not _is_label(f) and not {f.path.parent.name, _suffix(f)} & _NO_CHANNELS
    ]
    spaces = {"orig", "individual", *(_entities(file).get("space") for file in scans)}
    suffixes = {_suffix(file) for file in scans}
    wanted = {suffix for suffix in suffixes if squashed(suffix) in map(squashed, chosen)}
    tree, labels, labelled, structures = Tree(top), [], set[str](), set[str]()
    for file in filter(_is_label, raw + derived):
        entities = _entities(file)
        space = entities.get("space", "orig")
        source = [word for word in (*file.names[-1].split("_"), space) if word in suffixes][:1]
        if space not in spaces | suffixes or (wanted and set(source) - wanted):
            tree.left_out.append(file.path)
            continue
        own = [f"{key}-{text}" for key, text in entities.items() if key not in _OF_LABELS]
        labels.append((file.path, own, source))
        labelled |= set(source) or suffixes
        structures.add(entities.get("label", "no name"))
    if len(structures) > 1:
        raise DataError(f"{top} has labels of {some(sorted(structures))}. Choose among them.")
    for path, own, source in labels:
        words = own + source if len(labelled) > 1 and not wanted else own
        tree.files.append(Candidate(path, ("_".join(words),), "labels"))
    for file in scans:
        if _suffix(file) in (wanted or labelled or suffixes):
            name = re.sub(r"_space-[^_]+", "", file.names[-1])
            tree.files.append(Candidate(file.path, (name,), "images"))
        elif not wanted:
            tree.left_out.append(file.path)
    return tree


def _files(folders: list[Path]) -> list[Candidate]:
    files = (file for folder in folders for file in Tree(folder, takes_all=True).search().files)
    return [file for file in files if file.names and file.path.name.startswith("sub-")]


def _entities(file: Candidate) -> dict[str, str]:
    """Without the suffix, which some data sets write as `lesion-manual`."""
    return dict(re.findall(r"([a-z]+)-([^_]+)_", file.names[-1]))


def _suffix(file: Candidate) -> str:
    return file.names[-1].rpartition("_")[2]


def _is_label(file: Candidate) -> bool:
    """A `probseg` holds probabilities, and a `snp` is a snapshot."""
    is_named = may_be_label(file.names[-1].partition("_")[2]) or "lesion" in _suffix(file)
    return (is_named and _suffix(file) not in ("probseg", "snp")) or _suffix(file) == "dseg"
