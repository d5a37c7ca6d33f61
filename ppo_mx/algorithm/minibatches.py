"""Shuffling the samples, and dividing them into minibatches.

With memory, whole sequences are shuffled and not single steps. Without it, each row is a sequence of its own.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from ppo_mx.arrays import SEQUENCE_POSITIONS, SEQUENCE_STARTS, Arrays
from ppo_mx.config import Config
from ppo_mx.parallel.ranks import ALONE, Ranks

PADDING = -1
"""Fills a sequence after its last row."""


def minibatches(
    sequences: np.ndarray, epochs: int, count: int, rng: np.random.Generator, ranks: Ranks = ALONE
) -> Iterator[tuple[np.ndarray, int]]:
    """Shuffle the sequences in each epoch, and divide them into `count` minibatches.

    Yield this rank's rows of each minibatch, which may be none, and the minibatch's size over all ranks.
    """
    if count == 1:  # Its order does not matter, and the runtime does not gather the same array of rows again.
        rows = rows_in(sequences)
        size = int(ranks.sum(len(rows)))
        for _ in range(epochs):
            yield rows, size
        return

    slices = _minibatch_slices(len(sequences), count, ranks)
    for _ in range(epochs):
        shuffled = sequences[rng.permutation(len(sequences))]
        epoch = [rows_in(shuffled[part]) for part in slices]
        sizes = ranks.sum([len(rows) for rows in epoch]).astype(int).tolist()
        yield from zip(epoch, sizes, strict=True)


def _minibatch_slices(own_sequences: int, count: int, ranks: Ranks) -> list[slice]:
    """Divide this rank's sequences into `count` slices, whose lengths differ by at most one."""
    # Dealt like cards, on from where the rank before stopped, so that no minibatch gets every rank's spare one.
    dealt_before = sum(ranks.gather(own_sequences)[: ranks.index])
    dealt_to = (dealt_before + np.arange(own_sequences)) % count
    ends = np.cumsum(np.bincount(dealt_to, minlength=count)).tolist()
    return [slice(start, end) for start, end in itertools.pairwise([0, *ends])]


def minibatch_count(config: Config, sequence_count: int, length: int, size: int | None = None) -> int:
    """Return how many minibatches an epoch has, given all ranks' sequences. A `size` overrides the run's settings."""
    if size is None and config.num_minibatches is not None:
        return min(config.num_minibatches, sequence_count)
    if size is None:
        size = config.minibatch_size
    sequences_per_minibatch = max(size // length, 1)
    return math.ceil(sequence_count / sequences_per_minibatch)


def rows_in(sequences: np.ndarray) -> np.ndarray:
    """Return the rows of (S, length) sequences, one sequence after another."""
    if sequences.shape[1] == 1:
        return sequences.ravel()
    return sequences[sequences != PADDING]


def standardize(advantages: np.ndarray, ranks: Ranks = ALONE) -> np.ndarray:
    """Return the advantages with mean 0 and deviation 1. A lone sample is kept, as it would otherwise teach nothing."""
    exact = np.asarray(advantages, np.float64)
    count, total, squares = ranks.sum([len(exact), np.add.reduce(exact), exact.dot(exact)]).tolist()  # one exchange
    if count == 1:
        return advantages
    mean = total / count
    deviation = math.sqrt(max(squares / count - mean**2, 0))
    return (exact - mean) / (deviation + 1e-8)


def sequence_length(config: Config) -> int:
    """Return the `sequence_length` setting, shortened to fit in a rollout and in a minibatch."""
    if config.paths:
        length = min(config.sequence_length, config.max_path_length)
    else:
        length = min(config.sequence_length, config.horizon)
    if config.num_minibatches:
        return length
    return min(length, config.minibatch_size)


def sequence_fields(times: np.ndarray, length: int, step: int) -> Arrays:
    """Cut each row of a rollout into sequences of `length` steps. `step` keeps those of different rollouts apart."""
    time, row = np.indices(times.shape)
    sequence = step + time // length * times.shape[1] + row
    return {SEQUENCE_STARTS: times == 0, SEQUENCE_POSITIONS: sequence * length + time % length}


def consecutive_steps(env_indices: np.ndarray, clock: np.ndarray, length: int) -> np.ndarray:
    """Return (S, length) rows, each of one env's consecutive steps. A remainder overlaps the sequence before it."""
    order = np.lexsort((clock, env_indices))
    breaks = (np.diff(env_indices[order]) != 0) | (np.diff(clock[order]) != 1)
    sequences = []
    for rows in np.split(order, np.flatnonzero(breaks) + 1):
        last_start = len(rows) - length
        if last_start >= 0:
            for start in [*range(0, last_start, length), last_start]:
                sequences.append(rows[start : start + length])
    return np.array(sequences, int).reshape(-1, length)


def find_sequences(positions: np.ndarray, starts: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (S, length) rows of each sequence, and a mask of the rows that take their state from `states`."""
    order = np.argsort(positions, kind="stable")
    gaps = np.diff(positions[order], prepend=-1)
    begins = np.diff(positions[order] // length, prepend=-1) != 0
    begins |= gaps == 0  # A row that was picked twice.
    starts = starts.astype(bool)
    starts[order] |= begins | (gaps != 1)

    numbers = np.cumsum(begins) - 1
    offsets = np.arange(len(order)) - np.flatnonzero(begins)[numbers]
    sequences = np.full((begins.sum(), length), PADDING)
    sequences[numbers, offsets] = order
    return sequences, starts
