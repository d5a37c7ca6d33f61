"""A value as the mean of a distribution over bins, trained by HL-Gauss (Farebrother et al. 2024, arXiv:2403.03950).

The bins are equally wide in sign(v) (sqrt(1 + |v|) - 1), so they are finest near 0.
"""

import math
from typing import Any

import numpy as np

from ppo_mx.arrays import Tensor

VALUE_LOG_PROBS = "value_log_probs"
OUTER_EDGE = 5.0  # That is a value of 35, in deviations of the return.
DEVIATION = 0.75  # of a target's Gaussian, in bins


def bin_values(bins: int) -> np.ndarray:
    """What each bin stands for. Squaring adds a target's variance to its mean, so that is taken off."""
    width = 2 * OUTER_EDGE / bins
    centers = width * (np.arange(bins) - (bins - 1) / 2)
    return np.sign(centers) * ((np.abs(centers) + 1) ** 2 - 1 - width**2 * (DEVIATION**2 + 1 / 12))


def target_histogram(F: Any, targets: Tensor, bins: int) -> Tensor:
    """(B, bins): the share of a Gaussian around each target that falls into each bin."""
    squeezed = F.clip(F.sign(targets) * (F.sqrt(1 + F.abs(targets)) - 1), -OUTER_EDGE, OUTER_EDGE)
    places = (squeezed + OUTER_EDGE) * (bins / (2 * OUTER_EDGE))
    distances = F.broadcast_sub(F.arange(bins + 1).reshape((1, -1)), places.reshape((-1, 1)))
    below = F.erf(distances / (DEVIATION * math.sqrt(2)))
    shares = F.slice_axis(below, axis=1, begin=1, end=None) - F.slice_axis(below, axis=1, begin=0, end=bins)
    return F.broadcast_div(shares, F.sum(shares, axis=1, keepdims=True))
