"""Adapters for envs that are stepped one after another: Gymnasium's single envs, and PettingZoo's multi-agent envs."""

import copy
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import gymnasium as gym
import numpy as np

from ppo_mx.arrays import GLOBAL_STATE, MASKS, Arrays, concatenate, take
from ppo_mx.config import Config
from ppo_mx.envs.actions import combine_masks, given_masks
from ppo_mx.envs.interface import Adapter, AdapterStep, EnvPlan, EpisodeEnds, read_episode_info, read_step_info
from ppo_mx.envs.make import env_name, keeps_state, layers
from ppo_mx.envs.nesting import leaves
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError
from ppo_mx.seeds import Stream

NO_INFO: dict[str, Any] = {}
NUMBERS = (int, float, np.number)
RESULT_FIELDS = {
    "reset": ("observation", "info"),
    "step": ("observation", "reward", "terminated", "truncated", "info"),
}


def check_result(env: Any, method: str, result: Any) -> Any:
    """Return the result of an env's `reset` or `step`, or raise an InputError if it does not have Gymnasium's form."""
    fields = RESULT_FIELDS[method]
    if not isinstance(result, tuple | list) or len(result) != len(fields):
        given = f"a {type(result).__name__}"
        if isinstance(result, tuple):
            given = f"{len(result)} values"
        raise InputError(
            f"{env_name(env)}: {method} returned {given}. Gymnasium's API, unlike Gym's, returns ({', '.join(fields)})."
        )
    if not isinstance(result[-1], dict):
        message = f"{env_name(env)}: {method} returned {repr(result[-1])[:80]} as its info, which must be a dict."
        if any(isinstance(layer, gym.wrappers.vector.DictInfoToList) for layer in layers(env)):
            message += " Remove the DictInfoToList wrapper."
        raise InputError(message)
    return result


def _read_rewards(env: Any, reward: Any, info: dict[str, Any]) -> tuple[float, float]:
    """Return the raw reward and the learner's, which is NaN if the raw one is not finite."""
    given = reward
    try:
        raw_reward = float(given)
        if not math.isfinite(raw_reward):
            return raw_reward, math.nan
        given = info.get("learner_reward", raw_reward)
        return raw_reward, float(given)
    except (TypeError, ValueError):
        raise InputError(
            f"{env_name(env)}: step returned the reward {given!r}, which is not a single number."
        ) from None


class _EnvListAdapter(Adapter):
    """What both adapters share: each env is an object of its own, whose wrappers and attributes can be reached."""

    def __init__(self, envs: Sequence[Any], config: Config, plan: EnvPlan) -> None:
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise InputError("env_factory returned the same env twice. It must build a new one at each call.")
        self.name = env_name(envs[0])
        self._envs = envs
        self._config = config
        self._plan = plan
        self.spaces = self._read_spaces(envs[0], plan.spaces)
        for env in envs[1:]:
            self._read_spaces(env, self.spaces)
        self._stateful_layers = [list(filter(keeps_state, layers(env))) for env in envs]
        self._env_states: list[list[Any]] = [[] for _ in envs]

    @abstractmethod
    def _read_spaces(self, env: Any, known: Spaces | None) -> Spaces:
        """Return the env's spaces, which must fit the known ones."""

    @abstractmethod
    def _see_first(self, position: int, observation: Any, info: dict[Any, Any]) -> None:
        """Store what a reset returned."""

    def reset(self, positions: Sequence[int], episodes: Sequence[int]) -> None:
        for position in positions:
            self._reset_env(position, self._plan.episode_seed(position, episodes[position]))

    def next_episode(self, positions: Sequence[int]) -> None:
        for position in positions:
            self._reset_env(position, None)

    def needs_seed(self, steps_since_seed: int, is_at_cap: bool) -> bool:
        return self._plan.episodes_in_a_row is None

    def _reset_env(self, position: int, seed: int | None) -> None:
        env = self._envs[position]
        self._env_states[position] = [copy.deepcopy(layer.state_dict()) for layer in self._stateful_layers[position]]
        observation, info = check_result(env, "reset", env.reset(seed=seed))
        self._see_first(position, observation, info)
        if self._plan.camera:
            self._plan.camera(env)

    def _layer_with(self, position: int, name: str) -> Any:
        """Return the outermost layer of the env that has this attribute, or None."""
        for layer in reversed(layers(self._envs[position])):
            if name in dir(layer):
                return layer
        return None

    def require_attribute(self, name: str) -> None:
        for position in range(len(self._envs)):
            if self._layer_with(position, name) is None:
                raise InputError(f"set_env_attr: neither {self.name} nor its wrappers have an attribute {name!r}.")

    def set_attribute(self, position: int, name: str, value: Any) -> None:
        setattr(self._layer_with(position, name), name, value)

    def env_state(self, position: int) -> list[Any]:
        return self._env_states[position]

    def load_env_state(self, position: int, states: Sequence[Any]) -> None:
        for layer, state in zip(self._stateful_layers[position], states, strict=False):
            layer.load_state_dict(copy.deepcopy(state))

    def close(self) -> None:
        for env in self._envs:
            env.close()


class SingleEnvAdapter(_EnvListAdapter):
    """Steps Gymnasium envs. Each has one row."""

    def __init__(self, envs: Sequence[gym.Env[Any, Any]], config: Config, plan: EnvPlan) -> None:
        super().__init__(envs, config, plan)
        # What each env gave last.
        self._observations: list[Any] = [None] * len(envs)
        self._masks: list[Any] = [None] * len(envs)
        self._infos: list[dict[str, Any]] = [{}] * len(envs)
        self._terminated: set[int] = set()
        """The positions of the envs that terminated in the last step."""

    def _read_spaces(self, env: Any, known: Spaces | None) -> Spaces:
        if known:
            return known.fitted_by(env.observation_space, env.action_space)
        return Spaces(env.observation_space, env.action_space, self._config)

    def _see_first(self, position: int, observation: Any, info: dict[Any, Any]) -> None:
        self._observations[position] = _copy_of(observation)
        if self._config.action_masks:
            self._masks[position] = self._read_mask(self._envs[position], observation, info)

    def step(self, actions: np.ndarray, positions: Sequence[int]) -> AdapterStep:
        config = self._config
        raw_rewards = []
        learner_rewards = []
        learner_terminated = []
        step_infos = []
        done = []
        self._terminated.clear()
        actions = self.spaces.actions.unpack(actions)
        for row, position in enumerate(positions):
            env = self._envs[position]
            result = env.step(actions[row])
            if type(result) is not tuple or len(result) != 5 or type(result[4]) is not dict:  # the quick check
                check_result(env, "step", result)
            observation, reward, terminated, truncated, info = result

            learner_reward = reward
            if type(reward) is not float or "learner_reward" in info:
                reward, learner_reward = _read_rewards(env, reward, info)
            raw_rewards.append(reward)
            learner_rewards.append(learner_reward)
            learner_terminated.append(bool(terminated or info.get("learner_terminated")))
            self._observations[position] = _copy_of(observation)
            if terminated or truncated:
                done.append(position)
                if terminated:
                    self._terminated.add(position)
            elif config.action_masks:
                self._masks[position] = self._read_mask(env, observation, info)
            if config.step_info_keys:
                step_infos.append(read_step_info(info, config.step_info_keys))
            if config.info_keys:
                self._infos[position] = dict(info)
            if self._plan.camera:
                self._plan.camera(env)

        rewards = np.array(learner_rewards)
        terminated = np.array(learner_terminated)
        return AdapterStep(rewards, terminated, None, step_infos, {}, np.array(raw_rewards), rewards, done)

    def _read_mask(self, env: gym.Env[Any, Any], observation: Any, info: dict[str, Any]) -> np.ndarray:
        """Combine the masks in the observation and the info with that of the outermost `action_masks()`."""
        masks = given_masks(observation, info)
        for layer in reversed(layers(env)):
            if hasattr(layer, "action_masks"):
                masks.append(layer.action_masks())
                break
            # Behind a wrapper that changes the actions, a mask may be for other actions.
            if masks and _changes_actions(layer):
                break
        return combine_masks(masks, self.spaces.actions, env.action_space)

    def observe(self, positions: Sequence[int]) -> Arrays:
        given = self._observations
        if len(positions) < len(given):
            given = [given[position] for position in positions]
        observations = self.spaces.observations.encode(given)
        if self._config.action_masks:
            observations[MASKS] = np.array([self._masks[position] for position in positions])
        return observations

    def episode_ends(self, positions: list[int], places: list[int]) -> EpisodeEnds:
        encoded = self.spaces.observations.encode([self._observations[position] for position in positions])
        ends = EpisodeEnds({}, [], [], [1] * len(positions))
        for number, position in enumerate(positions):
            ends.last_observations[places[number]] = take(encoded, number)
            ends.terminated.append(position in self._terminated)
            ends.infos.append(read_episode_info(self._infos[position], self._config.info_keys))
        return ends


def _copy_of(observation: Any) -> Any:
    """Copy an observation, since an env may write its next one into the same memory, or share that with other envs."""
    if type(observation) is np.ndarray:
        return observation.copy()
    if type(observation) is dict:
        return {key: _copy_of(part) for key, part in observation.items()}
    if type(observation) is tuple:
        return tuple(_copy_of(part) for part in observation)
    if isinstance(observation, NUMBERS):
        return observation
    return copy.deepcopy(observation)  # It would serve for all, but takes longer than many an env's step.


def _changes_actions(layer: Any) -> bool:
    if isinstance(layer, gym.ActionWrapper):
        return True
    return isinstance(layer, gym.Wrapper) and layer.action_space is not layer.env.action_space


@dataclass
class _Agents:
    """The agents of one multi-agent env, in its current episode."""

    rows: dict[Any, int]
    """The row of each possible agent, within the env."""
    present: list[Any]
    """Those that act in the next step."""
    observations: Arrays = field(default_factory=dict)
    took_part: set[Any] = field(default_factory=set)
    last_infos: dict[Any, dict[str, Any]] = field(default_factory=dict)
    """The info of each agent that acted in the last step."""
    all_terminated: bool = False
    """Whether all of those terminated."""


class MultiAgentAdapter(_EnvListAdapter):
    """Steps PettingZoo's ParallelEnvs. Each possible agent has a row, which is not valid while the agent is absent."""

    def __init__(self, envs: Sequence[Any], config: Config, plan: EnvPlan) -> None:
        super().__init__(envs, config, plan)
        self._agents: dict[int, _Agents] = {}
        self._is_for_training = plan.is_new_run or plan.stream == Stream.TRAINING

    def _read_spaces(self, env: Any, known: Spaces | None) -> Spaces:
        observation_space = _shared_space(env, env.observation_space, "pad_observations_v0")
        action_space = _shared_space(env, env.action_space, "pad_action_space_v0")
        names = [str(agent) for agent in env.possible_agents]
        if known:
            return known.fitted_by(observation_space, action_space, names)
        spaces = Spaces(observation_space, action_space, self._config, names)
        if self._config.central_critic:
            return Spaces(observation_space, action_space, self._config, names, _global_state_size(env, spaces))
        return spaces

    def _see_first(self, position: int, observation: Any, info: dict[Any, Any]) -> None:
        env = self._envs[position]
        if not getattr(env, "agents", None):
            raise InputError(f"{self.name} has no agents after a reset.")
        by_name = {str(agent): agent for agent in env.possible_agents}
        rows = {by_name[name]: row for row, name in enumerate(self.spaces.agents)}
        agents = _Agents(rows, list(env.agents))
        agents.observations = self._encode(env, agents, observation, info)
        self._agents[position] = agents

    def step(self, actions: np.ndarray, positions: Sequence[int]) -> AdapterStep:
        step = AdapterStep(
            rewards=np.zeros(len(actions)),
            terminated=np.zeros(len(actions), bool),
            valid=np.zeros(len(actions), bool),
            infos=[{}] * len(actions),
            last_observations={},
            raw_rewards=np.zeros(len(positions)),
            learner_rewards=np.zeros(len(positions)),
            done=[],
        )
        unpacked = self.spaces.actions.unpack(actions)
        for place, position in enumerate(positions):
            self._step_env(position, unpacked, step, place)
        return step

    def _step_env(self, position: int, actions: np.ndarray, step: AdapterStep, place: int) -> None:
        """Step one env, and write its entries into `step`. `place` counts the envs that were stepped before it."""
        env = self._envs[position]
        agents = self._agents[position]
        first_row = place * self.spaces.rows_per_env
        acting = {agent: first_row + agents.rows[agent] for agent in agents.present}
        result = env.step({agent: actions[row] for agent, row in acting.items()})
        observations, rewards, terminations, truncations, infos = check_result(env, "step", result)
        if self._plan.camera:
            self._plan.camera(env)

        paid = {agent: _read_rewards(env, reward, infos.get(agent, NO_INFO)) for agent, reward in rewards.items()}
        raw_total = 0.0
        learner_total = 0.0
        for raw_reward, learner_reward in paid.values():
            raw_total += raw_reward
            learner_total += learner_reward
        step.raw_rewards[place] = raw_total
        step.learner_rewards[place] = learner_total
        if self._is_for_training and not paid.keys() <= acting.keys():
            self._refuse_lost_rewards(env, agents, paid)

        earlier_observations = agents.observations
        agents.present = [agent for agent in env.agents if not (terminations.get(agent) or truncations.get(agent))]
        agents.observations = self._encode(env, agents, observations, infos)
        agents.took_part.update(acting)
        agents.last_infos = {agent: infos.get(agent, NO_INFO) for agent in acting}
        if self._config.info_keys:  # They are read after the other envs' steps, which may share a dict.
            agents.last_infos = {agent: dict(info) for agent, info in agents.last_infos.items()}
        agents.all_terminated = all(terminations.get(agent) for agent in acting)
        if not agents.present:
            step.done.append(position)

        assert step.valid is not None
        present = set(agents.present)
        for agent, row in acting.items():
            info = agents.last_infos[agent]
            step.valid[row] = True
            if terminations.get(agent) or info.get("learner_terminated"):
                step.terminated[row] = True
            if self._config.step_info_keys:
                step.infos[row] = read_step_info(info, self._config.step_info_keys)
            if agent in paid:
                _, step.rewards[row] = paid[agent]
            if agent not in present:
                last = agents.observations if agent in observations else earlier_observations
                step.last_observations[row] = self._without_mask(last, agents.rows[agent])

    def _refuse_lost_rewards(self, env: Any, agents: _Agents, paid: dict[Any, tuple[float, float]]) -> None:
        """Raise an InputError for a reward that no sample would hold. An agent may be paid as it first joins."""
        for agent, rewards in paid.items():
            if agent in agents.present or not any(rewards):
                continue
            if agent in agents.took_part or agent not in env.agents:
                raise InputError(
                    f"{self.name} rewarded the agent {agent!r} while it was inactive, so it cannot learn from that "
                    "reward. Keep the agent in `agents` until it is rewarded, or reward it on its last step."
                )

    def _without_mask(self, observations: Arrays, row: int) -> Arrays:
        return {name: observations[name][row] for name in self.spaces.input_shapes}

    def _encode(self, env: Any, agents: _Agents, observations: dict[Any, Any], infos: dict[Any, Any]) -> Arrays:
        """Return a row for each possible agent. An agent with no observation has zeros."""
        for agent in agents.present:
            if agent not in agents.rows or agent not in observations:
                raise InputError(f"{self.name}: the agent {agent!r} is not in possible_agents, or has no observation.")
        codec = self.spaces.observations
        count = len(agents.rows)
        observed = [observations[agent] for agent in agents.rows if agent in observations]
        if len(observed) == count:
            encoded = codec.encode(observed)
        else:
            encoded = {name: np.zeros((count, *shape), codec.dtypes[name]) for name, shape in codec.shapes.items()}
            rows = [row for agent, row in agents.rows.items() if agent in observations]
            if rows:
                for name, array in codec.encode(observed).items():
                    encoded[name][rows] = array

        if self._config.central_critic:
            encoded[GLOBAL_STATE] = self._global_state(env, encoded)
        if self._config.action_masks:
            encoded[MASKS] = np.ones((count, sum(self.spaces.actions.sizes)), bool)
            for agent in agents.present:
                masks = given_masks(observations[agent], infos.get(agent, {}))
                encoded[MASKS][agents.rows[agent]] = combine_masks(masks, self.spaces.actions, env.action_space(agent))
        return encoded

    def _global_state(self, env: Any, observations: Arrays) -> np.ndarray:
        """Return what the central critic reads for each agent: the env's state, and a one-hot code of the agent."""
        state = _state_vector(env)
        if state is None:
            state = np.hstack(list(observations.values())).ravel()
        if len(state) != self.spaces.global_state_size:
            raise InputError(f"{self.name} has a state of {len(state)} numbers, not {self.spaces.global_state_size}.")
        count = self.spaces.rows_per_env
        return np.hstack([np.tile(state, (count, 1)), np.eye(count)], dtype=np.float32)

    def observe(self, positions: Sequence[int]) -> Arrays:
        return concatenate([self._agents[position].observations for position in positions])

    def episode_ends(self, positions: list[int], places: list[int]) -> EpisodeEnds:
        keys = self._config.info_keys
        ends = EpisodeEnds({}, [], [], [])
        for position, place in zip(positions, places, strict=True):
            agents = self._agents[position]
            for agent in agents.last_infos:
                if agent in agents.present:  # A cap has cut it short.
                    row = agents.rows[agent]
                    observation = self._without_mask(agents.observations, row)
                    ends.last_observations[place * self.spaces.rows_per_env + row] = observation
            infos = [read_episode_info(info, keys) for info in agents.last_infos.values()]
            ends.terminated.append(agents.all_terminated)
            ends.infos.append({key: _mean_of_key(infos, key) for key in keys})
            ends.agent_counts.append(len(agents.took_part))
        return ends


def _mean_of_key(infos: list[dict[str, Any]], key: str) -> float | None:
    """Return the mean over the agents, or None if any of them has no number."""
    numbers = [info[key] for info in infos]
    if None in numbers:
        return None
    return fmean(numbers)


def _shared_space(env: Any, space_of: Any, padding_wrapper: str) -> gym.Space[Any]:
    """Return the space that all agents must have."""
    first, *others = env.possible_agents
    try:
        space_of(first)
    except AttributeError as error:
        raise InputError(
            f"{env_name(env)} needs the methods observation_space(agent) and action_space(agent): {error}."
        ) from None
    for agent in others:
        if leaves(space_of(agent)) != leaves(space_of(first)):
            raise InputError(
                f"All agents share one policy, but {first!r} has the space {space_of(first)} and {agent!r} has "
                f"{space_of(agent)}. Give them the same spaces with a wrapper, such as SuperSuit's {padding_wrapper}."
            )
    return space_of(first)


def _state_vector(env: Any) -> np.ndarray | None:
    """Return a multi-agent env's `state()` as a vector, or None if it has none."""
    try:
        state = np.asarray(env.state())
    except NotImplementedError:
        return None
    is_image = state.dtype == np.uint8 and state.ndim > 1
    if state.dtype.kind not in "fiub" or is_image:
        raise InputError(
            f"central_critic reads a vector of numbers, but state() of {env_name(env)} gives {state.dtype} "
            f"of shape {state.shape}. Wrap the env with a state() that gives one."
        )
    return state.ravel()


def _global_state_size(env: Any, spaces: Spaces) -> int:
    """Return the size of the env's `state()`, or else of all agents' observations."""
    env.reset(seed=0)
    state = _state_vector(env)
    if state is not None:
        return len(state)
    if spaces.observations.images:
        raise InputError(
            "central_critic cannot concatenate the agents' images. Give the env a state() that returns a vector."
        )
    return len(spaces.agents) * sum(shape[0] for shape in spaces.observations.shapes.values())
