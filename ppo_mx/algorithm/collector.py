"""Playing the envs to fill a rollout."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ppo_mx.algorithm.rollout import Decision, Episode, Rollout
from ppo_mx.envs.interface import Envs, Step
from ppo_mx.errors import RunError

Decide = Callable[[np.ndarray], Decision]


class Collector:
    """Collects `horizon` steps from every env or, given `quotas`, that many whole episodes from each.

    With quotas, `horizon` is only an upper bound. Each env's quota is fixed in advance, because taking
    the first episodes to finish would favour short ones.
    """

    def __init__(self, envs: Envs, horizon: int, quotas: Sequence[int] | None, total_envs: int) -> None:
        self.envs = envs
        self._horizon = horizon
        self._quotas = quotas
        self._total_envs = total_envs
        codec = envs.spaces.observations
        self._observations = np.zeros((len(envs.indices), *codec.shape), codec.dtype)
        # Frames are the bulk of a run's memory, so one buffer serves every rollout.
        self._stored = np.zeros((horizon, *self._observations.shape), codec.dtype)

    def start(self) -> None:
        self._observations[:] = self.envs.reset()

    def restore(self, states: list[dict[str, Any]]) -> list[str | None]:
        """For each env, None if its episode goes on, or else the reason why it began a fresh one."""
        observations, reasons = zip(*self.envs.restore(states), strict=True)
        self._observations[:] = observations
        return list(reasons)

    def collect(self, decide: Decide, first_step: int) -> Rollout:
        """The rollout's observations are valid until the next call."""
        env_count = len(self._observations)
        remaining: list[float] = list(self._quotas) if self._quotas else [math.inf] * env_count
        active = list(range(env_count))
        decisions: list[Decision] = []
        rows: list[tuple[int, int, float, bool, bool, int]] = []
        finals: dict[tuple[int, int], np.ndarray] = {}
        episodes: list[Episode] = []
        self._check_observations(self._observations, active, first_step)
        while len(decisions) < self._horizon and (active := [env for env in active if remaining[env]]):
            time = len(decisions)
            run_step = first_step + (time + 1) * self._total_envs
            self._stored[time] = self._observations
            decisions.append(decide(self._stored[time]))
            steps = self.envs.step(self.envs.spaces.actions.decode(decisions[-1].actions[active]), active)
            for env, step in zip(active, steps, strict=True):
                self._check_step(step, env, run_step)
                self._observations[env] = step.observation
                over = step.final_observation is not None
                rows.append((time, env, step.reward, step.terminated, over or step.terminated, step.length - 1))
                if not step.terminated and (over or time == self._horizon - 1):
                    finals[time, env] = step.observation if step.final_observation is None else step.final_observation
                if over:
                    episodes.append(Episode(time, self.envs.indices[env], step.score, step.length))
                    remaining[env] -= 1
            self._check_observations(self._observations, range(env_count), run_step)
        return self._assemble(decisions, rows, finals, episodes)

    def _assemble(
        self,
        decisions: list[Decision],
        rows: Sequence[tuple[Any, ...]],
        finals: dict[tuple[int, int], np.ndarray],
        episodes: list[Episode],
    ) -> Rollout:
        actions, outputs, values = (np.stack(column) for column in zip(*decisions, strict=True))
        row_times, row_envs, *columns = (np.array(column) for column in zip(*rows, strict=True))

        def spread(column: np.ndarray) -> np.ndarray:
            table = np.zeros(values.shape, column.dtype)
            table[row_times, row_envs] = column
            return table

        rewards, terminated, ended, times = map(spread, columns)
        valid = spread(np.ones(len(rows), dtype=bool))
        observations = self._stored[: len(decisions)]
        return Rollout(
            observations, actions, outputs, values, rewards, terminated, ended, times, valid, finals, episodes
        )

    def _check_step(self, step: Step, env: int, run_step: int) -> None:
        if not math.isfinite(step.reward + step.score):
            raise RunError(f"Env {self.envs.indices[env]} gave a NaN or infinite reward at step {run_step}.")
        if step.final_observation is not None:
            self._check_observations(step.final_observation[None], [env], run_step)

    def _check_observations(self, observations: np.ndarray, envs: Sequence[int], run_step: int) -> None:
        if observations.dtype != np.uint8 and not np.isfinite(observations).all():
            env = self.envs.indices[envs[np.argwhere(~np.isfinite(observations))[0, 0]]]
            raise RunError(f"Env {env} gave a NaN or infinite observation at step {run_step}.")
