"""Running statistics that bring observations and rewards to unit scale."""

from typing import Any

import cv2
import numpy as np

from ppo_mx.algorithm.advantages import moments
from ppo_mx.parallel.ranks import ALONE, Ranks

LEVELS_PER_DEVIATION = 16  # A standardised byte stays a byte, which spans 8 deviations each way.
LARGEST_PIXEL_FLOOR = 4.0
PICTURES_PER_UPDATE, PICTURES_REMEMBERED = 64, 15_000


class RunningMoments:
    """Mean and variance of all samples so far; 0 and 1 before the first."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        self.count = 0.0
        self.mean = np.zeros(shape)
        self.variance = np.ones(shape)

    def update(self, samples: np.ndarray, ranks: Ranks = ALONE) -> None:
        count, mean, variance = moments(samples, ranks)
        self.count += count
        share, shift = count / self.count, mean - self.mean
        self.mean = self.mean + share * shift
        self.variance = (1 - share) * self.variance + share * variance + share * (1 - share) * shift**2

    def state(self) -> dict[str, Any]:
        return {"count": self.count, "mean": np.array(self.mean), "variance": np.array(self.variance)}

    def restore(self, state: dict[str, Any]) -> None:
        self.count, self.mean, self.variance = state["count"], state["mean"], state["variance"]


class ObservationNormalizer(RunningMoments):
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
    """Each pixel's moments, over a sample of recent pictures. What never moves becomes 0, whatever its colour."""

    def _prepare(self) -> None:
        # Without a floor, a pixel that has never changed would be infinitely loud when it does.
        floor = min(float(np.sqrt(self.variance.mean())), LARGEST_PIXEL_FLOOR) or 1.0
        self.deviation = np.maximum(np.sqrt(self.variance), floor)
        self.offset, self.gain = (
            self.mean.astype(np.float32),
            (LEVELS_PER_DEVIATION / self.deviation).astype(np.float32),
        )

    def update(self, samples: np.ndarray, ranks: Ranks = ALONE) -> None:
        self.count = min(self.count, PICTURES_REMEMBERED)
        super().update(samples[:: len(samples) // PICTURES_PER_UPDATE | 1], ranks)  # An odd stride meets all envs.

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        """Bytes become int8, in LEVELS_PER_DEVIATION."""
        if observations.dtype != np.uint8:
            return super().__call__(observations)
        levels = np.empty(observations.shape, np.int8)
        offset, gain = self.offset.reshape(1, -1), self.gain.reshape(1, -1)
        # OpenCV converts, rounds and saturates within its arithmetic, where NumPy needs a pass for each.
        for picture, target in zip(observations.reshape(-1, *gain.shape), levels.reshape(-1, *gain.shape), strict=True):
            cv2.multiply(cv2.subtract(picture, offset, dtype=cv2.CV_32F), gain, target, dtype=cv2.CV_8S)
        return levels


class RewardScaler(RunningMoments):
    """The moments of the running discounted return (Engstrom et al. 2020, arXiv:2005.12729)."""

    @property
    def scale(self) -> float:
        # The floor keeps rewards sane where the return is all but constant.
        return max(float(np.sqrt(self.variance)), 0.1 * abs(float(self.mean))) or 1.0


def running_returns(
    rewards: np.ndarray, ended: np.ndarray, carried: np.ndarray, gamma: float
) -> tuple[np.ndarray, np.ndarray]:
    """The discounted sum of each episode's rewards so far, (T, N), and what to carry on, (N,)."""
    returns = np.empty(rewards.shape)
    for time in range(len(rewards)):
        returns[time] = gamma * carried + rewards[time]
        carried = np.where(ended[time], 0.0, returns[time])
    return returns, carried
