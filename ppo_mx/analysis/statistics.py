"""Estimates over seeds, with 95% percentile bootstrap intervals."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import stats

ATARI_5 = {
    "BattleZone": 0.381975,
    "DoubleDunk": 0.067910,
    "NameThisGame": 0.310804,
    "Phoenix": 0.124126,
    "Qbert": 0.080485,
}


def interquartile_mean(samples: np.ndarray, axis: int = 0) -> Any:
    """The mean without the lowest and the highest quarter (Agarwal et al. 2021, arXiv:2108.13264)."""
    return stats.trim_mean(samples, 0.25, axis=axis)


def interval(samples: np.ndarray, statistic: Callable[..., Any], resamples: int = 10_000) -> tuple[Any, Any]:
    """Along the first axis, which holds at least two seeds."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Equal scores, or curves of unequal length, are no fault.
        result = stats.bootstrap(
            (samples,), statistic, n_resamples=resamples, batch=100, method="percentile", rng=np.random.default_rng(0)
        )
    return tuple(result.confidence_interval)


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


def atari_5(human_normalized: Mapping[str, float]) -> float:
    """The median over 57 games, in percent, as five predict it (Aitchison et al. 2023, arXiv:2210.02019)."""
    logs = [weight * math.log10(1 + max(100 * human_normalized[game], 0)) for game, weight in ATARI_5.items()]
    return 10 ** sum(logs) - 1
