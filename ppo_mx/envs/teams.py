"""PettingZoo's ParallelEnvs. Each possible agent has a row, which is not valid while the agent is absent."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from ppo_mx.arrays import GLOBAL_STATE, MASKS, Arrays, concatenate, take
from ppo_mx.envs import masks
from ppo_mx.envs.interface import EpisodeResult, Steps, join_steps, read_info, read_step_info
from ppo_mx.envs.layers import env_name
from ppo_mx.envs.local import LocalEnvs
from ppo_mx.envs.nesting import leaves
from ppo_mx.envs.player import BasePlayer, check_result, read_rewards
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError


def _state_of(env: Any) -> np.ndarray | None:
    try:
        state = np.asarray(env.state())
    except NotImplementedError:
        return None
    if state.dtype.kind not in "fiub" or (state.dtype == np.uint8 and state.ndim > 1):
        raise InputError(
            f"central_critic reads a vector of numbers, but state() of {env_name(env)} gives {state.dtype} "
            f"of shape {state.shape}. Wrap the env with a state() that gives one."
        )
    return state.ravel()


class Team(BasePlayer):
    def _begin(self, seed: int | None) -> None:
        observations, infos = check_result(self.env, "reset", self.env.reset(seed=seed))
        by_name = {str(agent): agent for agent in self.env.possible_agents}
        self._rows = {by_name[name]: row for row, name in enumerate(self._spaces.agents)}
        self._times, self._appeared = np.zeros(len(self._rows), int), set[Any]()
        self._present: list[Any] = list(self.env.agents)
        if not self._present:
            raise InputError(f"{env_name(self.env)} has no agents after a reset.")
        self._seen = self._encode(observations, infos)

    def _encode(self, observations: dict[Any, Any], infos: dict[Any, Any]) -> Arrays:
        """A row for each possible agent. One with no observation has zeros."""
        spaces, count, codec = self._spaces, len(self._rows), self._spaces.observations
        for agent in (agent for agent in self._present if agent not in self._rows or agent not in observations):
            raise InputError(
                f"{env_name(self.env)}: the agent {agent!r} is not in possible_agents, or has no observation."
            )
        self._appeared.update(self._present)
        seen = {name: np.zeros((count, *shape), codec.dtypes[name]) for name, shape in codec.shapes.items()}
        if agents := [agent for agent in self._rows if agent in observations]:
            for name, array in codec.encode([observations[agent] for agent in agents]).items():
                seen[name][[self._rows[agent] for agent in agents]] = array
        if self._config.central_critic:
            state = _state_of(self.env)
            state = np.hstack(list(seen.values())).ravel() if state is None else state
            if len(state) != spaces.global_state_size:
                raise InputError(
                    f"{env_name(self.env)} has a state of {len(state)} numbers, not {spaces.global_state_size}."
                )
            seen[GLOBAL_STATE] = np.hstack([np.tile(state, (count, 1)), np.eye(count)], dtype=np.float32)
        if self._config.action_masks:
            seen[MASKS] = np.ones((count, sum(spaces.actions.sizes)), bool)
            for agent in self._present:
                given = masks.given_masks(observations[agent], infos.get(agent, {}))
                seen[MASKS][self._rows[agent]] = masks.legal_in_all(given, spaces.actions, self.env.action_space(agent))
        return seen

    def step(self, action: Any, packed: Any) -> tuple[Steps, EpisodeResult | None]:
        acted, before, count, config = self._present, self._seen, len(self._rows), self._config
        result = self.env.step({agent: action[self._rows[agent]] for agent in acted})
        observations, rewards, terminations, truncations, infos = check_result(self.env, "step", result)
        if self._plan.camera:
            self._plan.camera(self.env)
        paid = {agent: read_rewards(self.env, reward, infos.get(agent, {})) for agent, reward in rewards.items()}
        self.tape.record(packed, sum(raw for raw, _ in paid.values()), sum(shown for _, shown in paid.values()))
        staying = [agent for agent in self.env.agents if not (terminations.get(agent) or truncations.get(agent))]
        self._present = [] if self.tape.length == self._plan.max_steps else staying
        self._seen = self._encode(observations, infos)

        steps = Steps({}, np.zeros(count), np.zeros(count, bool), np.zeros(count, bool), {}, [], [{}] * count)
        for agent in acted:
            row, info = self._rows[agent], infos.get(agent, {})
            steps.rewards[row], steps.valid[row] = paid.get(agent, (0, 0))[1], True  # type: ignore[index]
            steps.terminated[row] = terminations.get(agent) or info.get("learner_terminated", False)
            steps.infos[row] = read_step_info(info, config.step_info_keys)
            self._times[row] = self._times[row] + 1 if agent in self._present else 0
            if agent not in self._present:
                last = take(self._seen if agent in observations else before, row)
                steps.last_observations[row] = {name: last[name] for name in self._spaces.input_shapes}
        if self._present:
            return steps, None
        each: Any = [read_info(infos.get(agent, {}), config.info_keys) for agent in acted]
        info = {
            key: None if any(one[key] is None for one in each) else fmean(one[key] for one in each) for key in each[0]
        }
        capped = not all(map(terminations.get, acted))
        ending = EpisodeResult(self._position, self.tape.score / len(self._appeared), self.tape.length, capped, info)
        self.reset()
        return steps, ending

    def observe(self) -> Arrays:
        return self._seen

    def times(self) -> list[int]:
        return self._times.tolist()


class TeamEnvs(LocalEnvs):
    player_class = Team

    def _spaces_of(self, env: Any, known: Spaces | None) -> Spaces:
        first, *others = env.possible_agents
        for method, cure in ((env.observation_space, "pad_observations_v0"), (env.action_space, "pad_action_space_v0")):
            for agent in (agent for agent in others if leaves(method(agent)) != leaves(method(first))):
                raise InputError(
                    f"All agents share one policy, but {first!r} has the space {method(first)} and {agent!r} has "
                    f"{method(agent)}. Give them the same spaces with a wrapper, such as SuperSuit's {cure}."
                )
        declared, names = (env.observation_space(first), env.action_space(first)), list(map(str, env.possible_agents))
        if known:
            return known.fitted_by(*declared, names)
        spaces = Spaces(*declared, self._config, names)
        if not self._config.central_critic:
            return spaces
        env.reset(seed=0)
        if (state := _state_of(env)) is None and spaces.observations.images:
            raise InputError("central_critic cannot join the agents' pictures. Give the env a state() with a vector.")
        size = (
            len(names) * sum(shape[0] for shape in spaces.observations.shapes.values()) if state is None else len(state)
        )
        return Spaces(*declared, self._config, names, size)

    def _observe(self, players: Sequence[Any]) -> Arrays:
        return concatenate([team.observe() for team in players])

    def step(self, samples: np.ndarray, active: Sequence[int]) -> Steps:
        packed, parts = self.spaces.actions.pack(samples), []
        with self._naming_faults:
            for position, rows in zip(active, np.split(packed, len(active)), strict=True):
                steps, ending = self._players[position].step(self.spaces.actions.unpack(rows), rows)
                parts.append(
                    steps._replace(observations=self._players[position].observe(), episodes=[ending] * bool(ending))
                )
        return join_steps(parts)
