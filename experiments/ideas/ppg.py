"""Phasic Policy Gradient (Cobbe et al. 2020, arXiv:2009.04416).

The policy and the value have a trunk each. Every few iterations an auxiliary phase goes over all their samples again.
It teaches the value targets to a head on the policy's trunk, while a KL term holds the policy where it is.
For the same phase on one shared trunk, set `auxiliary_interval` and use no module.

Unlike the paper, which takes one epoch in the policy phase on Procgen's large rollouts, this small task takes four.
"""

from dataclasses import dataclass
from typing import Any

import ppo_mx
from experiments.hyperparams.discrete import config as discrete
from ppo_mx.networks import MlpActorCritic, nn


@dataclass(frozen=True, kw_only=True)
class PpgConfig(ppo_mx.Config):
    phase_iterations: int = 32
    """Iterations of PPO before each auxiliary phase."""


class WithAuxiliaryValue(MlpActorCritic):
    def __init__(self, num_outputs: int) -> None:
        super().__init__(num_outputs)
        self.auxiliary_head = nn.Dense(1, weight_initializer="zeros")

    def hybrid_forward(self, F: Any, observations: Any) -> tuple[Any, ...]:
        features, value_features = self.trunk_features(F, observations)
        extras = {"auxiliary_values": self.auxiliary_head(features).reshape((-1,)), "features": features}
        return self.policy_head(features), self.value_head(value_features), extras


def auxiliary_loss(F: Any, data: ppo_mx.LossData, config: PpgConfig) -> dict[str, Any]:
    auxiliary_error = F.square(data.auxiliary_values - data.value_targets)
    value_error = F.square(data.values - data.value_targets)
    loss = 0.5 * (auxiliary_error + value_error) + config.clone_weight * data.kl
    return {"loss": loss, "auxiliary_error": auxiliary_error, "clone_kl": data.kl}


def update(learner: ppo_mx.Learner, batch: ppo_mx.Batch) -> None:
    config = learner.config
    buffer = learner.state.setdefault("buffer", [])
    ppo_mx.ppo_update(learner, batch)
    buffer.append(ppo_mx.auxiliary_samples(batch))
    if len(buffer) == config.phase_iterations:
        samples = ppo_mx.with_current_outputs(learner, ppo_mx.Batch.join(buffer))
        buffer.clear()
        learner.fit(auxiliary_loss, samples, config.auxiliary_epochs, optimizer=config.optimizer)


config = PpgConfig(**vars(discrete)).replace(
    env="Acrobot-v1",
    total_steps=100_000,
    epsilon=0,
    epochs=4,
    auxiliary_epochs=6,
    network_factory=WithAuxiliaryValue,
    update_function=update,
    label="PPG",
)
