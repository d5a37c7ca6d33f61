"""Drawing learning curves, performance profiles and bars. Each `plot_` function returns a Matplotlib figure."""

import functools
import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.rcsetup import cycler
from matplotlib.ticker import EngFormatter

from ppo_mx.analysis.formats import printable
from ppo_mx.analysis.runs import UNNAMED, Run
from ppo_mx.analysis.statistics import FEWEST_SEEDS, Scores, has_enough_seeds, performance_profile, stratified_interval
from ppo_mx.errors import InputError, say, suggest
from ppo_mx.run_folder.folder import RunFolder

Groups = Mapping[str, Sequence[Run]]

AXIS_LABELS = {
    "return_mean": "training return, last 100 episodes",
    "mean_return": "evaluation return",
    "return": "training return of each episode",
}
MAX_POINTS = 20_000  # of one run's curve
GRID_POINTS = 300  # of a mean or a profile
FEWEST_POINTS_WITHOUT_MARKERS = 10
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A $ in a label is text.
    "svg.fonttype": "none",
    "axes.prop_cycle": cycler(linestyle=["-", "--", ":", "-."]) * matplotlib.rcParamsDefault["axes.prop_cycle"],
}


class Curve(NamedTuple):
    """One run's values of a metric."""

    x: np.ndarray
    y: np.ndarray


@matplotlib.rc_context(STYLE)
def plot_curves(groups: Groups, metric: str, against: str) -> Figure:
    """Draw a line for each group on each env. Unfinished runs never share a mean with finished ones."""
    figure = Figure(figsize=(7, 4))
    axes = figure.subplots()
    legend = {}
    for name, runs in _split_into_lines(groups).items():
        curves = _read_curves(name, runs, metric, against)
        line = draw(axes, curves)
        legend[line] = f"{name} ({_describe_seeds(len(curves), len(runs), metric)})"
    if not any(np.size(line.get_xdata()) for line in axes.lines):
        raise _missing_metric_error(groups, metric)
    _label_axes(axes, metric, against)
    _add_legend(axes, legend)
    return figure


@matplotlib.rc_context(STYLE)
def plot_panels(groups: Groups) -> Figure:
    """Draw the training return of each group's finished runs, with a panel for each env."""
    envs = _envs_of(groups)
    columns = min(len(envs), max(3, math.ceil(math.sqrt(len(envs)))))
    rows = math.ceil(len(envs) / columns)
    figure = Figure(figsize=(4 * columns, 3 * rows))
    figure.subplots_adjust(hspace=0.5, wspace=0.35)
    panels = {}
    for number, env in enumerate(envs, start=1):
        panels[env] = figure.add_subplot(rows, columns, number, title=printable(env))
        _label_axes(panels[env], "return_mean", "steps")

    legend = {}
    for name, runs in groups.items():
        seed_counts = set()
        # Every panel gets a line, even an empty one, so that a group has one colour in all.
        for env, axes in panels.items():
            finished = [run for run in runs if run.env == env and run.is_finished]
            line = draw(axes, _read_curves(name, finished, "return_mean", "steps"))
            seed_counts.add(len(finished))
        seeds = " or ".join(str(count) for count in sorted(seed_counts - {0}))
        legend[line] = f"{name} (seeds: {seeds or 0})"
    bottom_left = figure.axes[(rows - 1) * columns]
    _add_legend(bottom_left, legend)
    return figure


@matplotlib.rc_context(STYLE)
def plot_profiles(by_scale: Mapping[str, Mapping[str, Scores]]) -> Figure:
    """Draw each method's performance profile, with a panel for each scale."""
    figure = Figure(figsize=(7 * len(by_scale), 4))
    for number, (scale, methods) in enumerate(by_scale.items(), start=1):
        axes = figure.add_subplot(1, len(by_scale), number, xlabel=scale, ylabel="fraction of runs above it")
        all_scores = np.concatenate([np.concatenate(scores) for scores in methods.values()])
        margin = 0.05 * (np.ptp(all_scores) or 1)
        thresholds = np.linspace(all_scores.min() - margin, all_scores.max() + margin, GRID_POINTS)
        profile = functools.partial(performance_profile, thresholds=thresholds)
        legend = {}
        for name, scores in methods.items():
            line = axes.plot(thresholds, profile(scores))[0]
            legend[line] = name
            if has_enough_seeds(scores):
                low, high = stratified_interval(profile, scores, resamples=1000)
                axes.fill_between(thresholds, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
        _add_legend(axes, legend)
    return figure


@matplotlib.rc_context(STYLE)
def plot_fractions(fractions: Mapping[str, float], meaning: str) -> Figure:
    """Draw a bar for each name, from the top down, on an axis from 0 to 1."""
    figure = Figure(figsize=(6, 1 + 0.4 * len(fractions)))
    axes = figure.subplots()
    axes.barh(list(fractions), list(fractions.values()))
    axes.invert_yaxis()
    axes.set(xlabel=meaning, xlim=(0, 1))
    return figure


@matplotlib.rc_context(STYLE)
def save(figure: Figure, path: Path) -> None:
    """Write a figure in the format that the path's suffix names."""
    figure.savefig(path, dpi=130, bbox_inches="tight")


def draw(axes: Axes, curves: Sequence[Curve]) -> Line2D:
    """Draw the runs' mean and band where all have data, and each run alone elsewhere. Return the main line."""
    if not curves:
        return axes.plot([], [])[0]
    if len(curves) == 1:
        return _draw_line(axes, *curves[0])

    first = max(x[0] for x, _ in curves)
    last = min(x[-1] for x, _ in curves)
    points = np.unique(np.concatenate([x for x, _ in curves]))
    points = points[(first <= points) & (points <= last)]
    if len(points) > GRID_POINTS:
        points = points[np.linspace(0, len(points) - 1, GRID_POINTS).astype(int)]
    values = np.array([np.interp(points, x, y) for x, y in curves])
    line = _draw_line(axes, points, values.mean(axis=0))
    low, high = _band(values)
    axes.fill_between(points, low, high, color=line.get_color(), alpha=0.2, linewidth=0)

    for x, y in curves:
        for outside in (x <= first, x >= last):
            if outside.sum() > 1:
                axes.plot(x[outside], y[outside], color=line.get_color(), linestyle=line.get_linestyle(), linewidth=0.5)
    return line


def _draw_line(axes: Axes, x: np.ndarray, y: np.ndarray) -> Line2D:
    line = axes.plot(x, y)[0]
    if len(x) < FEWEST_POINTS_WITHOUT_MARKERS:
        line.set_marker("o")
    return line


def _band(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the 95% interval of the rows' mean, or their range if they are too few."""
    if len(values) < FEWEST_SEEDS:
        return values.min(axis=0), values.max(axis=0)

    def mean_curve(rows: Scores) -> np.ndarray:
        return values[rows[0]].mean(axis=-2)

    return stratified_interval(mean_curve, [np.arange(len(values))], resamples=1000)


def _envs_of(groups: Groups) -> list[str]:
    envs: set[str] = set()
    for runs in groups.values():
        envs.update(run.env for run in runs)
    return sorted(envs)


def _split_into_lines(groups: Groups) -> dict[str, list[Run]]:
    """Split the groups by env, and by whether a run has finished. The keys are names for the legend."""
    has_several_envs = len(_envs_of(groups)) > 1
    lines: dict[str, list[Run]] = {}
    for group, runs in groups.items():
        for run in runs:
            words = []
            if group != UNNAMED:
                words.append(group)
            if has_several_envs:
                words.append(f"env={run.env}")
            name = "  ".join(words) or run.env
            if not run.is_finished:
                name += ", unfinished"
            lines.setdefault(name, []).append(run)
    return lines


def _describe_seeds(drawn: int, total: int, metric: str) -> str:
    """Say how many runs a line shows, what its band is, and how many runs it lacks."""
    if drawn >= FEWEST_SEEDS:
        text = f"{drawn} seeds: mean and 95% interval"
    elif drawn > 1:
        text = f"{drawn} seeds: mean and range"
    elif drawn == 1:
        text = "1 seed"
    else:
        text = "no seed"
    if drawn < total:
        text += f"; {total - drawn} more with no {metric} yet"
    return text


def _label_axes(axes: Axes, metric: str, against: str) -> None:
    axes.set_ylabel(AXIS_LABELS.get(metric, metric))
    if against == "steps":
        axes.set_xlabel("steps")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    else:
        axes.set_xlabel("wall time, minutes")
    axes.grid(alpha=0.3)


def _add_legend(axes: Axes, labels: Mapping[Line2D, str]) -> None:
    """Put a legend below the axes."""
    # The texts are set afterwards, since Matplotlib would hide a label that begins with an underscore.
    placeholders = ["x"] * len(labels)
    legend = axes.legend(
        list(labels), placeholders, loc="upper left", bbox_to_anchor=(0, -0.2), frameon=False, fontsize="small"
    )
    for text, label in zip(legend.get_texts(), labels.values(), strict=True):
        text.set_text(textwrap.fill(printable(label), 90))


def _read_curves(name: str, runs: Sequence[Run], metric: str, against: str) -> list[Curve]:
    """Return a curve for each run that has logged the metric, and say how many have not."""
    curves = []
    for run in runs:
        curve = _read_curve(run.folder, metric, against)
        if curve is not None:
            curves.append(curve)
    if len(curves) < len(runs):
        say(f"{printable(name)}: {len(runs) - len(curves)} of {len(runs)} runs have no {metric} yet.")
    return curves


def _read_curve(folder: RunFolder, metric: str, against: str) -> Curve | None:
    """Read a metric from the first of the run's tables that holds it."""
    for table in (folder.metrics, folder.evaluations, folder.episodes):
        steps, values = table.column(metric)
        if len(steps) == 0:
            continue
        x = _downsample(steps)
        if against == "time":
            x = _minutes_at(folder, x)
        return Curve(x, _downsample(values))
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
    return np.interp(steps, np.append(0, logged_steps), np.append(0, seconds)) / 60


def _missing_metric_error(groups: Groups, metric: str) -> InputError:
    """Explain that no run has a value of the metric, which may be misspelt."""
    columns = []
    for runs in groups.values():
        for run in runs:
            for table in run.folder.tables:
                columns += table.header()
    known = list(dict.fromkeys(columns))
    has_logged_nothing = set(known) <= {"step", "return", "length", "mean_return"}
    if has_logged_nothing or metric in known:
        return InputError(f"No run has logged a value of {metric} yet.")
    return InputError(f"There is no metric {metric!r}.{suggest(metric, known)} The runs have: {', '.join(known)}.")
