"""Finding runs, reading their scores, and pooling seeds. Every table and plot pools by comparing the runs' records."""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from ppo_mx.config import Config
from ppo_mx.config.experiment import base_config, with_defaults
from ppo_mx.config.metadata import Role, setting_names
from ppo_mx.config.setting_types import to_flag
from ppo_mx.config.syntax import digest_of
from ppo_mx.errors import InputError
from ppo_mx.run_folder.checkpoints import POLICY, stated_checksum
from ppo_mx.run_folder.files import Table
from ppo_mx.run_folder.folder import RunFolder, expand_path
from ppo_mx.run_folder.record import DATA_IN_SETTING, RunRecord, env_name

LAST = "evaluation of the last weights"
BEST = "evaluation of the best checkpoint"
TRAINING = "last training episodes"
RECENT_EPISODES = 100  # as in the metric return_mean
UNNAMED = "ppo"
MOST_LISTED_FILES = 5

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
        record = folder.read_record()
        return cls(folder, record, with_defaults(folder.read_settings()))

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

    def setting_names(self, *roles: Role) -> list[str]:
        return setting_names(type(self.config), *roles)


def find_runs(paths: Sequence[Path]) -> list[RunFolder]:
    """Return the runs in the given folders, at any depth. Files that a shell pattern caught are skipped."""
    found = []
    for given in paths:
        path = expand_path(given).resolve()
        if not path.is_file():
            # A folder with no run stays in the list, so that reading it says what is wrong with it.
            found += _find_runs_below(path, parents=()) or [path]
    if not found:
        raise InputError("Name at least one run folder.")
    return [RunFolder(path) for path in dict.fromkeys(found)]


def _find_runs_below(path: Path, parents: tuple[Path, ...]) -> list[Path]:
    if RunFolder(path).holds_run:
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


def read_runs(paths: Sequence[Path], named_paths: Mapping[str, Sequence[Path]]) -> dict[Run, str | None]:
    """Read the runs under all the paths, each with the name of the user's group that it is in, if any."""
    names: dict[Path, str | None] = {}
    for name, group_paths in named_paths.items():
        for folder in find_runs(group_paths):
            if names.setdefault(folder.path, name) != name:
                raise InputError(f"{folder.path} is in two groups: {names[folder.path]} and {name}.")
    if paths or not named_paths:
        for folder in find_runs(paths):
            names.setdefault(folder.path, None)
    return {Run.read(RunFolder(path)): name for path, name in names.items()}


# Pooling


@dataclass
class Pooling:
    """The runs of each method, with what was left out, and notes on what differs."""

    methods: dict[str, list[Run]] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, name: str, runs: Sequence[Run]) -> None:
        """Add a method. A seed counts once on each env: the run that got furthest, and then the first."""
        counted = []
        for repeats in split(runs, lambda run: [run.env, run.record.seed]):
            kept = min(repeats, key=_precedence)
            counted.append(kept)
            for run in repeats:
                if run is not kept:
                    self.left_out.append(f"{run.folder.path} repeats seed {run.record.seed} of {kept.folder.path}")
        unique_name = name
        number = 1
        while unique_name in self.methods:
            number += 1
            unique_name = f"{name} ({number})"
        self.methods[unique_name] = counted


def _precedence(run: Run) -> tuple[int, bool, str, int]:
    """Return a sort key for the runs of one seed. Of two copies of a run, the one with more scores comes first."""
    return -run.record.step, not run.is_finished, run.record.started, -len(run.folder.score_paths())


def pool(runs: Mapping[Run, str | None], unscored: Sequence[Run] = ()) -> Pooling:
    """Gather runs into methods. A run with a name joins that group, and the others are pooled by their records.

    The `unscored` runs join no method. They only affect names, so that a grid point keeps its name if another fails.
    """
    pooling = Pooling()
    grouped = [run for run, name in runs.items() if name is not None]
    for members in split(grouped, runs.get):
        name = str(runs[members[0]])
        pooling.add(name, members)
        differences = _differing_on_one_env(members)
        if differences:
            pooling.notes.append(f"{name} pools runs that differ in {_list_differences(members, differences)}.")

    others = [run for run, name in runs.items() if name is None]
    for members in split(others, lambda run: run.record.label):
        label = members[0].record.label
        methods = _split_into_methods(members)
        naming_facts = _distinguishing_facts(members + [run for run in unscored if run.record.label == label])
        for method in methods:
            pooling.add(_name_method(method, naming_facts), method)
        if len(methods) > 1:
            subject = "Runs"
            if label:
                subject = f"Runs labelled {label}"
            differences_text = _list_differences(members, _distinguishing_facts(members))
            pooling.notes.append(f"{subject} are kept apart, as they differ in {differences_text}.")
    return pooling


def _split_into_methods(runs: Sequence[Run]) -> list[list[Run]]:
    """Split runs of one label, or of none, so that the runs of a method on each env have equal facts."""
    if runs[0].record.label:
        candidates = [list(runs)]  # A label lets a method have its own settings on each env.
    else:
        candidates = split(runs, _method_facts)
    methods = []
    for candidate in candidates:
        methods += _split_by_facts(candidate, _differing_on_one_env(candidate))
    return methods


def _distinguishing_facts(runs: Sequence[Run]) -> list[str]:
    """Return the names of the facts that keep runs of one label, or of none, apart."""
    names = _differing_on_one_env(runs)
    if not runs[0].record.label:
        names += differing([_method_facts(run) for run in runs])
    return list(dict.fromkeys(names))


def _name_method(runs: Sequence[Run], facts: Sequence[str]) -> str:
    """Name a method by its label, and by those of the facts that all its runs share."""
    varied = differing([run.facts for run in runs])
    words = _describe_run(runs[0], [name for name in facts if name not in varied])
    if runs[0].record.label:
        words.insert(0, runs[0].record.label)
    return "  ".join(words) or UNNAMED


def _method_facts(run: Run) -> dict[str, Any]:
    return run.record.method | {"library": run.record.library}


def _split_by_facts(runs: Sequence[Run], names: Sequence[str]) -> list[list[Run]]:
    return split(runs, lambda run: _select(run.facts, names))


def _differing_on_one_env(runs: Sequence[Run]) -> list[str]:
    """Return the facts in which any two runs on the same env differ."""
    names = []
    for same_env in split(runs, lambda run: run.env):
        names += differing([run.facts for run in same_env])
    return list(dict.fromkeys(names))


def _describe_run(run: Run, names: Sequence[str]) -> list[str]:
    """Return `name=value` for some of a run's facts, in a form that is short enough for a legend."""
    shown = {}
    for name, value in _select(run.facts, names).items():
        if name in ("code", "data") and isinstance(value, dict) and value:
            value = digest_of(value)
        elif name == "changes" and isinstance(value, list):
            value = [f"{to_flag(change['values'])}@{change['step']}" for change in value] or None
        shown[name] = value
    if "data" in names:
        # The record holds the contents of a file that a setting names, but a reader knows it by its path.
        for name, value in run.facts.items():
            if DATA_IN_SETTING in _as_key(value) and name in run.settings:
                shown[name] = run.settings[name]
    return describe(shown, shown)


def _list_differences(runs: Sequence[Run], names: Sequence[str]) -> str:
    """List facts by name. For the code and the data, say which files differ."""
    words = []
    for name in names:
        values: list[Any] = [run.facts.get(name) for run in runs]
        if name in ("code", "constants", "data") and all(isinstance(value, dict) for value in values):
            words.append(f"{name} ({', '.join(differing(values)[:MOST_LISTED_FILES])})")
        else:
            words.append(name)
    return ", ".join(words)


def split(items: Iterable[Item], key: Callable[[Item], Any]) -> list[list[Item]]:
    """Split items into lists with equal keys, in order of appearance. A key is any JSON value."""
    parts: dict[str, list[Item]] = {}
    for item in items:
        parts.setdefault(_as_key(key(item)), []).append(item)
    return list(parts.values())


def differing(all_facts: Sequence[Facts]) -> list[str]:
    """Return the names that do not have the same value in all the dicts."""
    names: dict[str, Any] = {}
    for facts in all_facts:
        names.update(facts)
    different = []
    for name in names:
        values = {_as_key(facts.get(name)) for facts in all_facts}
        if len(values) > 1:
            different.append(name)
    return different


def describe(facts: Facts, names: Iterable[str]) -> list[str]:
    """Return `name=value` for each of the names that `facts` has."""
    return [f"{name}={to_flag(value)}" for name, value in _select(facts, names).items()]


def _select(facts: Facts, names: Iterable[str]) -> dict[str, Any]:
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
        played = _select(origin.get("protocol", {}), self.run.setting_names("protocol"))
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
    def rules(self) -> dict[str, Any]:
        """The protocol and the changes. Scores on several envs share an aggregate only if these are equal."""
        names = self.run.setting_names("protocol")
        if self.shows == TRAINING:
            names = [name for name in names if not name.startswith("eval_")]
        rules = _select(self.run.record.current_facts(), names) | self.changes
        rules.pop("env", None)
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
            left_out.append(f"{path} is of weights that are neither the run's last nor its best")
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
    for row in table.rows():
        value = row.get(column)
        if row["step"] != step or value is None:
            continue
        if not math.isfinite(value):
            raise InputError(f"{table.path} has {value} as the {column} of step {step}.")
        return row
    return None
