"""The terms of PPO's loss, for each sample. Samples are (B,) and clip ranges are (1,).

Samples meet only in `elemwise_*` operators, which refuse unequal shapes. The usual operators
would broadcast (B,) against (B, 1) to (B, B) in silence.
"""

from typing import Any

from ppo_mx.backend.engine import Tensor

MAX_LOG_RATIO = 20.0


def _clip(F: Any, values: Tensor, limit: Tensor) -> Tensor:
    return F.broadcast_minimum(F.broadcast_maximum(values, -limit), limit)


def log_ratio(F: Any, log_probs: Tensor, old_log_probs: Tensor) -> Tensor:
    """Capped, as float32's exp overflows at 89, and an infinite ratio makes even a clipped gradient NaN."""
    return F.minimum(F.elemwise_sub(log_probs, old_log_probs), MAX_LOG_RATIO)


def clipped_surrogate_loss(F: Any, log_ratios: Tensor, advantages: Tensor, clip_range: Tensor) -> Tensor:
    """-min(r A, clip(r, 1 - c, 1 + c) A) (Schulman et al. 2017, arXiv:1707.06347)."""
    ratios = F.exp(log_ratios)
    clipped = 1 + _clip(F, ratios - 1, clip_range)
    return -F.minimum(F.elemwise_mul(ratios, advantages), F.elemwise_mul(clipped, advantages))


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
    clipped = old_values + _clip(F, F.elemwise_sub(values, old_values), clip_range)
    return F.maximum(value_error(F, values, targets, huber_delta), value_error(F, clipped, targets, huber_delta))


def approximate_kl(F: Any, log_ratios: Tensor) -> Tensor:
    """r - 1 - log r: never negative, and its mean over the old policy's samples is KL(old, new)."""
    return F.expm1(log_ratios) - log_ratios


def is_clipped(F: Any, log_ratios: Tensor, clip_range: Tensor) -> Tensor:
    return F.broadcast_greater(F.abs(F.expm1(log_ratios)), clip_range)
