"""Every random number of a run, derived from its seed, a stream and a position such as the step.

Nothing is drawn from a long-lived generator, so a checkpoint's step restores all randomness,
and evaluating or logging cannot disturb training.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np

FIRST_STREAMS = 4  # Saved runs' seeds depend on this number, so it stays however many streams there are.


class Stream(IntEnum):
    """What the numbers are for. The values are part of the run folder's format."""

    TRAINING = 0
    PERIODIC_EVALUATION = 1
    FINAL_EVALUATION = 2
    WEIGHTS = 3
    ROLLOUT_HOOK = 4
    GLUON = 5
    ADVANTAGES = 6
    LEARNER = 7
    GLOBALS = 8
    BLOCKS = 9


def _spawn_keys(stream: Stream) -> tuple[int, int]:
    """Return the stream's key for integer seeds and its key for generators. No two streams share a key."""
    if stream < FIRST_STREAMS:
        return int(stream), stream + FIRST_STREAMS
    return 2 * stream, 2 * stream + 1


def integer_seed(seed: int, stream: Stream, *position: int) -> int:
    """Return a seed that fits ALE's int32. Its low bits are the stream, so training and evaluation never share one."""
    key, _ = _spawn_keys(stream)
    (word,) = np.random.SeedSequence(seed, spawn_key=(key, *position)).generate_state(1)
    return (int(word) >> 3) * FIRST_STREAMS + min(stream, FIRST_STREAMS - 1)


def generator(seed: int, stream: Stream, *position: int) -> np.random.Generator:
    """Return a new generator. Equal arguments give equal numbers."""
    _, key = _spawn_keys(stream)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(key, *position)))


@contextmanager
def seeded_globals(seed: int, step: int) -> Iterator[None]:
    """Seed `np.random` and `random` for users' code. The caller's own sequences go on after the block."""
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    number = integer_seed(seed, Stream.GLOBALS, step)
    np.random.seed(number)
    random.seed(number)
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
