"""PPO's loss, and its terms. Every array is (B,): one number for each sample."""

from typing import Any

from ppo_mx.algorithm.value_bins import target_histogram
from ppo_mx.arrays import Tensor
from ppo_mx.config import Config
from ppo_mx.fields import LossData

MAX_LOG_RATIO = 20.0


def ppo_loss(F: Any, data: LossData, config: Config) -> dict[str, Tensor]:
    """The default `loss_function`. It returns (B,) terms. The mean of "loss" is minimised, and each mean is logged.

    Args:
        F: MXNet's `sym` on the fast path, and its `nd` with `eager`.
        data: The samples, and the network's outputs for them.
        config: The run's settings.
    """
    log_ratios = log_ratio(F, data.log_probs, data.old_log_probs)
    policy_loss = clipped_surrogate_loss(F, log_ratios, data.advantages, data.clip_range)
    loss = policy_loss - data.entropy_weight * data.entropy

    if config.baseline == "fitted":  # The network's value is unused: the baseline's error is only reported.
        value_loss = value_error(F, data.old_values, data.value_targets, _huber_delta(config))
    elif config.value_clip_range is None:
        value_loss = _unclipped_error(F, data, config)
    elif config.value_bins:
        error = _unclipped_error(F, data, config)
        is_cut = is_past_clip_range(F, data.values, data.old_values, data.value_targets, data.value_clip_range)
        value_loss = F.where(is_cut, F.stop_gradient(error), error)
    else:
        value_loss = clipped_value_loss(
            F, data.values, data.old_values, data.value_targets, data.value_clip_range, _huber_delta(config)
        )
    if config.baseline == "critic":
        loss = loss + data.value_weight * value_loss

    return {
        "loss": loss,
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": data.entropy,
        "approx_kl": approximate_kl(F, log_ratios),
        "clip_fraction": F.abs(F.expm1(log_ratios)) > data.clip_range,
    }


def auxiliary_loss(F: Any, data: LossData, config: Config) -> dict[str, Tensor]:
    """The value's error without a clip, and a KL that holds the policy where it was when the phase began."""
    error = _unclipped_error(F, data, config)
    loss = data.value_weight * error + config.clone_weight * data.kl
    return {"loss": loss, "auxiliary_value_loss": error, "auxiliary_kl": data.kl}


def _unclipped_error(F: Any, data: LossData, config: Config) -> Tensor:
    if config.value_bins:
        return -F.sum(target_histogram(F, data.value_targets, config.value_bins) * data.value_log_probs, axis=1)
    return value_error(F, data.values, data.value_targets, _huber_delta(config))


def _huber_delta(config: Config) -> float | None:
    return config.huber_delta if config.value_loss == "huber" else None


def log_ratio(F: Any, log_probs: Tensor, old_log_probs: Tensor) -> Tensor:
    """Capped, as float32's exp overflows at 89, and an infinite ratio makes even a clipped gradient NaN."""
    return F.minimum(F.elemwise_sub(log_probs, old_log_probs), MAX_LOG_RATIO)


def clipped_surrogate_loss(F: Any, log_ratios: Tensor, advantages: Tensor, clip_range: Tensor) -> Tensor:
    """-min(r A, clip(r, 1 - c, 1 + c) A) (Schulman et al. 2017, arXiv:1707.06347).

    That equals -min(r A, A + c |A|), which takes half as many operators.
    """
    costs = -advantages
    return F.maximum(F.elemwise_mul(F.exp(log_ratios), costs), costs - clip_range * F.abs(costs))


def value_error(F: Any, values: Tensor, targets: Tensor, huber_delta: float | None = None) -> Tensor:
    """e^2; or Huber's e^2 / 2 up to |e| = delta, and delta (|e| - delta / 2) beyond."""
    errors = F.elemwise_sub(values, targets)
    if huber_delta is None:
        return F.square(errors)
    quadratic_part = F.clip(errors, -huber_delta, huber_delta)
    return quadratic_part * (errors - 0.5 * quadratic_part)


def clipped_value_loss(
    F: Any,
    values: Tensor,
    old_values: Tensor,
    targets: Tensor,
    clip_range: Tensor,
    huber_delta: float | None = None,
) -> Tensor:
    """The larger error of the new value and of the old value plus the clipped change."""
    # Within the range the two errors are equal, and the first gets the gradient.
    clipped = _clipped_values(F, values, old_values, clip_range)
    return F.maximum(value_error(F, values, targets, huber_delta), value_error(F, clipped, targets, huber_delta))


def is_past_clip_range(F: Any, values: Tensor, old_values: Tensor, targets: Tensor, clip_range: Tensor) -> Tensor:
    """1 where the clipped value has the larger error, so that `clipped_value_loss` has no gradient."""
    clipped = _clipped_values(F, values, old_values, clip_range)
    return F.abs(clipped - targets) > F.abs(F.stop_gradient(values) - targets)


def _clipped_values(F: Any, values: Tensor, old_values: Tensor, clip_range: Tensor) -> Tensor:
    return F.minimum(F.maximum(F.stop_gradient(values), old_values - clip_range), old_values + clip_range)


def approximate_kl(F: Any, log_ratios: Tensor) -> Tensor:
    """r - 1 - log r: never negative, and its mean over the old policy's samples is KL(old, new)."""
    return F.expm1(log_ratios) - log_ratios
