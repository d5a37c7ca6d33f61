"""Envs that are stepped one after another in this process."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ppo_mx.arrays import MASKS, Arrays, take
from ppo_mx.config import Config
from ppo_mx.envs.interface import EnvPlan, Restored, Steps
from ppo_mx.envs.layers import env_name
from ppo_mx.envs.observations import NamingFaults
from ppo_mx.envs.player import Player
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError


class LocalEnvs:
    player_class: Any = Player

    def __init__(self, envs: Sequence[Any], config: Config, plan: EnvPlan) -> None:
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise InputError("env_factory returned the same env twice. It must build a new one at each call.")
        self.indices, self._config = plan.indices, config
        self.spaces = self._spaces_of(envs[0], plan.spaces)
        for env in envs[1:]:
            self._spaces_of(env, self.spaces)
        self._naming_faults = NamingFaults(env_name(envs[0]))
        self._players = [self.player_class(env, self.spaces, config, plan, at) for at, env in enumerate(envs)]

    def _spaces_of(self, env: Any, known: Spaces | None) -> Spaces:
        declared = env.observation_space, env.action_space
        return known.fitted_by(*declared) if known else Spaces(*declared, self._config)

    def _observe(self, players: Sequence[Any]) -> Arrays:
        observations = self.spaces.observations.encode([player.observation for player in players])
        if self._config.action_masks:
            observations[MASKS] = np.array([player.mask for player in players])
        return observations

    def reset(self) -> Arrays:
        with self._naming_faults:
            for player in self._players:
                player.reset()
            return self._observe(self._players)

    def step(self, samples: np.ndarray, active: Sequence[int]) -> Steps:
        players, packed = [self._players[position] for position in active], self.spaces.actions.pack(samples)
        with self._naming_faults:
            results = map(Player.step, players, self.spaces.actions.unpack(packed), packed)
            rewards, terminated, lasts, endings = zip(*results, strict=True)
            observations = self._observe(players)
        infos = [player.step_info for player in players] if self._config.step_info_keys else []
        ended = {row: last for row, last in enumerate(lasts) if last}
        return Steps(
            observations, np.array(rewards), np.array(terminated), None, ended, [*filter(None, endings)], infos
        )

    def set_attribute(self, name: str, value: Any) -> None:
        for player in self._players:
            player.set_attribute(name, value)

    def state(self) -> list[dict[str, Any]]:
        observations, size = self._observe(self._players), len(self.spaces.agents)
        return [
            player.state(take(observations, slice(at * size, (at + 1) * size) if size else at))
            for at, player in enumerate(self._players)
        ]

    def restore(self, states: list[dict[str, Any]]) -> Restored:
        with self._naming_faults:
            reasons = [player.restore(state) for player, state in zip(self._players, states, strict=True)]
            times = [time for player in self._players for time in player.times()]
            return Restored(self._observe(self._players), times, reasons)

    def close(self) -> None:
        for player in self._players:
            player.env.close()
