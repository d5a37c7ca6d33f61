"""Values that change with the step."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """A straight line from `start` to `end` over `duration` steps, and `end` from then on.

    Without a duration the line spans the run's `total_steps`.
    """

    start: float
    end: float
    duration: float | None = None


def value_at(setting: Schedule | float, step: int, total_steps: int) -> float:
    if not isinstance(setting, Schedule):
        return setting
    progress = min(step / (setting.duration or total_steps), 1.0)
    return (1 - progress) * setting.start + progress * setting.end


def highest(setting: Schedule | float) -> float:
    return max(setting.start, setting.end) if isinstance(setting, Schedule) else setting
