"""Advantages and value targets."""

import math

import numpy as np

from ppo_mx.algorithm.rollout import Rollout
from ppo_mx.config import Config
from ppo_mx.errors import InputError
from ppo_mx.parallel.ranks import ALONE, Ranks


def gae_targets(rollout: Rollout, config: Config) -> dict[str, np.ndarray]:
    """The default `advantage_function`. It returns (T, N) `advantages` and `value_targets`.

    Args:
        rollout: Its rewards and values are in the learner's units, and so are the results.
        config: It reads `gamma`, `gae_lambda`, `value_lambda` and `value_target`.
    """
    steps = rollout.rewards, rollout.values, rollout.next_values, rollout.terminated, rollout.ended
    advantages = gae(*steps, config.gamma, config.gae_lambda)
    value_lambda = 1.0 if config.value_target == "returns" else config.value_lambda
    value_errors = advantages if value_lambda is None else gae(*steps, config.gamma, value_lambda)
    return {"advantages": advantages, "value_targets": rollout.values + value_errors}


def gae(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    terminated: np.ndarray,
    ended: np.ndarray,
    gamma: float,
    gae_lambda: float,
) -> np.ndarray:
    """Generalised advantages (Schulman et al. 2016, arXiv:1506.02438). Every array is (T, N), and so is the result.

    Args:
        rewards: In any units.
        values: In the same units.
        next_values: Those of the observations that truly followed, before any reset.
        terminated: True where the next value does not count.
        ended: True where an episode ended. Nothing is carried back over such a step.
        gamma: The discount.
        gae_lambda: With 1, advantage + value is the bootstrapped discounted return.
    """
    shapes = {array.shape for array in (rewards, values, next_values, terminated, ended)}
    if len(shapes) != 1 or rewards.ndim != 2:
        raise InputError(f"gae takes arrays of one shape (T, N), but these have {shapes}.")
    advantages = rewards.astype(np.float64) + gamma * np.where(terminated, 0.0, next_values) - values
    carried = np.where(ended, 0.0, gamma * gae_lambda)
    for time in reversed(range(len(rewards) - 1)):
        advantages[time] += carried[time] * advantages[time + 1]
    return advantages


def moments(samples: np.ndarray, ranks: Ranks = ALONE) -> tuple[float, np.ndarray, np.ndarray]:
    """Count, mean and variance along the first axis, over the samples of all ranks."""
    count = float(ranks.sum(len(samples)))
    mean = ranks.sum(samples.sum(axis=0, dtype=np.float64)) / count
    deviations = np.subtract(samples, mean, dtype=np.float64)
    return count, mean, ranks.sum(np.einsum("i...,i...->...", deviations, deviations)) / count


def standardize(advantages: np.ndarray, ranks: Ranks = ALONE) -> np.ndarray:
    """Mean 0 and deviation 1. A lone sample is kept, as it would otherwise teach nothing."""
    exact = np.asarray(advantages, np.float64)
    count, total, squares = ranks.sum([len(exact), np.add.reduce(exact), exact.dot(exact)]).tolist()  # one exchange
    deviation = math.sqrt(max(squares / count - (total / count) ** 2, 0))
    return advantages if count == 1 else (exact - total / count) / (deviation + 1e-8)


def explained_variance(values: np.ndarray, targets: np.ndarray, ranks: Ranks = ALONE) -> float | None:
    """1 for perfect values, 0 for a constant, and None where the targets do not vary."""
    _, _, (residual, total) = moments(np.stack([targets - values, targets], axis=1), ranks)
    return float(1 - residual / total) if total > 0 else None
