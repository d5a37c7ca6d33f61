"""From a policy's raw samples, (B, K), to actions that the env accepts."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ppo_mx.errors import InputError


class DiscreteActions:
    """K choices, each counted from 0."""

    def __init__(self, space: Space[Any], sizes: Any, starts: Any) -> None:
        self.space = space
        self.sizes = [int(size) for size in np.ravel(sizes)]
        self.starts = np.ravel(starts)

    def decode(self, samples: np.ndarray) -> np.ndarray:
        return (samples + self.starts).astype(self.space.dtype).reshape(len(samples), *(self.space.shape or ()))


class ContinuousActions:
    """K real numbers, brought into [-1, 1] and stretched over the bounds."""

    def __init__(self, space: spaces.Box, bounding: str) -> None:
        self.space = space
        self.bounding = bounding
        self.size = space.low.size
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        self.centre, self.radius = (high + low) / 2, (high - low) / 2

    def decode(self, samples: np.ndarray) -> np.ndarray:
        unit = (np.tanh(samples) if self.bounding == "tanh" else samples).reshape(len(samples), *self.space.shape)
        # Clipping last also catches a bound overshot by rounding.
        return (self.centre + self.radius * unit).clip(self.space.low, self.space.high).astype(self.space.dtype)


ActionCodec = DiscreteActions | ContinuousActions


def action_codec(space: Space[Any], bounding: str) -> ActionCodec:
    if isinstance(space, spaces.Discrete):
        return DiscreteActions(space, space.n, space.start)
    if isinstance(space, spaces.MultiDiscrete):
        return DiscreteActions(space, space.nvec, space.start)
    if isinstance(space, spaces.MultiBinary):
        return DiscreteActions(space, np.full(space.shape, 2), np.zeros(space.shape, dtype=int))
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating) and space.is_bounded():
        return ContinuousActions(space, bounding)
    raise InputError(
        f"The action space {space} is not supported. "
        "Use Discrete, MultiDiscrete, MultiBinary, or a Box of floats with finite bounds."
    )
