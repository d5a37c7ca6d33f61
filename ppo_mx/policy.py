"""A trained policy, as users call it."""

from typing import Any

import numpy as np
from gymnasium import Space

from ppo_mx.algorithm.agent import Agent
from ppo_mx.config.settings import Config
from ppo_mx.errors import InputError


class Policy:
    """What `ppo_mx.load` returns. Its methods take a batch of observations as the env gives them."""

    def __init__(self, agent: Agent, step: int, seed: int | None = None) -> None:
        self._agent = agent
        self._rng = np.random.default_rng(seed)
        self.config: Config = agent.config
        self.step = step
        self.observation_space: Space[Any] = agent.spaces.observations.space
        self.action_space: Space[Any] = agent.spaces.actions.space

    def act(self, observations: Any, deterministic: bool = False) -> np.ndarray:
        """One action for each observation, which the env accepts as it is. Epsilon plays no part."""
        decision = self._agent.decide(self._encode(observations), self._rng, greedy=deterministic)
        return self._agent.spaces.actions.decode(decision.actions)

    def value(self, observations: Any) -> np.ndarray:
        """(B,) discounted returns, with reward scaling undone.

        A fitted baseline also depends on the time. It answers for an episode that begins here.
        """
        encoded = self._encode(observations)
        values = self._agent.values(encoded, times=np.zeros(len(encoded)))
        return (values * self._agent.reward_scale).astype(np.float32)

    def _encode(self, observations: Any) -> np.ndarray:
        encoded = self._agent.spaces.observations.encode_batch(observations)
        if not len(encoded):
            raise InputError("The batch of observations is empty.")
        if not np.isfinite(encoded).all():
            raise InputError("An observation is NaN or infinite.")
        return encoded
