"""Putting one scan's files in the order of a model's channels."""

from collections.abc import Callable
from dataclasses import replace

from segloader._core.checks import counted, some
from segloader.cases.case import (
    Case,
    details_of,
    image_columns,
    is_numbered,
    squashed,
    with_details,
)
from segloader.cases.folders.contents import is_modality, words_of
from segloader.errors import DataError
from segloader.inference.scores.reading import is_study
from segloader.workflow.model_folder import Description


def arranged(
    case: Case, model: Description, holds: Callable[[Case], int], is_typed: bool
) -> tuple[Case, list[str]]:
    """The case with its files in the model's order, and the names of those that it leaves out.

    Args:
        holds: Gives the number of channels in a case's files.
        is_typed: Whether the user gave the case's files one by one, and so in some order.

    Raises:
        DataError: It lacks a channel.
    """
    files, details = image_columns(case), details_of(case)
    if len(files) == 1 < model.channels and is_study(case, model.channel_names):
        files *= model.channels  # each channel's name chooses its series
        details = replace(details, channels=())
    own = details.channels if len(details.channels) == len(files) else ()
    titles = wanted = model.channel_names or ()
    # A model whose own channels are numbers, as from `--image 0001`, takes them like any names.
    by_number = bool(own) and all(map(is_numbered, own))
    if by_number := by_number and not (wanted and all(map(is_numbered, wanted))):
        wanted = tuple(f"{number:04}" for number in range(model.channels))
        titles = tuple(f"{a} ({b})" for a, b in zip(wanted, titles, strict=False)) or wanted
    left = [name for name in own if wanted and squashed(name) not in map(squashed, wanted)]
    if by_number and left:
        raise DataError(
            f"{case.images[0]} comes with the channel {some(left)}, but the model takes "
            f"{takes(model)}, numbered from _0000. Rename or remove such files."
        )
    is_made = model.preprocess and len(files) == 1 and not model.settings.missing_channels
    by_position = not own or not wanted or _say_nothing(own, wanted, is_typed)
    if not by_position and len(files) < model.channels:  # fewer files may give all of them
        by_position = bool(is_made) or holds(case) > len(files)
    if by_position:
        left = []
    else:
        by_name = dict(zip(map(squashed, own), files, strict=True))
        files = [by_name.get(squashed(name)) for name in wanted]
    absent = tuple(place for place, path in enumerate(files) if path is None)
    if absent and (not model.settings.missing_channels or not any(files)):
        lacking = [titles[place] if place < len(titles) else str(place) for place in absent]
        advice = 'Give a file for each. Only a model trained so can take missing_channels="zero"'
        if left:
            advice = f"It has {some(left)}. If that is the same, give it the model's name"
        raise DataError(
            f"{case.images[0]} comes without the channel{'s' * (len(absent) > 1)} "
            f"{some(lacking)}. {advice}."
        )
    names = model.channel_names or own
    details = replace(details, channels=names if len(names) == len(files) else (), absent=absent)
    return with_details(replace(case, images=tuple(filter(None, files))), details), left


def _say_nothing(own: tuple[str, ...], wanted: tuple[str, ...], is_typed: bool) -> bool:
    """Whether files go by position: their order was meant, and no name speaks against it."""
    if set(map(squashed, own)) & set(map(squashed, wanted)):
        return False
    if all(map(str.isdigit, own)):
        return True
    if len(own) == len(wanted) == 1 and not is_modality(words_of(wanted[0]).removeprefix("mri")):
        return True  # a name such as "scan" or "MRI" fits any file
    words = (word for name in own for word in words_of(name).split("_"))
    return (is_typed or len(own) == 1) and not any(map(is_modality, words))


def miscount(scan: str, count: int, model: Description, files: int) -> DataError:
    """The error for a scan that has `count` channels in all."""
    advice = "Choose among them with images=."
    if count < model.channels:
        ending = model.channel_names[0] if model.channel_names else "0000"
        advice = f"Give a file for each, with a name that ends like _{ending}."
    elif files == 1:
        advice = "Save the channels that it takes as files of their own."
    held = counted(count, "channel")
    return DataError(f"{scan} has {held}, but the model takes {takes(model)}. {advice}")


def takes(model: Description) -> str:
    """Such as "2 channels (t1, t2)"."""
    names = f" ({', '.join(model.channel_names)})" if model.channel_names else ""
    return counted(model.channels, "channel") + names
