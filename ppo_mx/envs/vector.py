"""Any Gymnasium VectorEnv, in any autoreset mode. It cannot be replayed, so a resume begins fresh episodes."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from ppo_mx.arrays import MASKS, Arrays, take
from ppo_mx.config import Config
from ppo_mx.envs.interface import EnvPlan, EpisodeResult, Restored, Steps, read_info, read_step_info
from ppo_mx.envs.layers import env_name
from ppo_mx.envs.vector_results import VectorReader, step_info
from ppo_mx.errors import InputError


class VectorEnvs:
    """It steps all its envs at once. An env that is left out, or that we have cut, idles until its episode ends."""

    def __init__(self, env: Any, config: Config, plan: EnvPlan) -> None:
        if config.paths:
            raise InputError("paths needs single envs, since a vector env cannot pause those that are done.")
        if "autoreset_mode" not in env.metadata:
            raise InputError(f'{env_name(env)} must say how it resets, in metadata["autoreset_mode"].')
        self._mode, self._reader = AutoresetMode(env.metadata["autoreset_mode"]), VectorReader(env, config, plan)
        self.spaces, self.indices, self._env, self._config, self._plan = (
            self._reader.spaces,
            plan.indices,
            env,
            config,
            plan,
        )
        self._resets_at_once, self._resets_next_step = (
            self._mode == AutoresetMode.SAME_STEP,
            self._mode == AutoresetMode.NEXT_STEP,
        )
        self._episodes = np.zeros(env.num_envs, int)
        self._attributes: list[dict[str, Any]] = [{} for _ in plan.indices]
        self._next_attributes: list[dict[str, Any]] = [{} for _ in plan.indices]

    def reset(self, is_seeded: bool = True) -> Arrays:
        count = self._env.num_envs
        self._scores, self._lengths = np.zeros(count), np.zeros(count, int)
        self._resetting, self._idling = np.zeros(count, bool), np.zeros(count, bool)
        self._apply_attributes(range(count))
        seed = self._plan.episode_seed(self.indices[0], int(self._episodes.sum())) if is_seeded else None
        self._current = self._reader.observe(*self._env.reset(seed=seed))
        if self._plan.camera:
            self._plan.camera(self._env)
        return self._current

    def step(self, samples: np.ndarray, active: Sequence[int]) -> Steps:
        count, codec, config = self._env.num_envs, self.spaces.actions, self._config
        if len(active) < count:
            chosen, samples = samples, codec.first_legal(count, self._current.get(MASKS))
            samples[list(active)] = chosen
            self._idling |= ~np.isin(range(count), active)
        result = self._env.step(codec.unpack_batch(codec.pack(samples)))
        raw, rewards, terminated, learner_terminated, over = self._reader.signals(result, count)
        if self._plan.camera:
            self._plan.camera(self._env)
        valid, info = ~(self._resetting | self._idling), result[-1]
        self._scores += raw * valid
        self._lengths += valid
        self._resetting = over if self._resets_next_step else self._resetting
        self._current = self._reader.observe(result[0], info, None if self._resets_at_once else over)
        keys = config.step_info_keys
        infos = [read_step_info(step_info(info, at, over[at]), keys) for at in active] if keys else []

        lasts, endings, ended = {}, [], over | (self._lengths == self._plan.max_steps) if self._plan.max_steps else over
        if np.count_nonzero(ended):
            for at in (ended & valid).nonzero()[0].tolist():
                lasts[active.index(at) if len(active) < count else at] = self._last_observation(info, at, over[at])
                values = read_info(step_info(info, at, over[at]), config.info_keys) if config.info_keys else {}
                endings.append(
                    EpisodeResult(at, float(self._scores[at]), int(self._lengths[at]), not terminated[at], values)
                )
                self._episodes[at] += 1
                self._scores[at], self._lengths[at] = 0, 0
            if self._plan.max_steps or len(active) < count:
                self._idling = (self._idling | ended) & ~over
            if self._mode == AutoresetMode.DISABLED or any(self._next_attributes):
                self._begin_again(over)
        if self._plan.max_steps and self._idling[list(active)].all() and self._has_more_to_play():
            self.reset(is_seeded=False)
        if len(active) < count:
            rows = list(active)
            return Steps(
                take(self._current, rows), rewards[rows], learner_terminated[rows], valid[rows], lasts, endings, infos
            )
        return Steps(self._current, rewards, learner_terminated, valid, lasts, endings, infos)

    def _has_more_to_play(self) -> bool:
        return self._episodes[0] != self._plan.episodes_in_a_row

    def _last_observation(self, info: dict[str, Any], position: int, is_over: bool) -> Arrays:
        if is_over and self._resets_at_once:
            return self._reader.final_observation(info, position)
        return {name: self._current[name][position].copy() for name in self.spaces.input_shapes}

    def _begin_again(self, over: np.ndarray) -> None:
        """With same-step autoreset, an env that gets new attributes has begun already, and begins once more."""
        changed = [at for at in np.flatnonzero(over).tolist() if self._next_attributes[at]]
        self._apply_attributes(changed)
        if self._mode == AutoresetMode.DISABLED or (changed and self._resets_at_once):
            chosen = over if self._mode == AutoresetMode.DISABLED else np.isin(range(len(over)), changed)
            if chosen.any() and self._has_more_to_play():
                self._current = {name: array.copy() for name, array in self._current.items()}
                observations, info = self._env.reset(options={"reset_mask": chosen})
                for name, array in self._reader.observe(observations, info, ~chosen).items():
                    self._current[name][chosen] = array[chosen]

    def set_attribute(self, name: str, value: Any) -> None:
        if not (self._reader.singles and all(self._reader.singles.call("has_wrapper_attr", name))):
            raise InputError(f"set_env_attr cannot reach an attribute {name!r} of this vector env's envs.")
        self._next_attributes = [attributes | {name: value} for attributes in self._next_attributes]

    def _apply_attributes(self, positions: Sequence[int]) -> None:
        for at in positions:
            for name, value in self._next_attributes[at].items():
                values = list(self._reader.singles.get_attr(name))
                self._reader.singles.set_attr(name, [*values[:at], copy.deepcopy(value), *values[at + 1 :]])
            self._attributes[at], self._next_attributes[at] = self._attributes[at] | self._next_attributes[at], {}

    def state(self) -> list[dict[str, Any]]:
        return [
            {"episode": episode, "attributes": attributes, "next_attributes": later, "env_state": []}
            for episode, attributes, later in zip(
                self._episodes.tolist(), self._attributes, self._next_attributes, strict=True
            )
        ]

    def restore(self, states: list[dict[str, Any]]) -> Restored:
        self._episodes[:] = [state["episode"] + 1 for state in states]
        self._next_attributes = [state["attributes"] | state["next_attributes"] for state in states]
        return Restored(self.reset(), [0] * len(states), ["a vector env cannot be replayed"] * len(states))

    def close(self) -> None:
        self._env.close()
