"""Every random number of a run, derived from its seed and a position.

Nothing is drawn from a long-lived generator, so a checkpoint's step restores all randomness,
and evaluating or logging cannot disturb training.
"""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    TRAINING = 0
    PERIODIC_EVALUATION = 1
    FINAL_EVALUATION = 2
    WEIGHTS = 3


def integer_seed(seed: int, stream: Stream, *position: int) -> int:
    """A seed that fits ALE's int32. Its low bits are the stream, so streams never share one."""
    word = np.random.SeedSequence(seed, spawn_key=(int(stream), *position)).generate_state(1)[0]
    return (int(word) >> 3) * len(Stream) + stream


def generator(seed: int, stream: Stream, *position: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(len(Stream) + stream, *position)))
