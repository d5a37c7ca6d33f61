"""Runs' logs as curves, with seeds gathered."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ppo_mx.config.kinds import as_typed
from ppo_mx.errors import InputError, suggest
from ppo_mx.run_folder.folder import CONFIG, RunFolder

Curve = tuple[np.ndarray, np.ndarray]
# These tell nothing about how a run learns.
IGNORED_SETTINGS = {"seed", "module_files", "config_module"}


def find_runs(paths: Sequence[Path]) -> list[RunFolder]:
    """A folder that holds runs, such as a sweep's, stands for them. Files that a shell pattern caught are skipped."""
    found: dict[Path, None] = {}
    for path in (path.expanduser() for path in paths):
        inner = [] if RunFolder(path).holds_run else [file.parent for file in sorted(path.glob(f"*/{CONFIG}"))]
        if not path.is_file():
            found |= dict.fromkeys(run.resolve() for run in inner or [path])
    if not found:
        raise InputError("Name at least one run folder.")
    return [RunFolder(path) for path in found]


def group_seeds(runs: Sequence[RunFolder]) -> dict[str, list[RunFolder]]:
    """Runs that differ only in seed, under a label of the settings that set them apart from the others."""
    groups: dict[str, list[RunFolder]] = {}
    for run in runs:
        settings = {name: value for name, value in run.read_settings().items() if name not in IGNORED_SETTINGS}
        groups.setdefault(json.dumps(settings), []).append(run)
    variants: list[dict[str, Any]] = [json.loads(key) for key in groups]
    differing = {name for one in variants for name in one if any(other.get(name) != one[name] for other in variants)}
    labelled: dict[str, list[RunFolder]] = {}
    for settings, members in zip(variants, groups.values(), strict=True):
        label = "  ".join(f"{name}={as_typed(value)}" for name, value in settings.items() if name in differing)
        labelled.setdefault(label or settings.get("env", ""), []).extend(members)
    return labelled


def read_curves(runs: Sequence[RunFolder], metric: str, against: str) -> list[Curve]:
    """A curve for each run that has logged the metric, from the first of its tables that holds it."""
    curves = []
    for run in runs:
        for table in (run.metrics, run.evaluations, run.episodes):
            rows = [row for row in table.read() if row.get(metric) is not None]
            if rows:
                steps, values = (np.array([row[name] for row in rows]) for name in ("step", metric))
                curves.append((steps if against == "steps" else _minutes_at(run, steps), values))
                break
    return curves


def _minutes_at(run: RunFolder, steps: np.ndarray) -> np.ndarray:
    clock = np.array([(0, 0), *((row["step"], row["wall_seconds"]) for row in run.metrics.read())])
    return np.interp(steps, *clock.T) / 60


def unknown_metric(runs: Sequence[RunFolder], metric: str) -> InputError:
    known = {name: None for run in runs for table in run.tables for row in table.read()[-1:] for name in row}
    if not known or metric in known:
        return InputError(f"No run has logged a value of {metric} yet.")
    return InputError(f"There is no metric {metric!r}.{suggest(metric, known)} The runs have: {', '.join(known)}.")
