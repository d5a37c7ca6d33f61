"""Stable-Baselines3's side of `calls.py`. It runs in the peer's own venv.

Usage: python peer_calls.py SETTINGS_JSON THREADS FOLDER
"""

import contextlib
import io
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from peer import make_agent  # The scripts beside this one: the peer's venv does not hold our packages.
from peer_envs import make_envs
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from timing import BATCHES, EPISODES, seconds_of


def export(model_file: Path, onnx_file: Path) -> None:
    """Load, export, and run the file once, as our command does."""
    policy = PPO.load(model_file, device="cpu").policy
    example = policy.obs_to_tensor(policy.observation_space.sample())[0]
    with contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(policy, (example, True), onnx_file, dynamo=False)
    session = onnxruntime.InferenceSession(onnx_file)
    session.run(None, {session.get_inputs()[0].name: example.numpy()})


def main(settings: dict[str, Any], threads: int, folder: Path) -> None:
    torch.set_num_threads(threads)
    agent = make_agent(settings)
    agent.learn(1)
    model_file = folder / "model.zip"

    def evaluate() -> None:
        # We play an env class that we do not know on one env, since its episodes may depend on each other.
        envs = make_envs(settings | {"num_envs": 1}, "DummyVecEnv")
        evaluate_policy(PPO.load(model_file, device="cpu"), envs, EPISODES)

    seconds = {"checkpoint": seconds_of(lambda: agent.save(model_file))}
    for size in BATCHES:
        observations = np.array([agent.observation_space.sample() for _ in range(size)])
        seconds[f"act on {size}"] = seconds_of(lambda batch=observations: agent.predict(batch))
    seconds["load"] = seconds_of(lambda: PPO.load(model_file, device="cpu"))
    seconds["evaluate"] = seconds_of(evaluate)
    seconds["export"] = seconds_of(lambda: export(model_file, folder / "peer.onnx"))
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
