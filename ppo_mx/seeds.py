"""Every random number of a run, derived from its seed and a position.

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
    TRAINING = 0
    PERIODIC_EVALUATION = 1
    FINAL_EVALUATION = 2
    WEIGHTS = 3
    ROLLOUT_HOOK = 4
    GLUON = 5
    ADVANTAGES = 6
    LEARNER = 7
    GLOBALS = 8


def _sequence(seed: int, stream: Stream, for_generator: bool, position: tuple[int, ...]) -> np.random.SeedSequence:
    key = stream + FIRST_STREAMS * for_generator if stream < FIRST_STREAMS else 2 * stream + for_generator
    return np.random.SeedSequence(seed, spawn_key=(key, *position))


def integer_seed(seed: int, stream: Stream, *position: int) -> int:
    """A seed that fits ALE's int32. Its low bits are the stream, so training and evaluation never share one."""
    word = _sequence(seed, stream, False, position).generate_state(1)[0]
    return (int(word) >> 3) * FIRST_STREAMS + min(stream, FIRST_STREAMS - 1)


def generator(seed: int, stream: Stream, *position: int) -> np.random.Generator:
    return np.random.default_rng(_sequence(seed, stream, True, position))


@contextmanager
def seeded_globals(seed: int, step: int) -> Iterator[None]:
    """For users' code that calls `np.random` or `random`. The caller's own sequences go on afterwards."""
    numpy_state, python_state, number = (
        np.random.get_state(),
        random.getstate(),
        integer_seed(seed, Stream.GLOBALS, step),
    )
    np.random.seed(number)
    random.seed(number)
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
