"""A vector env that a factory built itself, such as ale-py's."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from ppo_mx.arrays import MASKS, Arrays, take
from ppo_mx.config import Config
from ppo_mx.envs.interface import Ending, EnvPlan, Restored, Steps, read_info, read_step_info
from ppo_mx.envs.observations import Misfit
from ppo_mx.envs.replay import DID_NOT_REPEAT, Tape, too_long
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError
from ppo_mx.seeds import Stream


def is_pausable(env: Any) -> bool:
    """Whether it has `step_some`, `reset_some` and `steps_between_seeds`, as Atari's has."""
    return hasattr(env, "step_some")


class NativeEnvs:
    """A pausable env is seeded anew now and then, and can be replayed from there. Others resume with fresh episodes."""

    def __init__(self, env: Any, config: Config, plan: EnvPlan) -> None:
        if env.metadata.get("autoreset_mode") != AutoresetMode.SAME_STEP or env.num_envs != len(plan.indices):
            raise InputError("A vector env from env_factory needs num_envs envs and AutoresetMode.SAME_STEP.")
        self.spaces = Spaces(env.single_observation_space, env.single_action_space, config)
        self.indices = plan.indices
        self._env, self._config, self._plan = env, config, plan
        self._tapes = [Tape(self.spaces.actions) for _ in plan.indices]
        self._current: Arrays = {}
        self._attributes: list[dict[str, Any]] = [{} for _ in plan.indices]
        self._next_attributes: list[dict[str, Any]] = [{} for _ in plan.indices]
        self._infos: list[Arrays] = []

    def reset(self) -> Arrays:
        for tape in self._tapes:
            tape.next_episode()
        self._seed(range(len(self._tapes)))
        return self._observe(range(len(self._tapes)))

    def _observe(self, positions: Sequence[int]) -> Arrays:
        return take(self._current, list(positions))

    def _seed(self, positions: Sequence[int]) -> None:
        seeds = [self._plan.episode_seed(self.indices[at], self._tapes[at].episode) for at in positions]
        for position in positions:
            self._tapes[position].mark_seeded()
        if is_pausable(self._env):
            observations, info = self._env.reset_some(seeds, positions)
            return self._see(observations, info, positions)
        self._apply_attributes(positions)
        by_position, everyone = dict(zip(positions, seeds, strict=True)), range(len(self._tapes))
        chosen, before = np.isin(everyone, positions), self._observe(everyone)
        options = None if chosen.all() else {"reset_mask": chosen}
        observations, info = self._env.reset(seed=list(map(by_position.get, everyone)), options=options)
        self._see(observations, info, everyone)
        for name, array in before.items():  # The info has no masks for the others.
            self._current[name][~chosen] = array[~chosen]

    def set_attribute(self, name: str, value: Any) -> None:
        try:
            self._env.unwrapped.get_attr(name)
        except AttributeError:
            raise InputError(f"set_env_attr cannot reach an attribute {name!r} of this vector env's envs.") from None
        self._next_attributes = [attributes | {name: value} for attributes in self._next_attributes]

    def _apply_attributes(self, positions: Sequence[int]) -> None:
        for at in positions:
            for name, value in self._next_attributes[at].items():
                values = list(self._env.unwrapped.get_attr(name))
                self._env.unwrapped.set_attr(name, [*values[:at], copy.deepcopy(value), *values[at + 1 :]])
            self._attributes[at], self._next_attributes[at] = self._attributes[at] | self._next_attributes[at], {}

    def _see(self, observations: Any, info: dict[str, Any], positions: Sequence[int]) -> None:
        encoded = self._encode(observations)
        if self._config.action_masks:
            if "action_mask" not in info and not hasattr(self._env.unwrapped, "call"):
                raise InputError('action_masks needs info["action_mask"] from the vector env.')
            masks = _rows(info["action_mask"]) if "action_mask" in info else self._env.unwrapped.call("action_masks")
            encoded[MASKS] = np.array([self.spaces.actions.encode_mask(mask) for mask in masks])
        for name, array in encoded.items():
            if name not in self._current:
                self._current[name] = np.zeros((len(self._tapes), *array.shape[1:]), array.dtype)
            self._current[name][list(positions)] = array

    def _encode(self, observations: Any) -> Arrays:
        try:
            return self.spaces.observations.encode_batch(observations)
        except Misfit as fault:
            raise InputError(f"{type(self._env.unwrapped).__name__}: {fault}.") from None

    def step(self, samples: np.ndarray, active: Sequence[int]) -> Steps:
        """Unless the env is pausable, every env must be active."""
        rewards, terminated, endings = self._advance(self.spaces.actions.pack(samples), active)
        if is_pausable(self._env):
            may_be_replayed = self._plan.stream == Stream.TRAINING
            due = [
                active[ending.row]
                for ending in endings
                if ending.length == self._plan.max_steps
                or (may_be_replayed and self._tapes[active[ending.row]].steps >= self._env.steps_between_seeds)
            ]
        else:  # The env has begun the next episode already, so it begins once more.
            due = [active[ending.row] for ending in endings if self._next_attributes[active[ending.row]]]
        if due:
            self._seed(due)
        return Steps(self._observe(active), rewards, terminated, endings, self._infos)

    def _advance(self, packed: np.ndarray, active: Sequence[int]) -> tuple[np.ndarray, np.ndarray, list[Ending]]:
        actions = self.spaces.actions.unpack_batch(packed)
        result = self._env.step_some(actions, active) if is_pausable(self._env) else self._env.step(actions)
        observations, rewards, terminated, truncated, info = result
        self._see(observations, info, active)
        over = terminated | truncated
        learner_rewards = _step_info(info, "learner_reward", over, rewards)
        if keys := self._config.step_info_keys:
            self._infos = [read_step_info(_row_info(info, row, over[row]), keys) for row in range(len(over))]
        endings = []
        for row, (reward, learner_reward) in enumerate(zip(rewards.tolist(), learner_rewards.tolist(), strict=True)):
            tape = self._tapes[active[row]]
            tape.record(packed[row], reward, learner_reward)
            if over[row] or tape.length == self._plan.max_steps:
                last = self._encode([info["final_obs"][row]]) if over[row] else self._observe([active[row]])
                values = read_info(_row_info(info, row, over[row]), self._config.info_keys)
                endings.append(Ending(row, take(last, 0), tape.score, tape.length, not terminated[row], values))
                tape.next_episode()
        lost_lives = _step_info(info, "learner_terminated", over, terminated).astype(bool)
        return np.where(np.isfinite(rewards), learner_rewards, np.nan), terminated | lost_lives, endings

    def state(self) -> list[dict[str, Any]]:
        if not is_pausable(self._env):
            return [
                {"episode": tape.episode, "attributes": attributes, "next_attributes": later}
                for tape, attributes, later in zip(self._tapes, self._attributes, self._next_attributes, strict=True)
            ]
        observations = self._observe(range(len(self._tapes)))
        return [tape.state(take(observations, row)) for row, tape in enumerate(self._tapes)]

    def restore(self, states: list[dict[str, Any]]) -> Restored:
        reasons: list[str | None] = ["a native vector env cannot be replayed"] * len(states)
        if is_pausable(self._env) and all("seeded_episode" in state for state in states):
            reasons = self._replay(states)
        fresh = [position for position, reason in enumerate(reasons) if reason]
        for position in fresh:
            if not is_pausable(self._env):
                self._next_attributes[position] = states[position]["attributes"] | states[position]["next_attributes"]
            self._tapes[position].episode = states[position]["episode"]
            self._tapes[position].next_episode()
        if fresh:
            self._seed(fresh)
        return Restored(self._observe(range(len(states))), [tape.length for tape in self._tapes], reasons)

    def _replay(self, states: list[dict[str, Any]]) -> list[str | None]:
        for tape, state in zip(self._tapes, states, strict=True):
            tape.episode = state["seeded_episode"]
        tapes = {position: state["actions"] for position, state in enumerate(states) if state["actions"] is not None}
        self._seed(range(len(states)))
        # An env that is left out of a step loses its place, so each begins in time for all to end together.
        longest = max(map(len, tapes.values()), default=0)
        for left in range(longest, -1, -1):
            if left < longest and (beginning := [at for at, actions in tapes.items() if len(actions) == left]):
                self._seed(beginning)
            if left:
                active = [position for position, actions in tapes.items() if len(actions) >= left]
                self._advance(np.array([tapes[position][-left] for position in active]), active)
        reached = [self._tapes[at].has_reached(state, take(self._current, at)) for at, state in enumerate(states)]
        return [too_long() if at not in tapes else None if ok else DID_NOT_REPEAT for at, ok in enumerate(reached)]

    def close(self) -> None:
        self._env.close()


def _step_info(info: dict[str, Any], key: str, over: np.ndarray, default: np.ndarray) -> np.ndarray:
    """A key's values for this step. At an episode's end the top level holds the reset's. `_key` marks real rows."""
    values = default
    for source, rows in ((info, ~over if "final_info" in info else True), (info.get("final_info", {}), over)):
        if key in source:
            values = np.where(rows & source.get(f"_{key}", True), source[key], values)
    return values


def _row_info(info: dict[str, Any], row: int, is_over: bool) -> dict[str, Any]:
    source = info.get("final_info", info) if is_over else info
    arrays = {key: values for key, values in source.items() if isinstance(values, np.ndarray)}
    return {key: values[row] for key, values in arrays.items() if f"_{key}" not in arrays or arrays[f"_{key}"][row]}


def _rows(batch: Any) -> list[Any]:
    if not isinstance(batch, dict):
        return list(batch)
    columns = {key: _rows(part) for key, part in batch.items() if not key.startswith("_")}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
