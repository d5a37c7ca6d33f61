"""The table with which a sweep ends."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ppo_mx.analysis.runs import Run
from ppo_mx.analysis.scores import LAST, final_score
from ppo_mx.analysis.statistics import Estimate, estimate, pooled_interquartile_mean, pooled_mean


class SweepTable:
    def __init__(self, groups: Mapping[str, Sequence[Run]]) -> None:
        self._rows, self.left_out = [], list[str]()
        for label, runs in groups.items():
            found = {run: final_score(run) for run in sorted(runs, key=lambda run: run.settings["seed"])}
            scores = [score for score in found.values() if score]
            values = [np.array([score.value for score in scores])]
            estimates = [
                estimate(each, values) if scores else None for each in (pooled_mean, pooled_interquartile_mean)
            ]
            counts = [sum(score.record.get(name) or 0 for score in scores) for name in ("capped", "episodes")]
            lacking = [run for run, score in found.items() if not score]
            self._rows.append((label, values[0], estimates, counts, " ".join(run.folder.path.name for run in lacking)))
            self.left_out += [
                f"{run.folder.path} has no score" if run.is_finished else run.unfinished_note for run in lacking
            ]

    def numbers(self) -> list[list[Any]]:
        """`capped` counts the episodes that a time limit ended."""
        columns = [f"{name}{part}" for name in ("mean", "iqm") for part in ("", "_low", "_high")]
        rows = [
            [label, len(values), *(cell for each in estimates for cell in each or [None] * 3), *counts, LAST, lacking]
            for label, values, estimates, counts, lacking in self._rows
        ]
        return [["settings", "seeds", *columns, "capped", "episodes", "shows", "left_out"], *rows]

    def table(self) -> list[list[str]]:
        def shown(each: Estimate | None) -> str:
            return str(each) if each else "-"

        rows = [
            [
                label,
                str(len(values)),
                *map(shown, estimates),
                f"{values.min():.2f} to {values.max():.2f}" if len(values) else "-",
                f"{capped} of {episodes} episodes",
            ]
            for label, values, estimates, (capped, episodes), _ in self._rows
        ]
        return [[LAST, "seeds", "mean", "interquartile mean", "worst and best seed", "capped by a time limit"], *rows]
