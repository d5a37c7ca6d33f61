"""Dividing a batch's rows into minibatches. With memory, whole sequences are shuffled and not single steps."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from ppo_mx.arrays import SEQUENCE_POSITIONS, SEQUENCE_STARTS, Arrays
from ppo_mx.config import Config
from ppo_mx.parallel.ranks import ALONE, Ranks


def sequence_length(config: Config, has_memory: bool) -> int | None:
    """None without memory."""
    longest = config.max_path_length if config.paths else config.horizon
    fitting = longest if config.num_minibatches else config.minibatch_size
    return min(config.sequence_length, longest, fitting) if has_memory else None


def sequence_fields(times: np.ndarray, length: int, step: int) -> Arrays:
    """Each env's time is cut into stretches of `length` steps. `step` keeps those of different rollouts apart."""
    time, env = np.indices(times.shape)
    stretch = step + time // length * times.shape[1] + env
    return {SEQUENCE_STARTS: times == 0, SEQUENCE_POSITIONS: stretch * length + time % length}


def find_sequences(positions: np.ndarray, starts: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """(S, length): the rows of each stretch, and then -1. Also the rows that take their state from `states`."""
    order = np.argsort(positions, kind="stable")
    gaps = np.diff(positions[order], prepend=-1)
    begins = (np.diff(positions[order] // length, prepend=-1) != 0) | (gaps == 0)
    stretches, starts = np.cumsum(begins) - 1, starts.astype(bool)
    starts[order] |= begins | (gaps != 1)
    sequences = np.full((begins.sum(), length), -1)
    sequences[stretches, np.arange(len(order)) - np.flatnonzero(begins)[stretches]] = order
    return sequences, starts


def minibatches(
    sequences: np.ndarray, epochs: int, size: int, count: int | None, rng: np.random.Generator, ranks: Ranks = ALONE
) -> Iterator[tuple[np.ndarray, int]]:
    """This rank's rows of each minibatch, which may be none, and its size over all ranks.

    An epoch has `count` minibatches, or else the fewest that hold at most `size` rows each.
    """
    length = sequences.shape[1]
    counts = ranks.gather(len(sequences))
    wanted = count or math.ceil(sum(counts) / max(size // length, 1))
    parts = min(wanted, sum(counts))
    # Dealt like cards, on from where the rank before stopped, so that no minibatch gets every rank's spare one.
    sizes = np.bincount((sum(counts[: ranks.index]) + np.arange(len(sequences))) % parts, minlength=parts)
    ends = np.cumsum(sizes).tolist()
    if parts == 1:  # Its order does not matter, and the runtime need not gather the same rows again.
        yield from itertools.repeat((sequences[sequences >= 0], int(ranks.sum((sequences >= 0).sum()))), epochs)
        return
    for _ in range(epochs):
        shuffled = sequences[rng.permutation(len(sequences))]
        dealt = [shuffled[start:end].ravel() for start, end in zip([0, *ends], ends, strict=False)]
        dealt = [rows[rows >= 0] for rows in dealt] if length > 1 else dealt
        yield from zip(dealt, ranks.sum([len(rows) for rows in dealt]).astype(int).tolist(), strict=True)
