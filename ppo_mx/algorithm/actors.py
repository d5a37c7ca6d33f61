"""What each row of a set of envs sees and remembers, from one step to the next."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ppo_mx.algorithm.agent import Agent
from ppo_mx.arrays import STATES, Arrays, all_finite, take
from ppo_mx.envs.interface import Envs, Steps
from ppo_mx.errors import RunError

ALL = slice(None)


class EnvError(RunError):
    """An env gave what no policy can learn from. The message is a sentence without its end."""


class Actors:
    def __init__(self, agent: Agent, envs: Envs) -> None:
        self.envs, self._size = envs, envs.spaces.rows_per_env
        self.inputs = agent.blank_inputs(len(envs.indices) * self._size)
        """What each row's next action will be chosen from."""
        self._rows = np.arange(len(envs.indices) * self._size)

    def rows_of(self, positions: Sequence[int]) -> Any:
        return (
            ALL if len(positions) == len(self.envs.indices) else self._rows.reshape(-1, self._size)[positions].ravel()
        )

    def see(self, observations: Arrays, rows: Any = ALL) -> None:
        for name, array in observations.items():
            self.inputs[name][rows] = array

    def check(self, observations: Arrays, rows: Any = ALL) -> None:
        if fault := self.envs.spaces.find_error(observations):
            raise self._fault(self._rows[rows][fault[0]], fault[1])

    def _fault(self, row: int, what: str) -> EnvError:
        return EnvError(f"Env {self.envs.indices[row // self._size]} gave {what}")

    def step(self, samples: np.ndarray, states: np.ndarray | None, active: Sequence[int], rows: Any) -> Steps:
        """`samples` and the memory's `states` are those of `rows`. The last observations come with their states."""
        steps = self.envs.step(samples, active)
        if not all_finite(steps.rewards):
            raise self._fault(self._rows[rows][np.isfinite(steps.rewards).argmin()], "a NaN or infinite reward")
        self.check(steps.observations, rows)
        for row, last in steps.last_observations.items():
            self.check(take(last, None), self._rows[rows][row : row + 1])
        self.see(steps.observations, rows)
        if states is not None:
            for row, last in steps.last_observations.items():
                last[STATES], states[row] = states[row].copy(), 0
            self.inputs[STATES][rows] = states if steps.valid is None else states * steps.valid[:, None]
        return steps
