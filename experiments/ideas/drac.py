"""Data-regularised actor-critic, DrAC (Raileanu et al. 2021, arXiv:2006.12862), with random crops.

PPO's own loss sees the true images, so its ratio stays right. A second pass on shifted images is asked to give
the same policy and value. The authors' code samples an action from the present policy for the first of these terms.
Ours is the exact KL, from the policy that collected the samples.
"""

from dataclasses import dataclass
from typing import Any

import ppo_mx
from experiments.hyperparams.discrete import config as discrete
from experiments.parts import shifted
from experiments.small_envs import Catch


@dataclass(frozen=True, kw_only=True)
class DracConfig(ppo_mx.Config):
    augmentation_weight: float | ppo_mx.Schedule = 0.1
    """The weight of both regularisers. With 0 this is plain PPO."""
    largest_shift: int = 3
    """An image is shifted by up to this many pixels in each direction."""


def drac_loss(F: Any, data: ppo_mx.LossData, config: DracConfig, network: Any) -> dict[str, Any]:
    terms = ppo_mx.ppo_loss(F, data, config)
    augmented = network(data.augmented_observations)
    value_gap = 0.5 * F.square(augmented.values - F.stop_gradient(data.values))
    loss = terms["loss"] + data.augmentation_weight * (augmented.kl + value_gap)
    return terms | {"loss": loss, "augmented_kl": augmented.kl, "augmented_value_gap": value_gap}


def update(learner: ppo_mx.Learner, batch: ppo_mx.Batch) -> None:
    if learner.config.loss_function is not None:
        raise ppo_mx.InputError("DrAC has its own loss, and would ignore loss_function. Leave that unset.")
    for _ in range(learner.config.epochs):
        augmented = shifted(batch.observations, learner.config.largest_shift, learner.rng)
        learner.fit(drac_loss, batch | {"augmented_observations": augmented}, epochs=1)


def drac(config: ppo_mx.Config) -> DracConfig:
    return config.extend(DracConfig, update_function=update, fresh_advantages=False)


config = drac(discrete).replace(
    env_factory=Catch,
    total_steps=40_000,
    epsilon=0,
    epochs=4,
    normalize_pictures=False,  # Statistics for each pixel would not move with the image.
    label="DrAC",
)
