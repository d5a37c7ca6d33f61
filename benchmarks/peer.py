"""Time Stable-Baselines3 on the work of one of our presets. It runs in the peer's own venv.

Usage: python peer.py SETTINGS_JSON THREADS {DummyVecEnv,SubprocVecEnv}
"""

import json
import sys
import time
from typing import Any

import ale_py  # noqa: F401  (registers the games)
import torch
from stable_baselines3 import PPO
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


def make_agent(settings: dict[str, Any], vector_env: str = "DummyVecEnv", **more_settings: Any) -> PPO:
    options = {"n_envs": settings["num_envs"], "seed": 1, "vec_env_cls": getattr(vec_env, vector_env)}
    if "frame_stack" in settings:
        games = env_util.make_atari_env(f"{settings['env']}NoFrameskip-v4", **options)
        policy, envs = "CnnPolicy", vec_env.VecFrameStack(games, settings["frame_stack"])
    else:
        policy, envs = "MlpPolicy", env_util.make_vec_env(settings["env"], **options)
    return PPO(
        policy,
        envs,
        n_steps=settings["horizon"],
        n_epochs=settings["epochs"],
        batch_size=settings["minibatch_size"],
        learning_rate=settings["learning_rate"][0],
        clip_range_vf=settings["value_clip_range"],
        ent_coef=settings["entropy_weight"],
        gamma=settings["gamma"],
        gae_lambda=settings["gae_lambda"],
        device="cpu",
        **more_settings,
    )


def main(settings: dict[str, Any], threads: int, vector_env: str) -> None:
    torch.set_num_threads(threads)
    agent = make_agent(settings, vector_env)
    clock = Clock()
    agent.learn(settings["total_steps"], callback=clock)
    agent.env.close()
    print(json.dumps(clock.marks))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
