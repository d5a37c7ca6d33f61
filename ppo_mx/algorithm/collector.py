"""Acting in the envs to fill a rollout.

A discrete action is sampled from the softmax of the network's logits. A continuous one is by default the mean plus
Gaussian noise. The rollout keeps the network's outputs, from which `PPO.make_batch` computes the log-probabilities.
"""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from ppo_mx import seeds
from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.metrics import Episode
from ppo_mx.algorithm.rollout import Rollout, finish, store, store_results
from ppo_mx.arrays import STATES, Arrays, all_finite, row_count, take
from ppo_mx.config import Config
from ppo_mx.envs.interface import EnvPlan, Envs, Steps
from ppo_mx.envs.open import prefers_vector_env
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError, RunError
from ppo_mx.parallel.ranks import ALONE, Ranks, split_evenly
from ppo_mx.runtime import Runtime

ALL = slice(None)


class EnvError(RunError):
    """An env gave what no policy can learn from. The message is a sentence without its end."""


class Collector:
    """Collects `horizon` steps from every env or, with `paths`, a quota of whole episodes from each.

    Each env's quota is fixed in advance, because taking the first episodes to finish would favour short ones.
    """

    def __init__(
        self, agent: Agent, envs: Envs, runtime: Runtime, is_stopping: Callable[[], bool] = lambda: False
    ) -> None:
        self.envs = envs
        self._agent = agent
        self._config = agent.config
        self._runtime = runtime
        self._is_stopping = is_stopping
        self._actors = Actors(agent, envs)
        self.running_returns = np.zeros(row_count(self.inputs))
        """Each row's discounted return so far, for the reward scale."""
        self.episodes: list[Episode] = []
        """Those that ended in the last rollout."""
        self.inference_seconds = 0.0
        """The time that the last rollout spent choosing actions."""
        self._times = np.zeros(row_count(self.inputs), int)
        self._noise_seed: int | None = None

        self._horizon = self._config.horizon
        self._quotas: list[int] = []
        if self._config.paths:
            quotas = split_evenly(self._config.paths, self._config._env_count)
            self._quotas = [len(quotas[index]) for index in envs.indices]
            self._horizon = max(self._quotas) * self._config.max_path_length

    @property
    def inputs(self) -> Arrays:
        """What each row acts on next: observations, and any masks and states. `Actors.step` overwrites them."""
        return self._actors.inputs

    def start(self) -> None:
        self._actors.see(self.envs.reset())

    def collect(self, rng: np.random.Generator, epsilon: float, first_step: int) -> Rollout:
        """Act and step the envs until the rollout is full."""
        rollout = Rollout(self._horizon, self.inputs, self._config.step_info_keys, first_step)
        self.episodes = []
        self.inference_seconds = 0.0
        active = list(range(len(self.envs.indices)))
        rows: Any = ALL
        length = 0
        try:
            self._actors.check(self.inputs)
            for time in range(self._horizon):
                store(rollout, time, self._actors.inputs)
                choice = self._act(time, rng, epsilon)
                squashed = choice.pop("squashed")[rows]
                next_states = None
                if self._agent.has_memory:
                    next_states = choice.pop(STATES)[rows]
                store(rollout, time, choice)
                length += 1

                # This also puts the next observations into `self._actors.inputs`.
                steps = self._actors.step(squashed, next_states, active, rows)
                store_results(rollout, time, rows, steps)
                for result in steps.episodes:
                    env = self.envs.indices[result.env]
                    self.episodes.append(Episode(time, env, result.score, result.length, result.info))

                if self._quotas and steps.episodes:
                    active = self._envs_below_quota()
                    if not active:
                        break
                    rows = self._actors.rows_of(active)
        except EnvError as error:
            step = first_step + length * self._config._env_count * self.envs.spaces.rows_per_env
            raise RunError(f"{error} at step {step}.") from None
        self._times = finish(rollout, length, self.inputs, self._times)
        return rollout

    def _act(self, time: int, rng: np.random.Generator, epsilon: float) -> Arrays:
        """Choose an action for every row, and return these arrays by name.

        outputs   the network's logits, or the parameters of its continuous distribution
        actions   what was sampled from them, as the loss reads it
        squashed  the same actions for the env: continuous ones have been through the distribution's `squash`
        values    the value estimates, if they come cheaply with the outputs
        states    with memory, its state after this step
        """
        if self._is_stopping():
            raise KeyboardInterrupt
        noise_interval = self._agent.distribution.noise_interval
        if noise_interval and time % noise_interval == 0:
            self._noise_seed = int(rng.integers(2**63))
        greedy = self._config.epsilon_rule == "greedy"
        began = perf_counter()
        choice = self._agent.act(self._actors.inputs, rng, epsilon, greedy, self._noise_seed, self._runtime)
        self.inference_seconds += perf_counter() - began
        return choice

    def _envs_below_quota(self) -> list[int]:
        """Return the positions of the envs that owe this rollout more episodes."""
        positions = [episode.env - self.envs.indices.start for episode in self.episodes]
        played = np.bincount(positions, minlength=len(self._quotas))
        return np.flatnonzero(played < self._quotas).tolist()

    def state(self) -> list[dict[str, Any]]:
        """Return a state for each of this rank's envs."""
        states = self.envs.state()
        by_env = (len(states), self.envs.spaces.rows_per_env)
        for state, returns in zip(states, self.running_returns.reshape(by_env).copy(), strict=True):
            state["running_return"] = returns
        if self._agent.has_memory:
            for state, memory in zip(states, self.inputs[STATES].reshape(*by_env, -1).copy(), strict=True):
                state[STATES] = memory
        return states

    def restore(self, all_states: list[dict[str, Any]]) -> list[str]:
        """Go on from the states of all ranks' envs. Return the reasons why any had to begin a fresh episode."""
        if len(all_states) != self._config._env_count:
            raise InputError(f"num_envs cannot change on resume: the checkpoint has {len(all_states)} envs.")
        states = [all_states[index] for index in self.envs.indices]
        restored = self.envs.restore(states)
        self._actors.see(restored.observations)
        self._times[:] = restored.times
        for position, state in enumerate(states):
            if restored.reasons[position]:
                continue
            rows = self._actors.rows_of([position])
            self.running_returns[rows] = state["running_return"]
            if self._agent.has_memory:
                self.inputs[STATES][rows] = state[STATES]
        return [reason for reason in restored.reasons if reason]


class Actors:
    """What each row of a set of envs sees and remembers, from one step to the next. Evaluation uses it too.

    A row is an env, or one of its agents.
    """

    def __init__(self, agent: Agent, envs: Envs) -> None:
        self.envs = envs
        self._rows_per_env = envs.spaces.rows_per_env
        self._rows = np.arange(len(envs.indices) * self._rows_per_env)
        self.inputs = agent.blank_inputs(len(self._rows))
        """What each row's next action will be chosen from."""

    def rows_of(self, positions: Sequence[int]) -> Any:
        """Return an index that picks the rows of the envs at these positions."""
        if len(positions) == len(self.envs.indices):
            return ALL
        return self._rows.reshape(-1, self._rows_per_env)[positions].ravel()

    def see(self, observations: Arrays, rows: Any = ALL) -> None:
        """Make these observations the inputs of those rows."""
        for name, array in observations.items():
            self.inputs[name][rows] = array

    def check(self, observations: Arrays, rows: Any = ALL) -> None:
        """Raise an EnvError if the observations of those rows cannot be acted on."""
        error = self.envs.spaces.find_error(observations)
        if error:
            index, description = error
            raise self._error(self._rows[rows][index], description)

    def _error(self, row: int, description: str) -> EnvError:
        return EnvError(f"Env {self.envs.indices[row // self._rows_per_env]} gave {description}")

    def step(self, squashed: np.ndarray, states: np.ndarray | None, active: Sequence[int], rows: Any) -> Steps:
        """Step the `active` envs, and overwrite their `inputs` with what follows.

        The `squashed` actions and the memory's next `states` are those of their `rows`.
        """
        steps = self.envs.step(squashed, active)
        if not all_finite(steps.rewards):
            index = np.isfinite(steps.rewards).argmin()
            raise self._error(self._rows[rows][index], "a NaN or infinite reward")
        self.check(steps.observations, rows)
        for index, last in steps.last_observations.items():
            self.check(take(last, np.newaxis), self._rows[rows][index : index + 1])
        self.see(steps.observations, rows)

        if states is not None:
            # An ended episode bootstraps from its last state, and the next one begins with a blank memory.
            for index, last in steps.last_observations.items():
                last[STATES] = states[index].copy()
                states[index] = 0
            if steps.valid is not None:
                states = states * steps.valid[:, None]
            self.inputs[STATES][rows] = states
        return steps


def plan_envs(
    config: Config, ranks: Ranks = ALONE, threads: int = 1, spaces: Spaces | None = None, is_new_run: bool = True
) -> EnvPlan:
    """Return the plan for this rank's training envs."""
    if config._env_count < ranks.count:
        raise InputError(f"{ranks.count} workers cannot share {config._env_count} envs. Raise num_envs or paths.")
    max_steps = None
    if config.paths:
        max_steps = config.max_path_length
    return EnvPlan(
        ranks.share(config._env_count),
        config.seed,
        seeds.Stream.TRAINING,
        max_steps=max_steps,
        threads=threads,
        spaces=spaces,
        prefers_vector=prefers_vector_env(config),
        is_new_run=is_new_run,
    )
