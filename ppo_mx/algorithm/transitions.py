"""The experience that goes from the envs to the update."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ppo_mx.arrays import Arrays


class Episode(NamedTuple):
    time: int  # the row of the rollout in which it ended
    env: int
    score: float
    length: int
    info: dict[str, float | None]


@dataclass
class Transitions:
    """One worker's part of a rollout, laid out as (T, N, ...): time by row."""

    inputs: Arrays  # what the policy acted on: observations, and any masks and states
    actions: np.ndarray  # raw samples, before they are mapped to the env's space
    outputs: np.ndarray  # the parameters of the action distribution
    rewards: np.ndarray
    terminated: np.ndarray  # nothing follows, so the next value is 0
    ended: np.ndarray  # terminated or truncated: the next row belongs to another episode
    times: np.ndarray  # steps since the episode began
    valid: np.ndarray  # false where a row took no step: it was resetting, absent, or past its last path
    successors: dict[tuple[int, int], Arrays]
    """The observation and state that follow each (t, env) whose successor is not in row t + 1."""
    episodes: list[Episode]
    infos: Arrays
    """By `step_info_keys`: tables of objects, with None where a step lacked the key."""
    values: np.ndarray = field(default_factory=lambda: np.empty(0))
    """Acting gives them only where that costs next to nothing."""
    next_values: np.ndarray = field(init=False)
    added: Arrays = field(default_factory=dict)
    """The rollout hook's fields. One with no axes holds for every sample."""

    def flat(self, array: np.ndarray) -> np.ndarray:
        """The valid rows of a (T, N, ...) array as (B, ...). Frames of a full rollout are not copied."""
        return array.reshape(self.valid.size, *array.shape[2:]) if self.valid.all() else array[self.valid]

    def flat_inputs(self) -> Arrays:
        return {name: self.flat(array) for name, array in self.inputs.items()}

    def following(self, name: str) -> np.ndarray:
        """An input as it was after each step, and before any reset."""
        following = np.roll(self.inputs[name], -1, axis=0)
        for place, successor in self.successors.items():
            following[place] = successor[name]
        return following
