"""A saved spec: JSON with a format version and a checksum of its contents."""

import json
import os
import zlib
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, TypeVar

from segloader._core.files import drafted, user_path
from segloader.errors import DataError
from segloader.spec import normalisers

T = TypeVar("T")

FORMAT, VERSION = "segloader.PatchSpec", 3


def write(path: str | os.PathLike[str], arguments: dict[str, Any]) -> None:
    spec = {**arguments, "normalize": _encode(arguments["normalize"])}
    spec["calibration"] = spec.pop("_calibration")
    if spec["label_map"] is not None:  # as pairs, since JSON's keys are all text
        spec["label_map"] = list(spec["label_map"].items())
    document = {"format": FORMAT, "version": VERSION, "checksum": _checksum(spec), "spec": spec}
    with drafted(user_path(path)) as draft:
        draft.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def read(path: str | os.PathLike[str], build: Callable[..., T]) -> T:
    try:
        document = json.loads(user_path(path).read_bytes())
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except DataError:  # of a server
        raise
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is damaged, or is not JSON: {error}. Copy it again.") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise DataError(f"{path} is not a saved PatchSpec. Give a file that PatchSpec.save wrote.")
    if document.get("version") not in range(1, VERSION + 1):
        raise DataError(
            f"{path} has format version {document.get('version')!r}, and this segloader reads "
            f"versions 1 to {VERSION}. Upgrade segloader."
        )
    spec, checksum = document.get("spec"), _checksum(document.get("spec"))
    has_more = set(document) - {"format", "version", "checksum", "spec"}
    if has_more or not isinstance(spec, dict) or document.get("checksum", checksum) != checksum:
        raise DataError(
            f"{path} has changed since it was saved. Copy it again or, if you edited it yourself, "
            'delete its "checksum" line.'
        )
    try:
        if "normalize" in spec:
            spec["normalize"] = _decode(spec["normalize"])
        if isinstance(stored := spec.get("label_map"), dict):
            spec["label_map"] = {int(value): number for value, number in stored.items()}
        elif isinstance(stored, list):
            spec["label_map"] = {tuple(k) if isinstance(k, list) else k: n for k, n in stored}
        calibration = bool(spec.pop("calibration", document["version"] > 1))
        return build(**spec, _calibration=calibration)
    except (TypeError, ValueError, OverflowError) as error:
        raise DataError(f"{path} does not describe a valid spec: {error}") from error


def _checksum(spec: Any) -> str:
    return f"{zlib.crc32(json.dumps(spec, sort_keys=True).encode()):08x}"


def _encode(normaliser: Any) -> Any:
    if isinstance(normaliser, tuple):
        return [_encode(one) for one in normaliser]
    return normaliser and {"kind": type(normaliser).__name__, **asdict(normaliser)}


def _decode(stored: Any) -> Any:
    if isinstance(stored, list):
        return [_decode(one) for one in stored]
    if not isinstance(stored, dict):
        return stored
    kind = stored.pop("kind", None)
    if kind not in normalisers.__all__:
        raise ValueError(f"there is no normaliser called {kind!r}")
    return getattr(normalisers, kind)(**stored)
