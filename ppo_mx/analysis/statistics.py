"""Estimates over seeds, with 95% percentile bootstrap intervals."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

ATARI_5 = {
    "BattleZone": 0.381975,
    "DoubleDunk": 0.067910,
    "NameThisGame": 0.310804,
    "Phoenix": 0.124126,
    "Qbert": 0.080485,
}
ATARI_3_VAL = {"Assault": 0.335253, "MsPacman": 0.423638, "YarsRevenge": 0.191618}
FEWEST_SEEDS = 5  # With fewer, a bootstrap interval is little more than their range, and far too narrow.


def interquartile_mean(samples: np.ndarray, axis: int = 0) -> Any:
    """The mean without the lowest and the highest quarter (Agarwal et al. 2021, arXiv:2108.13264)."""
    return stats.trim_mean(samples, 0.25, axis=axis)


Scores = Sequence[np.ndarray]
"""One array for each env, whose last axis holds its seeds. Any axes before that are resamples."""


def pooled_interquartile_mean(scores: Scores) -> Any:
    return interquartile_mean(np.concatenate(scores, axis=-1), axis=-1)


def probability_of_improvement(ours: Scores, theirs: Scores) -> Any:
    """The chance, on a random env, that a run of ours beats a run of theirs. A tie counts half."""
    signs = [np.sign(one[..., :, None] - other[..., None, :]) for one, other in zip(ours, theirs, strict=True)]
    return np.mean([(sign.mean(axis=(-2, -1)) + 1) / 2 for sign in signs], axis=0)


def performance_profile(scores: Scores, thresholds: np.ndarray) -> np.ndarray:
    """The share of runs above each threshold. Every env counts alike."""
    return np.mean([(seeds[..., None] > thresholds).mean(axis=-2) for seeds in scores], axis=0)


def stratified_interval(statistic: Callable[..., Any], *methods: Scores, resamples: int = 10_000) -> tuple[Any, Any]:
    """The seeds are resampled within each env, and the envs stay as they are."""
    rng = np.random.default_rng(0)
    batches = [
        statistic(*([rng.choice(seeds, (100, len(seeds))) for seeds in scores] for scores in methods))
        for _ in range(resamples // 100)
    ]
    low, high = np.percentile(np.concatenate(batches), [2.5, 97.5], axis=0)
    return low, high


def predicted_median(human_normalized: Mapping[str, float], weights: Mapping[str, float]) -> float:
    """The median over 57 games, in percent, as a few predict it (Aitchison et al. 2023, arXiv:2210.02019)."""
    logs = [weight * math.log10(1 + max(100 * human_normalized[game], 0)) for game, weight in weights.items()]
    return 10 ** sum(logs) - 1


class Estimate(NamedTuple):
    value: float
    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        return f"{self.value:.2f}" + ("" if self.low is None else f" [{self.low:.2f}, {self.high:.2f}]")


def estimate(statistic: Callable[..., Any], *methods: Scores) -> Estimate:
    """It has an interval only where the seeds can carry one. Resamples that all agree say nothing of its width."""
    if min(len(seeds) for scores in methods for seeds in scores) >= FEWEST_SEEDS:
        low, high = map(float, stratified_interval(statistic, *methods))
        if low < high:
            return Estimate(float(statistic(*methods)), low, high)
    return Estimate(float(statistic(*methods)))


def pooled_mean(scores: Scores) -> Any:
    return np.concatenate(scores, axis=-1).mean(axis=-1)
