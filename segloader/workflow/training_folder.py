"""The folder beside a model: its training's plan, the state for resuming, and the results.

`training.json` is the plan, and is written once. Each `fold_K.npz` names its fold and the plan's
checksum. `outputs.json` lists what was written after the folds, with a digest of each file.
"""

import contextlib
import json
import os
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from segloader._core.files import downloading, drafted, lock, lock_file, real
from segloader._core.urls import is_url
from segloader.errors import DataError
from segloader.inference.predict.pipeline import Background
from segloader.spec.patch_spec import PatchSpec
from segloader.workflow import model_folder
from segloader.workflow.model_folder import checksum, reading
from segloader.workflow.resume_check import TrainingPlan

FORMAT, VERSION = "segloader.training", 3
_PLAN, _SPEC, _OUTPUTS, _LOCK = "training.json", "spec.json", "outputs.json", ".lock"
_RESULTS = ("scores.csv", "summary.csv", "curves.csv", "report.html")


@dataclass
class FoldState:
    """How far a fold has come.

    Attributes:
        rows: For each save: the step, the seconds, the mean loss and the wait fraction since the
            row before, and the validation Dice or None.
        arrays: The variables of the model and its optimizer; once finished, the model's weights.
    """

    step: int = 0
    seconds: float = 0.0
    validations: int = 0
    finished: bool = False
    rows: list[dict[str, Any]] = field(default_factory=list)
    arrays: list[np.ndarray] = field(default_factory=list)


@dataclass
class Written:
    """What a training has written since its folds finished.

    Attributes:
        models: The digest of each `model.json` that it wrote, noted before the model appears.
        postprocessing: The model's, and then each fold's. Empty until the model has it.
        files: The digest of each result, by its name. Empty until all are there.
        trained_on: For each fold, digests of the scans that its network has seen, also before this
            training. Version 2 lacks it.
    """

    models: list[str] = field(default_factory=list)
    postprocessing: list[dict[str, Any]] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    trained_on: list[list[str]] = field(default_factory=list)


class TrainingFolder:
    """`model_training`, for the model folder `model`."""

    def __init__(self, model: Path) -> None:
        self.model = model
        named = model if model.name not in ("", "..") else model.resolve()
        self.path = named.with_name(f"{named.name}_training")
        self.predictions = self.path / "predictions"
        self.written = Written()
        self.checksum: str | None = None  # of the plan; version 1 has none

    @property
    def way_out(self) -> str:
        both = f" and {self.model}" * self.model.exists()
        return f"To train anew, choose another folder for the model, or remove {self.path}{both}."

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other trainings out. If this one leaves nothing in the folder, it is removed."""
        advice = "Choose another folder for the model."
        if outer := next(filter(model_folder.is_model_folder, real(self.path).parents), None):
            raise DataError(f"{self.path} would put patients' data in the model {outer}. {advice}")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held = [path.name for path in self.path.glob("[!.]*")]
            if held and _PLAN not in held:
                raise DataError(f"{self.path} holds {held[0]}, but no {_PLAN}. {advice}")
            file = open(lock_file(self.path / _LOCK), "ab")  # noqa: SIM115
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
                    if not is_url(self.path) and os.listdir(self.path) == [_LOCK]:
                        (self.path / _LOCK).unlink()
                        self.path.rmdir()

    def open(self) -> tuple[TrainingPlan, PatchSpec] | None:
        """The plan and the spec of the training that is here, unless it has saved nothing yet."""
        if not any(any(self.path.glob(name)) for name in ("fold_*.npz", _OUTPUTS, *_RESULTS)):
            return None
        with reading(path := self.path / _PLAN, self.way_out):
            saved = json.loads(path.read_bytes())
            if (version := saved["version"]) > VERSION:
                raise DataError(f"{path} is of the newer format {version}. Upgrade segloader.")
            if version != 1 or "checksum" in saved:
                self.checksum = _verified(saved)
            plan = TrainingPlan.from_json(saved)
        with reading(path := self.path / _SPEC, self.way_out):
            if self.checksum and _digest(path) != saved["spec"]:
                raise ValueError("the checksum is wrong")
            spec = PatchSpec.load(path)
        if self.checksum is None:
            with contextlib.suppress(FileNotFoundError):
                self.written.models = [(self.path / "model.sha256").read_text("ascii", "replace")]
            if (self.path / "report.html").exists():  # which version 1 wrote last
                self.written.files = self.result_digests()
        elif (path := self.path / _OUTPUTS).exists():
            with reading(path, f"Remove it and {self.model}, and both are written again."):
                _verified(saved := json.loads(path.read_bytes()))
                if saved["training"] != self.checksum:
                    raise ValueError("the checksum is wrong")
                self.written = Written(**saved["written"])
        return plan, spec

    def begin(self, plan: TrainingPlan, spec: PatchSpec) -> None:
        """Write the plan. Its file comes first, as that marks the folder as a training's."""
        (self.path / _PLAN).touch()
        spec.save(self.path / _SPEC)
        self._write_json(_PLAN, self._plan_json(plan))

    def upgrade(self, plan: TrainingPlan, folds: int) -> None:
        """Rewrite a folder of version 1. The plan comes last, so that a kill does no harm."""
        states, saved = [self.state(fold) for fold in range(folds)], self._plan_json(plan)
        for fold, state in enumerate(states):
            if state.step:
                self._store(fold, state)
        self.note()
        self._write_json(_PLAN, saved)
        (self.path / "model.sha256").unlink(missing_ok=True)

    def _plan_json(self, plan: TrainingPlan) -> dict[str, Any]:
        spec = _digest(self.path / _SPEC)
        saved = {"format": FORMAT, "version": VERSION, "spec": spec, **asdict(plan)}
        self.checksum = checksum(saved)
        return saved

    @downloading()
    def state(self, fold: int) -> FoldState:
        path, advice = self.path / f"fold_{fold}.npz", "Remove it to train that fold anew."
        if not path.exists():
            return FoldState()
        with reading(path, advice):
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # NumPy stops before the checksum if a shape is damaged
                    raise ValueError("the checksum is wrong")
            with np.load(path, allow_pickle=False) as saved:
                facts, name = json.loads(saved["facts"].tobytes()), "array"
                if "best" in facts:  # version 1, which kept the best weights beside the latest
                    name = "best" if facts["finished"] else "current"
                    facts["arrays"] = facts[name]
                facts["arrays"] = [saved[f"{name}_{n}"] for n in range(facts["arrays"])]
            owner = facts.get("training"), facts.get("fold")
            if self.checksum and owner != (self.checksum, fold):
                raise DataError(f"{path} is the state of another fold or training. {advice}")
            return FoldState(**{key: facts[key] for key in vars(FoldState())})

    @contextlib.contextmanager
    def saving(self, fold: int) -> Iterator[Callable[[FoldState], None]]:
        """A function that saves a state on a thread, so that a slow disk does not hold up training.

        A state that comes while another is being written is dropped, unless it is the fold's last.
        """

        def save(state: FoldState) -> None:
            if state.finished or not saver.running or saver.running.done():
                saver.start(self._store, fold, replace(state, rows=[*state.rows]))

        with Background(1) as saver:
            yield save
            saver.wait()

    def _store(self, fold: int, state: FoldState) -> None:
        facts = vars(state) | {"arrays": len(state.arrays), "training": self.checksum, "fold": fold}
        arrays: dict[str, Any] = {f"array_{n}": array for n, array in enumerate(state.arrays)}
        arrays["facts"] = np.frombuffer(json.dumps(facts).encode(), np.uint8)
        with drafted(self.path / f"fold_{fold}.npz") as draft, open(draft, "wb") as file:
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could take the state before it too

    def has_model(self) -> bool:
        """Whether the model folder holds this training's model, whole. Any other is refused."""
        if not model_folder.is_model_folder(self.model):
            return False
        if _digest(self.model / model_folder.MANIFEST) not in self.written.models:
            raise DataError(
                f"{self.model} holds a model that another training made, or that was edited. "
                "Move it away, or choose another folder for the model."
            )
        try:
            return bool(model_folder.read(self.model))
        except DataError:
            return False

    def adopt(self, draft: Path) -> None:
        """Note a drafted model as this training's, just before it moves into place."""
        self.has_model()
        self.note(models=[*self.written.models, _digest(draft / model_folder.MANIFEST)])

    def has_results(self) -> bool:
        """Whether every result is there. One that was edited or damaged is refused."""
        present = [name for name in self.written.files if (self.path / name).exists()]
        for name in present:
            if _digest(self.path / name) != self.written.files[name]:
                raise DataError(
                    f"{self.path / name} has changed since this training wrote it. Move it away, "
                    "and it is written again."
                )
        return len(present) == len(self.written.files) and set(_RESULTS) < set(present)

    def note(self, **changes: Any) -> None:
        """Change fields of `written`, and save it."""
        self.written = replace(self.written, **changes)
        self._write_json(_OUTPUTS, {"training": self.checksum, "written": asdict(self.written)})

    def result_digests(self) -> dict[str, str]:
        paths = [*self.predictions.glob("[!.]*"), *(self.path / name for name in _RESULTS)]
        paths += self.predictions.glob("*/zarr.json")
        return {p.relative_to(self.path).as_posix(): _digest(p) for p in paths if p.is_file()}

    def _write_json(self, name: str, saved: dict[str, Any]) -> None:
        with drafted(self.path / name) as draft:
            draft.write_text(json.dumps({**saved, "checksum": checksum(saved)}, indent=1), "ascii")


def _verified(saved: dict[str, Any]) -> str:
    """Take the checksum out of a JSON file's content, and raise a ValueError if it is wrong."""
    if (stated := saved.pop("checksum")) != checksum(saved):
        raise ValueError("the checksum is wrong")
    return str(stated)


def _digest(path: Path) -> str:
    return str(model_folder.digest(path)["sha256"])
