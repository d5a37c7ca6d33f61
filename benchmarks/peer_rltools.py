"""Time RLtools on the work of one of our presets. It runs in the peers' venv, and needs g++ and OpenBLAS.

Usage: python peer_rltools.py SETTINGS_JSON
"""

import json
import sys
import time
from typing import Any

import gymnasium as gym
import numpy as np
import rltools


def main(settings: dict[str, Any]) -> None:
    def make_env() -> gym.Env:
        env = gym.wrappers.RescaleAction(gym.make(settings["env"]), np.float32(-1), np.float32(1))
        env.reset(seed=1)
        return env

    agent = rltools.PPO(
        make_env,
        enable_evaluation=False,
        N_ENVIRONMENTS=settings["num_envs"],
        ON_POLICY_RUNNER_STEPS_PER_ENV=settings["horizon"],
        N_EPOCHS=settings["epochs"],
        BATCH_SIZE=settings["minibatch_size"],
        TOTAL_STEP_LIMIT=settings["total_steps"],
        EPISODE_STEP_LIMIT=gym.spec(settings["env"]).max_episode_steps,
    )
    state, rollout = agent.State(1), settings["num_envs"] * settings["horizon"]
    marks = [(0, time.time())]
    for step in range(rollout, settings["total_steps"] + 1, rollout):
        state.step()
        marks.append((step, time.time()))
    print(f"\n{json.dumps(marks)}")


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
