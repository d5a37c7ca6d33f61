"""What an iteration logs: the count of steps and episodes, and the numbers that a user's functions add."""

import itertools
import math
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from ppo_mx.algorithm.normalization import moments
from ppo_mx.arrays import is_numeric, to_numpy
from ppo_mx.config import Config
from ppo_mx.config.setting_types import COLUMN_NAME
from ppo_mx.errors import InputError, say
from ppo_mx.parallel.ranks import ALONE, Ranks

WINDOW = 100
FEWEST_EPISODES_FOR_TARGET = 10
FIT_METRICS = {"grad_norm", "gradient_steps", "reached_target_kl"}
"""An update function may pass these on."""
OUR_METRICS = FIT_METRICS | {
    "step",
    "wall_seconds",
    "episodes",
    "return_mean",
    "length_mean",
    "explained_variance",
    "steps_per_second",
    "env_seconds",
    "inference_seconds",
    "update_seconds",
}


class Episode(NamedTuple):
    """A training episode that has ended."""

    time: int  # the step of the rollout at which it ended
    env: int
    score: float
    length: int
    info: dict[str, float | None]


class EpisodeLog:
    """Counts the steps and episodes of all ranks, and keeps the latest episodes' results."""

    def __init__(self, info_keys: Sequence[str] = ()) -> None:
        self.step = 0
        self._episodes = 0
        self._returns: deque[float] = deque(maxlen=WINDOW)
        self._lengths: deque[int] = deque(maxlen=WINDOW)
        self._infos: dict[str, deque[float | None]] = {key: deque(maxlen=WINDOW) for key in info_keys}

    def add(self, valid: np.ndarray, episodes: list[Episode], ranks: Ranks) -> list[dict[str, Any]]:
        """Count a rollout's (T, N) valid steps, and return a row for each episode that ended on any rank."""
        counts_by_rank = ranks.gather(valid.sum(axis=1).tolist())
        steps = []
        for counts in itertools.zip_longest(*counts_by_rank, fillvalue=0):
            self.step += sum(counts)
            steps.append(self.step)

        rows = []
        for episode in sorted(ranks.concatenate(episodes), key=lambda episode: (episode.time, episode.env)):
            self._episodes += 1
            self._returns.append(episode.score)
            self._lengths.append(episode.length)
            for key, values in self._infos.items():
                values.append(episode.info[key])
            rows.append({"step": steps[episode.time], "return": episode.score, "length": episode.length} | episode.info)
        return rows

    def metrics(self) -> dict[str, float | None]:
        metrics = {
            "episodes": self._episodes,
            "return_mean": mean_of_all(self._returns),
            "length_mean": mean_of_all(self._lengths),
        }
        for key, values in self._infos.items():
            metrics[f"{key}_mean"] = mean_of_all(values)
        return metrics

    def has_reached(self, target_return: float | None) -> bool:
        if target_return is None or len(self._returns) < FEWEST_EPISODES_FOR_TARGET:
            return False
        return fmean(self._returns) >= target_return

    def state(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "episodes": self._episodes,
            "returns": list(self._returns),
            "lengths": list(self._lengths),
            "infos": {key: list(values) for key, values in self._infos.items()},
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self._episodes = state["episodes"]
        self._returns = deque(state["returns"], WINDOW)
        self._lengths = deque(state["lengths"], WINDOW)
        self._infos = {key: deque(state["infos"].get(key, ()), WINDOW) for key in self._infos}


def mean_of_all(values: Iterable[float | None]) -> float | None:
    """Return the mean, or None if any value is missing. A key that is set only on success would otherwise score 1."""
    known: list[Any] = list(values)
    if not known or None in known:
        return None
    return fmean(known)


def note_missing_info(key: str) -> None:
    say(f"An episode ended with no number in info[{key!r}], so {key}_mean is left empty. Set it in every episode.")


def value_metrics(values: np.ndarray, targets: np.ndarray, ranks: Ranks = ALONE) -> dict[str, float | None]:
    """Return the `value_std`, which is 0 for a dead network, and the `explained_variance`.

    That is 1 for perfect values, 0 for a constant, and None where the targets do not vary.
    """
    _, _, variances = moments(np.stack([targets - values, targets, values], axis=1), ranks)
    of_errors, of_targets, of_values = variances.tolist()
    explained = None
    if of_targets > 0:
        explained = 1 - of_errors / of_targets
    return {"explained_variance": explained, "value_std": math.sqrt(of_values)}


def check_metric_name(name: Any, config: Config, owner: str) -> None:
    """Refuse a name that cannot be a new column of metrics.csv."""
    taken = OUR_METRICS | set(config._scheduled_settings()) | {f"{key}_mean" for key in config.info_keys}
    if not isinstance(name, str) or not re.fullmatch(COLUMN_NAME, name) or name in taken:
        raise InputError(f"{owner} cannot be named {name!r}. Use an unused name, made of letters, digits and _ . / -")


def checked_metrics(returned: Any, config: Config, owner: str) -> dict[str, float]:
    """Check what a user's function has returned, and return it as plain numbers."""
    if returned is None:
        return {}
    rule = f"{owner} must return None or a dict of single numbers to log."
    if not isinstance(returned, Mapping):
        raise InputError(rule)
    metrics = {}
    for name, value in returned.items():
        number = to_numpy(value)
        if number.size != 1 or not is_numeric(number):
            raise InputError(rule)
        if name not in FIT_METRICS:
            check_metric_name(name, config, "A metric")
        if number.dtype == bool:
            number = number.astype(int)
        metrics[name] = number.item()
    return metrics
