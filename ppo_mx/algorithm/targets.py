"""From a rollout to the batch that the update reads."""

from collections.abc import Mapping

import numpy as np

from ppo_mx.algorithm.advantages import generalized_advantages
from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.loss_data import old_log_probs
from ppo_mx.algorithm.minibatches import sequence_length
from ppo_mx.algorithm.rollout import Rollout
from ppo_mx.arrays import SEQUENCE_STARTS, Arrays


def _values_and_successors(rollout: Rollout, agent: Agent) -> tuple[np.ndarray, np.ndarray]:
    values = rollout.values.astype(np.float64)
    if agent.baseline:
        values[rollout.valid] = agent.values(rollout.flat_inputs(), rollout.flat(rollout.times))
    next_values = np.roll(values, -1, axis=0)
    if places := sorted(place for place in rollout.successors if not rollout.terminated[place]):
        where = tuple(np.array(places).T)
        names = agent.model.input_shapes
        inputs = {name: np.array([rollout.successors[place][name] for place in places]) for name in names}
        next_values[where] = agent.values(inputs, rollout.times[where] + 1)
    return values, next_values


def make_batch(rollout: Rollout, agent: Agent, scheduled: Mapping[str, float]) -> Arrays:
    """Named arrays of B samples. One with no axes holds for all of them."""
    config = agent.config
    values, next_values = _values_and_successors(rollout, agent)
    rewards = rollout.rewards / agent.reward_scale

    def advantages_at(gae_lambda: float) -> np.ndarray:
        return generalized_advantages(
            rewards, values, next_values, rollout.terminated, rollout.ended, config.gamma, gae_lambda
        )

    advantages = advantages_at(config.gae_lambda)
    value_lambda = 1.0 if config.value_target == "returns" else config.value_lambda
    tables = {
        "actions": rollout.actions,
        "old_outputs": rollout.outputs,
        "old_values": values,
        "rewards": rewards,
        "advantages": advantages,
        "value_targets": values + (advantages if value_lambda is None else advantages_at(value_lambda)),
        **rollout.added,
    }
    if length := sequence_length(agent):
        tables[SEQUENCE_STARTS] = (rollout.times == 0) | (np.arange(len(rewards)) % length == 0)[:, None]
    batch = agent.normalize(rollout.flat_inputs()) | {name: np.array(value) for name, value in scheduled.items()}
    batch |= {name: rollout.flat(table) if table.ndim else table for name, table in tables.items()}
    return batch | {"old_log_probs": old_log_probs(agent, batch)}
