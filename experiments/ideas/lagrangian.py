"""PPO-Lagrangian (Ray, Achiam and Amodei 2019, "Benchmarking Safe Exploration in Deep Reinforcement Learning").

Each step has a cost, and an episode's costs must stay under a limit on average. A second value head estimates them.
The advantage is (A_reward - m A_cost) / (1 + m), and the multiplier m rises while the limit is broken.

Unlike the paper's, our multiplier takes plain gradient steps and is kept at 0 or above, with no softplus or Adam.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

import ppo_mx
from experiments.hyperparams.discrete import config as discrete
from experiments.small_envs import Speeding
from ppo_mx.networks import MlpActorCritic, nn


@dataclass(frozen=True, kw_only=True)
class LagrangianConfig(ppo_mx.Config):
    cost_limit: float = 5.0
    """The most that an episode's costs may sum to, on average."""
    multiplier_rate: float = 0.002
    """The multiplier's step for each unit of excess cost. With 0 this is plain PPO."""
    cost_scale: float = 0.1
    """The learner sees each cost times this, so that the costs' values are about 1."""


class WithCostValue(MlpActorCritic):
    def __init__(self, num_outputs: int) -> None:
        super().__init__(num_outputs)
        self.cost_head = nn.Dense(1, weight_initializer="zeros")

    def hybrid_forward(self, F: Any, observations: Any) -> tuple[Any, ...]:
        features, value_features = self.trunk_features(F, observations)
        extras = {"cost_values": self.cost_head(value_features).reshape((-1,)), "features": features}
        return self.policy_head(features), self.value_head(value_features), extras


def adapt_multiplier(rollout: ppo_mx.Rollout, state: dict[str, Any], config: LagrangianConfig) -> dict[str, float]:
    running = state.setdefault("running_costs", np.zeros(rollout.ended.shape[1]))
    totals = []
    for costs, ended in zip(rollout.info["cost"], rollout.ended, strict=True):
        running += costs
        totals += running[ended].tolist()
        running[ended] = 0
    state.setdefault("multiplier", 0.0)
    if totals:
        excess = np.mean(totals) - config.cost_limit
        state["multiplier"] = max(state["multiplier"] + config.multiplier_rate * excess, 0.0)
    return {"multiplier": state["multiplier"]}


def targets(rollout: ppo_mx.Rollout, config: LagrangianConfig, state: dict[str, Any], predict: Any) -> dict[str, Any]:
    values = predict(rollout.observations, rollout.get("states")).cost_values
    next_values = predict(rollout.next_observations, rollout.get("next_states")).cost_values
    costs = config.cost_scale * rollout.info["cost"]
    cost_advantages = ppo_mx.gae(
        costs, values, next_values, rollout.terminated, rollout.ended, config.gamma, config.gae_lambda
    )
    plain = ppo_mx.gae_targets(rollout, config)
    advantages = (plain["advantages"] - state["multiplier"] * cost_advantages) / (1 + state["multiplier"])
    return plain | {"advantages": advantages, "cost_targets": values + cost_advantages}


def loss(F: Any, data: ppo_mx.LossData, config: LagrangianConfig) -> dict[str, Any]:
    terms = ppo_mx.ppo_loss(F, data, config)
    error = F.square(data.cost_values - data.cost_targets)
    return terms | {"loss": terms["loss"] + data.value_weight * error, "cost_value_loss": error}


config = LagrangianConfig(**vars(discrete)).replace(
    env_factory=Speeding,
    step_info_keys=["cost"],
    info_keys=["episode_cost"],
    total_steps=100_000,
    epsilon=0,
    eval_deterministic=False,  # The limit is on the policy that samples.
    network_factory=WithCostValue,
    rollout_hook=adapt_multiplier,
    advantage_function=targets,
    loss_function=loss,
    label="Lagrangian",
)
