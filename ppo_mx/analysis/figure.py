"""Drawing curves."""

import functools
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import EngFormatter

from ppo_mx.analysis.curves import Curve, read_curves, unknown_metric
from ppo_mx.analysis.formats import printable
from ppo_mx.analysis.runs import Run
from ppo_mx.analysis.statistics import FEWEST_SEEDS, Scores, performance_profile, stratified_interval
from ppo_mx.messages import say

Groups = Mapping[str, Sequence[Run]]
MEANINGS = {
    "return_mean": "training return, last 100 episodes",
    "mean_return": "evaluation return",
    "return": "training return of each episode",
}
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


def _legend_below(axes: Axes, labels: Mapping[Any, str]) -> None:
    """Labels are handed over, since Matplotlib would hide those that begin with an underscore."""
    legend = axes.legend(
        list(labels), ["x"] * len(labels), loc="upper left", bbox_to_anchor=(0, -0.2), frameon=False, fontsize="small"
    )
    for text, label in zip(legend.get_texts(), labels.values(), strict=True):
        text.set_text(textwrap.fill(printable(label), 90))


def _draw_groups(axes: Axes, groups: Groups, metric: str, against: str) -> dict[Any, str]:
    """One line for each group, and its label, which tells of runs that have no value."""
    labels = {}
    for label, runs in groups.items():
        curves = read_curves([run.folder for run in runs], metric, against)
        band = "95% interval" if len(curves) >= FEWEST_SEEDS else "range"
        count = f"{len(curves)} seeds: mean and {band}" if len(curves) > 1 else "1 seed" if curves else "no seed"
        lacking = f"; {len(runs) - len(curves)} more with no {metric} yet" if len(curves) < len(runs) else ""
        if lacking:
            say(f"{printable(label)}: {len(runs) - len(curves)} of {len(runs)} runs have no {metric} yet.")
        labels[draw(axes, curves)] = f"{label} ({count}{lacking})"
    axes.set(xlabel="steps" if against == "steps" else "wall time, minutes", ylabel=MEANINGS.get(metric, metric))
    if against == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    return labels


def plot(groups: Groups, metric: str, against: str, path: Path) -> None:
    """A run that is unfinished never shares a mean with one that has finished."""
    apart = {
        label + suffix: part
        for label, runs in groups.items()
        for suffix, is_finished in (("", True), (", unfinished", False))
        if (part := [run for run in runs if run.is_finished == is_finished])
    }
    with _figure(path) as figure:
        axes = figure.subplots()
        labels = _draw_groups(axes, apart, metric, against)
        if not any(np.size(line.get_xdata()) for line in axes.lines):
            raise unknown_metric([run.folder for runs in groups.values() for run in runs], metric)
        _legend_below(axes, labels)


def plot_grid(groups_by_env: Mapping[str, Groups], path: Path) -> None:
    """Every env has the same groups, some of which may be empty."""
    columns = min(len(groups_by_env), max(3, math.ceil(len(groups_by_env) ** 0.5)))
    rows = math.ceil(len(groups_by_env) / columns)
    with _figure(path, 4 * columns, 3 * rows) as figure:
        figure.subplots_adjust(hspace=0.5, wspace=0.35)
        for number, (env, groups) in enumerate(groups_by_env.items()):
            axes = figure.add_subplot(rows, columns, number + 1, title=printable(env))
            lines = _draw_groups(axes, groups, "return_mean", "steps")
        seeds = {name: sorted({len(each[name]) for each in groups_by_env.values()} - {0}) for name in groups}
        labels = [f"{name} (seeds: {' or '.join(map(str, counts))})" for name, counts in seeds.items()]
        _legend_below(figure.axes[(rows - 1) * columns], dict(zip(lines, labels, strict=True)))


def plot_profiles(by_scale: Mapping[str, Mapping[str, Scores]], path: Path) -> None:
    with _figure(path, 7 * len(by_scale)) as figure:
        for number, (scale, methods) in enumerate(by_scale.items(), 1):
            axes = figure.add_subplot(1, len(by_scale), number, xlabel=scale, ylabel="share of runs above it")
            everything = np.concatenate([seeds for scores in methods.values() for seeds in scores])
            margin = 0.05 * (np.ptp(everything) or 1)
            thresholds = np.linspace(everything.min() - margin, everything.max() + margin, GRID_POINTS)
            profile = functools.partial(performance_profile, thresholds=thresholds)
            for scores in methods.values():
                (line,) = axes.plot(thresholds, profile(scores))
                if min(map(len, scores)) >= FEWEST_SEEDS:
                    band = stratified_interval(profile, scores, resamples=1000)
                    axes.fill_between(thresholds, *band, color=line.get_color(), alpha=0.2, linewidth=0)
            _legend_below(axes, dict(zip(axes.lines, methods, strict=True)))


def plot_shares(shares: Mapping[str, float], meaning: str, path: Path) -> None:
    with _figure(path, 6, 1 + 0.4 * len(shares)) as figure:
        axes = figure.subplots()
        axes.barh(list(shares)[::-1], list(shares.values())[::-1])
        axes.set(xlabel=meaning, xlim=(0, 1))


def draw(axes: Axes, curves: Sequence[Curve]) -> Any:
    """One run as it is. For several, their mean where all have data, and elsewhere each alone. Return the line."""
    if len(curves) < 2:
        x, y = curves[0] if curves else (np.empty(0), np.empty(0))
        return axes.plot(x, y, marker="o" if 0 < len(x) < 10 else "")[0]
    points = np.unique(np.concatenate([x for x, _ in curves]))
    first, last = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    points = points[(first <= points) & (points <= last)]
    grid = points[np.unique(np.linspace(0, len(points) - 1, min(GRID_POINTS, len(points))).astype(int))]
    table = np.array([np.interp(grid, x, y) for x, y in curves])
    (line,) = axes.plot(grid, table.mean(axis=0), marker="o" if len(grid) < 10 else "")
    band = table.min(axis=0), table.max(axis=0)
    if len(curves) >= FEWEST_SEEDS:
        band = stratified_interval(lambda seeds: table[seeds[0]].mean(axis=-2), [np.arange(len(table))], resamples=1000)
    axes.fill_between(grid, *band, color=line.get_color(), alpha=0.2, linewidth=0)
    for x, y in curves:
        for outside in (part for part in (x <= first, x >= last) if part.sum() > 1):
            axes.plot(x[outside], y[outside], color=line.get_color(), linestyle=line.get_linestyle(), linewidth=0.5)
    return line
