"""What rebuilds an env: its last seed, and the actions since.

Envs lose their state in a pickle, some of them silently. A replay rebuilds that state in any deterministic env.
"""

from typing import Any

import numpy as np

from ppo_mx.arrays import Arrays
from ppo_mx.envs.spaces import Spaces

MAX_REPLAY_STEPS = 120_000  # above the longest Atari game
DID_NOT_REPEAT = "the env did not repeat itself from the same seed and actions"


class Tape:
    """One env's episode so far, and its packed actions since the env was seeded."""

    def __init__(self, spaces: Spaces) -> None:
        self.episode = -1
        self.score, self.length = 0.0, 0
        packed = spaces.actions.pack(spaces.actions.first_legal(spaces.rows_per_env, None))
        self._actions = packed[None] if spaces.agents else packed
        self.mark_seeded()

    def next_episode(self) -> None:
        self.episode += 1
        self.score, self.length = 0.0, 0

    def mark_seeded(self) -> None:
        self.seeded_episode = self.episode
        self.steps, self.learner_rewards = 0, 0.0
        self._actions = np.empty_like(self._actions[:64])  # A snapshot may still read the old one.

    def record(self, action: Any, reward: float, learner_reward: float) -> None:
        if self.steps < MAX_REPLAY_STEPS:
            if self.steps == len(self._actions):
                self._actions = np.concatenate([self._actions, self._actions])
            self._actions[self.steps] = action
        self.steps += 1
        self.length += 1
        self.score += reward
        self.learner_rewards += learner_reward

    def state(self, observation: Arrays) -> dict[str, Any]:
        return {
            "episode": self.episode,
            "seeded_episode": self.seeded_episode,
            "actions": self._actions[: self.steps] if self.steps <= MAX_REPLAY_STEPS else None,
            "observation": observation,
            "score": self.score,
            "learner_rewards": self.learner_rewards,
        }

    def has_reached(self, state: dict[str, Any], observation: Arrays) -> bool:
        """Whether a replay has ended where the saved env stood."""
        return (
            (self.episode, self.score) == (state["episode"], state["score"])
            and state["learner_rewards"] in (self.learner_rewards, None)
            and all(np.array_equal(array, state["observation"].get(name)) for name, array in observation.items())
        )


def too_long() -> str:
    return f"an episode of over {MAX_REPLAY_STEPS:,} steps is too long to replay"
