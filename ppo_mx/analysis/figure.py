"""Drawing curves."""

import functools
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import EngFormatter

from ppo_mx.analysis.curves import Curve, read_curves, unknown_metric
from ppo_mx.analysis.statistics import Scores, interval, performance_profile, stratified_interval
from ppo_mx.messages import say
from ppo_mx.run_folder.folder import RunFolder

Groups = Mapping[str, Sequence[RunFolder]]
GRID_POINTS = 300
LINE_STYLES = ("-", "--", ":", "-.")


@contextmanager
def _figure(path: Path, width: float = 7, height: float = 4) -> Iterator[Figure]:
    styles = cycler(linestyle=LINE_STYLES) * matplotlib.rcParamsDefault["axes.prop_cycle"]
    # A $ in a label is text.
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none", "axes.prop_cycle": styles}):
        figure = Figure(figsize=(width, height))
        yield figure
        figure.savefig(path, dpi=130, bbox_inches="tight")


def _legend_below(axes: Axes, labels: Sequence[str]) -> None:
    """Labels are handed over, since Matplotlib would hide those that begin with an underscore."""
    legend = axes.legend(
        axes.lines, ["x"] * len(labels), loc="upper left", bbox_to_anchor=(0, -0.2), frameon=False, fontsize="small"
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(textwrap.fill(label, 90))


def _draw_groups(axes: Axes, groups: Groups, metric: str, against: str) -> list[str]:
    """One line for each group. Return the labels, which tell of runs that have no value."""
    labels = []
    for label, runs in groups.items():
        curves = read_curves(runs, metric, against)
        count = "1 seed" if len(curves) == 1 else f"{len(curves)} seeds"
        lacking = f"; {len(runs) - len(curves)} more with no {metric} yet" if len(curves) < len(runs) else ""
        labels.append(f"{label} ({count}{lacking})")
        if lacking:
            say(f"{label}: {len(runs) - len(curves)} of {len(runs)} runs have no {metric}, as before an episode ends.")
        draw(axes, curves)
    axes.set(xlabel="steps" if against == "steps" else "wall time, minutes", ylabel=metric)
    if against == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    return labels


def plot(groups: Groups, metric: str, against: str, path: Path) -> None:
    with _figure(path) as figure:
        axes = figure.subplots()
        labels = _draw_groups(axes, groups, metric, against)
        if not any(np.size(line.get_xdata()) for line in axes.lines):
            raise unknown_metric([run for runs in groups.values() for run in runs], metric)
        _legend_below(axes, labels)


def plot_grid(groups_by_env: Mapping[str, Groups], path: Path) -> None:
    """Every env has the same groups, some of which may be empty."""
    columns = min(len(groups_by_env), max(3, math.ceil(len(groups_by_env) ** 0.5)))
    rows = math.ceil(len(groups_by_env) / columns)
    with _figure(path, 4 * columns, 3 * rows) as figure:
        figure.subplots_adjust(hspace=0.5, wspace=0.35)
        for number, (env, groups) in enumerate(groups_by_env.items()):
            axes = figure.add_subplot(rows, columns, number + 1, title=env)
            _draw_groups(axes, groups, "return_mean", "steps")
        _legend_below(figure.axes[(rows - 1) * columns], list(groups))


def plot_profiles(methods: Mapping[str, Scores], scale: str, path: Path) -> None:
    everything = np.concatenate([seeds for scores in methods.values() for seeds in scores])
    margin = 0.05 * (np.ptp(everything) or 1)
    thresholds = np.linspace(everything.min() - margin, everything.max() + margin, GRID_POINTS)
    profile = functools.partial(performance_profile, thresholds=thresholds)
    with _figure(path) as figure:
        axes = figure.subplots()
        for scores in methods.values():
            (line,) = axes.plot(thresholds, profile(scores))
            band = stratified_interval(profile, scores, resamples=1000)
            axes.fill_between(thresholds, *band, color=line.get_color(), alpha=0.2, linewidth=0)
        axes.set(xlabel=scale, ylabel="share of runs above it")
        _legend_below(axes, list(methods))


def plot_shares(shares: Mapping[str, float], meaning: str, path: Path) -> None:
    with _figure(path, 6, 1 + 0.4 * len(shares)) as figure:
        axes = figure.subplots()
        axes.barh(list(shares)[::-1], list(shares.values())[::-1])
        axes.set(xlabel=meaning, xlim=(0, 1))


def draw(axes: Axes, curves: Sequence[Curve]) -> None:
    """One run as it is. For several, the mean of those that reach each point, and its interval where all do."""
    if len(curves) < 2:
        x, y = curves[0] if curves else (np.empty(0), np.empty(0))
        axes.plot(x, y, marker="o" if 0 < len(x) < 10 else "")
        return
    points = np.unique(np.concatenate([x for x, _ in curves]))
    grid = points[np.unique(np.linspace(0, len(points) - 1, GRID_POINTS).astype(int))]
    table = np.array([np.interp(grid, x, y, left=np.nan, right=np.nan) for x, y in curves])
    (line,) = axes.plot(grid, np.nanmean(table, axis=0), marker="o" if len(grid) < 10 else "")
    axes.fill_between(grid, *interval(table, np.mean, resamples=1000), color=line.get_color(), alpha=0.2, linewidth=0)
