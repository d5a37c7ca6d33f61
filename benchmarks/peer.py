"""Time a peer on the work that our settings describe. It runs in the peer's own venv.

Usage: python peer.py SETTINGS_JSON AGENT_CLASS THREADS {DummyVecEnv,SubprocVecEnv,EnvPool}
"""

import json
import os
import pkgutil
import sys
import time
from typing import Any

import torch
from gymnasium import spaces
from peer_envs import make_envs  # The script beside this one: the peer's venv does not hold our packages.
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.preprocessing import is_image_space
from timing import TRAINING_SECONDS, UNLIMITED_STEPS

OPTIMIZERS = {"rmsprop": torch.optim.RMSprop, "sgd": torch.optim.SGD}


class Clock(BaseCallback):
    """Notes the step and the time between iterations."""

    def __init__(self) -> None:
        super().__init__()
        self.marks: list[tuple[int, float]] = []

    def _on_rollout_start(self) -> None:
        self.marks.append((self.model.num_timesteps, time.time()))

    def _on_training_end(self) -> None:
        if self.model._total_timesteps != UNLIMITED_STEPS:  # Such a run ends within a rollout.
            self._on_rollout_start()

    def _on_step(self) -> bool:
        is_timed = self.model._total_timesteps == UNLIMITED_STEPS and len(self.marks) > 2
        return not is_timed or self.marks[-1][1] - self.marks[1][1] < TRAINING_SECONDS


def _policy_name(settings: dict[str, Any], observation_space: Any) -> str:
    if settings["memory"] == "lstm":
        return "MlpLstmPolicy"
    if isinstance(observation_space, spaces.Dict):
        return "MultiInputPolicy"
    if is_image_space(observation_space):
        return "CnnPolicy"
    return "MlpPolicy"


def _policy_options(settings: dict[str, Any], policy: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if settings["hidden_sizes"] and policy != "CnnPolicy":
        options["net_arch"] = settings["hidden_sizes"]
    if settings["activation"] == "relu" and policy != "CnnPolicy":
        options["activation_fn"] = torch.nn.ReLU
    if settings["memory"] == "lstm":  # Its LSTM comes before the dense layers and ours after them, at equal sizes.
        options["lstm_hidden_size"] = settings["memory_size"]
    if policy == "MultiInputPolicy" and settings["shared_trunk"]:  # Its one dense layer then reads only the image.
        options["features_extractor_kwargs"] = {"cnn_output_dim": 512}
        options["net_arch"] = []
    if settings["optimizer"] in OPTIMIZERS:
        options["optimizer_class"] = OPTIMIZERS[settings["optimizer"]]
    return options


def make_agent(
    settings: dict[str, Any], agent: str = "stable_baselines3.PPO", vector_env: str = "DummyVecEnv", **more: Any
) -> Any:
    """Return the peer's agent, with the network and the update of our settings."""
    envs = make_envs(settings, vector_env)
    policy = _policy_name(settings, envs.observation_space)
    if settings["gsde_interval"]:
        more = more | {"use_sde": True, "sde_sample_freq": settings["gsde_interval"]}
    rate = settings["learning_rate"]
    if isinstance(rate, list):
        rate = rate[0]
    return pkgutil.resolve_name(agent)(
        policy,
        envs,
        n_steps=settings["horizon"],
        n_epochs=settings["epochs"],
        batch_size=settings["minibatch_size"],
        learning_rate=rate,
        clip_range_vf=settings["value_clip_range"],
        ent_coef=settings["entropy_weight"],
        gamma=settings["gamma"],
        gae_lambda=settings["gae_lambda"],
        policy_kwargs=_policy_options(settings, policy) or None,
        device="cpu",
        **more,
    )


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
