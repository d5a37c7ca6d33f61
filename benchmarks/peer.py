"""Time a peer on the work of one of our presets. It runs in the peer's own venv.

Usage: python peer.py SETTINGS_JSON AGENT_CLASS THREADS {DummyVecEnv,SubprocVecEnv}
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


def make_agent(
    settings: dict[str, Any], agent: str = "stable_baselines3.PPO", vector_env: str = "DummyVecEnv", **more: Any
) -> Any:
    options = {"n_envs": settings["num_envs"], "seed": 1, "vec_env_cls": getattr(vec_env, vector_env)}
    if "frame_stack" in settings:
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
