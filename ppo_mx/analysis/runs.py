"""Finding runs, and reading their records and scores."""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from ppo_mx.config import Config
from ppo_mx.config.experiment import base_config
from ppo_mx.config.metadata import Role, setting_names
from ppo_mx.config.setting_types import to_flag
from ppo_mx.errors import InputError
from ppo_mx.run_folder.checkpoints import POLICY, stated_checksum
from ppo_mx.run_folder.files import Table
from ppo_mx.run_folder.folder import CONFIG, PRETRAINED, RECORD, SHIPPED_AGENTS, PathLike, RunFolder, expand_path
from ppo_mx.run_folder.record import RunRecord, env_name

LAST = "evaluation of the last weights"
BEST = "evaluation of the best checkpoint"
TRAINING = "last training episodes"
RECENT_EPISODES = 100  # as in the metric return_mean

Facts = Mapping[str, Any]
Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class Run:
    """A run folder with its record and its settings. None of the user's code is imported."""

    folder: RunFolder
    record: RunRecord
    settings: dict[str, Any]

    @classmethod
    def read(cls, folder: RunFolder) -> "Run":
        settings = folder.read_full_settings()
        return cls(folder, folder.read_record(settings), settings)

    @cached_property
    def config(self) -> Config:
        return base_config(self.settings)

    @cached_property
    def facts(self) -> dict[str, Any]:
        """All that must be equal for two seeds to be pooled."""
        return self.record.task | self.record.method | {"library": self.record.library}

    @property
    def env(self) -> str:
        return self.record.task["env"]

    @property
    def is_finished(self) -> bool:
        return self.record.status == "finished"

    @property
    def source(self) -> str | None:
        """The name of the shipped agent that it is, or of the preset or the module that it was started from."""
        if self.folder.path.parent == SHIPPED_AGENTS:
            return PRETRAINED + self.folder.path.name
        return self.record.source or self.settings.get("config_module")

    def status(self) -> str:
        """Return the record's status, or "killed" if it says "running" and no process holds the lock."""
        if self.record.status != "running" or self.folder.is_locked:
            return self.record.status
        latest = self.folder.read_record(self.settings).status  # The run may have ended since we read its record.
        if latest == "running" and not self.folder.is_locked:
            return "killed"
        return latest

    def setting_names(self, *roles: Role) -> list[str]:
        return setting_names(type(self.config), *roles)


def _find_runs(paths: Sequence[PathLike]) -> list[Path]:
    """Return the run folders in the given folders, at any depth. Files that a shell pattern caught are skipped."""
    found = []
    for given in paths:
        path = expand_path(given).resolve()
        if not path.exists():
            raise InputError(f"{path} is not a run folder: it does not exist.")
        if not path.is_file():
            # A folder with no run stays in the list, so that reading it says what is wrong with it.
            found += _find_runs_below(path, parents=()) or [path]
    if not found:
        raise InputError("Name at least one run folder.")
    return found


def _find_runs_below(path: Path, parents: tuple[Path, ...]) -> list[Path]:
    try:
        if (path / CONFIG).is_file() or (path / RECORD).is_file():
            return [path]
    except PermissionError:
        return [path]
    if path in parents:  # A link has led back up.
        return []
    found = []
    for inner in sorted(path.glob("[!.]*/"), key=_natural_order):
        found += _find_runs_below(inner.resolve(), (*parents, path))
    return found


def _natural_order(path: Path) -> list[Any]:
    """Return a sort key that puts epochs=4 before epochs=10."""
    parts: list[Any] = re.split(r"(\d+(?:\.\d+)?(?:e-?\d+)?)", path.name)
    parts[1::2] = [float(number) for number in parts[1::2]]
    return parts


def read_runs(
    paths: Sequence[PathLike], named_paths: Mapping[str, Sequence[PathLike]]
) -> tuple[dict[Run, str | None], list[str]]:
    """Return the runs under all the paths, each with any name of the user's group, and why any cannot be read."""
    names: dict[Path, str | None] = {}
    for name, group_paths in named_paths.items():
        for path in _find_runs(group_paths):
            if names.setdefault(path, name) != name:
                raise InputError(f"{path} is in two groups: {names[path]} and {name}.")
    if paths or not named_paths:
        for path in _find_runs(paths):
            names.setdefault(path, None)

    runs = {}
    damage = []
    for path, group in names.items():
        try:
            run = Run.read(RunFolder(path))
        except InputError as error:
            damage.append(str(error))
        except OSError as error:
            damage.append(f"{path} cannot be read: {error.strerror}.")
        else:
            if run.record.damage:
                damage.append(run.record.damage)
            else:
                runs[run] = group
    if not runs:
        raise InputError(damage[0])
    return runs, [reason.rstrip(".") for reason in damage]


# Comparing facts


def split(items: Iterable[Item], key: Callable[[Item], Any]) -> list[list[Item]]:
    """Split items into lists with equal keys, in order of appearance. A key is any JSON value."""
    parts: dict[str, list[Item]] = {}
    for item in items:
        parts.setdefault(_as_key(key(item)), []).append(item)
    return list(parts.values())


def differing(all_facts: Sequence[Facts]) -> list[str]:
    """Return the names that do not have the same value in all the dicts."""
    distinct = _without_repeats(all_facts)
    names: dict[str, Any] = {}
    for facts in distinct:
        names.update(facts)
    different = []
    for name in names:
        values = _without_repeats([facts.get(name) for facts in distinct])
        if len(values) > 1 and len(set(map(_as_key, values))) > 1:
            different.append(name)
    return different


def _without_repeats(values: Sequence[Item]) -> list[Item]:
    """Drop values that print alike. That is far faster than comparing their keys."""
    return list(dict(zip(map(repr, values), values, strict=True)).values())


def describe(facts: Facts, names: Iterable[str]) -> list[str]:
    """Return `name=value` for each of the names that `facts` has."""
    return [f"{name}={to_flag(value)}" for name, value in select(facts, names).items()]


def select(facts: Facts, names: Iterable[str]) -> dict[str, Any]:
    return {name: facts[name] for name in names if name in facts}


def _as_key(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


# Scores


@dataclass(frozen=True, eq=False)
class Score:
    """One of a run's scores. Two scores may enter one mean only if they show the same, with the same changes."""

    run: Run
    shows: str
    """LAST, BEST or TRAINING."""
    result: Mapping[str, Any]
    """As `evaluate --json` prints it. A result from a log has fewer entries."""

    @cached_property
    def changes(self) -> dict[str, Any]:
        """How the scored episodes differ from those that the run's own settings, code and data give."""
        origin = self.result.get("origin", {})
        trained = self.run.record.current_facts()
        played = select(origin.get("protocol", {}), self.run.setting_names("protocol"))
        if "deterministic" in self.result:
            played["eval_deterministic"] = self.result["deterministic"]
        played |= self.result.get("changed_settings", {})
        ignored = self.run.setting_names("seed", "hardware", "logging")
        changes = {name: value for name, value in played.items() if name not in ignored and value != trained.get(name)}
        return changes | origin.get("changed_files", {})

    @cached_property
    def env(self) -> str:
        """The name of the env that was played."""
        if "env" in self.changes or "env_factory" in self.changes:
            return env_name(self.run.settings | self.changes, self.result["origin"].get("env"))
        return self.run.env

    @cached_property
    def protocol(self) -> str | None:
        """The name of the protocol whose rules the episodes followed, if it has one."""
        changes = select(self.changes, self.run.setting_names("task", "protocol"))
        if not changes:
            return self.run.config._suite.protocol_name()
        try:
            return self.run.config.replace(**changes)._suite.protocol_name()
        except InputError:  # The score's file has been edited.
            return None

    @cached_property
    def rules(self) -> dict[str, Any]:
        """The protocol and the changes. Scores on several envs share an aggregate only if these are equal."""
        names = self.run.setting_names("protocol")
        if self.shows == TRAINING:
            names = [name for name in names if not name.startswith("eval_")]
        rules = select(self.run.record.current_facts(), names) | self.changes
        rules.pop("env", None)
        rules.pop("protocol", None)  # It only stands for other rules.
        if self.env != self.run.env:
            rules["trained_on"] = self.run.env
        return rules


def read_scores(run: Run, only: str | None = None) -> tuple[list[Score], list[str]]:
    """Return a run's scores, and why any files are left out. `only` names the one file to read.

    The last evaluation of training is an ordinary score. Training episodes count only if there is no other.
    """
    scores, left_out = _read_score_files(run, only)
    if only is None:
        scores += _last_evaluation(run)
        if not scores:
            scores += _last_training_episodes(run)
    return _with_most_episodes(scores), left_out


def final_score(run: Run) -> float | None:
    """Return the mean return that `evaluate` gave a finished run's last weights, under the run's own settings."""
    if not run.is_finished:
        return None
    scores, _ = _read_score_files(run, only=None)
    for score in _with_most_episodes(scores):
        if score.shows == LAST and not score.changes:
            return score.result["mean_return"]
    return None


def _with_most_episodes(scores: Sequence[Score]) -> list[Score]:
    """Among scores of the same weights and protocol, keep the one with most episodes, and then the first."""
    kept = []
    for alike in split(scores, lambda score: [score.shows, score.env, score.rules]):
        kept.append(max(alike, key=lambda score: score.result.get("episodes") or 0))
    return kept


def _read_score_files(run: Run, only: str | None) -> tuple[list[Score], list[str]]:
    scores = []
    left_out = []
    for path in run.folder.score_paths(only):
        result = run.folder.read_score(path, run.settings)
        shows = _weights_shown(run, result)
        if shows is not None:
            scores.append(Score(run, shows, result))
        elif path.parent == run.folder.path:  # scores/ keeps those of earlier checkpoints as a matter of course.
            left_out.append(f"{path} scores weights that are neither the run's last nor its best")
    return scores, left_out


def _weights_shown(run: Run, result: Mapping[str, Any]) -> str | None:
    """Return LAST or BEST, or None if the scored weights are neither."""
    step = result["step"]
    origin = result["origin"]
    saved_weights = stated_checksum(run.folder.checkpoints.path(int(step)) / POLICY)
    if saved_weights and origin.get("weights", saved_weights) != saved_weights:
        return None
    if step == run.record.step and origin.get("checkpoint") != "best":
        return LAST
    if step == _best_step(run.folder):
        return BEST
    return None


def _best_step(folder: RunFolder) -> int | None:
    """Return the step of the best checkpoint or, where the checkpoints were deleted, of the best evaluation."""
    saved = folder.steps_by_score()
    if saved:
        return saved[0]
    steps, returns = folder.evaluations.column("mean_return")
    if len(steps) == 0:
        return None
    return int(steps[returns == returns.max()].max())


def _last_evaluation(run: Run) -> list[Score]:
    """Return the evaluation at the run's last step, if it made one."""
    table = run.folder.evaluations
    if "mean_return" not in table.header() and any(table.rows()):
        raise InputError(f"{table.path} has no column mean_return.")
    row = _row_at(table, run.record.step, "mean_return")
    if row is None:
        return []
    return [Score(run, LAST, row)]


def _last_training_episodes(run: Run) -> list[Score]:
    """Return the mean of the run's last training episodes, if any has ended."""
    step = run.record.step
    row = _row_at(run.folder.metrics, step, "return_mean")
    if row is not None:
        mean = row["return_mean"]
        episodes = min(row.get("episodes") or 0, RECENT_EPISODES) or None
    else:  # The run stopped between two rows of metrics.
        steps, returns = run.folder.episodes.column("return")
        recent = returns[steps <= step][-RECENT_EPISODES:]
        if len(recent) == 0:
            return []
        mean = recent.mean()
        episodes = len(recent)
    return [Score(run, TRAINING, {"step": step, "mean_return": mean, "episodes": episodes})]


def _row_at(table: Table, step: int, column: str) -> dict[str, Any] | None:
    """Return the row at a step, if it has a value in the column."""
    last_row = table.last_row()
    rows = [last_row] if last_row.get("step") == step else table.rows()
    for row in rows:
        value = row.get(column)
        if row["step"] != step or value is None:
            continue
        if not math.isfinite(value):
            raise InputError(f"{table.path} has {value} as the {column} of step {step}.")
        return row
    return None
