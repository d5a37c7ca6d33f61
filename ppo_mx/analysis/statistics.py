"""Estimates over seeds, with 95% percentile bootstrap intervals."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import stats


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
