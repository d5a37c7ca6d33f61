"""A run folder. docs/run-folder.md describes its format."""

import dataclasses
import json
import math
import os
import re
import secrets
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from ppo_mx.config import Config, references, syntax
from ppo_mx.config.experiment import Experiment, saved_code, with_defaults
from ppo_mx.config.lint import refuse_lost_edits
from ppo_mx.config.user_code import UserCode
from ppo_mx.errors import InputError, say, suggest
from ppo_mx.run_folder import migrations
from ppo_mx.run_folder.checkpoints import (
    POLICY,
    TRAINING,
    Checkpoints,
    DamagedFile,
    check_format,
    read_archive,
    stated_checksum,
)
from ppo_mx.run_folder.files import Table, is_locked, locked, write_atomically, writing
from ppo_mx.run_folder.record import UNKNOWN, RunRecord, record_from_settings

PathLike = str | os.PathLike[str]

CONFIG = "config.json"
RECORD = "run.json"
MODULES = "modules"
LOCK = ".lock"
SCORE = "score.json"
SCORES = "scores"
PRETRAINED = "pretrained:"
SHIPPED_AGENTS = Path(__file__).resolve().parents[2] / "experiments" / "pretrained"  # in a wheel too


class RunFolder:
    """Reads and writes the files of one run. The path `pretrained:NAME` stands for a shipped agent."""

    def __init__(self, path: PathLike) -> None:
        self.path = expand_path(path)
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.metrics = Table(self.path / "metrics.csv", ["step"])
        self.episodes = Table(self.path / "episodes.csv", ["step", "return", "length"])
        self.evaluations = Table(self.path / "evaluations.csv", ["step", "mean_return"])
        self.tables = (self.metrics, self.episodes, self.evaluations)

    @property
    def holds_run(self) -> bool:
        return (self.path / CONFIG).is_file()

    @property
    def holds_weights(self) -> bool:
        return self.holds_run and bool(self.checkpoints.steps())

    @property
    def holds_only_policies(self) -> bool:
        """Whether it has been cut down, as the shipped agents are, so that it cannot be resumed."""
        steps = self.checkpoints.steps()
        return bool(steps) and not any((self.checkpoints.path(step) / TRAINING).exists() for step in steps)

    @property
    def is_locked(self) -> bool:
        """Whether a process is training here. Asking takes no lock."""
        return is_locked(self.path / LOCK)

    @property
    def resume_command(self) -> str:
        return shlex.join(["ppo-mx", "resume", str(self.path)])

    def refuse_to_overwrite(self) -> None:
        """Raise InputError unless a new run can be made here."""
        if self.holds_run:
            raise InputError(
                f"{self.path} already holds a run. Choose another --run-dir, or resume it: {self.resume_command}"
            )
        paths = [self.checkpoints.folder, *(table.path for table in self.tables)]
        if not (self.path / LOCK).exists():  # Otherwise a start was killed before it had written its config.
            paths += [self.path / RECORD, self.path / MODULES]
        for path in paths:
            if path.exists():
                raise InputError(f"{path} already exists, and a new run would overwrite it. Choose another --run-dir.")
        nearest = self.path.absolute()
        while not os.path.exists(nearest):  # noqa: PTH110
            nearest = nearest.parent
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(f"{self.path} cannot be a run folder: {nearest} is not a writable folder.")

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Make the folder and hold it for training."""
        with locked(self.path / LOCK, wait=False) as held:
            if not held:
                raise InputError(f"Another process is training in {self.path}.")
            yield

    # config.json and the user's code

    def read_settings(self) -> dict[str, Any]:
        """Return the content of config.json. None of the user's code is imported."""
        file = self.path / CONFIG
        if not self.path.exists():
            raise InputError(f"{self.path} is not a run folder: it does not exist.")
        if not self.holds_run:
            raise InputError(f"{self.path} is not a run folder: it has no {CONFIG}.")
        data = read_json(file)
        version = data.pop("format", None)
        check_format(version, file)
        files = data.setdefault("module_files", {})
        if not isinstance(files, dict) or not all(isinstance(path, str) for path in files.values()):
            say(f"{file} does not say where its module_files are. The copies in {MODULES}/ are used.")
            data["module_files"] = {}
        modules = list(data["module_files"])
        if data.get("config_module") is not None:
            modules.append(data["config_module"])
        for name in modules:
            if not (isinstance(name, str) and re.fullmatch(r"\w+(\.\w+)*", name)):
                raise InputError(f"{file} has {name!r} where a module name is expected.")
        return migrations.upgraded_settings(data, version, self.checkpoints)

    def read_code(self, current: bool = False) -> UserCode:
        """Return the run's copies of the user's files or, if `current`, those files as they are now."""
        return saved_code(self.read_settings(), self.path / MODULES, current)

    def read_experiment(self, current_code: bool = False, supplied: Config | None = None) -> Experiment:
        """Return the run's config and code. This imports a config class of the user's.

        With `current_code`, a setting that has been edited in the hyperparameter module takes its new value.
        """
        settings = self.read_settings()
        code = saved_code(settings, self.path / MODULES, current_code)
        if current_code:
            settings |= _edits_in_modules(settings, saved_code(settings, self.path / MODULES), code)
        return Experiment.from_data(settings, code, supplied)

    def write_experiment(self, settings: dict[str, Any], code: UserCode) -> None:
        """Write the user's files and then config.json, which makes this a run. A copy that is replaced is kept."""
        folder = self.path / MODULES
        old_sources = {copy.name: copy.read_bytes() for copy in folder.glob("*.py")}
        old_digest = syntax.digest_of({name: source.hex() for name, source in old_sources.items()})
        earlier = folder / f"earlier-{old_digest}"
        for module, file in code.files.items():
            name = f"{module}.py"
            if old_sources.get(name) == file.source:
                continue
            if name in old_sources:
                _write_in_folder(earlier / name, old_sources[name])
            _write_in_folder(folder / name, file.source)
        write_json(self.path / CONFIG, {"format": migrations.FORMAT, **settings})

    # run.json

    def read_full_settings(self) -> dict[str, Any]:
        """Return the settings, checked, in one spelling, and with the defaults of those that config.json lacks."""
        settings = self.read_settings()
        try:
            return with_defaults(settings)
        except InputError as error:
            raise InputError(f"{self.path / CONFIG}: {error}") from None

    def read_record(self, settings: dict[str, Any] | None = None) -> RunRecord:
        """Return what the run is. A caller that has the full `settings` passes them, as they are slow to read."""
        settings = settings or self.read_full_settings()
        try:
            record = self._read_record(settings)
        except InputError as error:
            record = record_from_settings(settings)
            step = self.last_step()
            status: Any = "finished" if step >= settings["total_steps"] else "stopped"
            damage = str(error) if (self.path / RECORD).exists() else None
            return dataclasses.replace(record, step=step, status=status, damage=damage)
        steps = self.checkpoints.steps()
        if not steps:
            return record
        if record.status == "finished" and steps[-1] < record.step:  # Its last checkpoint has been deleted.
            record = dataclasses.replace(record, status="stopped")
        return dataclasses.replace(record, step=steps[-1])

    def _read_record(self, settings: dict[str, Any]) -> RunRecord:
        file = self.path / RECORD
        data = read_json(file) if file.exists() else {}
        try:
            return RunRecord.from_data(migrations.upgraded_record(data, settings, self), settings)
        except (InputError, AttributeError, LookupError, TypeError) as error:
            raise InputError(f"{file} is damaged: {error}") from None

    def write_record(self, record: RunRecord) -> None:
        write_json(self.path / RECORD, {"format": migrations.FORMAT, **record.to_data()})

    def set_aside_damaged_record(self, step: int) -> None:
        """Keep a copy of a run.json that cannot be read, before it is written again."""
        damage = self.read_record().damage
        if damage:
            kept = self.path / f"run-damaged-{step}.json"
            write_atomically(kept, (self.path / RECORD).read_bytes())
            say(f"{damage.rstrip('.')}. It is kept as {kept.name}, and a new one is started.")

    def starts(self) -> list[dict[str, Any]]:
        """Return what run.json says of the first start and of each resume."""
        return self.read_record().starts

    # Checkpoints

    def last_step(self) -> int:
        """Return the step of the last checkpoint or, where those have been deleted, of the last metrics."""
        steps = self.checkpoints.steps()
        if steps:
            return steps[-1]
        logged_steps, _ = self.metrics.column("step")
        return int(max(logged_steps, default=0))

    def evaluated_steps(self) -> dict[int, float | None]:
        """Return the score of each evaluation, or None where the table has lost it."""
        return {int(row["step"] or 0): row.get("mean_return") for row in self.evaluations.rows()}

    def steps_by_score(self) -> list[int]:
        """Return the evaluated checkpoints, best first. Of equals, the later is the better."""
        scores = self.evaluated_steps()
        evaluated = [step for step in self.checkpoints.steps() if scores.get(step) is not None]
        return sorted(evaluated, key=lambda step: (scores[step], step), reverse=True)

    def policy_path(self, checkpoint: str) -> Path:
        """Return the file of the "latest" or the "best" policy."""
        if checkpoint not in ("latest", "best"):
            raise InputError(f"checkpoint must be 'latest' or 'best', not {checkpoint!r}.")
        steps = self.checkpoints.steps()
        if not steps:
            raise InputError(f"{self.path} has no checkpoint yet.")
        if checkpoint == "latest":
            return self.checkpoints.path(steps[-1]) / POLICY
        steps = self.steps_by_score()
        if not steps:
            raise InputError(
                f"{self.evaluations.path} has no mean_return for any checkpoint, so there is no best one. "
                "Use the latest."
            )
        scores = {step: score for step, score in self.evaluated_steps().items() if score is not None}
        best = max(scores, key=lambda step: (scores[step], step))
        file = self.checkpoints.path(steps[0]) / POLICY
        if scores[steps[0]] < scores[best]:
            raise InputError(
                f"The best checkpoint of {self.path}, at step {best:,}, is missing. "
                f"To use the best remaining one, name its file: {file}"
            )
        return file

    def read_policy(self, checkpoint: str = "latest") -> dict[str, Any]:
        """Return the content of the "latest" or the "best" policy file."""
        self.read_settings()
        path = self.policy_path(checkpoint)
        try:
            return read_archive(path)
        except DamagedFile as damage:
            others = [self.checkpoints.path(step) / POLICY for step in self.checkpoints.steps()]
            others.remove(path)
            if others:
                raise InputError(f"{damage} To use another checkpoint, name its file: {others[-1]}") from None
            raise InputError(f"{damage} There is no other checkpoint.") from None

    # Scores

    def write_score(self, score: dict[str, Any]) -> None:
        """Keep a result of `evaluate`. Only a repeat of the same evaluation replaces a file."""
        digest = syntax.digest_of([score[name] for name in ("origin", "seed", "episodes", "changed_settings")])
        name = f"{score['origin']['checkpoint']}-{score['step']}-{digest}.json"
        _write_in_folder(self.path / SCORES / name, json.dumps(score).encode())

    def score_paths(self, only: str | None = None) -> list[Path]:
        """Return the files of the run's scores, or `only` the one of that name."""
        paths = [self.path / SCORE, *sorted((self.path / SCORES).glob("*.json"))]
        if only:
            paths = [self.path / only]
        return [path for path in paths if path.exists()]

    def read_score(self, path: Path, settings: dict[str, Any]) -> dict[str, Any]:
        """Return a score as `evaluate --json` prints it. `settings` are the run's."""
        score = migrations.upgraded_score(read_json(path), settings, self)
        for name in ("mean_return", "step"):
            if type(score.get(name)) not in (int, float) or not math.isfinite(score[name]):
                raise InputError(f"{path} must have a finite number as its {name}. Evaluate the run again.")
        if not _is_well_formed(score):
            raise InputError(f"{path} is not valid output of `ppo-mx evaluate --json`. Evaluate the run again.")
        return score


def shipped_agents() -> list[str]:
    """Return the names of the shipped agents, each as `pretrained:NAME`."""
    return [PRETRAINED + file.parent.name for file in sorted(SHIPPED_AGENTS.glob(f"*/{CONFIG}"))]


def expand_path(path: PathLike) -> Path:
    """Return the path that a user means, who may have written `~` or `pretrained:NAME`."""
    text = os.fspath(path)
    if not text.startswith(PRETRAINED):
        return Path(text).expanduser()
    known = shipped_agents()
    if Path(text).parts[0] not in known:
        raise InputError(f"There is no shipped agent {text}.{suggest(text, known)} They are: {', '.join(known)}.")
    return SHIPPED_AGENTS / text.removeprefix(PRETRAINED)


def default_run_dir(env: str, seed: int) -> Path:
    name = re.sub(r"[^\w.-]+", "-", env)
    return Path("runs", f"{name}-seed{seed}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")


def weights_digest(source: PathLike) -> str:
    """Return the digest of a policy file or of a run's latest one, or UNKNOWN if there is none."""
    folder = RunFolder(source)
    file = folder.policy_path("latest") if folder.holds_weights else folder.path
    return stated_checksum(file) or UNKNOWN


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


def _is_well_formed(score: dict[str, Any]) -> bool:
    """Return whether the entries of a score that a report reads, besides its mean and step, have their types."""
    origin = score["origin"]
    if not isinstance(origin, dict):
        return False
    tables = [score["changed_settings"], origin.get("protocol", {}), origin.get("changed_files", {})]
    counts = [score.get(name) for name in ("episodes", "capped", "cut")]
    return (
        all(isinstance(table, dict) for table in tables)
        and all(isinstance(count, int | None) for count in counts)
        and isinstance(score.get("standard_error"), int | float | None)
    )


def _write_in_folder(path: Path, content: bytes) -> None:
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)


def _edits_in_modules(settings: dict[str, Any], saved: UserCode, current: UserCode) -> dict[str, Any]:
    """Return the settings to which the user's modules give other values now than in the run's copies."""
    if not saved.changed_paths():
        return {}
    module = settings.get("config_module")
    if module is None:  # A script trained the run, so any file that a setting names may hold its config.
        modules = [name for name in saved.files if f'"{name}:' in json.dumps(settings)]
    else:
        modules = [module]
    children = [code.call_in_child(_settings_of_modules, modules, code, settings) for code in (saved, current)]
    before, now = (child.result() for child in children)
    return {name: value for name, value in now.items() if name not in before or before[name] != value}


def _settings_of_modules(modules: list[str], code: UserCode, recorded: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name in modules:
        config = getattr(references.import_module(name, "This run"), "config", None)
        if isinstance(config, Config):
            settings |= Experiment(config, name, code).to_data()
    if not code.is_saved:
        refuse_lost_edits(list(code.loaded().values()), [json.dumps(recorded)])
    for name in ("module_files", "module_values", "config_module"):
        settings.pop(name, None)
    return settings
