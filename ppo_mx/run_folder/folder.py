"""A run folder. docs/run-folder.md describes its format."""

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

from ppo_mx.config import Config
from ppo_mx.config.experiment import Experiment, saved_code
from ppo_mx.config.user_code import UserCode, digest
from ppo_mx.errors import InputError
from ppo_mx.messages import say
from ppo_mx.run_folder import archive
from ppo_mx.run_folder.checkpoints import POLICY, Checkpoints
from ppo_mx.run_folder.files import locked, write_atomically, writing
from ppo_mx.run_folder.migrations import upgraded_settings
from ppo_mx.run_folder.tables import Table

PathLike = str | os.PathLike[str]

CONFIG = "config.json"
MODULES = "modules"
LOCK = ".lock"


def default_run_dir(env: str, seed: int) -> Path:
    name = re.sub(r"[^\w.-]+", "-", env)
    return Path("runs", f"{name}-seed{seed}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    if not isinstance(data, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return data


def write_json(path: Path, data: dict[str, Any]) -> None:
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
        # A start that was killed before it had written its config has left only its lock and its modules.
        modules = [] if (self.path / LOCK).exists() else [self.path / MODULES]
        for path in (self._history, self.checkpoints.folder, *modules, *(table.path for table in self.tables)):
            if path.exists():
                raise InputError(f"{path} is in the way of a new run. Choose another --run-dir.")
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if os.path.exists(path))  # noqa: PTH110
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(f"{self.path} cannot be a run folder: {nearest} is no folder that can be written to.")

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Make the folder and hold it for training."""
        with locked(self.path / LOCK, wait=False) as held:
            if not held:
                raise InputError(f"Another process is training in {self.path}.")
            yield

    def read_settings(self) -> dict[str, Any]:
        """The saved config as plain data. Nothing is imported."""
        if not self.holds_run:
            reason = f"it has no {CONFIG}" if self.path.exists() else "it does not exist"
            raise InputError(f"{self.path} is not a run folder: {reason}.")
        data = read_json(self.path / CONFIG)
        archive.check_format(version := data.pop("format", None), self.path / CONFIG)
        files, module = data.get("module_files"), data.get("config_module")
        if not isinstance(files, dict) or not all(isinstance(path, str) for path in files.values()):
            if "module_files" in data:
                say(f"{self.path / CONFIG} does not say where its module_files are. The copies in {MODULES}/ are used.")
            data["module_files"] = {}
        for name in (*data["module_files"], *([] if module is None else [module])):
            if not (isinstance(name, str) and re.fullmatch(r"\w+(\.\w+)*", name)):
                raise InputError(f"{self.path / CONFIG} has {name!r} where a module's name belongs.")
        steps = self.checkpoints.steps()[::-1]
        return upgraded_settings(
            data, version, lambda: self.checkpoints.read_first_whole(steps, (POLICY,))[0] if steps else None
        )

    def read_experiment(self, current_code: bool = False, supplied: Config | None = None) -> Experiment:
        """It imports a config class of the user's."""
        settings = self.read_settings()
        code = saved_code(settings, self.path / MODULES, current_code)
        return Experiment.from_data(settings, code, supplied)

    @property
    def code_digest(self) -> str:
        return digest(copy.read_bytes() for copy in (self.path / MODULES).glob("*.py"))

    def write_experiment(self, settings: dict[str, Any], code: UserCode) -> None:
        """The code goes first, since config.json is what makes this a run. A copy that is replaced is kept."""
        folder, earlier = self.path / MODULES, self.path / MODULES / f"earlier-{self.code_digest}"
        for name, file in code.files.items():
            copy = folder / f"{name}.py"
            if copy.exists() and copy.read_bytes() == file.source:
                continue
            with writing(folder):
                (earlier if copy.exists() else folder).mkdir(exist_ok=True)
            if copy.exists():
                write_atomically(earlier / copy.name, copy.read_bytes())
            write_atomically(copy, file.source)
        write_json(self.path / CONFIG, {"format": archive.FORMAT, **settings})

    def _read_starts(self) -> list[dict[str, Any]]:
        starts = read_json(self._history).get("starts") if self._history.exists() else []
        if not isinstance(starts, list) or not all(isinstance(start, dict) for start in starts):
            raise InputError(f"{self._history} holds no list of starts.")
        return starts

    def starts(self) -> list[dict[str, Any]]:
        """What run.json says of the first start and each resume. Damage to it stops nothing."""
        try:
            return self._read_starts()
        except InputError:
            return []

    @property
    def has_lost_history(self) -> bool:
        return (self._history.exists() and not self.starts()) or any(self.path.glob("run-damaged-*.json"))

    def record_start(self, start: dict[str, Any]) -> None:
        try:
            starts = self._read_starts()
        except InputError as damage:
            starts, kept = [], self.path / f"run-damaged-{start['step']}.json"
            write_atomically(kept, self._history.read_bytes())
            say(f"{str(damage).rstrip('.')}. It is kept as {kept.name}, and a new one begins.")
        write_json(self._history, {"starts": [*starts, start]})

    def record_stop(self, step: int, by: list[str]) -> None:
        """A callback ends the run here. `by` names it if the run's own code does not hold it."""
        *earlier, last = self.starts()
        write_json(self._history, {"starts": [*earlier, last | {"stopped": {"step": step, "by": by}}]})

    def evaluated_steps(self) -> dict[int, float | None]:
        """The score of each evaluation, or None where the table has lost it."""
        return {int(row["step"] or 0): row.get("mean_return") for row in self.evaluations.rows()}

    def steps_by_score(self) -> list[int]:
        """The evaluated checkpoints, best first. Of equals, the later is the better."""
        scores = self.evaluated_steps()
        evaluated = [step for step in self.checkpoints.steps() if scores.get(step) is not None]
        return sorted(evaluated, key=lambda step: (scores[step], step), reverse=True)

    def policy_path(self, checkpoint: str) -> Path:
        if checkpoint not in ("latest", "best"):
            raise InputError(f"checkpoint must be 'latest' or 'best', not {checkpoint!r}.")
        if not (steps := self.checkpoints.steps()[::-1]):
            raise InputError(f"{self.path} has no checkpoint yet.")
        if checkpoint == "best" and not (steps := self.steps_by_score()):
            raise InputError(
                f"{self.evaluations.path} scores no checkpoint by mean_return, so none is best. Take the latest."
            )
        return self.checkpoints.path(steps[0]) / POLICY

    def read_policy(self, checkpoint: str = "latest") -> dict[str, Any]:
        self.read_settings()
        path = self.policy_path(checkpoint)
        try:
            return archive.read(path)
        except archive.DamagedFile as damage:
            others = [
                each / POLICY for each in map(self.checkpoints.path, self.checkpoints.steps()) if each != path.parent
            ]
            cure = (
                f"To use another checkpoint, name its file: {others[-1]}" if others else "There is no other checkpoint."
            )
            raise InputError(f"{damage} {cure}") from None
