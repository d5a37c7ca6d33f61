"""The count of steps and episodes, over all ranks."""

import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from ppo_mx.algorithm.transitions import Transitions
from ppo_mx.analysis.runs import FEWEST_EPISODES_FOR_TARGET
from ppo_mx.messages import say
from ppo_mx.parallel.ranks import Ranks

WINDOW = 100


def mean_of_all(values: Iterable[float | None]) -> float | None:
    """None if any is missing: a key that is set only on success would otherwise have a mean of 1."""
    known: list[Any] = list(values)
    return fmean(known) if known and None not in known else None


def note_missing_info(key: str) -> None:
    say(f"An episode ended with no number in info[{key!r}], so {key}_mean is left empty. Set it in every episode.")


class EpisodeLog:
    def __init__(self, info_keys: Sequence[str] = ()) -> None:
        self.step = 0
        self._episodes = 0
        self._returns: deque[float] = deque(maxlen=WINDOW)
        self._lengths: deque[int] = deque(maxlen=WINDOW)
        self._infos: dict[str, deque[float | None]] = {key: deque(maxlen=WINDOW) for key in info_keys}

    def add(self, rollout: Transitions, ranks: Ranks) -> list[dict[str, Any]]:
        """Count a rollout, and return a row for each episode that ended in it."""
        per_rank = ranks.gather(rollout.valid.sum(axis=1).tolist())
        steps = (self.step + np.cumsum([sum(row) for row in itertools.zip_longest(*per_rank, fillvalue=0)])).tolist()
        episodes = sorted(ranks.concatenate(rollout.episodes), key=lambda episode: (episode.time, episode.env))
        self.step = steps[-1]
        self._episodes += len(episodes)
        self._returns.extend(episode.score for episode in episodes)
        self._lengths.extend(episode.length for episode in episodes)
        for key, values in self._infos.items():
            values.extend(episode.info[key] for episode in episodes)
        return [{"step": steps[e.time], "return": e.score, "length": e.length, **e.info} for e in episodes]

    def metrics(self) -> dict[str, float | None]:
        return {
            "episodes": self._episodes,
            "return_mean": mean_of_all(self._returns),
            "length_mean": mean_of_all(self._lengths),
            **{f"{key}_mean": mean_of_all(values) for key, values in self._infos.items()},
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
            "infos": {key: list(values) for key, values in self._infos.items()},
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.step, self._episodes = state["step"], state["episodes"]
        self._returns = deque(state["returns"], WINDOW)
        self._lengths = deque(state["lengths"], WINDOW)
        self._infos = {key: deque(state["infos"].get(key, ()), WINDOW) for key in self._infos}
