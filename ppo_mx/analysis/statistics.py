"""Estimates over seeds with 95% bootstrap intervals, and the scales on which several envs can be compared."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from ppo_mx.config import Config
from ppo_mx.errors import InputError

# The weight of each game in the regressions of Aitchison et al. 2023, arXiv:2210.02019.
ATARI_5 = {
    "BattleZone": 0.381975,
    "DoubleDunk": 0.067910,
    "NameThisGame": 0.310804,
    "Phoenix": 0.124126,
    "Qbert": 0.080485,
}
ATARI_3_VAL = {"Assault": 0.335253, "MsPacman": 0.423638, "YarsRevenge": 0.191618}
FEWEST_SEEDS = 5  # With fewer, a bootstrap interval is little more than their range, and far too narrow.
CHUNKS = 10  # of the resamples, which saves memory
GIVEN_SCALE = "normalised score"
HUMAN_SCALE = "human-normalised score"

Scores = Sequence[np.ndarray]
"""One array for each env, whose last axis holds its seeds. Any axes before that are resamples."""


class Estimate(NamedTuple):
    """A statistic, and the ends of its 95% interval if it has one."""

    value: float
    low: float | None = None
    high: float | None = None


def pooled_mean(scores: Scores) -> Any:
    """Return the mean of all runs."""
    return np.concatenate(scores, axis=-1).mean(axis=-1)


def pooled_interquartile_mean(scores: Scores) -> Any:
    """Return the mean of all runs but the lowest and the highest quarter (Agarwal et al. 2021, arXiv:2108.13264)."""
    return stats.trim_mean(np.concatenate(scores, axis=-1), 0.25, axis=-1)


def mean_of_envs(scores: Scores) -> Any:
    """Return the mean over the envs of each env's mean, as Atari papers do."""
    return np.mean([seeds.mean(axis=-1) for seeds in scores], axis=0)


def median_of_envs(scores: Scores) -> Any:
    """Return the median over the envs of each env's mean, as Atari papers do."""
    return np.median([seeds.mean(axis=-1) for seeds in scores], axis=0)


def probability_of_improvement(ours: Scores, theirs: Scores) -> Any:
    """Return the chance, on a random env, that a run of ours beats a run of theirs. A tie counts half."""
    chances = []
    for our_seeds, their_seeds in zip(ours, theirs, strict=True):
        # Mann and Whitney's U counts the pairs that we win by ranks, where listing them would take quadratic time.
        our_count = our_seeds.shape[-1]
        ranks = stats.rankdata(np.concatenate([our_seeds, their_seeds], axis=-1), axis=-1)
        wins = ranks[..., :our_count].sum(axis=-1) - our_count * (our_count + 1) / 2
        chances.append(wins / (our_count * their_seeds.shape[-1]))
    return np.mean(chances, axis=0)


def performance_profile(scores: Scores, thresholds: np.ndarray) -> np.ndarray:
    """Return the fraction of runs above each threshold. Every env counts alike."""
    fractions = [(seeds[..., None] > thresholds).mean(axis=-2) for seeds in scores]
    return np.mean(fractions, axis=0)


def predicted_median(human_normalized: Mapping[str, float], weights: Mapping[str, float]) -> float:
    """Return the median over 57 Atari games, in percent, as the few games in `weights` predict it."""
    log_median = 0.0
    for game, weight in weights.items():
        percent = max(100 * human_normalized[game], 0)
        log_median += weight * math.log10(1 + percent)
    return 10**log_median - 1


def stratified_interval(statistic: Callable[..., Any], *methods: Scores, resamples: int = 10_000) -> tuple[Any, Any]:
    """Return the 95% percentile bootstrap interval of a statistic. Seeds are resampled within each env."""
    rng = np.random.default_rng(0)

    def resample(scores: Scores) -> Scores:
        return [rng.choice(seeds, (resamples // CHUNKS, len(seeds))) for seeds in scores]

    chunks = []
    for _ in range(CHUNKS):
        resampled = [resample(scores) for scores in methods]
        chunks.append(statistic(*resampled))
    low, high = np.percentile(np.concatenate(chunks), [2.5, 97.5], axis=0)
    return low, high


def has_enough_seeds(scores: Scores) -> bool:
    """Return whether every env has enough seeds for an interval."""
    return all(len(seeds) >= FEWEST_SEEDS for seeds in scores)


def estimate(statistic: Callable[..., Any], *methods: Scores) -> Estimate:
    """Compute a statistic, with an interval if the seeds can support one."""
    value = float(statistic(*methods))
    if not all(has_enough_seeds(scores) for scores in methods):
        return Estimate(value)
    low, high = stratified_interval(statistic, *methods)
    if low == high:  # Resamples that all agree say nothing of the interval's width.
        return Estimate(value)
    return Estimate(value, float(low), float(high))


class Reference(NamedTuple):
    """The scores that count as 0 and as 1 on an env, and the name of that scale."""

    low: float
    high: float
    scale: str = GIVEN_SCALE

    def normalize(self, scores: Any) -> Any:
        return (scores - self.low) / (self.high - self.low)


def published_reference(config: Config, env: str) -> Reference | None:
    """Return the scores of random play and of a human on `env`, if the config's suite lists them."""
    try:
        task = config._changed(env=env)._suite.benchmark_task()
    except InputError:  # The user's factory has made something that is no game of the suite.
        return None
    if task is None:
        return None
    _, scores = task
    if scores is None:
        return None
    return Reference(*scores, scale=HUMAN_SCALE)


def given_reference(env: str, ends: Any) -> Reference:
    """Return the user's two scores for an env as a reference, or refuse them."""
    try:
        low, high = (float(end) for end in ends)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise InputError(f"{env} needs two scores, with LOW below HIGH, as in Hopper-v5=0:3500. Got: {ends}")
    return Reference(low, high)


def parse_references(words: Sequence[str]) -> dict[str, Reference | None]:
    """Read the values of a flag, each of which is `ENV=LOW:HIGH`, or `ENV` alone."""
    references: dict[str, Reference | None] = {}
    for word in words:
        if "=" in word:
            env, _, ends = word.rpartition("=")
            references[env.strip()] = given_reference(env, ends.split(":"))
        else:
            references[word] = None
    return references
