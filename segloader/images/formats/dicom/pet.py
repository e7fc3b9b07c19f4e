"""The factor from a PET's values to SUV by body weight, as QIBA's vendor-neutral method has it."""

import math
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

from pydicom import Dataset
from pydicom.valuerep import DT

from segloader.images.formats.dicom.files import header_of, items, numbers, text
from segloader.images.scan import DamageError, Series, parsing

_PHILIPS = 0x7053, "Philips PET Private Group"
_GE = 0x0009, "GEMS_PETD_01"
_DAY = timedelta(days=1)
_MOST_HALF_LIVES = 10  # after which a thousandth is left, so the times must be wrong


def with_suv(series: Series, earliest: Path) -> Series:
    """The series with its units, and its SUV factor or the reason why it has none.

    `earliest` is the file that was acquired first.
    """
    header = header_of(earliest)
    series = replace(series, units=text(header, "Units"))
    try:
        return replace(series, suv_factor=_factor(header, series.units))
    except DamageError as problem:
        return replace(series, suv_problem=str(problem))


def _factor(header: Dataset, units: str) -> float:
    corrections = text(header, "CorrectedImage")
    if corrections and not ("ATTN" in corrections and "DECY" in corrections):
        raise DamageError("it is not corrected for both attenuation and decay")
    if units == "GML":
        if (kind := text(header, "SUVType")) not in ("", "BW"):
            raise DamageError(f"it holds SUV of the type {kind}, and not by body weight")
        return 1.0
    to_becquerels = 1.0
    if units == "CNTS":
        with parsing():
            to_suv, to_becquerels = (float(_private(header, *_PHILIPS, n) or 0) for n in (0, 9))
        if 0 < to_suv < math.inf:
            return to_suv
    if units not in ("BQML", "CNTS") or not 0 < to_becquerels < math.inf:
        raise DamageError(f"its units are {units or 'not stated'}, and not Bq/ml")
    [tracer, *_] = items(header, "RadiopharmaceuticalInformationSequence") or [Dataset()]
    grams = 1000 * _within(header, "PatientWeight", 0, 1000, "kg")
    dose = _within(tracer, "RadionuclideTotalDose", 1e4, 1e12, "Bq")
    if (corrected_to := text(header, "DecayCorrection")) == "START":
        half_life = _within(tracer, "RadionuclideHalfLife", 1, 1e12, "seconds")
        dose *= 2 ** (-_uptake(header, tracer, half_life) / half_life)
    elif corrected_to != "ADMIN":  # in which case it is corrected to the injection itself
        raise DamageError(f"its DecayCorrection is {corrected_to or 'missing'}")
    return to_becquerels * grams / dose


def _within(header: Dataset, name: str, low: float, high: float, unit: str) -> float:
    if (found := numbers(header, name, 1)) is None:
        raise DamageError(f"it lacks {name}")
    if not low < found[0] < high:
        raise DamageError(f"its {name} is {found[0]:g}, which cannot be {unit}")
    return float(found[0])


def _private(header: Dataset, group: int, creator: str, offset: int) -> str:
    with parsing():
        if creator in header.private_creators(group):
            block = header.private_block(group, creator)
            found = block[offset].value if offset in block else None
            return (found.decode() if isinstance(found, bytes) else str(found or "")).strip(" \0")
    return ""


def _moment(stamp: str, zone: str = "") -> datetime | None:
    """A DICOM date and time, in the `zone` (such as "+0100") of the file's other times."""
    with suppress(ValueError):
        if stamp[8:9].isdigit() and (found := DT(stamp.replace(":", ""))):
            if zone and found.tzinfo:
                found = found.astimezone(datetime.strptime(zone, "%z").tzinfo)
            return datetime.combine(found.date(), found.time())
    return None


def _scan_start(header: Dataset, half_life: float) -> datetime:
    """What the values are corrected to. Processing may have put the series' time later."""
    dates = [text(header, f"{what}Date") for what in ("Series", "Acquisition", "Study")]
    date = next(filter(None, dates), "20000101")
    series = _moment(date + text(header, "SeriesTime"))
    acquired = _moment((dates[1] or date) + text(header, "AcquisitionTime"))
    if series and (acquired is None or series < acquired + timedelta(seconds=1)):  # as rounded
        return series
    if by_ge := _moment(_private(header, *_GE, 0x0D)):
        return by_ge
    if acquired is None:
        raise DamageError("it lacks SeriesTime and AcquisitionTime")
    offset = numbers(header, "FrameReferenceTime", 1)
    duration = numbers(header, "ActualFrameDuration", 1)
    if offset is None or duration is None or not 0 < min(offset[0], duration[0]) < 1e8:
        return acquired
    # The frame's reference time is when the activity had its mean, counted from the start.
    rate = math.log(2) / half_life
    decays = rate * duration[0] / 1000
    mean = math.log(decays / -math.expm1(-decays)) / rate
    return acquired + timedelta(seconds=mean - min(offset[0], 1e8) / 1000)


def _uptake(header: Dataset, tracer: Dataset, half_life: float) -> float:
    """The seconds from the injection to the scan's start."""
    start, longest = _scan_start(header, half_life), _MOST_HALF_LIVES * half_life
    zone = text(header, "TimezoneOffsetFromUTC")
    dated = _moment(text(tracer, "RadiopharmaceuticalStartDateTime"), zone)
    if dated and 0 <= (seconds := (start - dated).total_seconds()) < longest:
        return seconds
    # Anonymisers change some dates and not others, and older files give only the time of day.
    timed = dated or _moment("20000101" + text(tracer, "RadiopharmaceuticalStartTime"))
    if timed is None:
        raise DamageError("it lacks RadiopharmaceuticalStartTime")
    if half_life > _DAY.total_seconds() / 4:
        raise DamageError("its tracer lasts for days, and it gives no usable date of injection")
    if (seconds := ((start - timed) % _DAY).total_seconds()) >= longest:
        raise DamageError("its time of injection is after the scan, or far too long before it")
    return seconds
