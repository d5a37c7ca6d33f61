"""The count of steps and episodes, over all ranks."""

import itertools
from collections import deque
from statistics import fmean
from typing import Any

import numpy as np

from ppo_mx.algorithm.rollout import Rollout
from ppo_mx.parallel.ranks import Ranks

WINDOW = 100
FEWEST_EPISODES_FOR_TARGET = 10


class Tally:
    def __init__(self) -> None:
        self.step = 0
        self._episodes = 0
        self._returns: deque[float] = deque(maxlen=WINDOW)
        self._lengths: deque[int] = deque(maxlen=WINDOW)

    def add(self, rollout: Rollout, ranks: Ranks) -> list[dict[str, Any]]:
        """Count a rollout, and return a row for each episode that ended in it."""
        per_rank = ranks.gather(rollout.valid.sum(axis=1).tolist())
        steps = (self.step + np.cumsum([sum(row) for row in itertools.zip_longest(*per_rank, fillvalue=0)])).tolist()
        episodes = sorted(ranks.concatenate(rollout.episodes))
        self.step = steps[-1]
        self._episodes += len(episodes)
        self._returns.extend(episode.score for episode in episodes)
        self._lengths.extend(episode.length for episode in episodes)
        return [{"step": steps[e.time], "return": e.score, "length": e.length} for e in episodes]

    def metrics(self) -> dict[str, float | None]:
        return {
            "episodes": self._episodes,
            "return_mean": fmean(self._returns) if self._returns else None,
            "length_mean": fmean(self._lengths) if self._lengths else None,
        }

    def has_reached(self, target_return: float | None) -> bool:
        enough = len(self._returns) >= FEWEST_EPISODES_FOR_TARGET
        return target_return is not None and enough and fmean(self._returns) >= target_return

    def state(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "episodes": self._episodes,
            "returns": list(self._returns),
            "lengths": list(self._lengths),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.step, self._episodes = state["step"], state["episodes"]
        self._returns = deque(state["returns"], WINDOW)
        self._lengths = deque(state["lengths"], WINDOW)
