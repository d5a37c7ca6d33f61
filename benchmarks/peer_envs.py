"""The envs that our settings describe, as Stable-Baselines3 takes them. It runs in the peer's own venv."""

import os
from typing import Any

import ale_py  # noqa: F401  (registers the games)
import cheap_envs  # The script beside this one: the peer's venv does not hold our packages.
import gymnasium as gym
import numpy as np
from stable_baselines3.common import env_util, vec_env


class _PlainVecEnv(vec_env.VecEnv):
    """A vector env whose members have no attributes to reach."""

    def get_attr(self, *arguments: Any, **keywords: Any) -> list[None]:
        return [None] * self.num_envs

    close = set_attr = env_method = env_is_wrapped = get_attr


class Pool(_PlainVecEnv):
    """EnvPool as Stable-Baselines3 wants it: an env that ends is reset in the same step."""

    def __init__(self, env_id: str, num_envs: int) -> None:
        import envpool

        self._pool = envpool.make(env_id, "gymnasium", num_envs=num_envs, num_threads=len(os.sched_getaffinity(0)))
        super().__init__(num_envs, self._pool.observation_space, self._pool.action_space)

    def reset(self) -> Any:
        return self._pool.reset()[0]

    def step_async(self, actions: Any) -> None:
        self._pool.send(actions)

    def step_wait(self) -> Any:
        observations, rewards, terminated, truncated, _ = self._pool.recv()
        ended, infos = terminated | truncated, [dict[str, Any]() for _ in rewards]
        for row in ended.nonzero()[0]:
            infos[row] = {"terminal_observation": observations[row].copy(), "TimeLimit.truncated": truncated[row]}
            observations[row] = self._pool.reset(row[None])[0][0]
        return observations, rewards, ended, infos


class AgentsAsEnvs(_PlainVecEnv):
    """Each agent of each ParallelEnv counts as an env, as with SuperSuit. All of an env's agents end together."""

    def __init__(self, envs: list[Any]) -> None:
        self._envs = envs
        self._agents = envs[0].possible_agents
        first = self._agents[0]
        super().__init__(len(envs) * len(self._agents), envs[0].observation_space(first), envs[0].action_space(first))

    def reset(self) -> Any:
        return np.concatenate([list(env.reset()[0].values()) for env in self._envs])

    def step_async(self, actions: Any) -> None:
        self._actions = actions.reshape(len(self._envs), -1)

    def step_wait(self) -> Any:
        observations, rewards, ended = [], [], []
        for env, actions in zip(self._envs, self._actions, strict=True):
            seen, paid, terminated, _, _ = env.step(dict(zip(self._agents, actions, strict=True)))
            if not env.agents:
                seen, _ = env.reset()
            observations += seen.values()
            rewards += paid.values()
            ended += terminated.values()
        return np.array(observations), np.array(rewards), np.array(ended), [{} for _ in rewards]


def _without_velocities(env: gym.Env) -> gym.Env:
    return gym.wrappers.TransformObservation(env, lambda state: state[::2], gym.spaces.Box(-5, 5, (2,)))


def make_envs(settings: dict[str, Any], vector_env: str) -> Any:
    """Return the envs, in a DummyVecEnv, a SubprocVecEnv or an EnvPool."""
    count = settings["num_envs"]
    options = {"n_envs": count, "seed": 1, "vec_env_cls": getattr(vec_env, vector_env, None)}
    if vector_env == "EnvPool":
        envs = Pool(settings["env"], count)
    elif "frame_stack" in settings:
        games = env_util.make_atari_env(f"{settings['env']}NoFrameskip-v4", **options)
        envs = vec_env.VecFrameStack(games, settings["frame_stack"])
    elif "agents" in settings["env_kwargs"]:
        envs = AgentsAsEnvs([cheap_envs.make_env(**settings["env_kwargs"]) for _ in range(count)])
    elif settings["env_factory"]:
        envs = env_util.make_vec_env(cheap_envs.make_env, env_kwargs=settings["env_kwargs"], **options)
    elif settings["env_wrappers"]:
        envs = env_util.make_vec_env(settings["env"], wrapper_class=_without_velocities, **options)
    else:
        envs = env_util.make_vec_env(settings["env"], **options)
    if settings["normalize_observations"] or settings["scale_rewards"]:
        envs = vec_env.VecNormalize(envs, True, settings["normalize_observations"], settings["scale_rewards"])
    return envs
