"""The records that carry experience from the envs to the update."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Decision(NamedTuple):
    """A policy's answer to B observations."""

    actions: np.ndarray  # (B, K) raw samples, before they are mapped to the env's space
    outputs: np.ndarray  # (B, P) parameters of the action distribution
    values: np.ndarray  # (B,)


class Episode(NamedTuple):
    time: int  # the row of the rollout in which it ended
    env: int
    score: float
    length: int


@dataclass
class Rollout:
    """Transitions laid out as (T, N, ...): time by env.

    With whole episodes the envs finish at different times, and `valid` marks the real rows.
    """

    observations: np.ndarray
    actions: np.ndarray
    outputs: np.ndarray
    values: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray  # nothing follows, so the next value is 0
    ended: np.ndarray  # terminated or truncated: the next row belongs to another episode
    times: np.ndarray  # steps since the episode began
    valid: np.ndarray
    final_observations: dict[tuple[int, int], np.ndarray]
    """The true successor of each (t, env) that is not terminated and whose successor is not row t + 1."""
    episodes: list[Episode]

    def flat(self, array: np.ndarray) -> np.ndarray:
        """The valid rows of a (T, N, ...) array as (B, ...). Frames of a full rollout are not copied."""
        return array.reshape(self.valid.size, *array.shape[2:]) if self.valid.all() else array[self.valid]


@dataclass
class Batch:
    """B samples, ready for the update."""

    observations: np.ndarray
    actions: np.ndarray
    old_outputs: np.ndarray
    old_values: np.ndarray
    advantages: np.ndarray
    value_targets: np.ndarray
