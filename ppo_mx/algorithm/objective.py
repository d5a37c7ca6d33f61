"""PPO's loss on a minibatch, put together from its terms."""

from collections.abc import Mapping
from typing import Any

from ppo_mx.algorithm import loss as losses
from ppo_mx.backend.engine import Tensor
from ppo_mx.config.schedules import highest
from ppo_mx.config.settings import Config

METRICS = ("loss", "policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction")


def behaviour_log_prob(
    F: Any, config: Config, distribution: Any, outputs: Tensor, inputs: Mapping[str, Tensor]
) -> Tensor:
    """The log-probability of the actions as the ratio takes it, old and new alike."""
    mixes = config.epsilon_rule == "mixture" and highest(config.epsilon) > 0
    return distribution.log_prob(F, outputs, inputs["actions"], inputs["epsilon"] if mixes else None)


def ppo_objective(
    F: Any, config: Config, distribution: Any, outputs: Tensor, values: Tensor, inputs: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """The loss, and the METRICS as one vector.

    Both are sums weighted by `inputs["shares"]`, each sample's share of its minibatch. So the pieces
    of a minibatch, on one rank or several, add up to its mean.
    """
    log_probs = behaviour_log_prob(F, config, distribution, outputs, inputs)
    log_ratios = losses.log_ratio(F, log_probs, inputs["old_log_probs"])
    policy_loss = losses.clipped_surrogate_loss(F, log_ratios, inputs["advantages"], inputs["clip_range"])
    entropy = distribution.entropy(F, outputs)

    huber_delta = config.huber_delta if config.value_loss == "huber" else None
    if config.baseline == "fitted":  # The network's value is unused: the baseline's error is only reported.
        value_loss = losses.value_error(F, inputs["old_values"], inputs["value_targets"], huber_delta)
    elif config.value_clip_range is None:
        value_loss = losses.value_error(F, values, inputs["value_targets"], huber_delta)
    else:
        value_loss = losses.clipped_value_loss(
            F, values, inputs["old_values"], inputs["value_targets"], inputs["value_clip_range"], huber_delta
        )

    loss = policy_loss - config.entropy_weight * entropy
    if config.baseline == "critic":
        loss = loss + config.value_weight * value_loss

    seen = F.stop_gradient(log_ratios)
    terms = [F.stop_gradient(term) for term in (loss, policy_loss, value_loss, entropy)]
    table = F.stack(*terms, losses.approximate_kl(F, seen), losses.is_clipped(F, seen, inputs["clip_range"]))
    metrics = F.sum(F.broadcast_mul(table, inputs["shares"].reshape((1, -1))), axis=1)
    return F.sum(F.elemwise_mul(loss, inputs["shares"])), metrics
