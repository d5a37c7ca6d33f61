"""The table with which a sweep ends."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ppo_mx.analysis.statistics import interquartile_mean, interval
from ppo_mx.run_folder.folder import RunFolder

STATISTICS: dict[str, Callable[..., Any]] = {"mean": np.mean, "iqm": interquartile_mean}


def summarize(scores: Sequence[float]) -> dict[str, float | None]:
    """One score for each seed. An interval needs two."""
    summary: dict[str, float | None] = {}
    for name, statistic in STATISTICS.items():
        low, high = map(float, interval(np.array(scores), statistic)) if len(scores) > 1 else (None, None)
        estimate = float(statistic(np.array(scores))) if scores else None
        summary |= {name: estimate, f"{name}_low": low, f"{name}_high": high}
    return summary


def sweep_numbers(groups: Mapping[str, Sequence[RunFolder]]) -> list[list[Any]]:
    """`capped` counts the episodes that a time limit ended."""
    rows = []
    for label, runs in groups.items():
        scores = [run.read_score() or {} for run in runs]
        counts = {name: sum(score.get(name, 0) for score in scores) for name in ("capped", "episodes")}
        rows.append(
            {"settings": label, "seeds": len(runs), **summarize([score["mean_return"] for score in scores]), **counts}
        )
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def sweep_table(groups: Mapping[str, Sequence[RunFolder]]) -> list[list[str]]:
    rows = [["settings", "seeds", "mean [95% interval]", "interquartile mean [95% interval]", "capped by a time limit"]]
    for label, seeds, *estimates, capped, episodes in sweep_numbers(groups)[1:]:
        cells = ["-" if value is None else f"{value:.2f}" for value in estimates]
        intervals = ["{} [{}, {}]".format(*cells[start : start + 3]) for start in (0, 3)]
        rows.append([label, str(seeds), *intervals, f"{capped} of {episodes} episodes"])
    return rows
