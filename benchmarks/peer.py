"""Time a peer on the work of one of our presets. It runs in the peer's own venv.

Usage: python peer.py SETTINGS_JSON AGENT_CLASS THREADS {DummyVecEnv,SubprocVecEnv,EnvPool}
"""

import json
import os
import pkgutil
import sys
import time
from typing import Any

import ale_py  # noqa: F401  (registers the games)
import gymnasium as gym
import torch
from stable_baselines3.common import env_util, vec_env
from stable_baselines3.common.callbacks import BaseCallback


class Clock(BaseCallback):
    def __init__(self) -> None:
        super().__init__()
        self.marks: list[tuple[int, float]] = []

    def _on_rollout_start(self) -> None:
        self.marks.append((self.model.num_timesteps, time.time()))

    _on_training_end = _on_rollout_start

    def _on_step(self) -> bool:
        return True


class Pool(vec_env.VecEnv):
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

    def get_attr(self, *arguments: Any, **keywords: Any) -> list[None]:
        return [None] * self.num_envs

    close = set_attr = env_method = env_is_wrapped = get_attr


def make_agent(
    settings: dict[str, Any], agent: str = "stable_baselines3.PPO", vector_env: str = "DummyVecEnv", **more: Any
) -> Any:
    options = {"n_envs": settings["num_envs"], "seed": 1, "vec_env_cls": getattr(vec_env, vector_env, None)}
    if vector_env == "EnvPool":
        policy, envs = "MlpPolicy", Pool(settings["env"], settings["num_envs"])
    elif "frame_stack" in settings:
        games = env_util.make_atari_env(f"{settings['env']}NoFrameskip-v4", **options)
        policy, envs = "CnnPolicy", vec_env.VecFrameStack(games, settings["frame_stack"])
    else:
        wrapper = _without_velocities if settings["env_wrappers"] else None
        policy, envs = "MlpPolicy", env_util.make_vec_env(settings["env"], wrapper_class=wrapper, **options)
    if settings["normalize_observations"] or settings["scale_rewards"]:
        envs = vec_env.VecNormalize(envs, True, settings["normalize_observations"], settings["scale_rewards"])
    if settings["memory"] == "lstm":  # Its LSTM comes before the dense layers and ours after them, at equal sizes.
        sizes = {"lstm_hidden_size": settings["memory_size"], "net_arch": settings["hidden_sizes"]}
        policy, more = "MlpLstmPolicy", more | {"policy_kwargs": sizes}
    elif settings["activation"] == "relu" and policy == "MlpPolicy":
        more = more | {"policy_kwargs": {"activation_fn": torch.nn.ReLU}}
    rate = settings["learning_rate"]
    return pkgutil.resolve_name(agent)(
        policy,
        envs,
        n_steps=settings["horizon"],
        n_epochs=settings["epochs"],
        batch_size=settings["minibatch_size"],
        learning_rate=rate[0] if isinstance(rate, list) else rate,
        clip_range_vf=settings["value_clip_range"],
        ent_coef=settings["entropy_weight"],
        gamma=settings["gamma"],
        gae_lambda=settings["gae_lambda"],
        device="cpu",
        **more,
    )


def _without_velocities(env: gym.Env) -> gym.Env:
    return gym.wrappers.TransformObservation(env, lambda state: state[::2], gym.spaces.Box(-5, 5, (2,)))


def main(settings: dict[str, Any], name: str, threads: int, vector_env: str) -> None:
    torch.set_num_threads(threads)
    agent = make_agent(settings, name, vector_env)
    clock = Clock()
    agent.learn(settings["total_steps"], callback=clock)
    agent.env.close()
    print(json.dumps(clock.marks))


if __name__ == "__main__":
    if sys.argv[2].startswith("sbx"):  # JAX takes as many threads as it has cores.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[3])])
    main(json.loads(sys.argv[1]), sys.argv[2], int(sys.argv[3]), sys.argv[4])
