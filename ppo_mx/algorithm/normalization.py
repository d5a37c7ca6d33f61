"""The statistics that an agent keeps beside its network: of observations, of rewards, and a fitted baseline."""

import math
from typing import Any

import cv2
import numpy as np

from ppo_mx.parallel.hardware import refuse_oversized
from ppo_mx.parallel.ranks import ALONE, Ranks

LEVELS_PER_DEVIATION = 16  # A standardised byte stays a byte, which spans 8 deviations each way.
LARGEST_PIXEL_FLOOR = 4.0
IMAGES_PER_UPDATE = 64
IMAGES_REMEMBERED = 15_000
FEATURE_LIMIT = 10.0


def moments(samples: np.ndarray, ranks: Ranks = ALONE) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the count, mean and variance along the first axis, over the samples of all ranks."""
    count = float(ranks.sum(len(samples)))
    mean = ranks.sum(samples.sum(axis=0, dtype=np.float64)) / count
    deviations = np.subtract(samples, mean, dtype=np.float64)
    return count, mean, ranks.sum(np.einsum("i...,i...->...", deviations, deviations)) / count


class RunningMoments:
    """The mean and variance of all samples so far; 0 and 1 before the first."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        self.count = 0.0
        self.mean = np.zeros(shape)
        self.variance = np.ones(shape)

    def update(self, samples: np.ndarray, ranks: Ranks = ALONE) -> None:
        count, mean, variance = moments(samples, ranks)
        self.count += count
        weight = count / self.count
        shift = mean - self.mean
        self.mean = self.mean + weight * shift
        self.variance = (1 - weight) * self.variance + weight * variance + weight * (1 - weight) * shift**2

    def state(self) -> dict[str, Any]:
        return {"count": self.count, "mean": np.array(self.mean), "variance": np.array(self.variance)}

    def restore(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        self.mean = state["mean"]
        self.variance = state["variance"]


class ObservationNormalizer(RunningMoments):
    """Standardises observations, and clips them to `limit` deviations."""

    def __init__(self, shape: tuple[int, ...], limit: float) -> None:
        super().__init__(shape)
        self.limit = limit
        self._prepare()

    def _prepare(self) -> None:
        self.deviation = np.sqrt(self.variance + 1e-8)

    def update(self, samples: np.ndarray, ranks: Ranks = ALONE) -> None:
        super().update(samples, ranks)
        self._prepare()

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._prepare()

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        standardized = ((observations - self.mean) / self.deviation).astype(np.float32)
        return np.maximum(np.minimum(standardized, self.limit), -self.limit)  # quicker than clip


class ImageNormalizer(ObservationNormalizer):
    """Standardises each pixel, by a sample of recent images. What never moves becomes 0, whatever its colour."""

    def _prepare(self) -> None:
        # Without a floor, a pixel that has never changed would be infinitely loud when it does.
        floor = min(float(np.sqrt(self.variance.mean())), LARGEST_PIXEL_FLOOR) or 1.0
        self.deviation = np.maximum(np.sqrt(self.variance), floor)
        self.offset = self.mean.astype(np.float32)
        self.gain = (LEVELS_PER_DEVIATION / self.deviation).astype(np.float32)

    def update(self, samples: np.ndarray, ranks: Ranks = ALONE) -> None:
        self.count = min(self.count, IMAGES_REMEMBERED)
        stride = len(samples) // IMAGES_PER_UPDATE
        if stride % 2 == 0:  # An odd stride meets all envs.
            stride += 1
        super().update(samples[::stride], ranks)

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        """Standardise images. Bytes become int8, with LEVELS_PER_DEVIATION to a deviation."""
        if observations.dtype != np.uint8:
            return super().__call__(observations)
        levels = np.empty(observations.shape, np.int8)
        offset = self.offset.reshape(1, -1)
        gain = self.gain.reshape(1, -1)
        # OpenCV converts, rounds and saturates within its arithmetic, where NumPy needs a pass for each.
        for image, target in zip(observations.reshape(-1, *gain.shape), levels.reshape(-1, *gain.shape), strict=True):
            cv2.multiply(cv2.subtract(image, offset, dtype=cv2.CV_32F), gain, target, dtype=cv2.CV_8S)
        return levels


class RewardScaler(RunningMoments):
    """The moments of the running discounted return (Engstrom et al. 2020, arXiv:2005.12729).

    The scale is their deviation, or more where that keeps every return so far within `limit`.
    """

    def __init__(self, limit: float = math.inf) -> None:
        super().__init__()
        self._limit = limit
        self._largest = 0.0

    @property
    def scale(self) -> float:
        floor = 0.1 * abs(float(self.mean))  # It keeps rewards sane where the return is all but constant.
        return max(float(np.sqrt(self.variance)), floor, self._largest / self._limit) or 1.0

    def update(self, samples: np.ndarray, ranks: Ranks = ALONE) -> None:
        super().update(samples, ranks)
        if self._limit < math.inf:
            largest_of_ranks = ranks.gather(float(np.abs(samples).max(initial=0)))
            self._largest = max(self._largest, *largest_of_ranks)

    def state(self) -> dict[str, Any]:
        return super().state() | {"largest": self._largest}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._largest = state["largest"]


def running_returns(
    rewards: np.ndarray, ended: np.ndarray, carried: np.ndarray, gamma: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the discounted sum of each episode's rewards so far, (T, N), and what to carry on, (N,)."""
    returns = np.empty(rewards.shape)
    for time in range(len(rewards)):
        returns[time] = gamma * carried + rewards[time]
        carried = np.where(ended[time], 0.0, returns[time])
    return returns, carried


def baseline_features(observations: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return (B, 2D + 4) features of (B, D) observations and of the (B,) steps into their episodes."""
    clipped = observations.astype(np.float64).clip(-FEATURE_LIMIT, FEATURE_LIMIT)
    time = times[:, None] / 100
    return np.hstack([clipped, clipped**2, time, time**2, time**3, np.ones_like(time)])


class FittedBaseline:
    """A linear value function that is refitted to each rollout (Duan et al. 2016, arXiv:1604.06778)."""

    def __init__(self, observation_size: int, ridge: float) -> None:
        self.ridge = ridge
        # The Gram matrix, its sum over the ranks and the solver's copies.
        refuse_oversized(48 * (2 * observation_size + 4) ** 2, f"baseline fitted on {observation_size:,} features")
        self.coefficients = np.zeros(2 * observation_size + 4)

    def predict(self, observations: np.ndarray, times: np.ndarray) -> np.ndarray:
        return baseline_features(observations, times) @ self.coefficients

    def fit(self, observations: np.ndarray, times: np.ndarray, returns: np.ndarray, ranks: Ranks = ALONE) -> None:
        design = baseline_features(observations, times)
        gram = ranks.sum(design.T @ design) + self.ridge * np.eye(design.shape[1])
        # Least squares, because a small ridge is lost to rounding beside large collinear features.
        self.coefficients = np.linalg.lstsq(gram, ranks.sum(design.T @ returns), rcond=None)[0]

    def state(self) -> dict[str, Any]:
        return {"coefficients": self.coefficients.copy()}

    def restore(self, state: dict[str, Any]) -> None:
        self.coefficients = state["coefficients"]
