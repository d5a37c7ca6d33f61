"""A value as the mean of a distribution over bins, trained by HL-Gauss (Farebrother et al. 2024, arXiv:2403.03950).

The bins are equally wide in sign(v) (sqrt(1 + |v|) - 1), so they are finest near 0.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ppo_mx.arrays import LossData, Tensor
from ppo_mx.errors import InputError

OUTER_EDGE = 5.0  # That is a value of 35, in deviations of the return.
DEVIATION = 0.75  # of a target's Gaussian, in bins


class BinnedValue:
    """The `ValueHead` of the `value_bins` setting. The network gives a logit for each bin."""

    name = "binned_value"
    initial_gain = 0.01  # The logits begin near 0, as the policy's do.

    def __init__(self, bins: int) -> None:
        self.width = bins
        self.constants: Mapping[str, np.ndarray] = {"values": bin_values(bins)[None]}

    def read(self, F: Any, outputs: Tensor, constants: Mapping[str, Tensor]) -> dict[str, Tensor]:
        log_probs = F.log_softmax(outputs.reshape((0, -1)), temperature=1.0)  # Any temperature avoids oneDNN's kernel.
        values = F.sum(F.broadcast_mul(F.exp(log_probs), constants["values"]), axis=1)
        return {"values": values, "value_log_probs": log_probs}

    def check_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        if shapes["value_log_probs"] != (self.width,):
            raise InputError(
                f"With value_bins the network must return logits of shape (B, {self.width}) in place of values. "
                "For a network with one value, set --value-bins none."
            )

    def error(self, F: Any, data: LossData) -> Tensor:
        return -F.sum(target_histogram(F, data.value_targets, self.width) * data.value_log_probs, axis=1)

    def clipped_error(self, F: Any, data: LossData, clipped_values: Tensor) -> Tensor:
        error = self.error(F, data)
        is_cut = F.abs(clipped_values - data.value_targets) > F.abs(F.stop_gradient(data.values) - data.value_targets)
        return F.where(is_cut, F.stop_gradient(error), error)


def bin_values(bins: int) -> np.ndarray:
    """Return what each bin stands for. Squaring adds a target's variance to its mean, so that is taken off."""
    width = 2 * OUTER_EDGE / bins
    centers = width * (np.arange(bins) - (bins - 1) / 2)
    return np.sign(centers) * ((np.abs(centers) + 1) ** 2 - 1 - width**2 * (DEVIATION**2 + 1 / 12))


def largest_value(bins: int | None) -> float:
    """Return the largest value whose Gaussian lies within the bins, up to 3 deviations. No bins set no limit."""
    if not bins:
        return math.inf
    squeezed = OUTER_EDGE - 3 * DEVIATION * 2 * OUTER_EDGE / bins
    return (squeezed + 1) ** 2 - 1


def target_histogram(F: Any, targets: Tensor, bins: int) -> Tensor:
    """Return (B, bins): the mass of a Gaussian around each target that falls into each bin."""
    squeezed = F.clip(F.sign(targets) * (F.sqrt(1 + F.abs(targets)) - 1), -OUTER_EDGE, OUTER_EDGE)
    places = (squeezed + OUTER_EDGE) * (bins / (2 * OUTER_EDGE))
    distances = F.broadcast_sub(F.arange(bins + 1).reshape((1, -1)), places.reshape((-1, 1)))
    below = F.erf(distances / (DEVIATION * math.sqrt(2)))
    masses = F.slice_axis(below, axis=1, begin=1, end=None) - F.slice_axis(below, axis=1, begin=0, end=bins)
    return F.broadcast_div(masses, F.sum(masses, axis=1, keepdims=True))
