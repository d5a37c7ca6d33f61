"""Parallelised Q-network, PQN (Gallici et al. 2024, arXiv:2407.04811), for Discrete actions.

This is Q-learning with no buffer and no target network. The policy's outputs are the Q-values, the envs take the best
action or, with an annealed epsilon, a random one, and the network is regressed on each rollout's lambda-returns.

The paper needs LayerNorm in the network: set `layer_norm`, as `atari-fast` does. Ours follows only the dense layers,
and the optimiser is the config's, not RAdam. The value head is left unused, and `gae_lambda` is the paper's lambda.
Where a rollout or an episode is cut, the next mask is unknown, so there the maximum is over all actions.
"""

from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

import ppo_mx
from experiments.hyperparams.discrete import config as discrete


def lambda_returns(rollout: ppo_mx.Rollout, learner: ppo_mx.Learner, predict: Any) -> dict[str, Any]:
    """Return G = r + gamma ((1 - lambda) max Q' + lambda G'), which is GAE plus the value, with max Q as the value."""
    if not isinstance(learner.action_space, Discrete):
        raise ppo_mx.InputError("PQN has a Q-value for each action, so it needs Discrete actions.")
    best = rollout.outputs.max(axis=2)
    next_best = predict(rollout.next_observations, rollout.get("next_states")).outputs.max(axis=2)
    goes_on = rollout.valid[1:] & ~rollout.ended[:-1]
    next_best[:-1] = np.where(goes_on, best[1:], next_best[:-1])  # These are masked.
    discounts = (learner.scheduled["gamma"], learner.scheduled["gae_lambda"])
    errors = ppo_mx.gae(rollout.rewards, best, next_best, rollout.terminated, rollout.ended, *discounts)
    return {"advantages": errors, "value_targets": best + errors}


def q_loss(F: Any, data: ppo_mx.LossData, config: ppo_mx.Config) -> dict[str, Any]:
    q_values = F.pick(data.outputs, data.actions.reshape((-1,)))
    return {"loss": 0.5 * F.square(q_values - data.value_targets), "q_value": q_values}


def pqn(config: ppo_mx.Config) -> ppo_mx.Config:
    """Epsilon falls as in the paper's Atari runs. The parts of PPO that need a policy or a value are turned off."""
    return config.extend(
        advantage_function=lambda_returns,
        loss_function=q_loss,
        epsilon_rule="greedy",
        epsilon=ppo_mx.Schedule(1.0, 0.001, max(config.total_steps // 10, 1)),
        eval_deterministic=True,
        auxiliary_interval=None,
        fresh_advantages=False,
        target_kl=None,
    )


config = pqn(discrete.replace(total_steps=60_000)).replace(
    horizon=32, epochs=4, gae_lambda=0.65, layer_norm=True, activation="relu", max_grad_norm=10, label="PQN"
)
