"""A vector env that a factory built itself, such as ale-py's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from ppo_mx.config.settings import Config
from ppo_mx.envs.interface import EnvPlan, Step
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError


class NativeEnvs:
    """Its state cannot be read, so a resumed run begins fresh episodes."""

    def __init__(self, env: VectorEnv[Any, Any, Any], config: Config, plan: EnvPlan) -> None:
        if env.metadata.get("autoreset_mode") != AutoresetMode.SAME_STEP or env.num_envs != len(plan.indices):
            raise InputError("A vector env from env_factory needs num_envs envs and AutoresetMode.SAME_STEP.")
        self.spaces = Spaces(env.single_observation_space, env.single_action_space, config)
        self.indices = plan.indices
        self._env = env
        self._plan = plan
        self._episodes = np.full(env.num_envs, -1)
        self._scores = np.zeros(env.num_envs)
        self._lengths = np.zeros(env.num_envs, dtype=int)

    def reset(self) -> list[np.ndarray]:
        self._episodes += 1
        self._scores[:], self._lengths[:] = 0, 0
        seeds = [self._plan.episode_seed(*key) for key in zip(self.indices, self._episodes.tolist(), strict=True)]
        observations, _ = self._env.reset(seed=seeds)  # type: ignore[arg-type]
        return list(self.spaces.observations.encode_batch(observations).copy())

    def step(self, actions: np.ndarray, active: Sequence[int]) -> list[Step]:
        """Every env must be active."""
        raw_observations, rewards, terminated, truncated, info = self._env.step(actions)
        codec = self.spaces.observations
        observations = codec.encode_batch(raw_observations).copy()
        over = terminated | truncated
        self._scores += rewards
        self._lengths += 1
        columns = (
            observations,
            [codec.encode(info["final_obs"][row]) if over[row] else None for row in active],
            info.get("learner_reward", rewards).astype(float).tolist(),
            (terminated | info.get("learner_terminated", False)).tolist(),
            (truncated & ~terminated).tolist(),
            self._scores.tolist(),
            self._lengths.tolist(),
        )
        self._episodes += over
        self._scores[over], self._lengths[over] = 0, 0
        return [Step(*row) for row in zip(*columns, strict=True)]

    def state(self) -> list[dict[str, Any]]:
        return [{"episode": episode} for episode in self._episodes.tolist()]

    def restore(self, states: list[dict[str, Any]]) -> list[tuple[np.ndarray, str | None]]:
        self._episodes[:] = [state["episode"] for state in states]
        return [(observation, "a native vector env cannot be replayed") for observation in self.reset()]

    def close(self) -> None:
        self._env.close()
