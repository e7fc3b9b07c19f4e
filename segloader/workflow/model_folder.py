"""A model's folder: writing it whole, and checking it before Keras is imported."""

import contextlib
import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from segloader import __version__
from segloader._core.checks import entries, whole
from segloader._core.files import (
    StrPath,
    clear_abandoned,
    downloading,
    exists,
    folder_in,
    real,
    rename,
    user_path,
    writable,
)
from segloader._core.urls import is_url
from segloader.errors import DataError
from segloader.inference.predict.models import Decoder, mirror_axes
from segloader.inference.predict.onnx_network import OnnxNetwork
from segloader.inference.predict.pipeline import Settings
from segloader.spec.patch_spec import PatchSpec
from segloader.workflow import network_files
from segloader.workflow.choices import readme
from segloader.workflow.seen_ranges import SeenRanges

FORMAT, VERSION = "segloader.Segmenter", 2  # 2 adds ONNX, and a folder of Keras networks stays 1
MANIFEST, SPEC, README = "model.json", "spec.json", "README.md"
_OURS = re.compile(r"model\.json|spec\.json|network_\d+\.(json|weights\.h5|onnx)")
_LITTER = re.compile(r"\.DS_Store|Thumbs\.db|\.writing-\w+")
_AGAIN = "Copy the model's folder again."


@dataclass(frozen=True)
class Description:
    """All of a model but its networks.

    `channel_names` are the spec's, or else the training list's. `preprocess` and `reader` are the
    names of the functions that it needs.
    """

    spec: PatchSpec
    settings: Settings
    channels: int
    channel_names: tuple[str, ...] | None
    preprocess: tuple[str, ...]
    reader: str | None
    seen: SeenRanges | None


def is_model_folder(folder: Path) -> bool:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(manifest, dict) and manifest.get("format") == FORMAT


def _is_ours(path: Path) -> bool:
    """A README that someone wrote or edited is theirs."""
    if path.name == README:
        with contextlib.suppress(OSError, ValueError, KeyError):
            written = json.loads((path.parent / MANIFEST).read_bytes())["files"]
            return bool(written[README] == digest(path))
    return bool(_OURS.fullmatch(path.name)) and path.is_file()


def check_replaceable(folder: StrPath) -> None:
    """Raise a DataError unless the folder can be made, is empty, or holds just an earlier model."""
    folder = user_path(folder)
    target, advice = real(folder), "Choose another folder for the model."
    nearest = target if is_url(target) else next(filter(exists, (target, *target.parents)))
    if nearest.exists() and not nearest.is_dir():
        raise DataError(f"{folder if nearest == target else nearest} is a file. {advice}")
    if is_url(target):
        writable(target / MANIFEST)
    elif not os.access(nearest, os.W_OK | os.X_OK | (os.R_OK if nearest == target else 0)):
        raise DataError(f"{folder} cannot be written, as {nearest} is closed to you. {advice}")
    held = sorted(path for path in target.glob("*") if not _LITTER.fullmatch(path.name))
    if is_model_folder(target):
        held = [path for path in held if not _is_ours(path)]
    if held:
        more = f" and {len(held) - 1:,} more" * (len(held) > 1)
        raise DataError(
            f"{folder} holds {held[0].name}{more}, which is no part of an earlier model and would "
            "be lost. Move that elsewhere, or choose another folder for the model."
        )


def write(
    folder: StrPath,
    description: Description,
    models: Sequence[Any],
    drafted: Callable[[Path], object] | None = None,
) -> None:
    """Write the folder whole. `drafted` is shown the finished draft before that takes its place."""
    check_replaceable(folder)
    target = real(user_path(folder))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        stays = is_url(target) or (target.exists() and _is_fixed(target))
        clear_abandoned(home := target if stays else target.parent)
        with folder_in(home) as scratch:
            (draft := scratch / "model").mkdir()
            _fill(draft, description, models)
            if drafted is not None:
                drafted(draft)
            check_replaceable(folder)
            (_move_files if stays else _swap if target.exists() else os.rename)(draft, target)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise DataError(
            f"{folder} cannot be written ({cause}). Free some space, or choose another folder."
        ) from error


def export(folder: StrPath, description: Description, models: Sequence[Any]) -> None:
    """Write the folder with its networks as ONNX."""
    check_replaceable(folder)
    if exists(_network_files(user_path(folder), 0)[1]):
        raise DataError(
            f"{folder} holds a Keras model, which would be lost. Choose another folder."
        )
    spec = description.spec
    shape = (*spec.shape, description.channels * (2 * spec.context + 1))
    with network_files.tracing_in_silence():
        networks = [
            m if isinstance(m, OnnxNetwork) else OnnxNetwork.converted(m, shape) for m in models
        ]
    write(folder, description, networks)


def read(folder: StrPath) -> tuple[Description, list[Callable[[Mapping[str, Any]], Any]]]:
    """The description, and for each network a function of the custom objects that loads it.

    Raises:
        DataError: It names the file, unless the folder is whole and of a known version.
    """
    folder = user_path(folder)
    if not exists(path := folder / MANIFEST):
        fault = f"{path} is missing, so {folder} is no model"
        raise DataError(
            f"{fault if exists(folder) else f'{folder} does not exist'}. Pass the whole "
            "folder that `segloader train` or Segmenter.save wrote."
        )
    with reading(path, _AGAIN):
        manifest = _manifest(path)
        loaders: list[Callable[[Mapping[str, Any]], Any]] = []
        _check_file(folder / SPEC, manifest["files"])
        for number in range(whole("networks", manifest["networks"])):
            if manifest.get("runtime") == "onnx":
                _check_file(file := folder / f"network_{number}.onnx", manifest["files"])
                loaders.append(partial(_onnx_network, file))
                continue
            for file in (files := _network_files(folder, number)):
                _check_file(file, manifest["files"])
            if part := network_files.refused_part(config := json.loads(files[0].read_bytes())):
                raise DataError(
                    f"{files[0]} has {part}. Segmenter.save writes no such file, and it is not "
                    "loaded. Ask for the model to be saved again."
                )
            loaders.append(partial(network_files.load, config, *files))
        return _description(manifest, PatchSpec.load(folder / SPEC)), loaders


@contextlib.contextmanager
def reading(path: Path, advice: str) -> Iterator[None]:
    """Report any failure as the file's: json, zipfile and NumPy raise errors of many kinds."""
    try:
        yield
    except DataError:
        raise
    except FileNotFoundError:
        raise DataError(f"{path} is missing. {advice}") from None
    except PermissionError:
        raise DataError(f"{path} is closed to you. Check its rights.") from None
    except Exception as error:
        raise DataError(f"{path} is damaged, or was changed ({error}). {advice}") from error


def _network_files(folder: Path, number: int) -> tuple[Path, Path]:
    return folder / f"network_{number}.json", folder / f"network_{number}.weights.h5"


def _onnx_network(path: Path, _: object) -> OnnxNetwork:
    return OnnxNetwork(path.read_bytes(), path)


def _fill(draft: Path, description: Description, models: Sequence[Any]) -> None:
    spec, is_onnx = description.spec, all(isinstance(model, OnnxNetwork) for model in models)
    spec.save(draft / SPEC)
    for number, model in enumerate(models):
        if is_onnx:
            shape = (1, *spec.shape, description.channels * (2 * spec.context + 1))
            Decoder(spec, False).scores(model(np.zeros(shape)), shape[:-1])  # or it does not fit
            (draft / f"network_{number}.onnx").write_bytes(model.content)
        else:
            network_files.save(model, spec, description.channels, *_network_files(draft, number))
    if is_onnx:
        (draft / README).write_bytes(readme(description).encode())
    volumes = {str(number): ml for number, ml in description.settings.min_volume.items()}
    manifest = {
        "format": FORMAT,
        **({"version": VERSION, "runtime": "onnx"} if is_onnx else {"version": 1}),
        "written_by": {"segloader": __version__} | ({} if is_onnx else {"keras": version("keras")}),
        "networks": len(models),
        "channels": description.channels,
        "channel_names": description.channel_names,
        "needs": {"preprocess": description.preprocess, "reader": description.reader},
        "settings": asdict(description.settings) | {"min_volume": volumes},
        "seen": description.seen and asdict(description.seen),
        "files": {path.name: digest(path) for path in sorted(draft.iterdir())},
    }
    text = json.dumps({"checksum": checksum(manifest), **manifest}, indent=2)
    (draft / MANIFEST).write_bytes(f"{text}\n".encode())


def _is_fixed(folder: Path) -> bool:
    """A container's volume cannot be renamed, and a shell would be left in a removed folder."""
    is_held = os.path.ismount(folder) or not os.access(folder.parent, os.W_OK)
    return is_held or folder.samefile(os.curdir)


def _swap(draft: Path, target: Path) -> None:
    """The earlier model is removed only once the new one has its place."""
    earlier = target.with_name(f".{target.name[:100]}.earlier-{secrets.token_hex(4)}")
    shutil.copymode(target, draft)
    target.rename(earlier)
    try:
        draft.rename(target)
    except BaseException:
        earlier.rename(target)
        raise
    shutil.rmtree(earlier, ignore_errors=True)


def _move_files(draft: Path, target: Path) -> None:
    """The manifest goes first, so that it refuses any mixture of two models."""
    names = sorted(os.listdir(draft), key=lambda name: name != MANIFEST)
    stale = [path for path in target.glob("*") if path.name not in names and _is_ours(path)]
    for name in names:
        rename(draft / name, target / name)
    for path in stale:
        with contextlib.suppress(OSError):
            path.unlink()


def _manifest(path: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads(path.read_bytes())
    if manifest.get("format") != FORMAT:
        raise ValueError("it is not segloader's")
    if (stated := manifest["version"]) > VERSION:
        raise DataError(f"{path} has format version {stated}, which is newer. Upgrade segloader.")
    if manifest.pop("checksum", None) not in (None, checksum(manifest)):
        raise DataError(
            f"{path} has changed since it was saved. Copy it again or, if you edited its settings "
            'yourself, delete its "checksum" line.'
        )
    return manifest


def _check_file(path: Path, digests: Mapping[str, Any]) -> None:
    stated = digests[path.name]
    with reading(path, _AGAIN):
        if (found := digest(path)) != stated:
            raise ValueError(f"{found['bytes']:,} of {stated['bytes']:,} bytes, another checksum")


def _description(manifest: Mapping[str, Any], spec: PatchSpec) -> Description:
    channels, names = whole("channels", manifest["channels"]), manifest["channel_names"]
    names = None if names is None else tuple(map(str, entries("channel_names", names)))
    seen = None if manifest["seen"] is None else SeenRanges.from_json(manifest["seen"])
    if any(each and len(each) != channels for each in (names, seen and seen.intensities)):
        raise ValueError(f"it has {channels} channels, but lists another number")
    saved, needs = dict(manifest["settings"]), manifest["needs"]
    if isinstance(volumes := saved["min_volume"], dict):
        saved["min_volume"] = {int(k) if k.isdecimal() else k: ml for k, ml in volumes.items()}
    if isinstance(saved["mirror"], str):  # older folders may mirror across named sides
        across = set("zyx"[-spec.ndim :]) - set(mirror_axes(spec, True))
        saved["mirror"] = "".join(axis for axis in saved["mirror"] if axis not in across)
    settings = Settings(**saved).checked(spec)
    preprocess = tuple(map(str, entries("preprocess", needs["preprocess"])))
    return Description(spec, settings, channels, names, preprocess, needs["reader"], seen)


@downloading()
def digest(path: Path) -> dict[str, Any]:
    """Text counts with Unix line ends, as git on Windows changes them."""
    if path.suffix in (".json", ".md"):
        text = path.read_bytes().replace(b"\r\n", b"\n")
        return {"bytes": len(text), "sha256": hashlib.sha256(text).hexdigest()}
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {"bytes": path.stat().st_size, "sha256": digest}


def checksum(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
