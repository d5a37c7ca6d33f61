"""Playing the envs to fill a rollout."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from ppo_mx import seeds
from ppo_mx.algorithm.actors import ALL, Actors, EnvError
from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.transitions import Episode, Transitions
from ppo_mx.arrays import STATES, Arrays, frozen, row_count, stack, take
from ppo_mx.config import Config
from ppo_mx.envs.interface import EnvPlan, Envs
from ppo_mx.envs.open import prefers_vector_env
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError, RunError
from ppo_mx.parallel.ranks import ALONE, Ranks, split_evenly
from ppo_mx.runtime.interface import Runtime


def plan_envs(
    config: Config, ranks: Ranks = ALONE, threads: int = 1, spaces: Spaces | None = None, is_new_run: bool = True
) -> EnvPlan:
    if config._env_count < ranks.count:
        raise InputError(f"{ranks.count} workers cannot share {config._env_count} envs. Raise num_envs or paths.")
    max_steps = config.max_path_length if config.paths else None
    indices, prefers_vector = ranks.share(config._env_count), prefers_vector_env(config)
    return EnvPlan(
        indices, config.seed, seeds.Stream.TRAINING, max_steps, threads, spaces, (), prefers_vector, is_new_run
    )


class Collector:
    """Collects `horizon` steps from every env or, with `paths`, a quota of whole episodes from each.

    Each env's quota is fixed in advance, because taking the first episodes to finish would favour short ones.
    """

    def __init__(
        self, agent: Agent, envs: Envs, runtime: Runtime, is_stopping: Callable[[], bool] = lambda: False
    ) -> None:
        config = agent.config
        self.envs, self._agent, self._runtime, self._is_stopping = envs, agent, runtime, is_stopping
        self._horizon, self._quotas = config.horizon, np.full(len(envs.indices), np.inf)
        if config.paths:
            quotas = split_evenly(config.paths, config._env_count)
            self._quotas[:] = [len(quotas[index]) for index in envs.indices]
            self._horizon = int(self._quotas.max()) * config.max_path_length
        self._actors = Actors(agent, envs)
        self.inputs = self._actors.inputs
        self.running_returns = np.zeros(row_count(self.inputs))
        self._times = np.zeros(row_count(self.inputs), int)
        self.inference_seconds = 0.0
        """In the last rollout."""

    def start(self) -> None:
        self._actors.see(self.envs.reset())

    def collect(self, rng: np.random.Generator, epsilon: float, first_step: int) -> Transitions:
        config, actors, shape = self._agent.config, self._actors, (self._horizon, len(self._times))
        rewards, terminated, ended, valid = np.zeros(shape), *(np.zeros(shape, bool) for _ in range(3))
        stored = {name: np.zeros((shape[0], *array.shape), array.dtype) for name, array in self.inputs.items()}
        infos = {key: np.full(shape, None) for key in config.step_info_keys}
        greedy, self.inference_seconds = config.epsilon_rule == "greedy", 0.0
        choices: list[Arrays] = []
        successors: dict[tuple[int, int], Arrays] = {}
        episodes: list[Episode] = []
        remaining, active, noise_seed = self._quotas.copy(), list(range(len(self._quotas))), None
        rows: Any = ALL
        numbers = np.arange(shape[1])  # of the active rows

        try:
            actors.check(self.inputs)
            for time in range(self._horizon):
                if config.gsde_interval and time % config.gsde_interval == 0:
                    noise_seed = int(rng.integers(2**63))
                for name, array in self.inputs.items():
                    stored[name][time] = array
                if self._is_stopping():
                    raise KeyboardInterrupt
                began = perf_counter()
                choice = self._agent.act(self.inputs, rng, epsilon, greedy, noise_seed, self._runtime)
                self.inference_seconds += perf_counter() - began
                choices.append(choice)
                states = choice.pop(STATES)[rows] if STATES in choice else None
                steps = actors.step(choice.pop("squashed")[rows], states, active, rows)

                rewards[time, rows], terminated[time, rows] = steps.rewards, steps.terminated
                valid[time, rows] = True if steps.valid is None else steps.valid
                for row, info in zip(numbers, steps.infos, strict=False) if infos else ():
                    for key, value in info.items():
                        infos[key][time, row] = value
                for row, last in steps.last_observations.items():
                    successors[time, int(numbers[row])], ended[time, numbers[row]] = last, True
                for ending in steps.episodes:
                    episodes.append(
                        Episode(time, self.envs.indices[ending.env], ending.score, ending.length, ending.info)
                    )
                    remaining[ending.env] -= 1
                if steps.episodes and config.paths:
                    active = np.flatnonzero(remaining).tolist()
                    numbers = np.arange(shape[1])[rows := actors.rows_of(active)]
                    if not active:
                        break
        except EnvError as fault:
            raise RunError(
                f"{fault} at step {first_step + len(choices) * config._env_count * self.envs.spaces.rows_per_env}."
            ) from None

        final = {name: array.copy() for name, array in self.inputs.items()}
        successors = {(time, row): take(final, row) for row in numbers.tolist() if valid[time, row]} | successors
        tables = {"rewards": rewards * valid, "terminated": terminated & valid, "ended": (ended | terminated) & valid}
        played = slice(len(choices))
        filled: dict[str, Any] = stack(choices) | take(tables | {"valid": valid}, played)
        filled["times"] = self._count_times(valid[played], ended[played])
        inputs, infos = take(frozen(stored), played), take(infos, played)
        return Transitions(inputs, **filled, successors=successors, episodes=episodes, infos=infos)

    def _count_times(self, valid: np.ndarray, ended: np.ndarray) -> np.ndarray:
        """(T, N): the steps that each row had taken in its episode."""
        taken = self._times + np.cumsum(valid, axis=0)
        after = taken - np.maximum.accumulate(taken * ended, axis=0)
        times, self._times = np.vstack([self._times, after[:-1]]), after[-1]
        return times

    def state(self) -> list[dict[str, Any]]:
        """One for each of this rank's envs."""
        states = self.envs.state()
        kept = {"running_return": self.running_returns} | {
            name: self.inputs[name] for name in self.inputs.keys() & {STATES}
        }
        for name, array in kept.items():
            for state, rows in zip(states, array.reshape(len(states), -1, *array.shape[1:]).copy(), strict=True):
                state[name] = rows
        return states

    def restore(self, all_states: list[dict[str, Any]]) -> list[str]:
        """From the states of all ranks' envs. Return why any episodes began afresh."""
        if len(all_states) != self._agent.config._env_count:
            raise InputError(f"num_envs cannot change on resume: the checkpoint has {len(all_states)} envs.")
        states = [all_states[index] for index in self.envs.indices]
        observations, self._times[:], reasons = self.envs.restore(states)
        self._actors.see(observations)
        for position, state in enumerate(states):
            if not reasons[position]:
                rows = self._actors.rows_of([position])
                self.running_returns[rows] = state["running_return"]
                self._actors.see({name: state[name] for name in self.inputs.keys() & {STATES}}, rows)
        return [reason for reason in reasons if reason]
