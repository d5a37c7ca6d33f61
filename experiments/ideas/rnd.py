"""Random network distillation (Burda et al. 2018, arXiv:1810.12894), on a task where only the goal pays.

A predictor learns to copy a fixed random network. Its error is large in new states, and is an intrinsic reward.
That is divided by the running deviation of its returns, has a value head of its own, and goes on across episodes.
Unlike the paper's, our networks are small MLPs that share the policy's normalised observations. The predictor is slowed
by its rate and not by seeing fewer samples, and the bonus weighs ten times as much, against a cost on each action.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

import ppo_mx
from experiments.hyperparams.continuous import config as continuous
from ppo_mx.networks import MlpActorCritic, nn


@dataclass(frozen=True, kw_only=True)
class RndConfig(ppo_mx.Config):
    bonus_weight: float = 5.0
    """The intrinsic advantages' weight, beside 1 for the env's. With 0 this is plain PPO."""
    intrinsic_gamma: float = 0.99
    predictor_rate: float = 0.01
    """Its fraction of the learning rate. At the full rate, it would learn this small space at once."""


class WithNovelty(MlpActorCritic):
    def __init__(self, num_outputs: int, observation_shape: Any, config: RndConfig) -> None:
        super().__init__(num_outputs)
        shapes = [observation_shape]
        if isinstance(observation_shape, dict):
            shapes = list(observation_shape.values())
        self.scales = [1 / 255 if len(shape) == 3 else 1 for shape in shapes]
        self.intrinsic_head = nn.Dense(1, weight_initializer="zeros")
        self.predictor = nn.HybridSequential()
        self.target = nn.HybridSequential()
        for layers in (self.predictor, self.target):
            layers.add(nn.Dense(64, activation="relu"), nn.Dense(64, activation="relu"), nn.Dense(16))
        self.target.collect_params().setattr("grad_req", "null")
        self.predictor.collect_params().setattr("lr_mult", config.predictor_rate)

    def hybrid_forward(self, F: Any, observations: Any) -> tuple[Any, ...]:
        if not isinstance(observations, tuple):
            observations = [observations]
        parts = [F.flatten(part) * scale for part, scale in zip(observations, self.scales, strict=True)]
        inputs = F.concat(*parts, dim=1)
        features, value_features = self.trunk_features(F, inputs)
        novelty = F.mean(F.square(self.predictor(inputs) - self.target(inputs)), axis=1)
        extras = {"novelty": novelty, "intrinsic_values": self.intrinsic_head(value_features).reshape((-1,))}
        return self.policy_head(features), self.value_head(value_features), extras | {"features": features}


def return_deviation(rewards: np.ndarray, gamma: float, state: dict[str, Any]) -> float:
    """Return the deviation of the discounted sums of past rewards, over the whole run."""
    for row in rewards.astype(float):
        returns = gamma * state.get("returns", 0) + row
        state["returns"] = returns
        state["sums"] = state.get("sums", 0) + np.array([len(row), returns.sum(), returns @ returns])
    _, mean, mean_square = state["sums"] / state["sums"][0]
    return np.sqrt(max(mean_square - mean**2, 1e-12))


def targets(rollout: ppo_mx.Rollout, config: RndConfig, state: dict[str, Any], predict: Any) -> dict[str, Any]:
    if not rollout.valid.all():
        raise ppo_mx.InputError("RND's returns go on across episodes, so it needs a fixed horizon, and not paths.")
    values = predict(rollout.observations, rollout.get("states")).intrinsic_values
    after = predict(rollout.next_observations, rollout.get("next_states"))
    rewards = after.novelty / return_deviation(after.novelty, config.intrinsic_gamma, state)
    never = np.zeros_like(rollout.ended)
    next_values = np.vstack([values[1:], after.intrinsic_values[-1]])
    intrinsic = ppo_mx.gae(rewards, values, next_values, never, never, config.intrinsic_gamma, config.gae_lambda)
    plain = ppo_mx.gae_targets(rollout, config)
    advantages = plain["advantages"] + config.bonus_weight * intrinsic
    return plain | {"advantages": advantages, "intrinsic_targets": values + intrinsic}


def rnd_loss(F: Any, data: ppo_mx.LossData, config: RndConfig) -> dict[str, Any]:
    terms = ppo_mx.ppo_loss(F, data, config)
    error = F.square(data.intrinsic_values - data.intrinsic_targets)
    return terms | {"loss": terms["loss"] + data.value_weight * error + data.novelty, "novelty": data.novelty}


config = RndConfig(**vars(continuous)).replace(
    env="MountainCarContinuous-v0",
    total_steps=100_000,
    initial_log_std=-1.0,  # With this little noise, chance alone never reaches the goal.
    scale_rewards=False,  # It would magnify the small cost of each action, which is all that pays at first.
    network_factory=WithNovelty,
    advantage_function=targets,
    loss_function=rnd_loss,
    label="RND",
)
