"""A reverse curriculum (Florensa et al. 2017, arXiv:1707.05300).

Episodes begin beside the goal, and begin farther away as the agent comes to reach it. Evaluation plays the env as it
is configured, from the true start. The paper finds its starts by random walks, and here they lie along a line.
"""

from dataclasses import dataclass

import numpy as np

import ppo_mx
from experiments.hyperparams.discrete import config as discrete
from experiments.small_envs import Corridor


@dataclass(frozen=True, kw_only=True)
class CurriculumConfig(ppo_mx.Config):
    first_start: int = Corridor.LENGTH - 2
    """The initial value of the env's attribute `start`. With 0 this is plain PPO."""
    promotion: float = 0.8
    """The start moves back once this fraction of a rollout's episodes has reached the goal."""


def mark_endings(rollout: ppo_mx.Rollout) -> None:
    rollout.is_last = rollout.ended
    rollout.is_success = rollout.terminated


def update(learner: ppo_mx.Learner, batch: ppo_mx.Batch) -> dict[str, float]:
    ppo_mx.ppo_update(learner, batch)
    start = learner.state.get("start", learner.config.first_start)
    successes, episodes = learner.average(np.column_stack([batch.is_success, batch.is_last]))
    if episodes and successes >= learner.config.promotion * episodes:
        start = max(start - 1, 0)
    learner.state["start"] = start
    learner.set_env_attr("start", start)
    return {"start": start}


def curriculum(config: ppo_mx.Config) -> CurriculumConfig:
    """Its env needs an attribute `start`, which is 0 at the true start."""
    return config.extend(CurriculumConfig, rollout_hook=mark_endings, update_function=update)


config = curriculum(discrete).replace(
    env_factory=Corridor,
    total_steps=60_000,
    epsilon=0,
    normalize_observations=False,  # A place that is new would be far outside the statistics.
    label="curriculum",
)
