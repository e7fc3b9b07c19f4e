"""Putting a list's image columns in the order of a spec's channel names."""

from collections.abc import Sequence
from dataclasses import replace

from segloader.cases.case import details_of, image_columns, with_details
from segloader.cases.case_list import CaseList
from segloader.decoding.naming import plain


def in_order(listed: CaseList, wanted: Sequence[str]) -> CaseList:
    """Columns that have one of the names take its place, and the others fill the rest in turn."""
    orders: dict[tuple[str, ...], list[int]] = {}
    cases, doubts, bad_rows = [], list(listed.doubts), list(listed.bad_rows)
    for case in listed.cases:
        details = details_of(case)
        names = details.channels
        if len(names) == len(images := image_columns(case)):
            if names not in orders:
                orders[names] = order = _order(names, wanted)
                pairs = zip((names[n] for n in order), wanted, strict=False)
                other = [
                    f"{a} as {b}"
                    for a, b in pairs
                    if plain(a) != plain(b) and not plain(a).isdigit()
                ]
                if left := [name for n, name in enumerate(names) if n not in order]:
                    doubts.append(
                        f"{listed.name or 'The list'} has the channels {', '.join(left)}, which "
                        "the spec lacks, so they are left out."
                    )
                if other and len(order) == len(wanted):
                    doubts.append(
                        f"{listed.name or 'The list'} has other channels than the spec, so they "
                        f"are taken by position: {', '.join(other)}. If that is right, give the "
                        f"columns the spec's names, such as image_{wanted[0]}."
                    )
            if (order := orders[names]) != list(range(len(names))):
                if not (present := tuple(path for n in order if (path := images[n]))):
                    bad_rows.append((case.id, "has none of the spec's channels. Remove its row."))
                    continue
                absent = tuple(place for place, n in enumerate(order) if images[n] is None)
                details = replace(details, channels=tuple(names[n] for n in order), absent=absent)
                case = with_details(replace(case, images=present), details)
        cases.append(case)
    return replace(listed, cases=cases, doubts=doubts, bad_rows=bad_rows)


def _order(names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    places = {plain(name): n for n, name in enumerate(names)}
    found = [places.get(plain(name)) for name in wanted]
    if None in found and len(names) != len(wanted):  # a file may hold several channels
        return list(range(len(names)))
    rest = (n for n in range(len(names)) if n not in found)
    return [next(rest) if place is None else place for place in found]
