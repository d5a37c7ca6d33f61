"""One env, played in seeded episodes that can be replayed."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from ppo_mx.arrays import MASKS, Arrays, take
from ppo_mx.config import Config
from ppo_mx.envs import masks
from ppo_mx.envs.interface import EnvPlan, EpisodeResult, read_info, read_step_info
from ppo_mx.envs.layers import env_name, keeps_state, layers
from ppo_mx.envs.replay import DID_NOT_REPEAT, Tape, too_long
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError

RESET_RESULT = "(observation, info)"
STEP_RESULT = "(observation, reward, terminated, truncated, info)"


def check_result(env: Any, method: str, result: Any) -> Any:
    expected = RESET_RESULT if method == "reset" else STEP_RESULT
    if not isinstance(result, tuple | list) or len(result) != expected.count(",") + 1:
        given = f"{len(result)} values" if isinstance(result, tuple) else f"a {type(result).__name__}"
        raise InputError(f"{env_name(env)}: {method} returned {given}. Gymnasium's API, unlike Gym's, has {expected}.")
    if not isinstance(result[-1], dict):
        raise InputError(f"{env_name(env)}: {method} returned {result[-1]!r} as its info, which must be a dict.")
    return result


def read_rewards(env: Any, reward: Any, info: dict[str, Any]) -> tuple[float, float]:
    """The raw reward and the learner's."""
    given = reward
    try:
        reward, given = float(reward), info.get("learner_reward", reward)
        return reward, float(given) if math.isfinite(reward) else math.nan
    except (TypeError, ValueError):
        raise InputError(f"{env_name(env)}: step returned the reward {given!r}, which is no single number.") from None


def own_copy(observation: Any) -> Any:
    """Envs may write their next observation into the same memory, or share it."""
    return observation.copy() if type(observation) is np.ndarray else copy.deepcopy(observation)


class BasePlayer:
    """A subclass says how its kind of env begins, steps and is seen."""

    def __init__(self, env: Any, spaces: Spaces, config: Config, plan: EnvPlan, position: int) -> None:
        self.env, self.tape = env, Tape(spaces)
        self._spaces, self._config, self._plan, self._position = spaces, config, plan, position
        self._stateful: list[Any] = [layer for layer in layers(env) if keeps_state(layer)]
        self._attributes: dict[str, Any] = {}
        self._next_attributes: dict[str, Any] = {}
        self._load_env_state(plan.env_state)

    def _begin(self, seed: int | None) -> None:
        raise NotImplementedError

    def step(self, action: Any, packed: Any) -> tuple[Any, ...]:
        """The last result is the EpisodeResult, if the episode ended. The next has then begun."""
        raise NotImplementedError

    def observe(self) -> Arrays:
        raise NotImplementedError

    def times(self) -> list[int]:
        return [self.tape.length]

    def _holder(self, name: str) -> Any:
        return next((layer for layer in layers(self.env)[::-1] if name in dir(layer)), None)

    def set_attribute(self, name: str, value: Any) -> None:
        if self._holder(name) is None:
            raise InputError(f"set_env_attr: neither {env_name(self.env)} nor its wrappers have an attribute {name!r}.")
        self._next_attributes = self._next_attributes | {name: value}

    def _apply(self, attributes: dict[str, Any]) -> None:
        for name, value in attributes.items():
            setattr(self._holder(name), name, copy.deepcopy(value))
        self._attributes, self._next_attributes = self._attributes | attributes, {}

    def _load_env_state(self, states: Sequence[Any]) -> None:
        for layer, state in zip(self._stateful, copy.deepcopy(states), strict=False):
            layer.load_state_dict(state)

    def reset(self) -> None:
        plan, tape = self._plan, self.tape
        self._apply(self._next_attributes)
        tape.next_episode()
        tape.mark_seeded()
        if tape.episode != plan.episodes_in_a_row:
            self._env_state = [copy.deepcopy(layer.state_dict()) for layer in self._stateful]
            is_seeded = plan.episodes_in_a_row is None or tape.episode == 0
            self._begin(plan.episode_seed(plan.indices[self._position], tape.episode) if is_seeded else None)
            if plan.camera:
                plan.camera(self.env)

    def state(self, observation: Arrays) -> dict[str, Any]:
        attributes = {"attributes": self._attributes, "next_attributes": self._next_attributes}
        return self.tape.state(observation) | {"env_state": self._env_state} | attributes

    def restore(self, state: dict[str, Any]) -> str | None:
        """Return why a fresh episode began, if one did."""

        def begin(episode: int, next_attributes: dict[str, Any]) -> None:
            self._apply(state["attributes"])
            self._load_env_state(state["env_state"])
            self._next_attributes, self.tape.episode = next_attributes, episode - 1
            self.reset()

        reason = too_long()
        if (rows := state.get("actions")) is not None:
            begin(state["episode"], {})
            codec = self._spaces.actions
            actions = map(codec.unpack, rows) if self._spaces.agents else codec.unpack(rows)
            ended = any(self.step(*step)[-1] for step in zip(actions, rows, strict=True))
            if not ended and self.tape.has_reached(state, self.observe()):
                self._next_attributes = state["next_attributes"]
                return None
            reason = DID_NOT_REPEAT
        begin(state["episode"] + 1, state["next_attributes"])
        return reason


class Player(BasePlayer):
    """For a Gymnasium env."""

    observation: Any
    mask: np.ndarray
    step_info: Arrays

    def _begin(self, seed: int | None) -> None:
        self._see(*check_result(self.env, "reset", self.env.reset(seed=seed)))

    def step(self, action: Any, packed: Any) -> tuple[float, bool, Arrays | None, EpisodeResult | None]:
        """The learner's reward and end and, if the episode ended, its last observation and its EpisodeResult."""
        result, tape, plan = self.env.step(action), self.tape, self._plan
        if type(result) is not tuple or len(result) != 5 or type(result[4]) is not dict:
            check_result(self.env, "step", result)
        observation, reward, terminated, truncated, info = result
        reward, learner_reward = read_rewards(self.env, reward, info)
        if self._config.step_info_keys:
            self.step_info = read_step_info(info, self._config.step_info_keys)
        if plan.camera:
            plan.camera(self.env)
        tape.record(packed, reward, learner_reward)
        learner_terminated = bool(terminated or info.get("learner_terminated"))
        if not (terminated or truncated or tape.length == plan.max_steps):
            self._see(observation, info)
            return learner_reward, learner_terminated, None, None
        last = take(self._spaces.observations.encode([observation]), 0)
        ending = EpisodeResult(
            self._position, tape.score, tape.length, not terminated, read_info(info, self._config.info_keys)
        )
        self.reset()
        return learner_reward, learner_terminated, last, ending

    def _see(self, observation: Any, info: dict[str, Any]) -> None:
        self.observation = own_copy(observation)
        if self._config.action_masks:
            given = masks.given_masks(observation, info)
            self.mask = masks.legal_in_all(
                given + self._asked_masks(given), self._spaces.actions, self.env.action_space
            )

    def _asked_masks(self, given: list[Any]) -> list[Any]:
        """Of the outermost action_masks(). Behind a wrapper that changes the actions, it may mean other ones."""
        for layer in layers(self.env)[::-1]:
            if hasattr(layer, "action_masks"):
                return [layer.action_masks()]
            has_own_actions = isinstance(layer, gym.Wrapper) and layer.action_space is not layer.env.action_space
            if given and (has_own_actions or isinstance(layer, gym.ActionWrapper)):
                break
        return []

    def observe(self) -> Arrays:
        mask = {MASKS: self.mask} if self._config.action_masks else {}
        return take(self._spaces.observations.encode([self.observation]), 0) | mask
