"""PPO-Lagrangian (Ray, Achiam and Amodei 2019, "Benchmarking Safe Exploration in Deep Reinforcement Learning").

Each step has a cost, and an episode's costs must stay under a limit on average. A second value head estimates them.
The advantage is (A_reward - m A_cost) / (1 + m), and the multiplier m rises while the limit is broken.

We standardise and clip that mixed advantage. The authors' code standardises and clips only A_reward, just centres
A_cost, and divides the entropy bonus by 1 + m too. Its multiplier begins at 1, and is a softplus that Adam trains.
Ours begins at 0, takes plain gradient steps, and is kept at 0 or above.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

import ppo_mx
from experiments.hyperparams.discrete import config as discrete
from experiments.small_envs import Speeding
from ppo_mx.networks import ActorCritic, nn


@dataclass(frozen=True, kw_only=True)
class LagrangianConfig(ppo_mx.Config):
    cost_limit: float = 5.0
    """The limit on the mean total cost of an episode."""
    multiplier_rate: float = 0.002
    """The Lagrange multiplier's step for each unit of excess cost. With 0 this is plain PPO."""
    cost_scale: float = 0.1
    """The learner sees each cost times this, so that the costs' values are about 1."""


def with_cost_value(default_network: ActorCritic) -> ActorCritic:
    return default_network.add_head("cost_values", nn.Dense(1, weight_initializer="zeros"), from_value=True)


def adapt_multiplier(rollout: ppo_mx.Rollout, state: dict[str, Any], config: LagrangianConfig) -> dict[str, float]:
    if np.isnan(rollout.info["cost"]).any():
        raise ppo_mx.InputError('PPO-Lagrangian needs an env that gives info["cost"] at every step.')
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


def targets(
    rollout: ppo_mx.Rollout, config: LagrangianConfig, state: dict[str, Any], predict: Any, scheduled: dict[str, float]
) -> dict[str, Any]:
    values = predict(rollout.observations, rollout.get("states")).cost_values[..., 0]
    next_values = predict(rollout.next_observations, rollout.get("next_states")).cost_values[..., 0]
    costs = config.cost_scale * rollout.info["cost"]
    cost_advantages = ppo_mx.gae(
        costs, values, next_values, rollout.terminated, rollout.ended, scheduled["gamma"], scheduled["gae_lambda"]
    )
    plain = ppo_mx.gae_targets(rollout, config)
    advantages = (plain["advantages"] - state["multiplier"] * cost_advantages) / (1 + state["multiplier"])
    return plain | {"advantages": advantages, "cost_targets": values + cost_advantages}


def loss(F: Any, data: ppo_mx.LossData, config: LagrangianConfig) -> dict[str, Any]:
    terms = ppo_mx.ppo_loss(F, data, config)
    error = F.square(data.cost_values.reshape((-1,)) - data.cost_targets)
    return terms | {"loss": terms["loss"] + data.value_weight * error, "cost_value_loss": error}


def lagrangian(config: ppo_mx.Config) -> LagrangianConfig:
    return config.extend(
        LagrangianConfig,
        step_info_keys=sorted({*config.step_info_keys, "cost"}),
        network_factory=with_cost_value,
        rollout_hook=adapt_multiplier,
        advantage_function=targets,
        loss_function=loss,
    )


config = lagrangian(discrete).replace(
    env_factory=Speeding,
    info_keys=["episode_cost"],
    total_steps=100_000,
    epsilon=0,
    eval_deterministic=False,  # The limit is on the policy that samples.
    label="Lagrangian",
)
