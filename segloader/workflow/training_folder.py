"""The folder beside a model: its training's plan, its state for resuming, and its results."""

import contextlib
import hashlib
import json
import os
import shutil
import zipfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from segloader._core.files import drafted, lock
from segloader.errors import DataError
from segloader.spec.patch_spec import PatchSpec
from segloader.workflow import model_folder

FORMAT, VERSION = "segloader.training", 1
_PLAN, _LOCK, _SAVED = "training.json", ".lock", "model.sha256"
_RESULTS = ("report.html", "scores.csv", "summary.csv", "curves.csv", _SAVED)


@dataclass(frozen=True)
class Plan:
    """What a training was asked for and what it chose, which a resumed run must keep to.

    `options` go by their flags. `cases` has a digest by each id, and `pieces` of the split and of
    the user's own model and recipe.
    """

    options: dict[str, Any]
    cases: dict[str, str]
    pieces: dict[str, str]
    size: str
    batch_size: int
    reasons: list[str]


@dataclass
class State:
    """How far a fold has come.

    `current` holds the variables of the model and its optimizer until the fold is finished, and
    `best` the weights with the best Dice. Each of `rows` has the step, the seconds, the mean loss
    and the wait fraction since the row before, and the Dice or None.
    """

    step: int = 0
    seconds: float = 0.0
    validations: int = 0
    best_dice: float | None = None
    finished: bool = False
    rows: list[dict[str, Any]] = field(default_factory=list)
    current: list[np.ndarray] = field(default_factory=list)
    best: list[np.ndarray] = field(default_factory=list)


class TrainingFolder:
    """`model_training` for the model folder `model`."""

    def __init__(self, model: Path) -> None:
        self.model = model
        named = model if model.name not in ("", "..") else model.resolve()
        self.path = named.with_name(f"{named.name}_training")

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other trainings out. If this one leaves nothing in the folder, it is removed."""
        advice = "Choose another folder for the model."
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held = [name for name in os.listdir(self.path) if not name.startswith(".")]
            if held and _PLAN not in held:
                raise DataError(f"{self.path} holds {held[0]}, and no training. {advice}")
            file = open(self.path / _LOCK, "ab")  # noqa: SIM115
        except OSError as error:
            raise DataError(f"{self.path} cannot be written ({error.strerror}). {advice}") from None
        with file:
            try:
                lock(file)
            except BlockingIOError:
                raise DataError(f"another training is at work in {self.path}. {advice}") from None
            except OSError:  # a system without locks
                pass
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    if os.listdir(self.path) == [_LOCK]:
                        (self.path / _LOCK).unlink()
                        self.path.rmdir()

    def begun(self) -> tuple[Plan, PatchSpec] | None:
        """The plan and the spec of the training that is here, if that has taken any step."""
        if not any(self.path.glob("fold_*.npz")):
            return None
        path = self.path / _PLAN
        try:
            saved = json.loads(path.read_bytes())
            if saved.pop("format") != FORMAT:
                raise ValueError
            if (version := saved.pop("version")) > VERSION:
                raise DataError(f"{path} is of the newer format {version}. Upgrade segloader.")
            plan = Plan(**saved)
        except DataError:
            raise
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            raise DataError(f"{path} is damaged. {self.way_out}") from None
        return plan, PatchSpec.load(self.path / "spec.json")

    def begin(self, plan: Plan, spec: PatchSpec) -> None:
        """Results that are here belong to a training whose state was removed."""
        shutil.rmtree(self.path / "predictions", ignore_errors=True)
        for name in _RESULTS:
            (self.path / name).unlink(missing_ok=True)
        self.write(
            _PLAN, json.dumps({"format": FORMAT, "version": VERSION, **asdict(plan)}, indent=1)
        )
        spec.save(self.path / "spec.json")

    def check_options(self, plan: Plan, options: Mapping[str, Any]) -> None:
        for flag, value in options.items():
            if (before := plan.options.get(flag)) != value:
                how = f"without {flag}" if before is None else f"with {flag} {before}"
                how = f"with another {flag}" if len(how) > 60 else how
                raise DataError(
                    f"the training in {self.path} was started {how}. Give the same options to go "
                    f"on with it. {self.way_out}"
                )

    def check_model_is_own(self) -> None:
        """Refuse to replace a model that this training did not save."""
        if model_folder.is_model_folder(self.model):
            noted = self.path / _SAVED
            if not noted.exists() or noted.read_text("utf-8") not in ("", self._checksum()):
                raise DataError(
                    f"{self.model} holds a model that another training made, or that was edited. "
                    "Move it away, or choose another folder for the model."
                )

    @contextlib.contextmanager
    def saving_model(self) -> Iterator[None]:
        self.check_model_is_own()
        self.write(_SAVED, "")  # after a kill in here, the model is ours whatever it holds
        yield
        self.write(_SAVED, self._checksum())

    def _checksum(self) -> str:
        return hashlib.sha256((self.model / model_folder.MANIFEST).read_bytes()).hexdigest()

    @property
    def way_out(self) -> str:
        both = f" and {self.model}" * self.model.exists()
        return f"To train anew, choose another folder for the model, or remove {self.path}{both}."

    def state(self, fold: int) -> State:
        path = self.path / f"fold_{fold}.npz"
        if not path.exists():
            return State()
        try:
            with np.load(path, allow_pickle=False) as saved:
                facts = json.loads(saved["facts"].tobytes())
                for name in ("current", "best"):
                    facts[name] = [saved[f"{name}_{n}"] for n in range(facts[name])]
            return State(**facts)
        except (OSError, EOFError, ValueError, LookupError, TypeError, zipfile.BadZipFile):
            raise DataError(f"{path} is damaged. Remove it to train that fold anew.") from None

    @contextlib.contextmanager
    def keeping(self, fold: int) -> Iterator[Callable[[State], None]]:
        """A function that stores a state beside the training, which a slow disk would hold up.

        While one state is being written, only a fold's last is waited for.
        """
        writes: list[Future[None]] = []

        def keep(state: State) -> None:
            if writes and (writes[0].done() or state.finished):
                writes.pop().result()
            if not writes:
                writes.append(pool.submit(self._store, fold, replace(state, rows=[*state.rows])))

        with ThreadPoolExecutor(1) as pool:
            yield keep
        for write in writes:
            write.result()

    def _store(self, fold: int, state: State) -> None:
        facts = dict(vars(state))
        arrays: dict[str, Any] = {}
        for name in ("current", "best"):
            arrays |= {f"{name}_{n}": array for n, array in enumerate(facts[name])}
            facts[name] = len(facts[name])
        arrays["facts"] = np.frombuffer(json.dumps(facts).encode(), np.uint8)
        with drafted(self.path / f"fold_{fold}.npz") as draft, open(draft, "wb") as file:
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could take the state before it too

    def write(self, name: str, text: str) -> None:
        with drafted(self.path / name) as draft:
            draft.write_bytes(text.encode(errors="surrogateescape"))
