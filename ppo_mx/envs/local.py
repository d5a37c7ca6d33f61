"""Envs that are stepped one after another in this process."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np

from ppo_mx.arrays import MASKS, Arrays, take
from ppo_mx.config import Config
from ppo_mx.envs.interface import Ending, EnvPlan, Restored, Steps, read_info, read_step_info
from ppo_mx.envs.make import env_name, layers
from ppo_mx.envs.observations import Misfit
from ppo_mx.envs.replay import DID_NOT_REPEAT, Tape, too_long
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError, RunError

RESET_RESULT = "(observation, info)"
STEP_RESULT = "(observation, reward, terminated, truncated, info)"


def keeps_state(layer: Any) -> bool:
    return hasattr(type(layer), "state_dict") and hasattr(type(layer), "load_state_dict")


def check_result(env: gym.Env[Any, Any], method: str, result: Any) -> Any:
    expected = RESET_RESULT if method == "reset" else STEP_RESULT
    if not isinstance(result, tuple | list) or len(result) != expected.count(",") + 1:
        given = f"{len(result)} values" if isinstance(result, tuple) else f"a {type(result).__name__}"
        raise InputError(f"{env_name(env)}: {method} returned {given}. Gymnasium's API, unlike Gym's, has {expected}.")
    if not isinstance(result[-1], dict):
        raise InputError(f"{env_name(env)}: {method} returned {result[-1]!r} as its info, which must be a dict.")
    return result


class _Player:
    """One env, played in seeded episodes."""

    def __init__(self, env: gym.Env[Any, Any], spaces: Spaces, config: Config, plan: EnvPlan, index: int) -> None:
        self.env = env
        self.tape = Tape(spaces.actions)
        self.observation: Any = None
        self.mask: np.ndarray | None = None
        self._spaces, self._config, self._plan, self._index = spaces, config, plan, index
        self._stateful: list[Any] = [layer for layer in layers(env) if keeps_state(layer)]
        self.attributes: dict[str, Any] = {}
        self.next_attributes: dict[str, Any] = {}
        self.step_info: Arrays = {}
        self.load_env_state(plan.env_state)

    def apply_attributes(self) -> None:
        for name, value in self.next_attributes.items():
            self.env.set_wrapper_attr(name, copy.deepcopy(value))
        self.attributes, self.next_attributes = self.attributes | self.next_attributes, {}

    def load_env_state(self, states: Sequence[Any]) -> None:
        for layer, state in zip(self._stateful, copy.deepcopy(states), strict=False):
            layer.load_state_dict(state)

    def reset(self) -> None:
        self.apply_attributes()
        self.tape.next_episode()
        self.tape.mark_seeded()
        self.env_state = [copy.deepcopy(layer.state_dict()) for layer in self._stateful]
        seed = self._plan.episode_seed(self._index, self.tape.episode)
        self._see(*check_result(self.env, "reset", self.env.reset(seed=seed)))

    def step(self, action: Any, packed: Any, row: int) -> tuple[float, bool, Ending | None]:
        observation, reward, terminated, truncated, info = check_result(self.env, "step", self.env.step(action))
        try:
            reward, learner_reward = float(reward), float(info.get("learner_reward", reward))
        except (TypeError, ValueError):
            given = info.get("learner_reward", reward) if np.isreal(reward) and reward is not None else reward
            raise InputError(f"{env_name(self.env)}: step returned the reward {given!r}, which is no number.") from None
        if self._config.step_info_keys:
            self.step_info = read_step_info(info, self._config.step_info_keys)
        tape, ending = self.tape, None
        tape.record(packed, reward, learner_reward)
        if terminated or truncated or tape.length == self._plan.max_steps:
            last = take(self._spaces.observations.encode([observation]), 0)
            ending = Ending(row, last, tape.score, tape.length, not terminated, read_info(info, self._config.info_keys))
            self.reset()
        else:
            self._see(observation, info)
        learner_terminated = bool(terminated or info.get("learner_terminated", False))
        return learner_reward if math.isfinite(reward) else math.nan, learner_terminated, ending

    def _see(self, observation: Any, info: dict[str, Any]) -> None:
        # Envs may write their next observation into the same memory, or share it.
        self.observation = observation.copy() if type(observation) is np.ndarray else copy.deepcopy(observation)
        if not self._config.action_masks:
            return
        if "action_mask" in info:
            mask = info["action_mask"]
        elif self.env.has_wrapper_attr("action_masks"):
            mask = self.env.get_wrapper_attr("action_masks")()
        else:
            raise InputError(f'action_masks needs info["action_mask"] or action_masks() from {env_name(self.env)}.')
        self.mask = self._spaces.actions.encode_mask(mask)


class LocalEnvs:
    def __init__(self, envs: Sequence[gym.Env[Any, Any]], config: Config, plan: EnvPlan) -> None:
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise InputError("env_factory returned the same env twice. It must build a new one at each call.")
        self.spaces = Spaces(envs[0].observation_space, envs[0].action_space, config)
        self.indices = plan.indices
        self._name, self._has_step_info = env_name(envs[0]), bool(config.step_info_keys)
        self._players = [_Player(env, self.spaces, config, plan, i) for env, i in zip(envs, plan.indices, strict=True)]

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except Misfit as fault:
            raise InputError(f"{self._name}: {fault}.") from None
        except SystemExit as ending:
            raise RunError(
                f"{self._name} called sys.exit({'' if ending.code is None else repr(ending.code)})."
            ) from None

    def _observe(self, players: Sequence[_Player]) -> Arrays:
        observations = self.spaces.observations.encode([player.observation for player in players])
        if players[0].mask is not None:
            observations[MASKS] = np.array([player.mask for player in players])
        return observations

    def reset(self) -> Arrays:
        with self._naming_faults():
            for player in self._players:
                player.reset()
            return self._observe(self._players)

    def step(self, samples: np.ndarray, active: Sequence[int]) -> Steps:
        players, packed = [self._players[position] for position in active], self.spaces.actions.pack(samples)
        actions = self.spaces.actions.unpack(packed)
        with self._naming_faults():
            results = [player.step(actions[row], packed[row], row) for row, player in enumerate(players)]
            rewards, terminated, endings = zip(*results, strict=True)
            infos = [player.step_info for player in players] if self._has_step_info else []
            return Steps(
                self._observe(players), np.array(rewards), np.array(terminated), list(filter(None, endings)), infos
            )

    def set_attribute(self, name: str, value: Any) -> None:
        for player in self._players:
            if not player.env.has_wrapper_attr(name):
                raise InputError(f"set_env_attr: neither {self._name} nor its wrappers have an attribute {name!r}.")
            player.next_attributes = player.next_attributes | {name: value}

    def state(self) -> list[dict[str, Any]]:
        observations = self._observe(self._players)
        return [
            player.tape.state(take(observations, row))
            | {
                "env_state": player.env_state,
                "attributes": player.attributes,
                "next_attributes": player.next_attributes,
            }
            for row, player in enumerate(self._players)
        ]

    def restore(self, states: list[dict[str, Any]]) -> Restored:
        with self._naming_faults():
            reasons = [self._restore(player, state) for player, state in zip(self._players, states, strict=True)]
            return Restored(self._observe(self._players), [player.tape.length for player in self._players], reasons)

    def _restore(self, player: _Player, state: dict[str, Any]) -> str | None:
        def begin(episode: int, attributes: dict[str, Any]) -> None:
            player.next_attributes = state["attributes"]
            player.apply_attributes()
            player.load_env_state(state["env_state"])
            player.next_attributes = attributes
            player.tape.episode = episode - 1
            player.reset()

        reason = too_long()
        if state.get("actions") is not None:
            begin(state["episode"], {})
            rows = state["actions"]
            ended = any(player.step(*step, 0)[2] for step in zip(self.spaces.actions.unpack(rows), rows, strict=True))
            if not ended and player.tape.has_reached(state, take(self._observe([player]), 0)):
                player.next_attributes = state["next_attributes"]
                return None
            reason = DID_NOT_REPEAT
        begin(state["episode"] + 1, state["next_attributes"])
        return reason

    def close(self) -> None:
        for player in self._players:
            player.env.close()
