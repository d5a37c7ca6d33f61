"""Drawing learning curves, performance profiles and bars, at the size at which a paper prints them."""

import functools
import io
import math
import textwrap
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from ppo_mx.analysis.curves import Curve, Line, Panel
from ppo_mx.analysis.formats import printable
from ppo_mx.analysis.statistics import FEWEST_SEEDS, Scores, has_enough_seeds, performance_profile, stratified_interval
from ppo_mx.errors import InputError

METRIC_LABELS = {
    "return_mean": "training return\n(last 100 episodes)",
    "mean_return": "evaluation return",
    "return": "training return\nof each episode",
    "policy_kl": "KL, old to new policy",
    "approx_kl": "approximate KL",
    "clip_fraction": "clip fraction",
    "explained_variance": "explained variance",
    "value_std": "standard deviation\nof values",
}
AXIS_LABELS = {"steps": "steps", "frames": "frames", "time": "wall time, minutes"}
# In inches: a column of a two-column paper, and the text of a one-column paper.
COLUMN_WIDTH = 3.25
TEXT_WIDTH = 5.5
CHARACTERS_PER_INCH = 15
GRID_POINTS = 300  # of a mean or a profile
FEWEST_POINTS_WITHOUT_MARKERS = 10
LINE_STYLES = ("-", "--", "-.")  # Dots are for unfinished runs.
STYLE: dict[Any, Any] = {
    "text.parse_math": True,  # A log axis needs it. `_literal` escapes the $ in a label.
    "text.usetex": False,
    "pdf.fonttype": 42,  # TrueType, since publishers refuse the default, Type 3.
    "ps.fonttype": 42,
    "svg.fonttype": "none",
    "savefig.dpi": 250,
    "font.size": 7,
    "axes.titlesize": 8,
    "axes.linewidth": 0.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.1,
    "lines.markersize": 2.5,
    "grid.alpha": 0.3,
    "grid.linewidth": 0.5,
}


class PaperFigure(Figure):
    """A figure that is saved in our style wherever that happens, and that a notebook shows without pyplot."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__(figsize=(width, height), layout="constrained")

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with matplotlib.rc_context(STYLE):
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=150)
        return image.getvalue()


@matplotlib.rc_context(STYLE)
def plot_panels(panels: Sequence[Panel], methods: Sequence[str], against: str, width: float | None = None) -> Figure:
    """Draw the panels over one legend. A method has one colour in all, by its place in `methods`."""
    if width is None:
        width = COLUMN_WIDTH if len(panels) == 1 else TEXT_WIDTH
    if not 2 <= width <= 50:
        raise InputError(f"The width is in inches, and must lie between 2 and 50, not {width}.")
    env_count = len({panel.env for panel in panels})
    has_one_metric = env_count == len(panels)
    columns = _count_columns(len(panels), env_count, width)
    rows = math.ceil(len(panels) / columns)
    panel_height = min(0.85 * width / columns, 1.9)
    figure = PaperFigure(width, rows * panel_height + 0.3)

    shares_metric_label = has_one_metric and rows > 1
    if shares_metric_label:
        figure.supylabel(_metric_label(panels[0].metric, rows * panel_height).replace("\n", " "), size="medium")
    shares_title = env_count == 1
    if shares_title:
        figure.suptitle(_wrap(panels[0].env, width - 0.5), size=STYLE["axes.titlesize"])
    styles = {method: _style(index) for index, method in enumerate(methods)}
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(rows, columns, index + 1)
        for line, curves in panel.lines.items():
            draw(axes, curves, _line_style(line, styles))
        _set_ticks(axes, against, width / columns)
        _fit_axis_to_metric(axes, panel.metric)
        if not shares_title:
            scale = min(width / columns / 1.25, 1)  # A small panel gets smaller type.
            axes.set_title(_wrap(panel.env, width / columns / scale), size=scale * STYLE["axes.titlesize"], pad=3)
        if not has_one_metric or (index == 0 and not shares_metric_label):
            axes.set_ylabel(_metric_label(panel.metric, panel_height))
        if index + columns >= len(panels):
            axes.set_xlabel(AXIS_LABELS[against])
    _add_curve_legend(figure, panels, styles)
    return figure


def _count_columns(panel_count: int, env_count: int, width: float) -> int:
    """Return how many panels stand side by side. Many envs get smaller panels, so that they fit on a page."""
    narrowest = min(max(6.5 / math.sqrt(panel_count), 0.9), 1.5)
    most = max(int(width / narrowest), 1)
    if 1 < env_count <= most:  # Each metric then has a row.
        return env_count
    rows = math.ceil(panel_count / most)
    return math.ceil(panel_count / rows)


def _style(index: int) -> dict[str, Any]:
    colors = matplotlib.color_sequences["tab10"]
    turn, place = divmod(index, len(colors))
    return {"color": colors[place], "linestyle": LINE_STYLES[turn % len(LINE_STYLES)]}


def _line_style(line: Line, styles: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    if line.is_finished:
        return styles[line.method]
    return styles[line.method] | {"linestyle": ":"}


def _set_ticks(axes: Axes, against: str, inches: float) -> None:
    tick_count = min(round(2.2 * inches), 6)
    axes.xaxis.set_major_locator(MaxNLocator(tick_count, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(tick_count + 1, steps=[1, 2, 5, 10]))
    if against != "time":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if np.ptp(axes.get_ylim()) >= 1000:
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.tick_params(labelsize=6, length=2, width=0.5, pad=2)
    axes.set_xlim(left=0)
    axes.grid(True)


def _fit_axis_to_metric(axes: Axes, metric: str) -> None:
    """Give the KL a log axis and end the explained variance's at -1, so that extremes do not flatten their curves."""
    lowest, highest = axes.dataLim.intervaly
    if metric == "policy_kl" and highest > 0:
        axes.set_yscale("log")
    if metric == "explained_variance" and lowest < -1 < highest:
        axes.set_ylim(-1, 1.05)


def _metric_label(metric: str, inches: float) -> str:
    return METRIC_LABELS.get(metric) or _wrap(metric, inches)


def _wrap(text: str, inches: float) -> str:
    return _literal(textwrap.fill(printable(text), int(inches * CHARACTERS_PER_INCH), break_on_hyphens=False))


def _literal(text: str) -> str:
    """Return text that Matplotlib will not read as a formula."""
    return text.replace("$", r"\$")


def _add_curve_legend(figure: Figure, panels: Sequence[Panel], styles: Mapping[str, dict[str, Any]]) -> None:
    """Name each line with its number of seeds, and say what the bands are."""
    seed_counts: dict[Line, set[int]] = {}
    for panel in panels:
        for line, curves in panel.lines.items():
            seed_counts.setdefault(line, set()).add(len(curves))
    entries = {}
    for method in styles:
        for line in (Line(method, True), Line(method, False)):
            if line in seed_counts:
                entries[Line2D([], [], **_line_style(line, styles))] = _describe_line(line, seed_counts[line])
    _add_legend(figure, entries, _describe_bands(set().union(*seed_counts.values())))


def _describe_line(line: Line, seed_counts: Collection[int]) -> str:
    seeds = f"{max(seed_counts)} seeds"
    if len(seed_counts) > 1:
        seeds = f"{min(seed_counts)} to {seeds}"
    elif max(seed_counts) == 1:
        seeds = "1 seed"
    if line.is_finished:
        return f"{line.method} ({seeds})"
    return f"{line.method}, unfinished ({seeds})"


def _describe_bands(seed_counts: Collection[int]) -> str:
    counts = [count for count in seed_counts if count > 1]
    if not counts:
        return ""
    if max(counts) < FEWEST_SEEDS:
        return "Line: mean of the seeds. Band: their range."
    if min(counts) >= FEWEST_SEEDS:
        return "Line: mean of the seeds. Band: 95% bootstrap interval."
    return f"Line: mean of the seeds. Band: 95% bootstrap interval, or the range if under {FEWEST_SEEDS} seeds."


def _add_legend(figure: Figure, entries: Mapping[Line2D, str], title: str) -> None:
    """Put a legend below the panels, in as many columns as fit, and make the figure taller by its height."""
    width, height = figure.get_size_inches()
    labels = [_wrap(label, width - 0.5) for label in entries.values()]
    entry_width = max(len(label) for label in labels) / CHARACTERS_PER_INCH + 0.5
    # The texts are set afterwards, since Matplotlib would hide a label that begins with an underscore.
    legend = figure.legend(
        list(entries),
        ["x"] * len(labels),
        loc="outside lower center",
        ncols=max(min(int(width / entry_width), len(labels)), 1),
        title=_wrap(title, width + 0.4),
        frameon=False,
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    figure.set_figheight(height + legend.get_window_extent().height / figure.dpi)


def draw(axes: Axes, curves: Sequence[Curve], style: Mapping[str, Any]) -> None:
    """Draw the runs' mean and band where all have data, and each run alone elsewhere."""
    if len(curves) == 1:
        _draw_line(axes, *curves[0], style)
        return

    first = max(x[0] for x, _ in curves)
    last = min(x[-1] for x, _ in curves)
    points = np.unique(np.concatenate([x for x, _ in curves]))
    points = points[(first <= points) & (points <= last)]
    if len(points) > GRID_POINTS:
        points = points[np.linspace(0, len(points) - 1, GRID_POINTS).astype(int)]
    values = np.array([np.interp(points, x, y) for x, y in curves])
    _draw_line(axes, points, values.mean(axis=0), style)
    low, high = _band(values)
    axes.fill_between(points, low, high, color=style["color"], alpha=0.2, linewidth=0)

    for x, y in curves:
        for outside in (x <= first, x >= last):
            if outside.sum() > 1:
                axes.plot(x[outside], y[outside], linewidth=0.4, **style)


def _draw_line(axes: Axes, x: np.ndarray, y: np.ndarray, style: Mapping[str, Any]) -> None:
    line = axes.plot(x, y, **style)[0]
    if len(x) < FEWEST_POINTS_WITHOUT_MARKERS:
        line.set_marker("o")


def _band(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the 95% interval of the rows' mean, or their range if they are too few."""
    if len(values) < FEWEST_SEEDS:
        return values.min(axis=0), values.max(axis=0)

    def mean_curve(rows: Scores) -> np.ndarray:
        return values[rows[0]].mean(axis=-2)

    return stratified_interval(mean_curve, [np.arange(len(values))], resamples=1000)


@matplotlib.rc_context(STYLE)
def plot_profiles(by_scale: Mapping[str, Mapping[str, Scores]]) -> Figure:
    """Draw each method's performance profile, with a panel for each scale."""
    figure = PaperFigure(TEXT_WIDTH, 2.4)
    entries: dict[Line2D, str] = {}
    title = ""
    for number, (scale, methods) in enumerate(by_scale.items(), start=1):
        axes = figure.add_subplot(1, len(by_scale), number, xlabel=_literal(scale), ylabel="fraction of runs above it")
        all_scores = np.concatenate([np.concatenate(scores) for scores in methods.values()])
        margin = 0.05 * (np.ptp(all_scores) or 1)
        thresholds = np.linspace(all_scores.min() - margin, all_scores.max() + margin, GRID_POINTS)
        profile = functools.partial(performance_profile, thresholds=thresholds)
        for name, scores in methods.items():
            line = axes.plot(thresholds, profile(scores), **_style(len(entries)))[0]
            entries[line] = name
            if has_enough_seeds(scores):
                low, high = stratified_interval(profile, scores, resamples=1000)
                axes.fill_between(thresholds, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
                title = "Band: 95% bootstrap interval."
    _add_legend(figure, entries, title)
    return figure


@matplotlib.rc_context(STYLE)
def plot_fractions(fractions: Mapping[str, float], meaning: str) -> Figure:
    """Draw a bar for each name, from the top down, on an axis from 0 to 1."""
    figure = PaperFigure(TEXT_WIDTH, 0.6 + 0.25 * len(fractions))
    axes = figure.subplots()
    axes.barh([_literal(name) for name in fractions], list(fractions.values()))
    axes.invert_yaxis()
    axes.set(xlabel=meaning, xlim=(0, 1))
    return figure
