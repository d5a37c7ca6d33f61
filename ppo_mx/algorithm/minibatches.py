"""Dividing a batch's rows into minibatches. With memory, whole sequences are shuffled and not single steps."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from ppo_mx.algorithm.agent import Agent
from ppo_mx.config import Config
from ppo_mx.parallel.ranks import ALONE, Ranks


def sequence_length(agent: Agent) -> int | None:
    """None without memory."""
    config = agent.config
    longest = config.max_path_length if config.paths else config.horizon
    fitting = longest if config.num_minibatches else config.minibatch_size
    return min(config.sequence_length, longest, fitting) if agent.has_memory else None


def _sequences(valid: np.ndarray, length: int) -> np.ndarray:
    """(S, length): the batch's rows in each stretch of one env's time, and -1 where there is none."""
    rows = np.full((math.ceil(len(valid) / length) * length, valid.shape[1]), -1)
    rows[: len(valid)][valid] = np.arange(valid.sum())
    sequences = rows.reshape(-1, length, valid.shape[1]).swapaxes(1, 2).reshape(-1, length)
    return sequences[sequences[:, 0] >= 0]


def minibatches(
    valid: np.ndarray, length: int, config: Config, rng: np.random.Generator, ranks: Ranks = ALONE
) -> Iterator[tuple[np.ndarray, int]]:
    """This rank's rows of each minibatch, which may be none, and its size over all ranks."""
    sequences = _sequences(valid, length)
    counts = ranks.gather(len(sequences))
    wanted = config.num_minibatches or math.ceil(sum(counts) / (config.minibatch_size // length))
    parts = min(wanted, sum(counts))
    # Dealt like cards, on from where the rank before stopped, so that no minibatch gets every rank's spare one.
    sizes = np.bincount((sum(counts[: ranks.index]) + np.arange(len(sequences))) % parts, minlength=parts)
    ends = np.cumsum(sizes).tolist()
    if parts == 1:  # Its order does not matter, and the backend need not gather the same rows again.
        yield from itertools.repeat((sequences[sequences >= 0], int(ranks.sum(valid.sum()))), config.epochs)
        return
    for _ in range(config.epochs):
        shuffled = sequences[rng.permutation(len(sequences))]
        for start, end in zip([0, *ends], ends, strict=False):
            rows = shuffled[start:end].ravel()
            rows = rows[rows >= 0] if length > 1 else rows
            yield rows, int(ranks.sum(len(rows)))
