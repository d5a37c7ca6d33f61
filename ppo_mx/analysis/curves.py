"""Reading the runs' logs into the curves of a figure's panels."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ppo_mx.analysis.runs import Run
from ppo_mx.errors import InputError, suggest
from ppo_mx.run_folder.folder import RunFolder

Methods = Mapping[str, Sequence[Run]]

AXES = ("steps", "frames", "time")
TRAINING_RETURN = "return_mean"
OVERVIEW = (TRAINING_RETURN, "entropy", "policy_kl", "clip_fraction", "explained_variance", "value_std")
MAX_POINTS = 20_000  # of one run's curve


class Curve(NamedTuple):
    """One run's values of a metric."""

    x: np.ndarray
    y: np.ndarray


class Line(NamedTuple):
    """The runs that share a mean. Unfinished runs never share one with finished ones."""

    method: str
    is_finished: bool


class Panel(NamedTuple):
    """The curves of one metric on one env."""

    env: str
    metric: str
    lines: dict[Line, list[Curve]]


def default_metrics(methods: Methods) -> list[str]:
    """Return the training return, and for a single run also those diagnostics that it has logged."""
    runs = _all_runs(methods)
    if len(runs) > 1:
        return [TRAINING_RETURN]
    table = runs[0].folder.metrics
    names = list(OVERVIEW)
    if "policy_kl" not in table.header():
        names[names.index("policy_kl")] = "approx_kl"
    if table.column("epsilon")[1].any():
        names.append("epsilon")
    return [name for name in names if len(table.column(name)[0])] or [TRAINING_RETURN]


def read_panels(methods: Methods, metrics: Sequence[str], against: str) -> tuple[list[Panel], list[str]]:
    """Return a panel for each metric on each env, and notes on the runs that are damaged or have no values."""
    runs = _all_runs(methods)
    if against not in AXES:
        raise InputError(f"against must be one of {', '.join(AXES)}, not {against!r}.")
    if against == "frames" and not all(run.config._suite.name for run in runs):
        raise InputError("Only Atari runs have frames. Plot these against steps.")
    envs = sorted({run.env for run in runs})
    panels: list[Panel] = []
    notes = []
    for metric in dict.fromkeys(metrics):
        of_env = {env: Panel(env, metric, {}) for env in envs}
        damage = []
        for method, members in methods.items():
            empty_count = 0
            for run in members:
                try:
                    curve = _read_curve(run, metric, against)
                except InputError as error:
                    damage.append(str(error))
                    continue
                if curve is None:
                    empty_count += 1
                    continue
                of_env[run.env].lines.setdefault(Line(method, run.is_finished), []).append(curve)
                if metric == "mean_return" and run.folder.evaluations.column("cut")[1].any():
                    notes.append(f"eval_max_steps cut episodes of {method} short, so their returns are partial.")
            if empty_count:
                notes.append(f"{method}: {empty_count} of {len(members)} runs have no {metric} yet.")
        if not any(panel.lines for panel in of_env.values()):
            raise InputError(damage[0] if damage else _explain_missing(runs, metric))
        panels += of_env.values()
        notes += [f"Left out: {reason}" for reason in damage]
    return panels, notes


def _all_runs(methods: Methods) -> list[Run]:
    return [run for runs in methods.values() for run in runs]


def _read_curve(run: Run, metric: str, against: str) -> Curve | None:
    """Read a metric from the first of the run's tables that holds it."""
    folder = run.folder
    for table in (folder.metrics, folder.evaluations, folder.episodes):
        steps, values = table.column(metric)
        if len(steps) == 0:
            continue
        order = np.argsort(steps, kind="stable")  # A spreadsheet may have sorted the rows.
        x = _downsample(steps[order])
        if against == "time":
            x = _minutes_at(folder, x)
        elif against == "frames":
            x = x * run.settings["frame_skip"]
        return Curve(x, _downsample(values[order]))
    return None


def _downsample(values: np.ndarray) -> np.ndarray:
    """Average neighbours, where there are more points than an image can show."""
    starts = np.arange(0, len(values), len(values) // MAX_POINTS + 1)
    counts = np.diff(starts, append=len(values))
    return np.add.reduceat(values, starts) / counts


def _minutes_at(folder: RunFolder, steps: np.ndarray) -> np.ndarray:
    logged_steps, seconds = folder.metrics.column("wall_seconds")
    if len(seconds) == 0:
        raise InputError(f"{folder.metrics.path} has no wall_seconds.")
    order = np.argsort(logged_steps)
    return np.interp(steps, np.append(0, logged_steps[order]), np.append(0, seconds[order])) / 60


def _explain_missing(runs: Sequence[Run], metric: str) -> str:
    """Say that no run has a value of the metric, which may be misspelt."""
    columns = []
    for run in runs:
        for table in run.folder.tables:
            columns += table.header()
    known = list(dict.fromkeys(columns))
    has_logged_nothing = set(known) <= {"step", "return", "length", "mean_return"}
    if has_logged_nothing or metric in known:
        return f"No run has logged a value of {metric} yet."
    return f"There is no metric {metric!r}.{suggest(metric, known)} The runs have: {', '.join(known)}."
