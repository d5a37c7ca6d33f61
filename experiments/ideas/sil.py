"""Self-imitation learning, SIL (Oh et al. 2018, arXiv:1806.05635).

A buffer keeps past steps with the return R that followed each. After PPO's update, the agent imitates those that did
better than it now expects: the loss is -log pi (R - V)+ + beta (R - V)+^2 / 2.

The paper keeps every step, and samples by (R - V)+. We keep only those that beat the value of their time, and sample
them evenly. An episode that was cut is completed by the value. Each worker has a buffer of its own.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

import ppo_mx
from experiments.hyperparams.discrete import config as discrete

KEPT = ("observations", "action_masks", "states", "global_state", "actions", "env_indices", "ended")
IN_REWARD_UNITS = ("rewards", "old_values", "value_targets")


@dataclass(frozen=True, kw_only=True)
class SilConfig(ppo_mx.Config):
    imitation_steps: int = 4
    """Gradient steps on the buffer after each update. With 0 this is plain PPO."""
    imitation_value_weight: float = 0.01
    """The weight of the value's term, the paper's beta."""
    buffer_size: int = 10_000
    """The size of each worker's replay buffer, in steps. Up to as many again may wait for their episodes to end."""


def episode_returns(steps: ppo_mx.Batch, gamma: float) -> np.ndarray:
    """Return each step's discounted return, or NaN if its episode has not ended. An env's steps lie in order."""
    returns = np.zeros(len(steps.rewards))
    following: dict[int, float] = {}
    for row, env in reversed(list(enumerate(steps.env_indices))):
        if steps.ended[row]:
            returns[row] = steps.value_targets[row]  # the last reward, and the value after a cut
        else:
            returns[row] = steps.rewards[row] + gamma * following.get(env, np.nan)
        following[env] = returns[row]
    return returns


def store(learner: ppo_mx.Learner, batch: ppo_mx.Batch) -> ppo_mx.Batch:
    """Add the episodes that have ended to the buffer, and return it. It is in the env's units, which never move."""
    state = learner.state
    latest = slice(-learner.config.buffer_size, None)
    steps = ppo_mx.Batch({name: batch[name] for name in KEPT if name in batch})
    steps |= {name: batch[name] * learner.reward_scale for name in IN_REWARD_UNITS}
    if "waiting" in state:
        steps = ppo_mx.Batch.join([state["waiting"], steps])
    returns = episode_returns(steps, learner.scheduled["gamma"])
    state["waiting"] = steps.take(np.flatnonzero(np.isnan(returns))[latest])

    buffer = (steps | {"returns": returns}).take(returns > steps.old_values)
    if "buffer" in state:
        buffer = ppo_mx.Batch.join([state["buffer"], buffer])
    state["buffer"] = buffer.take(latest)
    return state["buffer"]


def sil_loss(F: Any, data: ppo_mx.LossData, config: SilConfig) -> dict[str, Any]:
    surplus = F.relu(data.returns - data.values)
    loss = -data.log_probs * F.stop_gradient(surplus) + config.imitation_value_weight * 0.5 * F.square(surplus)
    return {"loss": loss, "imitation_loss": loss, "imitated_fraction": surplus > 0}


def update(learner: ppo_mx.Learner, batch: ppo_mx.Batch) -> None:
    config = learner.config
    ppo_mx.ppo_update(learner, batch)
    buffer = store(learner, batch)
    size = len(buffer.returns)
    count = min(config.imitation_steps * config.minibatch_size // learner.workers, size)
    if learner.average([count]) > 0:
        samples = buffer.take(learner.rng.choice(size, count, replace=False))
        samples.returns = samples.returns / learner.reward_scale
        learner.fit(sil_loss, samples, epochs=1, minibatch_size=config.minibatch_size)


def sil(config: ppo_mx.Config) -> SilConfig:
    return config.extend(SilConfig, update_function=update, baseline="critic")


config = sil(discrete).replace(
    env="FrozenLake8x8-v1", env_kwargs={"is_slippery": False}, total_steps=25_000, epsilon=0, epochs=4, label="SIL"
)
