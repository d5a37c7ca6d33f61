"""An auxiliary head that predicts each action's reward from the policy's features. For Discrete actions."""

from dataclasses import dataclass
from typing import Any

from gymnasium.spaces import Discrete, Space

import ppo_mx
from experiments.hyperparams.discrete import config as discrete
from ppo_mx.networks import ActorCritic, nn


@dataclass(frozen=True, kw_only=True)
class RewardHeadConfig(ppo_mx.Config):
    reward_weight: float | ppo_mx.Schedule = 0.5
    """The weight of the reward's squared error."""


def with_reward_head(default_network: ActorCritic, action_space: Space) -> ActorCritic:
    if not isinstance(action_space, Discrete):
        raise ppo_mx.InputError("The reward head has an output for each action, so it needs Discrete actions.")
    return default_network.add_head("predicted_rewards", nn.Dense(int(action_space.n), weight_initializer="zeros"))


def reward_head_loss(F: Any, data: ppo_mx.LossData, config: RewardHeadConfig) -> dict[str, Any]:
    terms = ppo_mx.ppo_loss(F, data, config)
    error = F.square(F.pick(data.predicted_rewards, data.actions.reshape((-1,))) - data.rewards)
    return terms | {"loss": terms["loss"] + data.reward_weight * error, "reward_error": error}


def reward_head(config: ppo_mx.Config) -> RewardHeadConfig:
    return config.extend(RewardHeadConfig, network_factory=with_reward_head, loss_function=reward_head_loss)


config = reward_head(discrete).replace(epsilon=0, label="reward head")
