"""A linear value function that is refitted to each rollout (Duan et al. 2016, arXiv:1604.06778)."""

from typing import Any

import numpy as np

from ppo_mx.parallel.hardware import refuse_oversized
from ppo_mx.parallel.ranks import ALONE, Ranks

FEATURE_LIMIT = 10.0


def features(observations: np.ndarray, times: np.ndarray) -> np.ndarray:
    """(B, D) observations and (B,) steps into the episode, as (B, 2D + 4) features."""
    clipped = observations.astype(np.float64).clip(-FEATURE_LIMIT, FEATURE_LIMIT)
    time = times[:, None] / 100
    return np.hstack([clipped, clipped**2, time, time**2, time**3, np.ones_like(time)])


class FittedBaseline:
    def __init__(self, observation_size: int, ridge: float) -> None:
        self.ridge = ridge
        # The Gram matrix, its sum over the ranks and the solver's copies.
        refuse_oversized(48 * (2 * observation_size + 4) ** 2, f"baseline fitted on {observation_size:,} features")
        self.coefficients = np.zeros(2 * observation_size + 4)

    def predict(self, observations: np.ndarray, times: np.ndarray) -> np.ndarray:
        return features(observations, times) @ self.coefficients

    def fit(self, observations: np.ndarray, times: np.ndarray, returns: np.ndarray, ranks: Ranks = ALONE) -> None:
        design = features(observations, times)
        gram = ranks.sum(design.T @ design) + self.ridge * np.eye(design.shape[1])
        # Least squares, because a small ridge is lost to rounding beside large collinear features.
        self.coefficients = np.linalg.lstsq(gram, ranks.sum(design.T @ returns), rcond=None)[0]

    def state(self) -> dict[str, Any]:
        return {"coefficients": self.coefficients.copy()}

    def restore(self, state: dict[str, Any]) -> None:
        self.coefficients = state["coefficients"]
