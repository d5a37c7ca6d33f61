"""PPO's loss, and its terms. Every array is (B,): one number for each sample."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from ppo_mx.algorithm.value_bins import BinnedValue
from ppo_mx.arrays import LossData, Tensor
from ppo_mx.config import Config

MAX_LOG_RATIO = 20.0


def ppo_loss(F: Any, data: LossData, config: Config) -> dict[str, Tensor]:
    """Return PPO's (B,) terms. This is the default `loss_function`.

    The mean of "loss" is minimised, and each term's mean is logged.

    `data.log_probs` and `data.entropy` are those of the action distribution that the network gives now, and
    `data.old_log_probs` of the one that it gave while acting. `data.clip_range` and the two `_weight` fields are the
    settings of those names, at their current values. CleanRL halves the squared value error and this does not, so
    its `vf_coef` of 0.5 is a `value_weight` of 0.25.

    Args:
        F: MXNet's `sym` on the fast path, and its `nd` with `eager`.
        data: The samples, and the network's outputs for them.
        config: The run's settings.
    """
    log_ratios = log_ratio(F, data.log_probs, data.old_log_probs)
    policy_loss = clipped_surrogate_loss(F, log_ratios, data.advantages, data.clip_range)
    loss = policy_loss - data.entropy_weight * data.entropy

    value_losses = value_loss(F, data, config)
    if config.baseline == "critic":
        loss = loss + data.value_weight * value_losses

    return {
        "loss": loss,
        "policy_loss": policy_loss,
        "value_loss": value_losses,
        "entropy": data.entropy,
        "approx_kl": approximate_kl(F, log_ratios),
        "clip_fraction": F.abs(F.expm1(log_ratios)) > data.clip_range,
    }


def log_ratio(F: Any, log_probs: Tensor, old_log_probs: Tensor) -> Tensor:
    """Return the log of PPO's ratio. It is capped, since an infinite ratio makes even a clipped gradient NaN.

    Args:
        F: MXNet's `nd` or `sym`.
        log_probs: (B,), of the policy that is trained.
        old_log_probs: (B,), of the policy that it is compared with.
    """
    return F.minimum(F.elemwise_sub(log_probs, old_log_probs), MAX_LOG_RATIO)


def clipped_surrogate_loss(F: Any, log_ratios: Tensor, advantages: Tensor, clip_range: Tensor) -> Tensor:
    """Return PPO's clipped policy loss (Schulman et al. 2017, arXiv:1707.06347). It is usually written:

        ratio = exp(log_ratios)
        loss = -min(ratio * advantages, clip(ratio, 1 - clip_range, 1 + clip_range) * advantages)

    The clipped term is the smaller only where the ratio has moved too far in the direction that the advantage
    favours. There it is `advantages + clip_range * abs(advantages)`. So this is the same, in half as many operators:

        loss = max(ratio * -advantages, -advantages - clip_range * abs(advantages))

    Args:
        F: MXNet's `nd` or `sym`.
        log_ratios: (B,), as `log_ratio` gives them.
        advantages: (B,).
        clip_range: (B,), or a number.
    """
    costs = -advantages
    return F.maximum(F.elemwise_mul(F.exp(log_ratios), costs), costs - clip_range * F.abs(costs))


def approximate_kl(F: Any, log_ratios: Tensor) -> Tensor:
    """Return r - 1 - log r. It is never negative, and its mean over the old policy's samples is KL(old, new).

    Args:
        F: MXNet's `nd` or `sym`.
        log_ratios: (B,): log r, as `log_ratio` gives it.
    """
    return F.expm1(log_ratios) - log_ratios


def value_loss(F: Any, data: LossData, config: Config) -> Tensor:
    """Return the (B,) loss of the value against `data.value_targets`, before `value_weight`.

    Args:
        F: MXNet's `nd` or `sym`.
        data: As a loss gets it.
        config: It selects the squared, Huber or `value_bins` loss, and any `value_clip_range`.
    """
    head = value_head(config)
    if config.baseline == "fitted":  # The network's value is unused, and the baseline's error is only reported.
        return head.error(F, data | {"values": data.old_values})
    if config.value_clip_range is None:
        return head.error(F, data)
    clipped_values = clip_values(F, data.values, data.old_values, data.value_clip_range)
    return head.clipped_error(F, data, clipped_values)


def value_error(F: Any, values: Tensor, targets: Tensor, huber_delta: float | None = None) -> Tensor:
    """Return e^2; or Huber's e^2 / 2 up to |e| = delta, and delta (|e| - delta / 2) beyond."""
    errors = F.elemwise_sub(values, targets)
    if huber_delta is None:
        return F.square(errors)
    quadratic_part = F.clip(errors, -huber_delta, huber_delta)
    return quadratic_part * (errors - 0.5 * quadratic_part)


def clip_values(F: Any, values: Tensor, old_values: Tensor, clip_range: Tensor) -> Tensor:
    """Return the values, held within `clip_range` of the old ones. No gradient passes."""
    return F.minimum(F.maximum(F.stop_gradient(values), old_values - clip_range), old_values + clip_range)


class ValueHead(Protocol):
    """How the network's value outputs are read and trained. A new one is a file, and a line in `value_head`."""

    name: str
    """Saved weights hold the `constants` under this name."""
    constants: Mapping[str, np.ndarray]
    """Arrays that `read` gets as tensors, by name."""
    width: int
    """How many numbers the network gives for a sample."""
    initial_gain: float
    """Of the orthogonal weights of the layer that gives them."""

    def read(self, F: Any, outputs: Tensor, constants: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the `values` that the network's outputs stand for, and any more fields for the loss."""

    def check_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse a network, given the shapes of one row of what `read` returns."""

    def error(self, F: Any, data: LossData) -> Tensor:
        """Return the loss against `data.value_targets`."""

    def clipped_error(self, F: Any, data: LossData, clipped_values: Tensor) -> Tensor:
        """Return the loss, with no gradient where the clipped value is further from the target."""


class ScalarValue:
    """The usual value head: one number, trained on its squared or Huber error."""

    name = "scalar_value"
    constants: Mapping[str, np.ndarray] = {}
    width = 1
    initial_gain = 1.0

    def __init__(self, huber_delta: float | None = None) -> None:
        self._huber_delta = huber_delta

    def read(self, F: Any, outputs: Tensor, constants: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"values": outputs}

    def check_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Accept any: the shape of `values` is checked for every head."""

    def error(self, F: Any, data: LossData) -> Tensor:
        return value_error(F, data.values, data.value_targets, self._huber_delta)

    def clipped_error(self, F: Any, data: LossData, clipped_values: Tensor) -> Tensor:
        # Within the range the two errors are equal, and the first gets the gradient.
        return F.maximum(self.error(F, data), value_error(F, clipped_values, data.value_targets, self._huber_delta))


def value_head(config: Config) -> ValueHead:
    """Return the value head that the settings choose."""
    if config.value_bins:
        return BinnedValue(config.value_bins)
    if config.value_loss == "huber":
        return ScalarValue(config.huber_delta)
    return ScalarValue()
