"""PPO with an adaptive KL penalty in place of the clip (Schulman et al. 2017, arXiv:1707.06347, section 4).

The policy's loss is -r A + beta KL(old, new). After each update, beta doubles or halves to keep the KL near a target.
"""

from dataclasses import dataclass
from typing import Any

import ppo_mx
from experiments.hyperparams.discrete import config as discrete


@dataclass(frozen=True, kw_only=True)
class AdaptiveKlConfig(ppo_mx.Config):
    kl_target: float = 0.01
    """The mean KL that an update should have."""


def adapt_beta(rollout: Any, state: dict[str, float], metrics: dict[str, float], config: AdaptiveKlConfig) -> None:
    """`metrics` are those of the last update, and checkpoints save `state`."""
    kl = metrics.get("kl", config.kl_target)
    factor = 2 if kl > 1.5 * config.kl_target else 0.5 if kl < config.kl_target / 1.5 else 1
    state["beta"] = max(state.get("beta", 1.0) * factor, 1e-4)  # From there it can come back in time.
    rollout.beta = state["beta"]


def kl_penalty_loss(F: Any, data: Any, config: AdaptiveKlConfig) -> dict[str, Any]:
    terms = ppo_mx.ppo_loss(F, data, config)
    policy_loss = -F.exp(data.log_probs - data.old_log_probs) * data.advantages + data.beta * data.kl
    loss = policy_loss + data.value_weight * terms["value_loss"] - data.entropy_weight * data.entropy
    return terms | {"loss": loss, "policy_loss": policy_loss, "kl": data.kl, "beta": data.beta}


config = AdaptiveKlConfig(**vars(discrete)).replace(
    loss_function=kl_penalty_loss, rollout_hook=adapt_beta, label="adaptive KL"
)
