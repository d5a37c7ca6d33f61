"""What our side and the peer's share in a timing. The peers' venv imports this file too."""

from collections.abc import Callable
from statistics import median
from time import perf_counter

BATCHES = (1, 256)
EPISODES = 20
CALL_SECONDS = 0.3
TRAINING_SECONDS = 1.2
UNLIMITED_STEPS = 10**9
"""A run with this many steps ends once it has trained for TRAINING_SECONDS after its first iteration."""


def seconds_of(call: Callable[..., object]) -> float:
    """Return the median time of a call, after one that warms up."""
    call()
    times: list[float] = []
    while sum(times) < CALL_SECONDS:
        began = perf_counter()
        call()
        times.append(perf_counter() - began)
    return median(times)
