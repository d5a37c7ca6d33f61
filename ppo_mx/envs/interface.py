"""What the collector and the evaluator ask of a set of envs, wherever those run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from ppo_mx.envs.spaces import Spaces
from ppo_mx.seeds import Stream, integer_seed


class Step(NamedTuple):
    """One step of one env. An episode that ends is followed by a reset in the same step."""

    observation: np.ndarray  # what the policy sees next
    final_observation: np.ndarray | None  # the last one of the episode, if it ended
    reward: float  # for the learner
    terminated: bool  # for the learner, to whom a lost life may be an end
    capped: bool  # the episode was cut short by a time limit
    score: float  # the episode's raw rewards so far
    length: int  # the episode's steps so far


@dataclass(frozen=True)
class EnvPlan:
    """Which of a run's envs to make, and how they are seeded and cut."""

    indices: range
    seed: int
    stream: Stream
    max_steps: int | None = None
    threads: int = 1

    def episode_seed(self, index: int, episode: int) -> int:
        return integer_seed(self.seed, self.stream, index, episode)


class Envs(Protocol):
    spaces: Spaces
    indices: range

    def reset(self) -> list[np.ndarray]:
        """Begin a new episode in every env."""

    def step(self, actions: np.ndarray, active: Sequence[int]) -> list[Step]:
        """Step the envs at the `active` positions, with one action for each of those."""

    def state(self) -> list[dict[str, Any]]:
        """For each env, what `restore` needs."""

    def restore(self, states: list[dict[str, Any]]) -> list[tuple[np.ndarray, str | None]]:
        """For each env, its observation and, if it had to begin a fresh episode, the reason."""

    def close(self) -> None: ...
