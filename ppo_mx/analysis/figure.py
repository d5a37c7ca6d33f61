"""Drawing curves."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import EngFormatter

from ppo_mx.analysis.curves import Curve, read_curves, unknown_metric
from ppo_mx.analysis.statistics import interval
from ppo_mx.run_folder.folder import RunFolder

GRID_POINTS = 300
LINE_STYLES = ("-", "--", ":", "-.")


def plot(groups: Mapping[str, Sequence[RunFolder]], metric: str, against: str, path: Path) -> None:
    curves = {label: found for label, runs in groups.items() if (found := read_curves(runs, metric, against))}
    if not curves:
        raise unknown_metric([run for runs in groups.values() for run in runs], metric)
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):  # A $ in a label is text.
        figure = Figure(figsize=(7, 4))
        axes = figure.subplots()
        axes.set_prop_cycle(cycler(linestyle=LINE_STYLES) * matplotlib.rcParams["axes.prop_cycle"])
        for label, members in curves.items():
            count = "1 seed" if len(members) == 1 else f"{len(members)} seeds"
            draw(axes, members, textwrap.fill(f"{label} ({count})", 90))
        axes.set(xlabel="steps" if against == "steps" else "wall time, minutes", ylabel=metric)
        if against == "steps":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        axes.legend(loc="upper left", bbox_to_anchor=(0, -0.15), frameon=False, fontsize="small")
        figure.savefig(path, dpi=130, bbox_inches="tight")


def draw(axes: Axes, curves: Sequence[Curve], label: str) -> None:
    """One run as it is. For several, the mean of those that reach each point, and its interval where all do."""
    if len(curves) == 1:
        axes.plot(*curves[0], label=label, marker="o" if len(curves[0][0]) < 10 else "")
        return
    points = np.unique(np.concatenate([x for x, _ in curves]))
    grid = points[np.unique(np.linspace(0, len(points) - 1, GRID_POINTS).astype(int))]
    table = np.array([np.interp(grid, x, y, left=np.nan, right=np.nan) for x, y in curves])
    (line,) = axes.plot(grid, np.nanmean(table, axis=0), label=label, marker="o" if len(grid) < 10 else "")
    axes.fill_between(grid, *interval(table, np.mean, resamples=1000), color=line.get_color(), alpha=0.2, linewidth=0)
