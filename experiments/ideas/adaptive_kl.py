"""PPO with an adaptive KL penalty in place of the clip (Schulman et al. 2017, arXiv:1707.06347, section 4).

The policy's loss is -r A + beta KL(old, new). After each update, beta doubles or halves to keep the KL near a target.
Unlike the paper's, our beta has a floor.
"""

from dataclasses import dataclass
from typing import Any

import ppo_mx
from experiments.hyperparams.discrete import config as discrete


@dataclass(frozen=True, kw_only=True)
class AdaptiveKlConfig(ppo_mx.Config):
    kl_target: float = 0.01
    """The mean KL between the policies before and after an update."""


def kl_penalty_loss(F: Any, data: ppo_mx.LossData, config: AdaptiveKlConfig) -> dict[str, Any]:
    terms = ppo_mx.ppo_loss(F, data, config)
    policy_loss = -F.exp(data.log_probs - data.old_log_probs) * data.advantages + data.beta * data.kl
    loss = policy_loss + data.value_weight * terms["value_loss"] - data.entropy_weight * data.entropy
    return terms | {"loss": loss, "policy_loss": policy_loss, "kl": data.kl, "beta": data.beta}


def next_beta(beta: float, kl: float, target: float) -> float:
    if kl > 1.5 * target:
        beta *= 2
    elif kl < target / 1.5:
        beta /= 2
    return max(beta, 1e-4)  # From there it can come back in time.


def update(learner: ppo_mx.Learner, batch: ppo_mx.Batch) -> dict[str, float]:
    if learner.config.loss_function is not None:
        raise ppo_mx.InputError(
            "The adaptive KL penalty has its own loss, and would ignore loss_function. Leave that unset."
        )
    beta = learner.state.get("beta", 1.0)  # Checkpoints save `state`.
    learner.fit(kl_penalty_loss, batch | {"beta": beta})
    kl = learner.fit(kl_penalty_loss, batch | {"beta": beta}, epochs=0)["kl"]
    learner.state["beta"] = next_beta(beta, kl, learner.config.kl_target)
    return {"kl": kl}


def adaptive_kl(config: ppo_mx.Config) -> AdaptiveKlConfig:
    return config.extend(AdaptiveKlConfig, update_function=update, fresh_advantages=False)


config = adaptive_kl(discrete).replace(epsilon=0, label="adaptive KL")
