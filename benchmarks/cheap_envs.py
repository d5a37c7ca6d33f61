"""Envs with any spaces, whose steps cost next to nothing. The peers' venv imports this file too."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

POOL = 64
EPISODE_STEPS = 200


def make_space(description: str) -> gym.Space[Any]:
    """Return the space for a kind and its sizes, such as "discrete 4" or "image 64 64 3". A + joins a Dict's parts."""
    if "+" in description:
        return spaces.Dict({f"part{number}": make_space(part) for number, part in enumerate(description.split("+"))})
    kind, *words = description.split()
    sizes = [int(word) for word in words]
    match kind:
        case "box":
            return spaces.Box(-1, 1, sizes)
        case "image":
            return spaces.Box(0, 255, sizes, np.uint8)
        case "discrete":
            return spaces.Discrete(sizes[0])
        case "multidiscrete":
            choices, options = sizes
            return spaces.MultiDiscrete([options] * choices)
        case "multibinary":
            return spaces.MultiBinary(sizes[0])
    raise ValueError(f"There is no kind of space named {kind}.")


class CheapEnv(gym.Env[Any, Any]):
    """Cycles through observations, rewards and masks that were drawn once. It ignores the actions."""

    def __init__(self, observations: str = "box 16", actions: str = "discrete 4") -> None:
        self.observation_space = make_space(observations)
        self.action_space = make_space(actions)
        self.observation_space.seed(0)
        self._observations = [self.observation_space.sample() for _ in range(POOL)]
        rng = np.random.default_rng(0)
        self._rewards = rng.normal(size=POOL).tolist()
        self._masks = rng.random((POOL, spaces.flatdim(self.action_space))) < 0.5
        self._masks[:, 0] = True

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._place = int(self.np_random.integers(POOL))
        self._steps_left = EPISODE_STEPS + self._place
        return self._observations[self._place], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._place = (self._place + 1) % POOL
        self._steps_left -= 1
        return self._observations[self._place], self._rewards[self._place], self._steps_left == 0, False, {}

    def action_masks(self) -> np.ndarray:
        return self._masks[self._place]


class CheapAgents(ParallelEnv):
    """Several agents that all see one `CheapEnv`."""

    metadata = {"name": "CheapAgents"}  # noqa: RUF012

    def __init__(self, agents: int) -> None:
        self.possible_agents = [f"agent{number}" for number in range(agents)]
        self._env = CheapEnv()

    def observation_space(self, agent: str) -> gym.Space[Any]:
        return self._env.observation_space

    def action_space(self, agent: str) -> gym.Space[Any]:
        return self._env.action_space

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], ...]:
        self.agents = list(self.possible_agents)
        return self._for_each_agent(self._env.reset(seed=seed))

    def step(self, actions: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        result = self._env.step(None)
        if result[2]:
            self.agents = []
        return self._for_each_agent(result)

    def _for_each_agent(self, result: tuple[Any, ...]) -> tuple[dict[str, Any], ...]:
        return tuple(dict.fromkeys(self.possible_agents, value) for value in result)


def make_env(agents: int = 0, observations: str = "box 16", actions: str = "discrete 4") -> Any:
    """Return an env of one actor, or a ParallelEnv of that many agents."""
    if agents:
        return CheapAgents(agents)
    return CheapEnv(observations, actions)
