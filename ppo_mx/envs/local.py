"""Envs that are stepped one after another in this process."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from ppo_mx.config.experiment import Recipe
from ppo_mx.envs.episodes import EpisodeRunner
from ppo_mx.envs.interface import EnvPlan, Step
from ppo_mx.envs.make import make_env, make_watched_env
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError
from ppo_mx.seeds import Stream


class LocalEnvs:
    def __init__(self, recipe: Recipe, plan: EnvPlan, first: gym.Env[Any, Any] | None = None) -> None:
        """`first` is an env that has been made already."""
        if first is None:
            watched = recipe.config.watch and plan.stream == Stream.TRAINING and 0 in plan.indices
            first = make_watched_env(recipe) if watched else make_env(recipe)
        self.spaces = Spaces(first.observation_space, first.action_space, recipe.config)
        self.indices = plan.indices
        envs = [first, *(make_env(recipe) for _ in plan.indices[1:])]
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise InputError("env_factory returned the same env twice. It must build a new one at each call.")
        self._runners = [
            EpisodeRunner(env, self.spaces, plan, index) for env, index in zip(envs, plan.indices, strict=True)
        ]

    def reset(self) -> list[np.ndarray]:
        return [runner.reset() for runner in self._runners]

    def step(self, actions: np.ndarray, active: Sequence[int]) -> list[Step]:
        return [self._runners[position].step(action) for position, action in zip(active, actions, strict=True)]

    def state(self) -> list[dict[str, Any]]:
        return [runner.state() for runner in self._runners]

    def restore(self, states: list[dict[str, Any]]) -> list[tuple[np.ndarray, str | None]]:
        return [runner.restore(state) for runner, state in zip(self._runners, states, strict=True)]

    def close(self) -> None:
        for runner in self._runners:
            runner.env.close()
