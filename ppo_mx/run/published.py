"""The learning curves of the runs that we publish, against which a run in training is shown."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ppo_mx.config import Config
from ppo_mx.config.experiment import with_defaults
from ppo_mx.config.schedules import Schedule
from ppo_mx.run_folder.record import Facts, RunRecord, record_from_settings

CURVES_FILE = Path(__file__).with_name("published.json")
"""For each method and task: the `env`, the `settings`, and each seed's curve. benchmarks/publish.py writes it."""


class Curve(NamedTuple):
    """The `return_mean` of one run."""

    steps: list[int]
    returns: list[float]


def published_curves(record: RunRecord, config: Config) -> list[Curve]:
    """Return the curves of the published runs that train as this one does."""
    facts = training_facts(record, config)
    for entry in json.loads(CURVES_FILE.read_bytes()):
        if entry["env"] == facts["env"] and training_facts(published_record(entry["settings"]), config) == facts:
            return [Curve(curve["steps"], curve["returns"]) for curve in entry["curves"]]
    return []


def published_record(settings: dict[str, Any]) -> RunRecord:
    """Return the record of a published run, which has no code, data or changes of a user's."""
    record = record_from_settings(with_defaults(settings)).with_facts({"code": {}, "data": {}})
    return dataclasses.replace(record, changes=[])


def training_facts(record: RunRecord, config: Config) -> Facts:
    """Return the facts that shape a run's learning curve: not its seed, its evaluations or where it ends."""
    facts = record.current_facts()
    ignored = {"seed", "target_return", "protocol"}  # A protocol only names rules, which are facts themselves.
    ignored.update(name for name in facts if name.startswith("eval_"))
    if not _has_schedule_over_total_steps(config):
        ignored.add("total_steps")
    changed = record.changes
    if not isinstance(changed, str):
        changed = [change for change in changed if change["values"].keys() - ignored]
    return {name: value for name, value in facts.items() if name not in ignored} | {"changes": changed}


def _has_schedule_over_total_steps(config: Config) -> bool:
    settings = [getattr(config, name) for name in config._scheduled_settings()]
    return any(isinstance(setting, Schedule) and setting.duration is None for setting in settings)


def returns_at(curves: list[Curve], step: int) -> list[float]:
    """Return the value at this step of each curve that covers it."""
    covering = [curve for curve in curves if curve.steps[0] <= step <= curve.steps[-1]]
    return [float(np.interp(step, curve.steps, curve.returns)) for curve in covering]
