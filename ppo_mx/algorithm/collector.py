"""Playing the envs to fill a rollout."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.transitions import Episode, Transitions
from ppo_mx.arrays import STATES, Arrays, frozen, stack, take
from ppo_mx.envs.interface import Envs, Steps
from ppo_mx.errors import InputError, RunError
from ppo_mx.parallel.ranks import split_evenly
from ppo_mx.runtime.interface import Runtime


class Collector:
    """Collects `horizon` steps from every env or, with `paths`, a quota of whole episodes from each.

    Each env's quota is fixed in advance, because taking the first episodes to finish would favour short ones.
    """

    def __init__(self, agent: Agent, envs: Envs, runtime: Runtime, check: Callable[[], None] = lambda: None) -> None:
        config, count = agent.config, len(envs.indices)
        self.envs, self._agent, self._runtime, self._check = envs, agent, runtime, check
        self._horizon, self._quotas = config.horizon, np.full(count, np.inf)
        if config.paths:
            quotas = split_evenly(config.paths, config._env_count)
            self._quotas[:] = [len(quotas[index]) for index in envs.indices]
            self._horizon = int(self._quotas.max()) * config.max_path_length
        self.inputs = agent.blank_inputs(count)
        """What each env's next action will be chosen from."""
        self.running_returns = np.zeros(count)
        self._times = np.zeros(count, int)
        self.inference_seconds = 0.0
        """In the last rollout."""

    def start(self) -> None:
        self._see(self.envs.reset(), slice(None))

    def collect(self, rng: np.random.Generator, epsilon: float, first_step: int) -> Transitions:
        config, shape = self._agent.config, (self._horizon, len(self._times))
        rewards, times = np.zeros(shape), np.zeros(shape, int)
        terminated, ended, valid = (np.zeros(shape, bool) for _ in range(3))
        stored = {name: np.zeros((shape[0], *array.shape), array.dtype) for name, array in self.inputs.items()}
        infos = {key: np.full(shape, None) for key in config.step_info_keys}
        greedy, self.inference_seconds = config.epsilon_rule == "greedy", 0.0
        choices: list[Arrays] = []
        successors: dict[tuple[int, int], Arrays] = {}
        episodes: list[Episode] = []
        remaining, active, noise_seed = self._quotas.copy(), list(range(shape[1])), None
        self._check_inputs(self.inputs, active, first_step)

        for time in range(self._horizon):
            if config.gsde_interval and time % config.gsde_interval == 0:
                noise_seed = int(rng.integers(2**63))
            for name, array in self.inputs.items():
                stored[name][time] = array
            self._check()
            began = perf_counter()
            choice = self._agent.act(self.inputs, rng, epsilon, greedy, noise_seed, self._runtime)
            self.inference_seconds += perf_counter() - began
            choices.append(choice)
            rows: Any = slice(None) if len(active) == shape[1] else active
            steps = self.envs.step(choice.pop("squashed")[rows], active)
            self._check_steps(steps, active, first_step + (time + 1) * config._env_count)

            rewards[time, rows], terminated[time, rows], valid[time, rows] = steps.rewards, steps.terminated, True
            for env, info in zip(active, steps.infos, strict=False):
                for key, value in info.items():
                    infos[key][time, env] = value
            times[time] = self._times
            self._times[rows] += 1
            self._see(steps.observations, rows)
            states = {STATES: choice.pop(STATES)} if STATES in choice else {}
            self._see(take(states, rows), rows)
            for ending in steps.endings:
                env = active[ending.row]
                episodes.append(Episode(time, self.envs.indices[env], ending.score, ending.length, ending.info))
                successors[time, env] = ending.observation | take(states, env)
                ended[time, env], self._times[env] = True, 0
                self._see(dict.fromkeys(states, 0), env)
                remaining[env] -= 1
            if steps.endings and not (active := np.flatnonzero(remaining).tolist()):
                break

        last = {name: array.copy() for name, array in self.inputs.items()}
        successors = {(time, env): take(last, env) for env in active} | successors
        tables = {
            "rewards": rewards,
            "terminated": terminated,
            "ended": ended | terminated,
            "times": times,
            "valid": valid,
        }
        filled: dict[str, Any] = stack(choices) | take(tables, slice(len(choices)))
        inputs, infos = (take(arrays, slice(len(choices))) for arrays in (frozen(stored), infos))
        return Transitions(inputs, **filled, successors=successors, episodes=episodes, infos=infos)

    def _see(self, arrays: dict[str, Any], rows: Any) -> None:
        for name, array in arrays.items():
            self.inputs[name][rows] = array

    def _check_steps(self, steps: Steps, active: Sequence[int], step: int) -> None:
        if not np.isfinite(steps.rewards).all():
            env = self.envs.indices[active[np.isfinite(steps.rewards).argmin()]]
            raise RunError(f"Env {env} gave a NaN or infinite reward at step {step}.")
        self._check_inputs(steps.observations, active, step)
        for ending in steps.endings:
            self._check_inputs(take(ending.observation, None), [active[ending.row]], step)

    def _check_inputs(self, inputs: Arrays, positions: Sequence[int], step: int) -> None:
        if fault := self.envs.spaces.find_fault(inputs):
            raise RunError(f"Env {self.envs.indices[positions[fault[0]]]} gave {fault[1]} at step {step}.")

    def state(self) -> list[dict[str, Any]]:
        """One for each of this rank's envs."""
        states = self.envs.state()
        for position, state in enumerate(states):
            state["running_return"] = float(self.running_returns[position])
            if STATES in self.inputs:
                state[STATES] = self.inputs[STATES][position].copy()
        return states

    def restore(self, all_states: list[dict[str, Any]]) -> list[str]:
        """From the states of all ranks' envs. Return why any episodes began afresh."""
        if len(all_states) != self._agent.config._env_count:
            raise InputError(f"num_envs cannot change on resume: the checkpoint has {len(all_states)} envs.")
        states = [all_states[index] for index in self.envs.indices]
        observations, self._times[:], reasons = self.envs.restore(states)
        self._see(observations, slice(None))
        for position, state in enumerate(states):
            if not reasons[position]:
                self.running_returns[position] = state["running_return"]
                self._see({STATES: state[STATES]} if STATES in self.inputs else {}, position)
        return [reason for reason in reasons if reason]
