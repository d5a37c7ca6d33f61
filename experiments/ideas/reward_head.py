"""An auxiliary head that predicts each action's reward from the policy's features. For Discrete actions."""

from dataclasses import dataclass
from typing import Any

import ppo_mx
from experiments.hyperparams.discrete import config as discrete
from ppo_mx.networks import MlpActorCritic, nn


@dataclass(frozen=True, kw_only=True)
class RewardHeadConfig(ppo_mx.Config):
    reward_weight: float | ppo_mx.Schedule = 0.5
    """The weight of the reward's squared error."""


class WithRewardHead(MlpActorCritic):
    def __init__(self, num_outputs: int) -> None:
        super().__init__(num_outputs)
        self.reward_head = nn.Dense(num_outputs, weight_initializer="zeros")

    def hybrid_forward(self, F: Any, observations: Any) -> tuple[Any, ...]:
        features, value_features = self.trunk_features(F, observations)
        extras = {"predicted_rewards": self.reward_head(features)}
        return self.policy_head(features), self.value_head(value_features), extras


def reward_head_loss(F: Any, data: ppo_mx.LossData, config: RewardHeadConfig) -> dict[str, Any]:
    terms = ppo_mx.ppo_loss(F, data, config)
    error = F.square(F.pick(data.predicted_rewards, data.actions.reshape((-1,))) - data.rewards)
    return terms | {"loss": terms["loss"] + data.reward_weight * error, "reward_error": error}


config = RewardHeadConfig(**vars(discrete)).replace(
    epsilon=0, network_factory=WithRewardHead, loss_function=reward_head_loss, label="reward head"
)
