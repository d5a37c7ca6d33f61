"""Values that change with the step."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ppo_mx.errors import InputError

Shape = Literal["linear", "cosine", "exponential"]


@dataclass(frozen=True)
class Schedule:
    """A value that moves from `start` to `end` over `duration` steps, and then stays there.

    Without a duration it spans the run's `total_steps`.
    """

    start: float
    """The value at step 0."""
    end: float
    """The value from `duration` on."""
    duration: float | None = None
    """In steps."""
    shape: Shape = "linear"
    """Linear, cosine (half a period) or exponential."""
    corners: tuple[tuple[float, float], ...] = ()
    """The (step, value) points of a piecewise schedule, between its start and end."""

    @classmethod
    def piecewise(cls, points: Iterable[tuple[float, float]]) -> "Schedule":
        """Return a piecewise linear schedule through (step, value) `points`, constant outside their range."""
        pairs = [(step, value) for step, value in points]
        if len(pairs) < 2:
            raise InputError("A piecewise schedule needs at least two (step, value) points.")
        first_step, start = pairs[0]
        duration, end = pairs[-1]
        corners = pairs[:-1]
        if first_step == 0:
            corners = corners[1:]
        return cls(start, end, duration, corners=tuple(corners))

    def _points(self) -> list[tuple[Any, float]]:
        """Return every (step, value), from the start to the end."""
        return [(0, self.start), *self.corners, (self.duration, self.end)]


def value_at(setting: Schedule | float, step: int, total_steps: int) -> float:
    """Return the value of a constant or a schedule at this step."""
    if not isinstance(setting, Schedule):
        return setting
    if setting.corners:
        points = np.array(setting._points(), float)
        return float(np.interp(step, points[:, 0], points[:, 1]))
    progress = min(step / (setting.duration or total_steps), 1.0)
    if setting.shape == "exponential":
        return setting.start ** (1 - progress) * setting.end**progress
    if setting.shape == "cosine":
        progress = (1 - math.cos(math.pi * progress)) / 2
    return (1 - progress) * setting.start + progress * setting.end


def scheduled_values(config: Any, step: int) -> dict[str, float]:
    """Return the value at this step of every setting that takes a schedule and is not None."""
    values = {}
    for name in config._scheduled_settings():
        setting = getattr(config, name)
        if setting is not None:
            values[name] = value_at(setting, step, config.total_steps)
    return values


def scaled(schedule: Schedule, factor: float) -> Schedule:
    """Return the schedule with each of its values multiplied."""

    def scale(value: float) -> float:
        return float(f"{value * factor:.12g}")  # A tenth of 3e-4 is then saved as 3e-05.

    corners = tuple((step, scale(value)) for step, value in schedule.corners)
    return dataclasses.replace(schedule, start=scale(schedule.start), end=scale(schedule.end), corners=corners)


def levels(setting: Schedule | float) -> list[float]:
    """Return the values between which a schedule moves, or a constant's one value."""
    if isinstance(setting, Schedule):
        return [value for _, value in setting._points()]
    return [setting]


def highest(setting: Schedule | float) -> float:
    """Return the highest value that a constant or a schedule takes."""
    return max(levels(setting))
