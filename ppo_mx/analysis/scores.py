"""A run's scores, each with its origin. Two scores may enter one mean only if their origins are equal."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ppo_mx.analysis.runs import NOT_COMPARED, Run
from ppo_mx.config.experiment import base_config
from ppo_mx.errors import InputError
from ppo_mx.run_folder import archive
from ppo_mx.run_folder.checkpoints import POLICY
from ppo_mx.run_folder.score_files import SCORE, TASK, read_score, score_paths

LAST, BEST, TRAINING = "evaluation of the last weights", "evaluation of the best checkpoint", "last training episodes"


@dataclass(frozen=True, eq=False)
class Score:
    run: Run
    shows: str
    record: dict[str, Any]
    """As `evaluate --json` prints it. One from a log has fewer entries."""

    @property
    def value(self) -> float:
        return self.record["mean_return"]

    @cached_property
    def changes(self) -> dict[str, Any]:
        """How the scored episodes differ from those that the run's own settings, code and data give."""
        origin, run = self.record.get("origin", {}), self.run
        used = {"eval_deterministic": self.record.get("deterministic", run.settings["eval_deterministic"])}
        used |= origin.get("protocol", {}) | self.record.get("changed_settings", {})
        changes = {
            name: value for name, value in used.items() if name not in NOT_COMPARED and value != run.settings.get(name)
        }
        changes |= {
            name: digest for name, digest in origin.get("data", {}).items() if run.data.get(name, digest) != digest
        }
        return changes | (
            {"code": origin["code"]} if origin.get("code", run.folder.code_digest) != run.folder.code_digest else {}
        )

    @cached_property
    def env(self) -> str:
        if self.changes.keys() & {"env", "env_factory"}:
            return self.run.env_name(self.run.settings | self.changes, self.record["origin"].get("env"))
        return self.run.identity["env"]

    @cached_property
    def task(self) -> dict[str, Any]:
        """What was played, beside the env's name. Two methods may each keep the same wrapper in their own module."""
        settings = self.run.settings | self.changes
        text = json.dumps(
            {name: settings[name] for name in TASK if name in settings and name not in ("env", "env_factory")}
        )
        task = json.loads(text)
        return task | {"env_wrappers": [re.sub(r"^[^:]*:", "", wrapper) for wrapper in task["env_wrappers"]]}

    @cached_property
    def rules(self) -> dict[str, Any]:
        """How it was played. Scores on several envs share an aggregate only if these are equal."""
        names = base_config(self.run.settings)._protocol()
        names = [name for name in names if not (self.shows == TRAINING and name.startswith("eval_"))]
        return {name: self.run.settings[name] for name in names} | {
            name: value for name, value in self.changes.items() if name != "env"
        }


def _checkpoint_shown(run: Run, record: dict[str, Any]) -> str | None:
    """None if the scored weights are neither the run's last nor its best."""
    origin, step, folder = record["origin"], record["step"], run.folder
    saved = archive.stated_checksum(folder.checkpoints.path(int(step)) / POLICY)
    if saved and origin.get("weights", saved) != saved:
        return None
    if step == run.step and origin.get("checkpoint") != "best":
        return LAST
    evaluated = [(score, step) for step, score in folder.evaluated_steps().items() if score is not None]
    return BEST if step in (folder.steps_by_score()[:1] or max(evaluated, default=())[1:]) else None


def _from_logs(run: Run) -> Iterator[Score]:
    for table, name, shows in (
        (run.folder.evaluations, "mean_return", LAST),
        (run.folder.metrics, "return_mean", TRAINING),
    ):
        if table.header() and name not in table.header() and any(table.rows()) and shows == LAST:
            raise InputError(f"{table.path} has no column {name}.")
        for row in (row for row in table.rows() if row["step"] == run.step and row.get(name) is not None):
            if not math.isfinite(row[name] or 0):
                raise InputError(f"{table.path} has {row[name]} as the {name} of step {run.step}.")
            recent = {
                "step": run.step,
                "mean_return": row[name],
                "episodes": min(row.get("episodes") or 0, 100) or None,
            }
            yield Score(run, shows, dict(row) if shows == LAST else recent)
            return


def read_scores(run: Run, only: str | None = None, from_logs: bool = True) -> tuple[list[Score], list[str]]:
    """One score for each origin, and why others are left out. `only` names the one file to read.

    Among scores of one origin, score.json counts, or else the one with the most episodes.
    """
    paths, scores, left_out = score_paths(run.folder, only), [], []
    for path, record in sorted(
        ((path, read_score(path, run.settings)) for path in paths),
        key=lambda pair: (pair[0].name != SCORE, -(pair[1].get("episodes") or 0)),
    ):
        if shows := _checkpoint_shown(run, record):
            scores.append(Score(run, shows, record))
        elif path.parent == run.folder.path:
            left_out.append(f"{path} is of weights that are neither the run's last nor its best")
    if from_logs and not only and (left_out or run.folder.path / SCORE not in paths):
        scores += [score for score in _from_logs(run) if score.shows == LAST or not scores]
    distinct: dict[str, Score] = {}
    for score in scores:
        distinct.setdefault(json.dumps([score.shows, score.changes], sort_keys=True), score)
    return list(distinct.values()), left_out if scores or left_out else [f"{run.folder.path} has no {only or 'score'}"]


def final_score(run: Run) -> Score | None:
    """What `evaluate` gave a finished run's last weights, under the run's own settings."""
    scores = read_scores(run, from_logs=False)[0] if run.is_finished else []
    return next((score for score in scores if score.shows == LAST and not score.changes), None)
