"""A run folder. docs/run-folder.md describes its format."""

import fcntl
import json
import os
import re
import secrets
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from ppo_mx.config import references
from ppo_mx.config.experiment import Recipe
from ppo_mx.config.settings import Config
from ppo_mx.errors import InputError
from ppo_mx.run_folder import archive
from ppo_mx.run_folder.checkpoints import POLICY, Checkpoints
from ppo_mx.run_folder.files import write_atomically, writing
from ppo_mx.run_folder.tables import Table

PathLike = str | os.PathLike[str]

CONFIG = "config.json"
MODULES = "modules"


def default_run_dir(config: Config) -> Path:
    name = re.sub(r"[^\w.-]+", "-", config.env)
    return Path("runs", f"{name}-seed{config.seed}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    if not isinstance(data, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return data


def _write_json(path: Path, data: dict[str, Any]) -> None:
    write_atomically(path, (json.dumps(data, indent=2) + "\n").encode())


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.metrics = Table(self.path / "metrics.csv", ["step"])
        self.episodes = Table(self.path / "episodes.csv", ["step", "return", "length"])
        self.evaluations = Table(self.path / "evaluations.csv", ["step", "mean_return"])
        self.tables = (self.metrics, self.episodes, self.evaluations)
        self._history = self.path / "run.json"

    @property
    def holds_run(self) -> bool:
        return (self.path / CONFIG).is_file()

    @property
    def resume_command(self) -> str:
        return shlex.join(["ppo-mx", "resume", str(self.path)])

    def refuse_to_overwrite(self) -> None:
        if self.holds_run:
            raise InputError(f"{self.path} already holds a run. Choose another --run-dir, or: {self.resume_command}")
        for path in (
            self._history,
            self.checkpoints.folder,
            self.path / MODULES,
            *(t.path for t in self.tables),
        ):
            if path.exists():
                raise InputError(f"{path} is in the way of a new run. Choose another --run-dir.")

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Make the folder and hold it for training. The system frees the lock however the process ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file = (self.path / ".lock").open("ab")
        except OSError as error:
            raise InputError(f"{self.path} cannot be a run folder: {error.strerror}.") from None
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"Another process is training in {self.path}.") from None
            yield

    def read_settings(self) -> dict[str, Any]:
        """The saved config as plain data. Nothing is imported."""
        if not self.holds_run:
            reason = f"it has no {CONFIG}" if self.path.exists() else "it does not exist"
            raise InputError(f"{self.path} is not a run folder: {reason}.")
        data = read_json(self.path / CONFIG)
        archive.check_format(data.pop("format", None), self.path / CONFIG)
        return data

    def read_recipe(self) -> Recipe:
        return Recipe.from_data(self.read_settings(), self.path.absolute() / MODULES)

    def write_settings(self, settings: dict[str, Any]) -> None:
        _write_json(self.path / CONFIG, {"format": archive.FORMAT, **settings})

    def copy_modules(self, files: dict[str, str]) -> None:
        for name, file in files.items():
            if not references.is_package(file):
                with writing(self.path / MODULES):
                    (self.path / MODULES).mkdir(exist_ok=True)
                write_atomically(self.path / MODULES / f"{name}.py", Path(file).read_bytes())

    def record_start(self, start: dict[str, Any]) -> None:
        starts = read_json(self._history).get("starts", []) if self._history.exists() else []
        _write_json(self._history, {"starts": [*starts, start]})

    def steps_by_score(self) -> list[int]:
        """The evaluated checkpoints, best first. Of equals, the later is the better."""
        scores = {row["step"]: row["mean_return"] or 0.0 for row in self.evaluations.read()}
        evaluated = [step for step in self.checkpoints.steps() if step in scores]
        return sorted(evaluated, key=lambda step: (scores[step], step), reverse=True)

    def read_policy(self, checkpoint: str = "latest") -> dict[str, Any]:
        self.read_settings()
        if checkpoint not in ("latest", "best"):
            raise InputError(f"checkpoint must be 'latest' or 'best', not {checkpoint!r}.")
        steps = self.checkpoints.steps()[::-1]
        if checkpoint == "best" and steps:
            steps = self.steps_by_score()
            if not steps:
                raise InputError(f"{self.path} has no evaluated checkpoint, so none is the best. Take the latest.")
        return self.checkpoints.read_first_whole(steps, (POLICY,))[0]
