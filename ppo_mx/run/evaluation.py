"""Evaluating an agent on envs of its own, which leaves training untouched."""

from collections.abc import Callable
from contextlib import closing

import numpy as np

from ppo_mx import seeds
from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.rollout import Decision
from ppo_mx.config.experiment import Recipe
from ppo_mx.envs.evaluation import Evaluation, play_episodes
from ppo_mx.envs.interface import EnvPlan
from ppo_mx.envs.open import open_envs
from ppo_mx.parallel.ranks import ALONE, Ranks, split_evenly

MAX_ENVS = 10


def evaluate(
    agent: Agent,
    recipe: Recipe,
    stream: seeds.Stream,
    ranks: Ranks = ALONE,
    before_step: Callable[[], None] = lambda: None,
) -> Evaluation:
    """By the recipe's `seed` and `eval_*` settings."""
    config = recipe.config
    quotas = [len(part) for part in split_evenly(config.eval_episodes, min(config.eval_episodes, MAX_ENVS))]
    indices = ranks.share(len(quotas))
    rng = seeds.generator(config.seed, stream, ranks.index)

    def decide(observations: np.ndarray) -> Decision:
        before_step()
        return agent.decide(observations, rng, greedy=config.eval_deterministic)

    last_steps = []
    with ranks.together():
        if indices:
            with closing(open_envs(recipe, EnvPlan(indices, config.seed, stream, config.eval_max_steps))) as envs:
                agent.spaces.check_same(envs.spaces)
                last_steps = play_episodes(envs, decide, [quotas[index] for index in indices])
    return Evaluation.of(ranks.concatenate(last_steps))
