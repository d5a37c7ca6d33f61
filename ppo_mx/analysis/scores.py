"""The table with which a sweep ends."""

import csv
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ppo_mx.analysis.statistics import interquartile_mean, interval

STATISTICS: dict[str, Callable[..., Any]] = {"mean": np.mean, "iqm": interquartile_mean}


def summarize(scores: Sequence[float]) -> dict[str, float | None]:
    """One score for each seed. An interval needs two."""
    summary: dict[str, float | None] = {}
    for name, statistic in STATISTICS.items():
        low, high = map(float, interval(np.array(scores), statistic)) if len(scores) > 1 else (None, None)
        estimate = float(statistic(np.array(scores))) if scores else None
        summary |= {name: estimate, f"{name}_low": low, f"{name}_high": high}
    return summary


def write_csv(scores: Mapping[str, Sequence[float]], path: Path) -> None:
    """Each label begins with a setting's name, so no spreadsheet takes it for a formula."""
    rows = [{"settings": label, "seeds": len(seeds), **summarize(seeds)} for label, seeds in scores.items()]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def as_text(scores: Mapping[str, Sequence[float]]) -> str:
    rows = [["settings", "seeds", "mean [95% interval]", "interquartile mean [95% interval]"]]
    for label, seeds in scores.items():
        cells = {name: "-" if value is None else f"{value:.2f}" for name, value in summarize(seeds).items()}
        estimates = (f"{cells[name]} [{cells[f'{name}_low']}, {cells[f'{name}_high']}]" for name in STATISTICS)
        rows.append([label, str(len(seeds)), *estimates])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
