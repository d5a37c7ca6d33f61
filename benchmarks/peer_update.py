"""Stable-Baselines3's side of `agreement.py`. It runs in the peer's own venv.

Usage: python peer_update.py SETTINGS_JSON INPUTS.npz RESULTS.npz
"""

import json
import sys
from typing import Any
from unittest import mock

import numpy as np
import torch
from peer import make_agent  # The script beside this one: the peer's venv does not hold our packages.
from stable_baselines3 import PPO
from stable_baselines3.common import logger
from torch.nn.utils import parameters_to_vector, vector_to_parameters


@torch.no_grad()
def fill_buffer(agent: PPO, inputs: dict[str, np.ndarray]) -> None:
    starts = np.zeros(agent.n_envs, bool)
    for time, observations in enumerate(inputs["observations"]):
        actions = inputs["actions"][time]
        values, log_probs, _ = agent.policy.evaluate_actions(torch.tensor(observations), torch.tensor(actions[:, 0]))
        agent.rollout_buffer.add(observations, actions, inputs["rewards"][time], starts, values, log_probs)
        starts = inputs["ended"][time]
    last_values = agent.policy.predict_values(torch.tensor(inputs["successors"]))
    agent.rollout_buffer.compute_returns_and_advantage(last_values, starts)


def main(settings: dict[str, Any], inputs: dict[str, np.ndarray], results_path: str) -> None:
    agent = make_agent(settings, clip_range=settings["clip_range"])
    agent.env.close()  # The games only supply the spaces.
    agent.set_logger(logger.Logger(None, []))
    weights = list(agent.policy.parameters())
    vector_to_parameters(torch.tensor(inputs["weights"]), weights)
    for weight in weights:
        moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        agent.policy.optimizer.state[weight] = {"step": torch.tensor(float(inputs["adam_step"])), **moments}
    fill_buffer(agent, inputs)
    advantages = agent.rollout_buffer.advantages.flatten()
    value_targets = agent.rollout_buffer.returns.flatten()
    times, envs = np.divmod(inputs["order"], agent.n_envs)
    # The peer lays its samples out env by env.
    with mock.patch("numpy.random.permutation", return_value=envs * agent.n_steps + times):
        agent.train()
    change = parameters_to_vector(weights).detach().numpy() - inputs["weights"]
    np.savez(results_path, advantages=advantages, value_targets=value_targets, weight_change=change)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), dict(np.load(sys.argv[2])), sys.argv[3])
