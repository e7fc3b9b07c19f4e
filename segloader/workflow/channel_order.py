"""Putting one scan's files in the order of a model's channels."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from segloader._core.checks import some
from segloader.cases.case import Case, CaseList, details_of, image_columns, with_details
from segloader.cases.folders.contents import is_numbered
from segloader.decoding.labels.names import plain
from segloader.errors import DataError
from segloader.spec.stores import in_order
from segloader.workflow.model_folder import Description


def arranged(
    case: Case, model: Description, holds: Callable[[Path], int]
) -> tuple[Case, list[str]]:
    """The case as a loader can take it by position, and what is doubtful about that.

    `holds` gives the number of channels in a file.

    Raises:
        DataError: It lacks a channel.
    """
    details, doubts = details_of(case), []
    own = details.channels if len(details.channels) == len(image_columns(case)) else ()
    wanted = model.channel_names
    # A model whose own channels are numbers, as from `--image 0001`, takes them like any names.
    is_by_number = bool(own) and all(map(is_numbered, own))
    if is_by_number := is_by_number and not (wanted and all(map(is_numbered, wanted))):
        wanted = tuple(f"{number:04}" for number in range(model.channels))
    if own and wanted:
        lacking = [name for name in wanted if plain(name) not in map(plain, own)]
        others = [name for name in own if plain(name) not in map(plain, wanted)]
        if is_by_number and others:
            raise DataError(
                f"{case.images[0]} comes with the channel {some(others)}, but the model takes "
                f"{takes(model)}, numbered from _0000. Rename or remove such files."
            )
        if len(others) != len(lacking) and 0 < len(lacking) < len(wanted):
            case = _with_absent(case, lacking, model, holds)
        (case,) = _sound(in_order(CaseList(cases=[case]), wanted))
        taken = details_of(case).channels
        if left := [name for name in own if name not in taken]:
            doubts.append(f"The model takes only {some(wanted, 8)}, so it leaves out {some(left)}.")
        pairs = zip(taken, wanted, strict=True) if len(taken) == len(wanted) else ()
        if swaps := [f"{a} as {b}" for a, b in pairs if plain(a) != plain(b) and not a.isdigit()]:
            doubts.append(
                f"The scans have other channels than the model, which takes by position "
                f"{some(swaps, 8)}. If that is wrong, end each file's or column's name with the "
                f"model's name for it, such as _{wanted[0]}."
            )
    details = details_of(case)
    if details.absent and not model.settings.missing_channels:
        titles = [_title(place, model, is_by_number) for place in details.absent]
        raise DataError(
            f"{case.images[0]} comes without the channel{'s' * (len(titles) > 1)} {some(titles)}. "
            'Give a file for each. Only a model trained for it can take missing_channels="zero".'
        )
    return with_details(case, replace(details, channels=())), doubts


def miscount(case: Case, count: int, model: Description) -> DataError:
    """The error for a case that has `count` channels in all."""
    advice = "Choose among them with images= or --image."
    if count < model.channels:
        ending = model.channel_names[0] if model.channel_names else "0000"
        advice = f"Give a file for each, with a name that ends like _{ending}."
    elif len(case.images) == 1:
        advice = "Save the channels that it takes as files of their own."
    return DataError(
        f"{' + '.join(map(str, case.images))} has {count} channel{'s' * (count > 1)}, but the "
        f"model takes {takes(model)}. {advice}"
    )


def takes(model: Description) -> str:
    names = f" ({', '.join(model.channel_names)})" if model.channel_names else ""
    return f"{model.channels} channel{'s' * (model.channels > 1)}{names}"


def _with_absent(
    case: Case, lacking: list[str], model: Description, holds: Callable[[Path], int]
) -> Case:
    """With an empty column for each name, unless fewer files can give all of the channels."""
    details = details_of(case)
    count = len(details.channels)
    if count < model.channels:
        is_made = model.preprocess and count == 1 and not model.settings.missing_channels
        if is_made or any(holds(path) > 1 for path in case.images):
            return case
    absent = (*details.absent, *range(count, count + len(lacking)))
    return with_details(
        case, replace(details, channels=(*details.channels, *lacking), absent=absent)
    )


def _sound(listed: CaseList) -> list[Case]:
    if listed.bad_rows:
        raise DataError(f"{listed.bad_rows[0][0]} has none of the model's channels. Add them.")
    return listed.cases


def _title(place: int, model: Description, is_by_number: bool) -> str:
    names = model.channel_names or ()
    if place >= len(names):
        return f"{place:04}"
    return f"{place:04} ({names[place]})" if is_by_number else names[place]
