"""The scores that count as 0 and as 1 on each env. They let several envs enter one aggregate."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ppo_mx.config.experiment import base_config
from ppo_mx.errors import InputError


class Reference(NamedTuple):
    low: float
    high: float
    scale: str = "normalised score"

    def normalized(self, scores: Any) -> Any:
        return (scores - self.low) / (self.high - self.low)


def read_references(words: Sequence[str], flag: str) -> dict[str, Reference | None]:
    """From `ENV=LOW:HIGH`, or from `ENV` alone."""
    references: dict[str, Reference | None] = {}
    for word in words:
        env, has_range, ends = word.rpartition("=")
        try:
            low, high = map(float, ends.split(":")) if has_range else (0, 1)
        except ValueError:
            low = high = math.nan
        if not -math.inf < low < high < math.inf:
            raise InputError(f"{flag} takes ENV=LOW:HIGH, with LOW under HIGH, as in Hopper-v5=0:3500. Got: {word}")
        references[env.strip() if has_range else word] = Reference(low, high) if has_range else None
    return references


def published_reference(settings: Mapping[str, Any], env: str) -> tuple[str, Reference | None]:
    """The env's name in a published suite, and its scores of random play and of a human, where there are such."""
    with suppress(InputError):  # The user's factory has made something that is no Atari game.
        if task := base_config({**settings, "env": env})._benchmark_task():
            return task[0], task[1] and Reference(*task[1], "human-normalised score")
    return env, None
