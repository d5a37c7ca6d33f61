"""The numbers that a user's functions log."""

import itertools
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from ppo_mx.algorithm.transitions import Transitions
from ppo_mx.config import Config
from ppo_mx.config.setting_types import COLUMN_NAME
from ppo_mx.errors import InputError
from ppo_mx.messages import say
from ppo_mx.parallel.ranks import Ranks

FIT_METRICS = {"grad_norm", "gradient_steps", "reached_target_kl"}
"""An update function may pass these on."""
OUR_METRICS = (
    *("step", "wall_seconds", "episodes", "return_mean", "length_mean", *FIT_METRICS),
    *("explained_variance", "steps_per_second", "env_seconds", "inference_seconds", "update_seconds"),
)


def check_metric_name(name: Any, config: Config, owner: str) -> None:
    ours = (*OUR_METRICS, *config._scheduled_settings(), *(f"{key}_mean" for key in config.info_keys))
    if not isinstance(name, str) or not re.fullmatch(COLUMN_NAME, name) or name in ours:
        raise InputError(f"{owner} cannot be named {name!r}. Use a new name, of letters, digits and _ . / -")


def checked_metrics(logged: Any, config: Config, owner: str) -> dict[str, float]:
    """What a user's function has returned."""
    numbers = {name: np.asarray(value) for name, value in logged.items()} if isinstance(logged, Mapping) else {}
    if not isinstance(logged, Mapping | None) or any(
        n.size != 1 or n.dtype.kind not in "fiub" for n in numbers.values()
    ):
        raise InputError(f"{owner} returns None or a dict of single numbers to log.")
    for name in numbers.keys() - FIT_METRICS:
        check_metric_name(name, config, "A metric")
    return {name: number.item() + 0 for name, number in numbers.items()}


FEWEST_EPISODES_FOR_TARGET = 10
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
