"""Runs' logs as curves."""

from collections.abc import Sequence

import numpy as np

from ppo_mx.errors import InputError, suggest
from ppo_mx.run_folder.folder import RunFolder

Curve = tuple[np.ndarray, np.ndarray]
MAX_POINTS = 20_000


def read_curves(runs: Sequence[RunFolder], metric: str, against: str) -> list[Curve]:
    """A curve for each run that has logged the metric, from the first of its tables that holds it."""
    curves = []
    for run in runs:
        for table in (run.metrics, run.evaluations, run.episodes):
            steps, values = map(_thinned, table.column(metric))
            if len(steps):
                curves.append((steps if against == "steps" else _minutes_at(run, steps), values))
                break
    return curves


def _thinned(values: np.ndarray) -> np.ndarray:
    """The means of neighbours, where there are more points than a picture can show."""
    starts = np.arange(0, len(values), len(values) // MAX_POINTS + 1)
    return np.add.reduceat(values, starts) / np.diff([*starts, len(values)]) if len(values) else values


def _minutes_at(run: RunFolder, steps: np.ndarray) -> np.ndarray:
    logged_steps, seconds = run.metrics.column("wall_seconds")
    if not len(seconds):
        raise InputError(f"{run.metrics.path} has no wall_seconds.")
    return np.interp(steps, [0, *logged_steps], [0, *seconds]) / 60


def unknown_metric(runs: Sequence[RunFolder], metric: str) -> InputError:
    known = {name: None for run in runs for table in run.tables for name in table.header()}
    if known.keys() <= {"step", "return", "length", "mean_return"} or metric in known:
        return InputError(f"No run has logged a value of {metric} yet.")
    return InputError(f"There is no metric {metric!r}.{suggest(metric, known)} The runs have: {', '.join(known)}.")
