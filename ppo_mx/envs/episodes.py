"""One env, played in seeded episodes that can be replayed.

Envs lose their state in a pickle, some of them silently. An episode's seed and its actions so far
rebuild that state in any deterministic env.
"""

from typing import Any

import gymnasium as gym
import numpy as np

from ppo_mx.envs.interface import EnvPlan, Step
from ppo_mx.envs.spaces import Spaces

MAX_REPLAY_STEPS = 10_000


class EpisodeRunner:
    def __init__(self, env: gym.Env[Any, Any], spaces: Spaces, plan: EnvPlan, index: int) -> None:
        self.env = env
        self._encode = spaces.observations.encode
        self._plan = plan
        self._index = index
        self._episode = -1
        action_space = spaces.actions.space
        self._actions = np.zeros((MAX_REPLAY_STEPS, *(action_space.shape or ())), dtype=action_space.dtype)

    def reset(self) -> np.ndarray:
        self._episode += 1
        self._score, self._length = 0.0, 0
        observation, _ = self.env.reset(seed=self._plan.episode_seed(self._index, self._episode))
        self._observation = self._encode(observation)
        return self._observation

    def step(self, action: Any) -> Step:
        if self._length < MAX_REPLAY_STEPS:
            self._actions[self._length] = action
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._observation = self._encode(observation)
        score = self._score = self._score + float(reward)
        length = self._length = self._length + 1
        capped = not terminated and (bool(truncated) or length == self._plan.max_steps)
        final_observation = None
        if terminated or capped:
            final_observation = self._observation
            self.reset()
        return Step(
            self._observation,
            final_observation,
            float(info.get("learner_reward", reward)),
            bool(terminated or info.get("learner_terminated", False)),
            capped,
            score,
            length,
        )

    def state(self) -> dict[str, Any]:
        return {
            "episode": self._episode,
            "actions": self._actions[: self._length].copy() if self._length <= MAX_REPLAY_STEPS else None,
            "observation": self._observation,
            "score": self._score,
        }

    def restore(self, state: dict[str, Any]) -> tuple[np.ndarray, str | None]:
        if state.get("actions") is None:
            reason = f"an episode of over {MAX_REPLAY_STEPS:,} steps is too long to replay"
        elif self._replay(state):
            return self._observation, None
        else:
            reason = "the env did not repeat itself from the same seed and actions"
        self._episode = state["episode"]
        return self.reset(), reason

    def _replay(self, state: dict[str, Any]) -> bool:
        self._episode = state["episode"] - 1
        self.reset()
        if any(self.step(action).final_observation is not None for action in state["actions"]):
            return False
        return self._score == state["score"] and np.array_equal(self._observation, state["observation"])
