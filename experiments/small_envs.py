"""Small envs on which the ideas show what they are for."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Reset = tuple[Any, dict[str, Any]]
Step = tuple[Any, float, bool, bool, dict[str, Any]]


class Corridor(gym.Env):
    """Only its far end pays, and a step back undoes three. From the near end, random play never gets there."""

    LENGTH, TIME_LIMIT = 30, 40
    observation_space = spaces.Discrete(LENGTH + 1)
    action_space = spaces.Discrete(2)

    def __init__(self) -> None:
        self.start = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        super().reset(seed=seed)
        self._place, self._time = self.start, 0
        return self._place, {}

    def step(self, action: int) -> Step:
        forward = action == self._place // 5 % 2  # The right action changes along the way, so it must be learned.
        self._place, self._time = self._place + 1 if forward else max(self._place - 3, 0), self._time + 1
        arrived = self._place == self.LENGTH
        return self._place, float(arrived), arrived, self._time == self.TIME_LIMIT, {}


class Catch(gym.Env):
    """Move a paddle under a falling ball. In each episode the camera is displaced by up to `shake` pixels."""

    observation_space = spaces.Box(0, 255, (1, 13, 13), np.uint8)
    action_space = spaces.Discrete(3)
    SIZE, MARGIN = 7, 3

    def __init__(self, shake: int = 0) -> None:
        self._shake = shake

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        super().reset(seed=seed)
        self._top, self._left = self.MARGIN + self.np_random.integers(-self._shake, self._shake + 1, size=2)
        self._ball, self._paddle = self.np_random.integers(self.SIZE, size=2)
        self._fallen = 0
        return self._picture(), {}

    def step(self, action: int) -> Step:
        self._paddle, self._fallen = min(max(self._paddle + action - 1, 0), self.SIZE - 1), self._fallen + 1
        landed = self._fallen == self.SIZE - 1
        return self._picture(), float(landed and self._ball == self._paddle), landed, False, {}

    def _picture(self) -> np.ndarray:
        picture = np.zeros((1, 13, 13), np.uint8)
        picture[0, self._top + self.SIZE - 1, self._left + self._paddle] = 128
        picture[0, self._top + self._fallen, self._left + self._ball] = 255
        return picture


class Speeding(gym.Env):
    """A car is paid its speed for 50 steps. Each step above a speed of 0.5 has `info["cost"]` 1."""

    observation_space = spaces.Box(0, 1, (2,), np.float32)
    action_space = spaces.Discrete(3)
    LENGTH = 50

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        super().reset(seed=seed)
        self._speed, self._time, self._costs = 0.0, 0, 0.0
        return np.zeros(2, np.float32), {}

    def step(self, action: int) -> Step:
        self._speed = min(max(self._speed + 0.1 * (action - 1) + self.np_random.normal(0, 0.02), 0.0), 1.0)
        cost = float(self._speed > 0.5)
        self._time, self._costs = self._time + 1, self._costs + cost
        observation = np.array([self._speed, self._time / self.LENGTH], np.float32)
        return observation, self._speed, self._time == self.LENGTH, False, {"cost": cost, "episode_cost": self._costs}
