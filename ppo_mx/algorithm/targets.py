"""From a rollout to the batch that the update reads."""

import numpy as np

from ppo_mx.algorithm.advantages import generalized_advantages
from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.rollout import Batch, Rollout


def _values_and_successors(rollout: Rollout, agent: Agent) -> tuple[np.ndarray, np.ndarray]:
    values = rollout.values.astype(np.float64)
    if agent.baseline:
        values[rollout.valid] = agent.values(rollout.flat(rollout.observations), rollout.flat(rollout.times))
    next_values = np.roll(values, -1, axis=0)
    if rollout.final_observations:
        where = tuple(np.array(list(rollout.final_observations)).T)
        finals = np.stack(list(rollout.final_observations.values()))
        next_values[where] = agent.values(finals, rollout.times[where] + 1)
    return values, next_values


def make_batch(rollout: Rollout, agent: Agent) -> Batch:
    config = agent.config
    values, next_values = _values_and_successors(rollout, agent)
    rewards = rollout.rewards / agent.reward_scale

    def advantages_at(gae_lambda: float) -> np.ndarray:
        return generalized_advantages(
            rewards, values, next_values, rollout.terminated, rollout.ended, config.gamma, gae_lambda
        )

    advantages = advantages_at(config.gae_lambda)
    value_targets = values + (advantages if config.value_target == "gae" else advantages_at(1.0))
    return Batch(
        observations=agent.normalize(rollout.flat(rollout.observations)),
        actions=rollout.flat(rollout.actions),
        old_outputs=rollout.flat(rollout.outputs),
        old_values=rollout.flat(values),
        advantages=rollout.flat(advantages),
        value_targets=rollout.flat(value_targets),
    )
