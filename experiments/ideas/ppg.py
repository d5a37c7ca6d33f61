"""Phasic Policy Gradient (Cobbe et al. 2020, arXiv:2009.04416).

Every few iterations an auxiliary phase goes over all their samples again. It teaches the value targets to a head on
the policy's trunk, while a KL term holds the policy where it is. The paper's value has a trunk of its own, and here
the config decides. For the phase without that head, set `auxiliary_interval` and use no module.

Unlike the paper, which takes one epoch in the policy phase on Procgen's large rollouts, our small task takes four.
"""

from dataclasses import dataclass
from typing import Any

import ppo_mx
from experiments.hyperparams.discrete import config as discrete
from ppo_mx.networks import ActorCritic, nn


@dataclass(frozen=True, kw_only=True)
class PpgConfig(ppo_mx.Config):
    phase_iterations: int = 32
    """Iterations of PPO before each auxiliary phase."""


def with_auxiliary_value(default_network: ActorCritic) -> ActorCritic:
    return default_network.add_head("auxiliary_values", nn.Dense(1, weight_initializer="zeros"))


def auxiliary_loss(F: Any, data: ppo_mx.LossData, config: PpgConfig) -> dict[str, Any]:
    auxiliary_error = F.square(data.auxiliary_values.reshape((-1,)) - data.value_targets)
    value_error = ppo_mx.value_loss(F, data, config.replace(value_clip_range=None))
    loss = 0.5 * (auxiliary_error + value_error) + config.clone_weight * data.kl
    return {"loss": loss, "auxiliary_error": auxiliary_error, "clone_kl": data.kl}


def update(learner: ppo_mx.Learner, batch: ppo_mx.Batch) -> None:
    config = learner.config
    ppo_mx.ppo_update(learner, batch)
    buffer = learner.state.setdefault("buffer", [])
    # The reward scale moves, so the targets wait in the env's units.
    buffer.append(ppo_mx.auxiliary_samples(batch) | {"value_targets": batch.value_targets * learner.reward_scale})
    if len(buffer) >= config.phase_iterations:
        samples = ppo_mx.with_current_outputs(learner, ppo_mx.Batch.join(buffer))
        samples.value_targets = samples.value_targets / learner.reward_scale
        buffer.clear()
        learner.fit(auxiliary_loss, samples, config.auxiliary_epochs, optimizer=config.optimizer)


def ppg(config: ppo_mx.Config) -> PpgConfig:
    """This phase takes the place of any that the config has, and comes as often."""
    return config.extend(
        PpgConfig,
        network_factory=with_auxiliary_value,
        update_function=update,
        phase_iterations=config.auxiliary_interval or PpgConfig.phase_iterations,
        auxiliary_interval=None,
        baseline="critic",
    )


config = ppg(discrete).replace(
    env="Acrobot-v1", total_steps=100_000, epsilon=0, epochs=4, auxiliary_epochs=6, label="PPG"
)
