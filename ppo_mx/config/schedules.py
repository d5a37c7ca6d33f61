"""Values that change with the step."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ppo_mx.errors import InputError

Shape = Literal["linear", "cosine", "exponential"]


@dataclass(frozen=True)
class Schedule:
    """From `start` to `end` over `duration` steps, and `end` from then on.

    Without a duration it spans the run's `total_steps`.
    """

    start: float
    """The value at step 0."""
    end: float
    """The value from `duration` on."""
    duration: float | None = None
    """In steps."""
    shape: Shape = "linear"
    """A straight line, half a cosine, or a constant ratio."""
    corners: tuple[tuple[float, float], ...] = ()
    """The (step, value) points that a piecewise line passes on its way."""

    @classmethod
    def piecewise(cls, points: Iterable[tuple[float, float]]) -> "Schedule":
        """Straight lines through `points`, each a (step, value). It is level before the first and after the last."""
        pairs = [(step, value) for step, value in points]
        if len(pairs) < 2:
            raise InputError("A piecewise schedule needs at least two (step, value) points.")
        *corners, (duration, end) = pairs
        return cls(corners[0][1], end, duration, corners=tuple(corners[corners[0][0] == 0 :]))

    def _points(self) -> list[tuple[Any, float]]:
        return [(0, self.start), *self.corners, (self.duration, self.end)]


def value_at(setting: Schedule | float, step: int, total_steps: int) -> float:
    if not isinstance(setting, Schedule):
        return setting
    if setting.corners:
        return float(np.interp(step, *np.array(setting._points(), float).T))
    progress = min(step / (setting.duration or total_steps), 1.0)
    if setting.shape == "exponential":
        return setting.start ** (1 - progress) * setting.end**progress
    if setting.shape == "cosine":
        progress = (1 - math.cos(math.pi * progress)) / 2
    return (1 - progress) * setting.start + progress * setting.end


def scheduled_values(config: Any, step: int) -> dict[str, float]:
    """Every setting that can take a schedule and is not None, as it stands at this step."""
    settings = {name: getattr(config, name) for name in config._scheduled_settings()}
    return {name: value_at(value, step, config.total_steps) for name, value in settings.items() if value is not None}


def levels(setting: Schedule | float) -> list[float]:
    return [value for _, value in setting._points()] if isinstance(setting, Schedule) else [setting]


def highest(setting: Schedule | float) -> float:
    return max(levels(setting))
