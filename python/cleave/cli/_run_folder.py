"""The folder that `cleave train --out` writes, and that the other commands read."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cleave
from cleave import _core
from cleave._drafts import drafting
from cleave.cli._arguments import spell
from cleave.cli._data import ROLES

_FORMAT = 1
_LOCK_SECONDS = 0.1
_BATCHING = ("batch-size", "trainers", "replicas")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.job = path / "job.json"
        self.schema = path / "schema.json"
        self.program = path / "model.cleave"
        self.checkpoint = path / "checkpoint"
        self.latest = path / "latest"  # with --patience, which keeps the best as the checkpoint
        self.best = path / "best.json"
        self.users = path / "users.parquet"
        self.items = path / "items.parquet"
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self.curves = path / "curves.png"
        self.calibration = path / "calibration.png"
        self.result = path / "result.json"

    @classmethod
    def trained(cls, path: Path) -> "RunFolder":
        folder = cls(path)
        if not folder.job.is_file():
            raise cleave.Error(f"{path} is not a run: give a folder made by cleave train --out")
        folder.read_settings()
        if not has_save(folder.checkpoint):
            before = "its first epoch's end" if folder.has_checkpoint() else "the first checkpoint"
            raise cleave.Error(f"{path} holds no model: its job ended before {before}")
        return folder

    def has_checkpoint(self) -> bool:
        return has_save(self.checkpoint) or has_save(self.latest)

    def read_settings(self) -> dict[str, Any]:
        match read_json(self.job):
            case {"format": int(version)} if version > _FORMAT:
                raise cleave.Error(f"{self.job} was written by a later version of Cleave")
            case {"format": int(), "settings": dict(settings)}:
                return settings
        raise cleave.Error(f"{self.job} does not describe a job of Cleave")

    def log_columns(self) -> tuple[str, str, str] | None:
        """The user's, the item's and the time's, if it was trained on a log of events."""
        settings = self.read_settings()
        return (
            (settings["user"], settings["item"], settings["time"]) if "item" in settings else None
        )

    def read_schema(self) -> cleave.Schema:
        try:
            return cleave.Schema.from_json(self.schema.read_text("utf-8", errors="replace"))
        except cleave.Error as error:
            raise cleave.Error(f"{self.schema}: {error}") from None

    @contextlib.contextmanager
    def claim(
        self,
        settings: dict[str, Any],
        schema: cleave.Schema,
        program: cleave.Program,
        data: cleave.Dataset,
    ) -> Iterator[None]:
        """Makes this the job's folder, unless it has another job's checkpoint or is in use.

        Two jobs are the same if they have the same `settings`, by the options' names, and schema.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(_core.File.open_folder(self.path)) as lock:
            if not lock.lock(_LOCK_SECONDS):
                raise cleave.Error(f"{self.path} is in use by a job that is running")
            if not self.job.exists():
                self._refuse_foreign_files()
            elif self.has_checkpoint():
                self._refuse_another_job(settings, schema, data)
            else:
                self.read_settings()
            if not self.has_checkpoint():
                write_json(self.job, {"format": _FORMAT, "settings": settings})
                replace_text(self.schema, schema.to_json())
                program.save(self.program)
            self.result.unlink(missing_ok=True)
            yield

    def owns(self, path: Path) -> bool:
        return any(path.resolve().is_relative_to(part.resolve()) for part in self._parts())

    def _parts(self) -> list[Path]:
        return [path for path in vars(self).values() if path != self.path]

    def _refuse_foreign_files(self) -> None:
        for path in self._parts():
            if path.exists():
                raise cleave.Error(f"{path} is not from cleave train; choose another --out")

    def _refuse_another_job(
        self, settings: dict[str, Any], schema: cleave.Schema, data: cleave.Dataset
    ) -> None:
        held = self.read_settings()
        # A run that lists these has them in its data's identity, which is of a former kind.
        batching = {name: held.pop(name) for name in _BATCHING if name in held}
        if batching:
            settings = settings | {"data": data.batch_source().former_identity()}
        same_columns = self.read_schema().to_json() == schema.to_json()
        # A role may be given in one call and inferred in the other.
        alike = ("data", "group", *(ROLES if same_columns else ()))
        differences = [
            f"--{name} {spell(held.get(name))}, not {spell(settings.get(name))}"
            for name in settings | held
            if name not in alike and held.get(name) != settings.get(name)
        ]
        # The data's identity also changes with most options.
        if not differences and held.get("data") != settings["data"]:
            other = f" (it had --batch-size {batching['batch-size']})" if batching else ""
            differences.append(f"other data, or other options for reading it{other}")
        if not differences and not same_columns:
            differences.append("other column roles")
        if differences:
            raise cleave.Error(
                f"{self.path} holds another job, with {'; '.join(differences)}. Choose another "
                f"--out; to go on from that job's model, add --init-from {self.path}"
            )


def has_save(folder: Path) -> bool:
    return (folder / "manifest.json").exists()


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise cleave.Error(f"{path} is damaged: {error}") from None


def write_json(path: Path, value: object) -> None:
    replace_text(path, json.dumps(value, indent=2) + "\n")


def replace_text(path: Path, text: str) -> None:
    """After a crash, the file has its old text or the new."""
    with drafting(path.parent) as draft:
        draft(path.name).write_text(text, "utf-8")
