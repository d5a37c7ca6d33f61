"""The decaying means that optimisers keep."""

import math

import cv2
import numpy as np

from ppo_mx.config import Config

NEGLIGIBLE = 1e-30


def decay_towards(moment: np.ndarray, decay: float, sample: np.ndarray) -> None:
    if moment.ndim == 1:  # OpenCV takes one pass, where NumPy takes three.
        cv2.addWeighted(moment, decay, sample, 1 - decay, 0, moment)
    else:
        moment *= decay
        moment += (1 - decay) * sample


def flush(*moments: np.ndarray) -> None:
    """Those of a dead unit decay into denormal floats, on which CPUs are many times slower."""
    for moment in moments:
        moment[np.abs(moment) < NEGLIGIBLE] = 0


def adam_direction(gradient: np.ndarray, mean: np.ndarray, variance: np.ndarray, config: Config) -> np.ndarray:
    """It updates both moments. `adam_correction` belongs in the rate."""
    decay_towards(mean, config.adam_beta1, gradient)
    decay_towards(variance, config.adam_beta2, np.square(gradient))
    direction = np.sqrt(variance)
    direction += config.adam_epsilon
    return np.divide(mean, direction, out=direction)


def adam_correction(count: int, beta1: float, beta2: float) -> float:
    """For moments that began at 0, `count` steps ago."""
    return math.sqrt(1 - beta2**count) / (1 - beta1**count)
